"""Every example runs with its one command at a small size, and reaches the right result."""

import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_close, tensor

EXAMPLES = Path(__file__).parents[1] / "examples"
NEEDS = {
    "data_parallel": ["optax"],
    "dp_sgd": ["optax"],
    "finetune_transformer": ["optax", "transformers"],
    "inside_equinox": ["optax", "equinox"],
    "inside_flax": ["optax", "flax"],
    "jacobian_descent": ["optax", "torchjd", "qpsolvers", "quadprog"],
    "language_model": ["optax", "flax", "transformers"],
    "molecular_dynamics": ["optax", "matplotlib", "ase", "mace"],
    "point_clouds": ["optax", "equinox", "matplotlib", "pykeops"],
    "quantized_lora": ["optax", "transformers", "peft", "torchao"],
    "through_diffrax": ["diffrax"],
}


def path_of(name):
    for library in NEEDS[name]:
        if importlib.util.find_spec(library) is None:  # To import MACE would change `os.environ`.
            pytest.skip(f"needs {library}")
    return EXAMPLES / f"{name}.py"


def load(name):
    spec = importlib.util.spec_from_file_location(name, path_of(name))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run(name, *args, cwd, timeout=300):
    """What the example prints. It gets a process group, so that a time-out ends its workers too."""
    with subprocess.Popen(
        [sys.executable, path_of(name), *map(str, args)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=cwd,
        process_group=0,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    assert "FallbackWarning" not in output
    return output


def losses_in(output):
    """One row for each line of progress."""
    lines = [line for line in output.splitlines() if line.startswith("step")]
    losses = np.array([re.findall(r"-?\d+\.\d+", line) for line in lines], float)
    assert losses.size, output
    return losses


def test_the_index_and_these_tests_cover_every_example():
    names = sorted(path.stem for path in EXAMPLES.glob("*.py"))
    index = (EXAMPLES / "README.md").read_text()
    assert sorted(re.findall(r"python examples/(\w+)\.py", index)) == names == sorted(NEEDS)


@pytest.mark.slow
def test_dp_sgd_learns_unless_the_noise_drowns_the_gradients(tmp_path):
    accuracies = [
        float(run("dp_sgd", "--noise", noise, cwd=tmp_path).split()[-1]) for noise in (1, 1e4)
    ]
    assert accuracies[0] > 0.95 > accuracies[1]


@pytest.mark.slow
@pytest.mark.xdist_group("keops")
@pytest.mark.clients
class TestPointClouds:
    def test_the_demo_shows_progress_and_saves_a_picture(self, tmp_path):
        output = run("point_clouds", "--steps", 150, cwd=tmp_path)
        assert "KeOps compiles" in output
        losses = losses_in(output)
        assert losses[-1] < losses[0] / 5
        assert (tmp_path / "build/demo.png").read_bytes().startswith(b"\x89PNG")

    def test_a_users_cloud_arrives_whatever_its_size_and_units(self, tmp_path, monkeypatch):
        demo = load("point_clouds")
        rng = np.random.default_rng(0)
        source = rng.integers(-500, 500, (120, 3))
        t = rng.uniform(0, np.pi, 300)
        target = 1e-3 * np.stack([np.cos(t), np.sin(t), t / 3], 1) + 7
        np.save(tmp_path / "source.npy", source)
        np.save(tmp_path / "target.npy", target)
        drawn, draw = [], demo.draw
        monkeypatch.setattr(demo, "draw", lambda *args: drawn.extend(args) or draw(*args))
        monkeypatch.setattr(demo, "BATCH", 200)
        monkeypatch.chdir(tmp_path)

        demo.main(["--source=source.npy", "--target=target.npy", "--steps=300", "--out=a/b.png"])

        distances = np.linalg.norm(drawn[1][:, None] - target, axis=-1) / 1e-3
        assert distances.min(0).mean() < 0.05 and distances.min(1).mean() < 0.05
        assert Path("a/b.png").read_bytes().startswith(b"\x89PNG")

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            (None, "cannot read bad.npy: No such file"),
            (b"", "bad.npy is not a .npy file"),
            (b"1.0, 2.0\n3.0, 4.0\n", "bad.npy is not a .npy file"),
            (np.array([{}, {}]), "bad.npy is not a .npy file of numbers"),
            (np.zeros(6), "bad.npy has shape (6,), but a cloud is (n, 2) or (n, 3)"),
            (np.zeros((3, 50)), "bad.npy has shape (3, 50)"),
            (np.zeros((0, 2)), "bad.npy has shape (0, 2)"),
            (np.zeros((5, 2), complex), "bad.npy holds complex128"),
            (np.array([[0.0, np.nan]]), "bad.npy holds NaN or infinity"),
            (np.zeros((5, 3)), "the source is 3-D, but the target is 2-D"),
        ],
    )
    def test_a_bad_file_is_named(self, content, message, tmp_path, monkeypatch, capsys):
        monkeypatch.chdir(tmp_path)
        np.save("good.npy", np.eye(2))
        if isinstance(content, bytes):
            Path("bad.npy").write_bytes(content)
        elif content is not None:
            np.save("bad.npy", content)
        with pytest.raises(SystemExit, match="2"):
            load("point_clouds").main(["--source=bad.npy", "--target=good.npy"])
        assert message in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("option", "message"),
        [
            ("--source=good.npy", "give both --source and --target"),
            ("--steps=0", "--steps must be at least 1"),
            ("--out=.", "cannot write .: Is a directory"),
        ],
    )
    def test_a_bad_option_is_refused_at_once(self, option, message, tmp_path, monkeypatch, capsys):
        monkeypatch.chdir(tmp_path)
        np.save("good.npy", np.eye(2))
        with pytest.raises(SystemExit, match="2"):
            load("point_clouds").main([option])
        assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.clients
