"""A tensor that one differentiated call leaves in a captured module, and that another reads."""

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, normal, tensor

from torch2jax import torch2jax

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
in_both_routes = pytest.mark.parametrize("use_torch_vjp", [True, False])


class Cell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.history, self.buffer = 0.0, [0.0], torch.zeros(3)

    def keeps_its_input(self, x):
        y, self.last = x.sin() + self.last, x
        return y

    def keeps_a_history(self, x):
        self.history.append(x.cos())
        return x.sin() + self.history[-2]

    def delays_in_place(self, x):
        y = x.sin() + self.buffer
        self.buffer.copy_(x)
        return y

    def detaches(self, x):
        y, self.last = x.sin() + self.last, x.detach()
        return y

    def only_records(self, x):
        self.last = 0.9 * self.last + 0.1 * x.mean()
        return x.sin()

    def overwrites_its_buffer(self, x):
        return 2 * self.buffer.copy_(x.sin())


CARRY = ["keeps_its_input", "keeps_a_history", "delays_in_place"]
HARMLESS = ["detaches", "only_records", "overwrites_its_buffer"]


def closure(name):
    """A bound method of a module would be frozen."""
    cell = Cell()
    return lambda x: getattr(cell, name)(x)


def twice(step):
    return lambda x: step(2 * step(x)).sum()


def in_torch(function, x):
    y = function(x := tensor(x, requires_grad=True))
    return y, torch.autograd.grad(y, x, retain_graph=True)[0]


@in_both_routes
@pytest.mark.parametrize("name", CARRY)
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_derivative_from_one_call_to_the_next_is_refused(name, mode, use_torch_vjp, jit):
    loss = twice(torch2jax(closure(name), use_torch_vjp=use_torch_vjp))
    derivative = {"reverse": jax.value_and_grad(loss), "forward": lambda x: jax.jvp(loss, [x], [x])}
    with pytest.raises(Exception, match=r"Wrap the whole loop|of another function"):
        jax.block_until_ready(jit(derivative[mode])(normal(0, 3)))


@pytest.mark.parametrize("name", CARRY)
def test_the_whole_loop_as_one_function_is_right(name, jit):
    loop = lambda x: twice(getattr(Cell(), name))(x)
    step = jit(jax.value_and_grad(torch2jax(loop)))
    for seed in range(3):
        assert_close(step(normal(seed, 3)), in_torch(loop, normal(seed, 3)))


@in_both_routes
@pytest.mark.parametrize("name", HARMLESS)
def test_a_stored_tensor_that_adds_no_term_is_left_alone(name, use_torch_vjp, jit):
    f, twin = torch2jax(closure(name), use_torch_vjp=use_torch_vjp), getattr(Cell(), name)
    step = jit(jax.value_and_grad(twice(f)))
    for seed in range(3):
        assert_close(step(normal(seed, 3)), in_torch(twice(twin), normal(seed, 3)))


@in_both_routes
@pytest.mark.parametrize("name", CARRY)
def test_what_an_earlier_derivative_has_stored_is_a_constant(name, use_torch_vjp, jit):
    f, twin = torch2jax(closure(name), use_torch_vjp=use_torch_vjp), getattr(Cell(), name)
    step = jit(jax.value_and_grad(lambda x: jnp.sum(f(x))))
    for seed in range(3):
        assert_close(step(normal(seed, 3)), in_torch(lambda x: twin(x).sum(), normal(seed, 3)))
