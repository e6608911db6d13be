"""An exception keeps its class wherever JAX lets it through."""

import errno
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
import torch

from torch2jax import torch2jax


class Diverged(Exception):
    def __init__(self, *, step, state=None):
        super().__init__(f"diverged at step {step}")
        self.step, self.state = step, state


def raising(make):
    def f(x):
        if x.min() < 0:
            raise make(x)
        return x.sum()

    return torch2jax(f)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.vmap, jax.jacfwd])
@pytest.mark.filterwarnings("ignore:.*loops over its rows")
def test_class_and_message_survive_on_every_call(transform):
    f = transform(raising(lambda x: KeyError("missing")))
    for call in range(3):
        with pytest.raises(KeyError, match="torch raised KeyError: 'missing'") as caught:
            f(-jnp.ones(2))
        assert isinstance(caught.value, jax.errors.JaxRuntimeError if call else RuntimeError)
        assert caught.value.args == ("missing",)
        assert f(jnp.ones(2)).sum() == 2


def test_torchs_own_classes():
    f = torch2jax(torch.linalg.cholesky)
    for _ in range(2):
        with pytest.raises(torch.linalg.LinAlgError, match="positive-definite"):
            f(-jnp.eye(2))
        f(jnp.eye(2))


def test_while_tracing():
    with pytest.raises(IndexError, match="dummy values") as caught:
        jax.jit(torch2jax(lambda x: x[5]))(jnp.ones(2))
    assert isinstance(caught.value, RuntimeError)


def test_from_a_backward_pass():
    def f(x):
        y = 2 * x
        if y.requires_grad:
            y.register_hook(lambda _: 1 // 0)
        return y

    with pytest.raises(ZeroDivisionError):
        jax.grad(torch2jax(f, use_torch_vjp=False))(jnp.ones(()))


@pytest.mark.parametrize(
    ("error", "attribute"),
    [
        (Diverged(step=7), "step"),
        (FileNotFoundError(errno.ENOENT, "gone", "data.bin"), "filename"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "reason"),
        (ValueError("INTERNAL: \udc80"), "args"),
        (NotImplementedError(), "args"),
    ],
)
def test_attributes_survive(error, attribute):
    f = raising(lambda x: error)
    f(jnp.ones(2))
    with pytest.raises(type(error)) as caught:
        f(-jnp.ones(2))
    assert getattr(caught.value, attribute) == getattr(error, attribute)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_class_that_forbids_subclasses_keeps_its_message():
    class Final(Exception):
        def __init_subclass__(cls):
            raise TypeError

    with pytest.raises(RuntimeError, match="torch raised Final"):
        raising(lambda x: Final())(-jnp.ones(2))


def test_threads_get_their_own_errors():
    kinds = [KeyError, OSError, ArithmeticError]
    f = raising(lambda x: kinds[-int(x[0]) - 1]("same words"))
    f(jnp.ones(1))

    def work(turn):
        with pytest.raises(kinds[turn % 3]):
            f(jnp.full(1, -1.0 - turn % 3)).block_until_ready()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(60)))


def test_an_error_keeps_no_tensor_alive(jit):
    references = []

    def make(x):
        state = x + 1
        references.append(weakref.ref(state))
        return Diverged(step=1, state=state)

    f = jit(raising(make))
    f(jnp.ones(2))
    with pytest.raises((RuntimeError, ValueError), match="diverged") as caught:
        f(-jnp.ones(2)).block_until_ready()
    gc.collect()
    assert caught.value and references and not any(reference() for reference in references)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's calls are not waited for")
def test_an_error_is_raised_at_the_call_even_if_its_argument_is_still_being_computed():
    cholesky, big = torch2jax(torch.linalg.cholesky), jnp.eye(600)
    slowly_negated = jax.jit(lambda big: -(big @ big @ big)[:2, :2])
    cholesky(jnp.eye(2))
    for _ in range(3):
        with pytest.raises(torch.linalg.LinAlgError):
            cholesky(slowly_negated(big))
