"""A seeded slice of torch's catalogues. Importing those changes torch's flags, hence a process."""

import pathlib
import subprocess
import sys

import pytest

pytest.importorskip("expecttest")
pytestmark = pytest.mark.slow

TESTS = pathlib.Path(__file__).parents[1]
WITHOUT = """
import runpy, sys
from torch2jax._torch import remedies
with remedies.without(sys.argv.pop(1)):
    runpy.run_module("conformance", run_name="__main__")
"""


def run(*command, results):
    command = [sys.executable, *command, "--results", results]
    return subprocess.run(command, cwd=TESTS, capture_output=True, text=True)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("part", ["1/2", "2/2"])
def test_no_entry_of_the_slice_is_wrong(part, tmp_path):
    done = run("-m", "conformance", "--slice", "40", "--part", part, results=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" right ") >= 10


@pytest.mark.parametrize(
    "operator, entry, column",
    [
        ("linalg_lu_solve", "linalg.solve", "vmap(jacrev)"),
        ("linalg_det", "linalg.det", "jvp(grad)"),
        ("instance_norm", "nn.InstanceNorm1d", "vmap(vmap)"),
    ],
)
def test_an_entry_is_wrong_without_its_remedy(operator, entry, column, tmp_path):
    done = run("-c", WITHOUT, operator, entry, results=tmp_path)
    _, _, listing = done.stdout.partition(f"{entry}: wrong")
    assert done.returncode == 1 and column in listing, done.stdout + done.stderr