def test_the_fine_tuned_model_loads_in_plain_transformers(tmp_path):
    example = load("finetune_transformer")
    try:
        example.AutoModelForSequenceClassification.from_pretrained(example.MODEL)
    except OSError as error:
        pytest.skip(f"{example.MODEL} cannot be downloaded: {str(error).splitlines()[0]}")

    losses = losses_in(run("finetune_transformer", "--steps", 8, "--out", "saved", cwd=tmp_path))

    model = example.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    tokenizer = example.AutoTokenizer.from_pretrained(tmp_path / "saved")
    batch = tokenizer(list(example.SENTENCES), padding=True, return_tensors="pt")
    labels = torch.tensor(list(example.SENTENCES.values()))
    output = model(**batch, labels=labels)
    assert output.loss.item() < losses[-1] < losses[0]
    assert torch.equal(output.logits.argmax(1), labels)


@pytest.mark.slow
@pytest.mark.clients
@pytest.mark.parametrize("name", ["inside_flax", "inside_equinox", "jacobian_descent"])
def test_training_lowers_every_loss(name, tmp_path):
    output = run(name, "--steps", 100, cwd=tmp_path)
    losses = losses_in(output)
    assert (losses[-1] < losses[0] / 2).all()
    if name.startswith("inside"):  # In eval mode, with the statistics that training left.
        assert float(re.search(r"unseen data (\S+)", output)[1]) < losses[0] / 2


@pytest.mark.slow
@pytest.mark.clients
def test_the_language_model_learns_its_text_and_generates_torchs_tokens(tmp_path):
    example = load("language_model")
    try:
        example.AutoTokenizer.from_pretrained(example.MODEL)
    except OSError as error:
        pytest.skip(f"{example.MODEL} cannot be downloaded: {str(error).splitlines()[0]}")
    output = run("language_model", cwd=tmp_path)
    assert example.TEXT in output and "Plain torch chooses the same tokens" in output


