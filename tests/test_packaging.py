"""What an install must give: types, clear refusals, and a handler that is already built."""

import ast
import importlib.metadata
import os
import pathlib
import shutil
import subprocess
import sys
import textwrap
import tomllib

import jax
import pytest
import torch
from packaging.requirements import Requirement

import torch2jax
from torch2jax import _native

PACKAGE = pathlib.Path(torch2jax.__file__).parent
CHECKOUT = pathlib.Path(__file__).parents[1]


def run_bare(code, folder, *flags, **variables):
    """Run code outside the checkout, in a process that has imported nothing yet."""
    command = [sys.executable, *flags, "-c", textwrap.dedent(code)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=180, cwd=folder, env=os.environ | variables
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_package_is_marked_as_typed():
    assert (PACKAGE / "py.typed").is_file()


def test_the_stub_lists_what_the_native_module_has():
    body = ast.parse((PACKAGE / "_native.pyi").read_text()).body
    stubbed = {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    stubbed |= {node.target.id for node in body if isinstance(node, ast.AnnAssign)}
    assert stubbed == {name for name in dir(_native) if not name.startswith("_")}


def test_the_distribution_has_the_packages_version():
    assert importlib.metadata.version("torch2jax-bridge") == torch2jax.__version__


def test_the_native_module_links_neither_torch_nor_cuda(tmp_path):
    code = f"""
        import ctypes
        ctypes.CDLL({_native.__file__!r})
        print(*(line.rpartition("/")[2] for line in open("/proc/self/maps")))
        """
    loaded = run_bare(code, tmp_path).split()
    assert pathlib.Path(_native.__file__).resolve().name in loaded
    assert not [name for name in loaded if name.startswith(("libtorch", "libc10", "libcuda"))]


@pytest.fixture(scope="module")
def import_errors(tmp_path_factory):
    """The outcome of importing the package afresh under each pretence. One process serves all."""
    code = """
        import sys, jax, jaxlib, torch

        def attempt():
            for name in [name for name in sys.modules if name.startswith("torch2jax")]:
                if name != "torch2jax._native":
                    del sys.modules[name]
            try:
                import torch2jax
            except ImportError as error:
                return str(error)

        def lacking(module, name):
            true = getattr(module, name)
            delattr(module, name)
            outcome = attempt()
            setattr(module, name, true)
            return outcome

        def pretending(module, name, value):
            true = getattr(module, name)
            setattr(module, name, value)
            outcome = attempt()
            setattr(module, name, true)
            return outcome

        outcomes = {
            "jax": pretending(jax, "__version__", "0.9.12"),
            "jaxlib": pretending(jaxlib, "__version__", "0.10.1"),
            "torch": pretending(torch, "__version__", "2.9.1+cu130"),
        }
        outcomes["torch's name"] = lacking(torch._C, "_storage_address")
        outcomes["jax's name"] = lacking(jax._src.core, "abstract_token")
        outcomes["jax's import"] = lacking(jax._src.interpreters.partial_eval, "new_eqn_recipe")
        outcomes["headers"] = pretending(sys.modules["torch2jax._native"], "JAXLIB_VERSION", "99.0")
        sys.modules["torch2jax._native"] = None
        outcomes["unbuilt"] = attempt()
        del sys.modules["torch2jax._native"]
        outcomes["nightly"] = pretending(torch, "__version__", "2.10.0a0+git1234567")
        print(outcomes)
        """
    return ast.literal_eval(run_bare(code, tmp_path_factory.mktemp("imports")))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("jax", "needs jax 0.10.2 or newer, but found 0.9.12. Upgrade jax"),
        ("jaxlib", "needs jaxlib 0.10.2 or newer, but found 0.10.1. Upgrade jaxlib"),
        ("torch", "needs torch 2.10 or newer, but found 2.9.1+cu130. Upgrade torch"),
        ("headers", "reinstall torch2jax to rebuild it"),
        ("torch's name", f"'_storage_address').\ntorch {torch.__version__} is probably too new"),
        ("torch's name", "tested with torch 2.10 to 2.16"),
        ("jax's name", f"'abstract_token').\njax {jax.__version__} is probably too new"),
        ("jax's import", "tested with jax 0.10.2 to 0.12.2"),
        ("unbuilt", "native module is missing"),
    ],
)
def test_an_unsupported_install_is_refused_at_import_with_the_remedy(import_errors, case, message):
    assert message in import_errors[case]


def test_a_source_build_of_a_supported_torch_is_accepted(import_errors):
    assert import_errors["nightly"] is None


