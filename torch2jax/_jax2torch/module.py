"""`JaxModule`: a JAX model whose weights torch owns."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from torch2jax import _dtypes
from torch2jax._jax import convert
from torch2jax._jax2torch import trees
from torch2jax._jax2torch.function import jax2torch, jax_dtype, name_of


class JaxModule(nn.Module):
    """An `nn.Module` whose forward is `apply(params, *args, **kwargs)`, through `jax2torch`.

    Each array in `params` is copied, and named by its path, as in `layers.0.kernel`. Those of
    floats or complex numbers become parameters, and the others buffers. Any other leaf is static.
    A dot in a key becomes `_`, and a name that is taken, such as `training`, gets `_` appended.

    Args:
        apply: A function that `jax.jit` can trace. The module can be pickled if this can.
        params: Any pytree, such as Flax's variables or an Equinox model.

    Example:
        ```python
        import jax.numpy as jnp, torch
        from torch2jax import JaxModule

        layer = JaxModule(lambda params, x: x @ params["w"], {"w": jnp.zeros(3)})
        layer(torch.ones(3)).backward()
        torch.optim.SGD(layer.parameters(), lr=1).step()
        assert layer.to_jax()["w"].tolist() == [-1, -1, -1]
        ```
    """

    def __init__(self, apply: Callable[..., Any], params: Any) -> None:
        if not callable(apply):
            raise TypeError(f"JaxModule takes a function first, not {type(apply).__name__}.")
        super().__init__()
        arrays, self._skeleton = trees.split(params, torch.Tensor, np.generic)
        self._apply_in_jax = apply
        self._names: list[str] = []
        self._function = self._wrap()
        owners: dict[tuple[Any, ...], tuple[nn.Module, str]] = {(): (self, "")}
        for path, array in zip(self._skeleton.array_paths(), arrays, strict=True):
            owner, prefix = _owner_at(path[:-1], owners)
            name = _free_name(owner, path[-1:])
            self._names.append(prefix + name)
            _register(owner, name, array)

    def _wrap(self) -> Callable[..., Any]:
        apply, skeleton, names = self._apply_in_jax, self._skeleton, self._names

        def forward(weights: dict[str, jax.Array], /, *args: Any, **kwargs: Any) -> Any:
            return apply(skeleton.fill(weights[name] for name in names), *args, **kwargs)

        forward.__name__ = name_of(apply)
        return jax2torch(forward)

    def _weights(self) -> dict[str, torch.Tensor]:
        """Read on each call, since `torch.func.functional_call` and `.to()` may replace them."""
        return {name: operator.attrgetter(name)(self) for name in self._names}

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._weights(), *args, **kwargs)

    def to_jax(self) -> Any:
        """A pytree like `params`, with copies of the values that the module has now."""
        weights = self._weights()
        for name, tensor in weights.items():
            jax_dtype(tensor.dtype, jax.enable_x64.value, f"JaxModule.to_jax: {name}")
        return self._skeleton.fill(map(convert.t2j, weights.values()))

    def extra_repr(self) -> str:
        return name_of(self._apply_in_jax)

    def __getstate__(self) -> dict[str, Any]:
        """Of our classes, a pickle names only this one."""
        return super().__getstate__() | {"_function": None, "_skeleton": tuple(self._skeleton)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._skeleton = trees.Skeleton(*self._skeleton)
        self._function = self._wrap()


def _owner_at(
    path: tuple[Any, ...], owners: dict[tuple[Any, ...], tuple[nn.Module, str]]
) -> tuple[nn.Module, str]:
    """The submodule that stands for a node of the pytree, and the prefix of the names in it."""
    if path not in owners:
        parent, prefix = _owner_at(path[:-1], owners)
        name, child = _free_name(parent, path[-1:]), nn.Module()
        parent.add_module(name, child)
        owners[path] = child, f"{prefix}{name}."
    return owners[path]


def _free_name(owner: nn.Module, keys: Sequence[Any]) -> str:
    """`keys` has one key, or none if `params` is itself an array."""
    name = jax.tree_util.keystr(tuple(keys), simple=True).replace(".", "_") if keys else "weight"
    while not name or hasattr(owner, name):
        name += "_"
    return name


def _register(owner: nn.Module, name: str, array: Any) -> None:
    if isinstance(array, torch.Tensor):
        tensor = array.detach().clone()
    else:
        tensor = convert.j2t(jnp.asarray(array))
    if _dtypes.is_inexact(tensor.dtype):
        owner.register_parameter(name, nn.Parameter(tensor))
    else:
        owner.register_buffer(name, tensor)