@pytest.mark.slow
@pytest.mark.clients
def test_adapters_on_an_int8_base_learn_a_text_and_reload_in_plain_torch(tmp_path):
    example = load("quantized_lora")
    try:
        example.AutoTokenizer.from_pretrained(example.MODEL)
    except OSError as error:
        pytest.skip(f"{example.MODEL} cannot be downloaded: {str(error).splitlines()[0]}")
    output = run("quantized_lora", "--steps", 10, "--out", "saved", cwd=tmp_path)
    assert f"Reloaded in torch: {example.TEXT}" in output
    assert (tmp_path / "saved/adapter_model.safetensors").stat().st_size < 2**21


@pytest.mark.slow
@pytest.mark.clients
def test_molecular_dynamics_fits_the_forces_and_conserves_its_energy(tmp_path):
    output = run("molecular_dynamics", "--fit-steps", 50, "--steps", 100, cwd=tmp_path)
    errors = losses_in(output)
    assert errors[-1] < errors[0] / 3
    kinetic, total = map(float, re.findall(r"by (\S+) eV", output))
    assert total < kinetic / 50
    assert (tmp_path / "build/molecular_dynamics.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.clients
def test_jacobian_descent_in_float32_matches_torchjd():
    example = load("jacobian_descent")
    autojac = pytest.importorskip("torchjd.autojac")
    bridged, plain = example.network(), example.network()
    example.train(bridged, 10, autocast=None)

    x, y = map(tensor, example.dataset())
    optimizer = torch.optim.SGD(plain.parameters(), example.LEARNING_RATE)
    for _ in range(10):
        optimizer.zero_grad()
        autojac.backward((plain(x) - y).square().mean(0))
        autojac.jac_to_grad(plain.parameters(), example.UPGrad())
        optimizer.step()
    assert_close(dict(bridged.state_dict()), dict(plain.state_dict()))


@pytest.mark.slow
def test_two_processes_reach_the_weights_that_one_process_and_plain_torch_reach(tmp_path):
    example = load("data_parallel")
    weights = {}
    for count in (1, 2):
        output = run(
            "data_parallel", "--processes", count, "--steps", 20, cwd=tmp_path, timeout=180
        )
        assert f"trained by {count} process" in output
        weights[count] = dict(torch.load(tmp_path / "build/data_parallel.pt"))

    with torch.device("cpu"):  # Where the example's processes draw their first weights.
        net = example.network()
        x, y = map(tensor, example.dataset())
        optimizer = torch.optim.SGD(net.parameters(), example.LEARNING_RATE, example.MOMENTUM)
        for _ in range(20):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(net(x), y).backward()
            optimizer.step()
    assert_close(weights[2], weights[1])
    assert_close(weights[2], dict(net.state_dict()))


@pytest.mark.slow
@pytest.mark.clients
def test_the_network_that_was_fitted_through_diffrax_hits_its_targets():
    example, targets = load("through_diffrax"), torch.tensor([[1.0, 2.0], [2.5, 0.5]])
    position, velocity = torch.zeros(2, 2), example.train(300)(targets).detach()
    for _ in range(1000):  # Euler's method, in plain torch.
        drag = example.DRAG * velocity.norm(dim=1, keepdim=True) * velocity
        position = position + velocity / 1000
        velocity = velocity + (torch.tensor([0, -example.GRAVITY]) - drag) / 1000
    assert (position - targets).abs().max() < 0.1


@pytest.mark.slow
def test_the_notebook_moves_the_circle_onto_the_ellipse(monkeypatch, capsys):
    pytest.importorskip("optax")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.chdir(EXAMPLES)
    names = {}
    for cell in json.loads((EXAMPLES / "colab.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert Path(names["SOURCE"], "pyproject.toml").is_file()
    assert "a batched gradient: ok" in capsys.readouterr().out
    x, y = np.asarray(names["move"](names["params"])).T
    assert_close(((x - 1) / 2) ** 2 + ((y + 1) / 0.5) ** 2, np.ones(256), 0.05)
