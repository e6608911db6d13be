"""The subject: the entry's module, called from JAX in one of the three ways."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from torch2jax import torch2jax, tree_t2j, wrap_module
from zoo import arrays, generators
from zoo.entry import Way


class Bridged:
    def __init__(self, entry, way, training, with_key):
        self.entry, self.with_key = entry, with_key
        self.net = net = entry.new_module(training)
        self._first_contents = arrays.contents(net)
        examples = entry.batch(-1).args if entry.with_examples else ()
        if way is Way.WRAP_MODULE:
            wrapped = wrap_module(net, *examples, **entry.module_options)
            self._apply, self.params, self.state = wrapped
        else:
            closure = lambda *args, **kwargs: net(*args, **kwargs)
            options = {}
            if entry.declared_stateful:
                result = entry.new_module(training)(*entry.batch(-1).args)
                options = {"stateful": True, "output_shapes": result}
            function = torch2jax(net if way is Way.FROZEN else closure, *examples, **options)
            self._apply = lambda params, state, *args, **kwargs: (function(*args, **kwargs), {})
            self.params, self.state = {}, {}

    def value(self, index):
        return self._value(self._forward, index)

    def newly_traced_value(self, index):
        return self._value(jax.jit(lambda *args: self._forward(*args)), index)

    def gradient(self, index):
        results, state, self._gradients, of_inputs = self._compiled_gradient(
            self.params, self.state, self._batch(index), self._key(index)
        )
        return self._finish(state, result=results, gradient=of_inputs | self._gradients)

    def step(self, rate):
        # In NumPy, since JAX would compile a subtraction for each shape.
        self.params = {
            name: np.asarray(weight) - rate * np.asarray(self._gradients[name])
            for name, weight in self.params.items()
        }

    def rows(self, indices):
        batch = jax.tree.map(lambda *rows: np.stack(rows), *map(self._batch, indices))
        keys = jnp.stack([self._key(index) for index in indices]) if self.with_key else None
        results, _ = self._compiled_rows(self.params, self.state, batch, keys)
        return arrays.observation(result=results)

    def changed_names(self):
        """What differs in the user's module from how it was before wrapping."""
        before, now = self._first_contents, arrays.contents(self.net)
        return sorted(name for name in before | now if before.get(name) != now.get(name))

    def _forward(self, params, state, batch, key):
        def call(*args, **kwargs):
            nonlocal state
            kwargs |= self.entry.static | ({} if key is None else {"rng": key})
            output, state = self._apply(params, state, *args, **kwargs)
            return output

        output = self.entry.program(call, self.net, *batch.args, **batch.kwargs)
        return arrays.results_of(self.entry, output), state

    def _value(self, forward, index):
        results, state = forward(self.params, self.state, self._batch(index), self._key(index))
        return self._finish(state, result=results)

    @functools.cached_property
    def _compiled_rows(self):
        return jax.jit(jax.vmap(self._forward, (None, None, 0, 0)))

    @functools.cached_property
    def _compiled_gradient(self):
        return jax.jit(self._gradient)

    def _gradient(self, params, state, batch, key):
        leaves, structure = jax.tree.flatten(batch)
        floats = {} if self.entry.constant_inputs else arrays.floats(dict(enumerate(leaves)))

        def rebuild(floats):
            return structure.unflatten([floats.get(i, leaf) for i, leaf in enumerate(leaves)])

        def loss(params, floats):
            results, new_state = self._forward(params, state, rebuild(floats), key)
            terms = (y * arrays.loss_weights(y.shape) for y in arrays.floats(results).values())
            return sum((term.sum() for term in terms), 0.0), (results, new_state)

        (of_params, of_floats), (results, state) = jax.grad(loss, (0, 1), True)(params, floats)
        of_inputs = arrays.floats(arrays.by_path(rebuild(of_floats))) if floats else {}
        return results, state, of_params, of_inputs

    def _batch(self, index):
        return tree_t2j(self.entry.batch(index))

    def _key(self, index):
        return generators.key(index) if self.with_key else None

    def _finish(self, state, **groups):
        # A trainable parameter that is named in `mutable=` comes back in the state.
        self.params = {name: state.get(name, weight) for name, weight in self.params.items()}
        self.state = {name: state[name] for name in self.state}
        jax.block_until_ready((state, groups))  # A closure updates the module's own buffers.
        return arrays.observation(**groups, state=arrays.buffers(self.net) | dict(state))
