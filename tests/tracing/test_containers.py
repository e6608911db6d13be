"""Containers that are registered with `register_container` or with torch."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import pytest
import torch
from support import assert_close, normal
from torch.utils import _pytree as torch_pytree

from torch2jax import register_container, torch2jax, tree_j2t, tree_t2j


class Slot:
    def __init__(self, size):
        self.data, self.dtype = torch.zeros(size), torch.float32


@register_container
class Memory:
    """Like a cache: it is written in place, and holds a counter, a dtype and other objects."""

    def __init__(self, size):
        self.size, self.count, self.slots = size, 0, {"only": (Slot(size),)}
        self.alias, self.owner = self.slots["only"][0], self

    def push(self, value):
        self.slots["only"][0].data[self.count % self.size] = value.to(self.alias.dtype)
        self.count += 1
        return self.owner.alias.data.sum(), self


def test_the_function_changes_a_copy(jit):
    push, fresh = jit(torch2jax(Memory.push)), tree_t2j(Memory(2))
    memory, totals = fresh, []
    for value in (1.0, 2.0, 4.0):
        total, memory = push(memory, jnp.array(value))
        totals.append(total)
    assert totals == [1, 3, 6] and type(memory) is Memory and memory.count == 3
    assert fresh.count == 0 and not fresh.alias.data.any()
    assert tree_j2t(memory).push(torch.tensor(8.0))[0] == 12


def test_a_container_of_tensors_stays_unchanged():
    memory = Memory(2)
    assert torch2jax(Memory.push)(memory, jnp.array(1.0))[0] == 1
    assert memory.count == 0 and not memory.alias.data.any()


@pytest.mark.filterwarnings("ignore:.*loops over its rows")
def test_a_container_with_a_counter_is_a_carry():
    push = torch2jax(Memory.push)

    def totals(values):
        memory = push(Memory(2), values[0])[1]
        return jax.lax.scan(lambda memory, v: push(memory, v)[::-1], memory, values[1:])[1]

    x = normal(0, 5)
    assert_close(jax.jit(totals)(x), x[1:] + x[:-1])
    assert_close(jax.jacrev(totals)(x), jax.jacrev(lambda x: x[1:] + x[:-1])(x))
    assert_close(jax.vmap(totals)(jnp.stack([x, -x]))[1], -x[1:] - x[:-1])


@pytest.mark.parametrize("filler", [0, None, True, "name", (1, 2)])
def test_jax_may_fill_a_container_with_anything(filler):
    memory = tree_t2j(Memory(2))
    filled = jax.tree.map(lambda _: filler, memory)
    assert jax.tree.structure(memory).flatten_up_to(filled) == [filler]


def test_a_subclass_that_is_defined_later_is_a_container(jit):
    class Larger(Memory):
        pass

    assert type(jit(torch2jax(lambda x: Larger(3).push(x)))(jnp.ones(()))[1]) is Larger


def test_paths_name_the_attributes():
    memory = Memory(2)
    memory.alias.data = jnp.zeros(2, "int4")
    with pytest.raises(TypeError, match=r"argument m\.alias\.data"):
        torch2jax(lambda m: m)(memory)


def test_a_class_in_torchs_registry_crosses_both_ways(jit):
    class Pair:
        def __init__(self, first, second, label):
            self.first, self.second, self.label = first, second, label

    torch_pytree.register_pytree_node(
        Pair,
        lambda pair: ([pair.first, pair.second], [pair.label]),
        lambda children, context: Pair(*children, *context),
    )
    swap = torch2jax(lambda pair: Pair(pair.second, 2 * pair.first, pair.label + "!"))
    x = normal(0, 2)
    out = jit(jax.vmap(swap))(Pair(x, -x, "a"))
    assert type(out) is Pair and out.label == "a!"
    assert_close([out.first, out.second], [-x, 2 * x])
    assert jit(jax.grad(lambda pair: swap(pair).second))(Pair(x[0], x[1], "a")).first == 2


def test_a_registered_dataclass_keeps_its_class(jit):
    @register_container
    @dataclasses.dataclass(frozen=True, slots=True)
    class Batch:
        x: jax.Array
        name: str

    out = jit(jax.vmap(torch2jax(lambda b: Batch(b.x + 1, b.name))))(Batch(jnp.ones(2), "a"))
    assert type(out) is Batch and out.name == "a" and out.x.tolist() == [2, 2]


def test_torchs_registry_does_not_change_pythons_own_types():
    assert torch2jax(lambda x: collections.deque([x]))(jnp.ones(())) == [1]
    assert jax.tree.structure(collections.deque([1, 2])).num_leaves == 1


def test_an_unknown_class_names_the_way_to_register_it():
    with pytest.raises(RuntimeError, match=r"output is of type Slot.*register_container"):
        torch2jax(lambda x: Slot(1))(jnp.ones(1))


@pytest.mark.parametrize("bad", [Slot(1), torch.Generator, object, dict])
def test_only_a_python_class_can_be_registered(bad):
    with pytest.raises(TypeError, match=r"takes a class|cannot be rebuilt"):
        register_container(bad)
