"""A type checker sees the options of every way to wrap."""

import dataclasses
import os
import pathlib
import re
import subprocess
import sys

import pytest
import torch

import torch2jax
from torch2jax._api.options import CallOptions
from torch2jax._options import Options

HEADER = """\
import torch
from flax import nnx
from torch2jax import equinox, nnx as flax, torch2jax, wrap_module
net = torch.nn.Linear(1, 1)
"""
CALLS = [
    "wrap_module(net, {})",
    "flax.TorchModule(net, rngs=nnx.Rngs(0), {})",
    "equinox.TorchModule(net, {})",
]
GOOD = "chunk_size=2, vmap_method='sequential', autocast=torch.bfloat16, copy_inputs=True"
BAD = ["chunksize=2", "chunk_size='2'", "vmap_method='sequental'", "frozen_in_troch=True"]


@pytest.mark.slow
def test_mypy_catches_a_misspelt_option_and_passes_the_right_ones(tmp_path):
    for library in ("mypy", "flax", "equinox"):
        pytest.importorskip(library)
    good = [call.format(f"{GOOD}, mutable=('a',), frozen_in_torch=True") for call in CALLS]
    good.append(f"torch2jax(net, {GOOD})")
    bad = [call.format(option) for call in (*CALLS, "torch2jax(net, {})") for option in BAD]
    lines = [*HEADER.splitlines(), *good, *bad]
    (tmp_path / "user.py").write_text("\n".join(lines))
    # An editable install hides the package from mypy behind an import hook.
    (tmp_path / "path").mkdir()
    (tmp_path / "path/torch2jax").symlink_to(pathlib.Path(torch2jax.__file__).parent)

    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(tmp_path / "path")},
        capture_output=True,
        text=True,
    )

    numbers = re.findall(r"^user.py:(\d+): error", done.stdout, re.MULTILINE)
    assert {lines[int(number) - 1] for number in numbers} == set(bad), done.stdout + done.stderr


def test_the_typed_options_are_the_real_ones():
    of_the_peer = {"nondiff_argnums", "nondiff_mask"}
    real = {field.name for field in dataclasses.fields(Options)}
    assert set(CallOptions.__annotations__) == real - of_the_peer - {"stateful"}  # No layer is.


def test_a_misspelt_option_is_refused_at_run_time_too():
    with pytest.raises(TypeError, match=r"unknown option 'frozen_in_troch'.* frozen_in_torch"):
        torch2jax.wrap_module(torch.nn.Linear(1, 1), frozen_in_troch=True)