def test_a_missing_name_that_only_a_convenience_needs_switches_that_off(tmp_path):
    code = """
        import jax, torch
        from jax._src import compiler, dispatch

        names = [(compiler, "_cache_read"), (dispatch, "xla_primitive_callable")]
        names.append((torch._C._functorch, "_set_vmap_fallback_warning_enabled"))
        hidden = [vars(module).pop(name) for module, name in names]
        from torch2jax import torch2jax

        for (module, name), value in zip(names, hidden):  # The libraries themselves need them.
            setattr(module, name, value)
        double = torch2jax(lambda x: 2 * x)
        print(jax.lax.scan(lambda x, _: (double(x), None), jax.numpy.ones(()), length=3)[0])
        """
    assert run_bare(code, tmp_path) == "8.0\n"


@pytest.mark.parametrize(
    ("python", "pin"),
    [("3.11", "==0.10.2"), ("3.14", "==0.10.2"), ("3.15", "==0.11.1"), ("3.16", "")],
)
def test_each_python_builds_on_one_jaxlib(python, pin):
    listed = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["build-system"]["requires"]
    jaxlibs = [each for each in map(Requirement, listed) if each.name == "jaxlib"]
    chosen = [each for each in jaxlibs if each.marker.evaluate({"python_version": python})]
    assert [str(each.specifier) for each in chosen] == [pin]


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_build_for_windows_is_refused_before_any_compiler_is_sought(tmp_path):
    command = ["cmake", "-S", CHECKOUT / "cpp", "-B", tmp_path, "-DCMAKE_SYSTEM_NAME=Windows"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode and "WSL" in done.stderr and "compiler" not in done.stdout


def test_no_compiler_runs_at_import_or_at_the_first_call(tmp_path):
    code = """
        import sys, jax, torch

        x, started = jax.numpy.ones(3), []
        starts = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork")
        sys.addaudithook(lambda event, args: started.append(args[:2]) if event in starts else None)

        import torch2jax

        torch2jax.compile_and_import_module(force_recompile=True)
        jax.jit(jax.grad(torch2jax.torch2jax(torch.sum)))(x).block_until_ready()
        assert not started, started
        """
    run_bare(code, tmp_path)
    assert not list(tmp_path.iterdir())


def test_only_the_layers_import_their_libraries(tmp_path):
    code = """
        import sys
        sys.modules["flax"] = sys.modules["equinox"] = None
        import torch2jax

        for name in ("nnx", "equinox"):
            try:
                __import__(f"torch2jax.{name}")
            except ImportError as error:
                print(*error.__notes__)
        """
    printed = run_bare(code, tmp_path)
    assert "torch2jax-bridge[flax]" in printed and "torch2jax-bridge[equinox]" in printed


@pytest.mark.slow
@pytest.mark.clients
def test_both_layers_work_from_a_wheel_outside_the_checkout(tmp_path):
    pytest.importorskip("flax"), pytest.importorskip("equinox")
    # Not imported: on Python 3.11 that would break a later import of setuptools, as Inductor's.
    if not any(importlib.metadata.distributions(name="pip")):
        pytest.skip("needs pip")
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    code = f"""
        import importlib.metadata, jax, numpy as np, torch, equinox as eqx
        from flax import nnx
        import torch2jax.equinox, torch2jax.nnx

        for module in (torch2jax.equinox, torch2jax.nnx, torch2jax._native):
            assert module.__file__.startswith({str(site)!r}), module.__file__
        extras = importlib.metadata.metadata("torch2jax-bridge").get_all("Provides-Extra")
        assert "flax" in extras and "equinox" in extras

        net, x = torch.nn.Linear(3, 2), np.ones((4, 3), np.float32)
        net(torch.tensor(x)).square().sum().backward()
        loss = lambda layer: (layer(x) ** 2).sum()
        in_flax = nnx.jit(nnx.grad(loss))(torch2jax.nnx.TorchModule(net, rngs=nnx.Rngs(0)))
        in_equinox = eqx.filter_jit(eqx.filter_grad(loss))(torch2jax.equinox.TorchModule(net))
        for found in (in_flax["params"]["weight"][...], in_equinox.params["weight"]):
            np.testing.assert_allclose(found, net.weight.grad, rtol=1e-5)
        """
    # Without `site`, no editable install can lead the import back to the checkout.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    run_bare(code, tmp_path, "-S", PYTHONPATH=os.pathsep.join([str(site), *libraries]))
