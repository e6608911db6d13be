"""What the two ways to wrap a module share: a call runs a twin, and may lose no state."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import jax
import torch

from torch2jax._calling import trees
from torch2jax._calling.target import Args, Arguments, Kwargs, NeedsTrial, Target
from torch2jax._errors import BridgeError, TryAgain
from torch2jax._modules.constants import is_worth_sharing
from torch2jax._modules.earlier_calls import EarlierCalls
from torch2jax._modules.lost_state import Trial, is_idle
from torch2jax._modules.tensor_attributes import TensorAttributes
from torch2jax._modules.twins import Blueprint, Edit, Twin
from torch2jax._modules.weights import Weight, refuse_shared_write
from torch2jax._objects import structure
from torch2jax._programs.program import Run, Tensors
from torch2jax._programs.records import FunctionTraits
from torch2jax._torch import torch_private
from torch2jax._torch.patches import without_attention_fast_path

Method = str | Callable[..., object] | None

# A module has several when calls in one trace saw it differ, as with and without its adapters.
_MOST_BLUEPRINTS = 8


def bound(module: torch.nn.Module, method: Method) -> Callable[..., object]:
    if method is None:
        return module
    if isinstance(method, str):
        return operator.attrgetter(method)(module)
    return functools.partial(method, module)


class ModuleTarget(Target):
    is_module = True
    source: torch.nn.Module
    weights: Sequence[Weight] = ()

    def __init__(self, module: torch.nn.Module, method: Method) -> None:
        self.source, self.method = module, method
        suffix = method if isinstance(method, str) else getattr(method, "__name__", "")
        self.name = f"{type(module).__name__}.{suffix}".rstrip(".")
        # Whether `method` takes the module alone, as `lambda net: net.encoder` does.
        parameters = inspect.signature(method).parameters if inspect.isfunction(method) else {}
        kinds = [parameter.kind for parameter in parameters.values()]
        self.picks_method = len(kinds) == 1 and kinds[0] != inspect.Parameter.VAR_POSITIONAL
        self._forget_calls()

    def _forget_calls(self) -> None:
        self._blueprints: dict[int, Blueprint] = {}
        self._changed_objects: set[int] = set()  # Shared ones, of which each twin now gets a copy.
        self._harmless: set[tuple[object, str]] = set()  # For each variant, its records and caches.
        # What calls have read, and assigned the value that it had, as in `self.hits += 0`.
        self._idle: set[tuple[object, str]] = set()
        self._earlier = EarlierCalls()

    @property
    def roots(self) -> list[Any]:
        return [self.source, self.method]

    @property
    def code(self) -> Callable[..., object]:
        return bound(self.source, self.method or "forward")

    def unchanging_tensors(self) -> set[int]:
        blueprint = self._blueprint(*self.roots)
        constants = blueprint.constants
        return set(map(id, (*blueprint.placeholders, *constants.originals, *constants.dense)))

    def _blueprint(self, module: torch.nn.Module, method: Method) -> Blueprint:
        found = self._blueprints.get(id(module))
        if found is None or found.ownership.method is not method or not found.is_current():
            own = self.original()[0]
            with torch_private.outside_transforms():
                found = Blueprint(
                    module,
                    method,
                    self.weights,
                    self._changed_objects,
                    self._leads_to_original,
                    own,
                )
            self._blueprints = dict([*self._blueprints.items()][1 - _MOST_BLUEPRINTS :])
            self._blueprints[id(module)] = found
        return found

    def __call__(
        self,
        roots: Args,
        weights: Tensors,
        args: Args,
        kwargs: Kwargs,
        run: Run,
        traits: FunctionTraits,
    ) -> tuple[object, Mapping[int, object]]:
        blueprint, attempt = self._blueprint(*roots), run.attempt  # type: ignore[arg-type]
        if blueprint.has_backward_hooks and run.vmapped and run.held is not None:
            # Under `torch.vmap` no tensor seems to require grad, so torch would not set them up.
            raise BridgeError("has a backward hook, which torch.vmap would skip")
        constants = blueprint.constants
        lent: list[torch.Tensor] = []
        writable: list[int] = []
        if constants.originals:
            lent, writable = constants.for_call(attempt, traits.written_constants)
        tensors = [*self._as_the_module_holds(weights), *lent]
        saved = blueprint.watched_arrays.save(attempt.plan.first_run) if blueprint.arrays else None
        storages = lent and constants.storages(lent)
        attributes = TensorAttributes(tensors)
        hooks = _hook_tables(self.original()[0]) if attempt.plan.first_run else ()
        twin = blueprint.take(tensors, run.held)
        try:
            result = self._invoke(blueprint, twin, args, kwargs)
        finally:
            edits = twin.changes(tensors)
            shared = []
            if edits:
                shared = [e.change for e in edits if id(e.change.node.value) not in twin.own]
                structure.undo(shared)
            written = saved.restore() if saved else set()
            on_tensors = attributes.restore(blueprint.tensor_names)
            if edits:
                on_tensors |= {e.name for e in edits if id(e.change.node.value) in twin.on_tensors}
            if attempt.plan.seeks_writes:
                attempt.observed.written_constants |= {*constants.were_written(lent, writable)}
                attempt.observed.find_written_constants = functools.partial(
                    constants.were_written, lent, writable
                )
            blueprint.release(twin)
        if shared and (
            news := {id(change.node.value) for change in shared} - self._changed_objects
        ):
            self._changed_objects |= news
            self._blueprints = {}
            raise TryAgain("changes an object that it shares with the user's module")
        if lent and constants.storages(lent) != storages:  # It assigned `.data`, which is no write.
            constants.forget_aliases()
            writable = list(range(len(lent)))
        if hooks and (edits or writable or self.source is not self.original()[0]):
            _refuse_removed_hook(hooks)
        self._verify(result)
        left, edits = self._new_weights(blueprint, weights, tensors, edits)
        if edits or writable or written or on_tensors:
            copies = {index: lent[index] for index in writable}
            self._refuse_lost_state(blueprint, run, traits, edits, written, on_tensors, copies)
        # Stand-ins for integers are all equal, and may hide what depends on their positions.
        if traits.tried_after != self._earlier.revision and not attempt.plan.finds_shapes:
            self._try_after_earlier_calls(blueprint, run, traits, {edit.name for edit in edits})
        return result, left

    def _invoke(self, blueprint: Blueprint, twin: Twin, args: Args, kwargs: Kwargs) -> object:
        function = twin.module if twin.method is None else bound(twin.module, twin.method)
        if self.picks_method and (args or kwargs):
            function = function()  # type: ignore[assignment]
        if blueprint.has_attention:
            return without_attention_fast_path(lambda: function(*args, **kwargs))
        return function(*args, **kwargs)

    def _refuse_lost_state(
        self,
        blueprint: Blueprint,
        run: Run,
        traits: FunctionTraits,
        edits: Sequence[Edit],
        arrays: set[str],
        on_tensors: set[str],
        writable: Mapping[int, torch.Tensor],
    ) -> None:
        if self._idle and run.attempt.plan.sees_values:
            edits = [
                e for e in edits if not ((blueprint.modes, e.name) in self._idle and is_idle(e))
            ]
        constants, variant = blueprint.constants, blueprint.modes
        left = {edit.name: edit.new for edit in edits}
        for index, tensor in writable.items():
            name = constants.names[index]
            if (variant, name) not in self._harmless and constants.differs(index, tensor):
                left.setdefault(name, tensor)
        names = left.keys() | arrays | on_tensors
        families = {name: name for name in names} | {edit.name: edit.family for edit in edits}
        marks = {name: (variant, family) for name, family in families.items()}
        if self._harmless.issuperset(marks.values()) or not run.attempt.plan.sees_values:
            return
        for name in left.keys() - {edit.name for edit in edits}:  # Those written in place.
            refuse_shared_write(name, dict(zip(constants.names, constants.originals, strict=True)))
        dropped = self._dropped(blueprint, left)
        if names <= dropped and not self._initializes(blueprint, left):
            self._harmless |= {*marks.values()}
            return

        def trial(weights: Tensors, arguments: Arguments) -> None:
            tried = self._trial(blueprint, run, weights, arguments, names, dropped)
            unchanged = {edit.name for edit in edits if is_idle(edit)} - dropped
            state, idle = tried.state(), tried.read_among(unchanged)
            if carried := {*state} - on_tensors:
                raise self._lost(sorted(carried | idle))
            if state:
                raise BridgeError(
                    f"changes {', '.join(state)} when it is called, and a later call would read "
                    "that, but JAX cannot carry an attribute of a tensor, or of an object on one. "
                    "Make it an attribute or a buffer of the module. If only its first call does "
                    "this, call the module once in torch before wrapping it."
                )
            self._idle |= {(variant, name) for name in idle}
            self._harmless |= {marks[name] for name in names - idle}
            if tried.has_settled:
                self._earlier.add(variant, arguments, names - dropped)
                if not self._earlier.unlike(variant, arguments):
                    traits.tried_after = self._earlier.revision

        raise NeedsTrial(trial)

    def _try_after_earlier_calls(
        self, blueprint: Blueprint, run: Run, traits: FunctionTraits, changed: set[str]
    ) -> NoReturn:
        """`changed` has the attributes that this call has assigned."""

        def trial(weights: Tensors, arguments: Arguments) -> None:
            for call in self._earlier.unlike(blueprint.modes, arguments):
                tried = self._trial(blueprint, run, weights, arguments, call.names, ())
                if state := tried.state(after=call.arguments):
                    raise self._lost(state)
            if changed:
                self._earlier.add(blueprint.modes, arguments, changed)
            traits.tried_after = self._earlier.revision

        raise NeedsTrial(trial)

    def _trial(
        self,
        blueprint: Blueprint,
        run: Run,
        weights: Tensors,
        arguments: Arguments,
        suspects: Collection[str],
        dropped: Collection[str],
    ) -> Trial:
        constants = blueprint.constants
        copies = [
            *map(_opened_if_zero, self.weights, weights),
            *(t.detach().clone() for t in constants.fetched(run.attempt.device)),
        ]

        def lend() -> list[object]:
            new = [_writable(tensor) for tensor in copies]
            own = self._as_the_module_holds(new[: len(weights)])
            return [*own, *constants.with_classes(new[len(weights) :])]

        def invoke(twin: Twin, args: Args, kwargs: Kwargs) -> Sequence[object]:
            return jax.tree.leaves(trees.open_results(self._invoke(blueprint, twin, args, kwargs)))

        return Trial(blueprint, lend, invoke, arguments, suspects, dropped)

    # What the two kinds of module do in their own ways.

    def original(self) -> tuple[torch.nn.Module, Method]:
        """The user's own module and method."""
        return self.source, self.method

    def _leads_to_original(self, tensor: torch.Tensor) -> bool:
        """Whether a twin must hold this very tensor, so that a use of it can be refused."""
        return False

    def _as_the_module_holds(self, weights: Tensors) -> Sequence[object]:
        return weights

    def _verify(self, result: object) -> None:
        """Refuse a result that does not come from the call's own weights."""

    def _new_weights(
        self, blueprint: Blueprint, weights: Tensors, tensors: Sequence[object], edits: list[Edit]
    ) -> tuple[Mapping[int, object], list[Edit]]:
        """What the call put in the places of weights, and the other `edits`."""
        return {}, edits

    def _dropped(self, blueprint: Blueprint, left: Mapping[str, object]) -> set[str]:
        """Of the names under which a call has `left` new values, those that need not be kept."""
        return set()

    def _initializes(self, blueprint: Blueprint, left: Mapping[str, object]) -> bool:
        return False

    def _lost(self, names: Collection[str]) -> BridgeError:
        raise NotImplementedError


def _hook_tables(module: torch.nn.Module) -> list[tuple[Any, Any]]:
    """Each of its tables that has a hook, with a copy of it."""
    tables = (vars(p).get(name) for p in module.modules() for name in torch_private.HOOK_TABLES)
    return [(table, table.copy()) for table in tables if table]


def _refuse_removed_hook(tables: Sequence[tuple[Any, Any]]) -> None:
    """A handle removes its hook from the user's module, although the hook has run on a twin.

    A frozen module would then lack what the hook did to it, and a template would keep the hook.
    """
    if shortened := [(table, old) for table, old in tables if old.keys() - table.keys()]:
        for table, old in shortened:
            table.clear()
            table.update(old)
        raise BridgeError(
            "removes one of its hooks when it is called, which JAX cannot carry to the next call. "
            "Call the module once in torch before wrapping it."
        )


def _opened_if_zero(weight: Weight, tensor: torch.Tensor) -> torch.Tensor:
    """A gate that starts at zero would hide the state behind it, until training opens it."""
    return tensor + 1 / 8 if weight.trainable and not tensor.any() else tensor


def _writable(tensor: torch.Tensor) -> torch.Tensor:
    return torch_private.lazy_clone(tensor) if is_worth_sharing(tensor) else tensor.clone()


def by_name_if_bound(module: torch.nn.Module, method: Method) -> Method:
    """A submodule, or a bound method of one, would run on the original's weights."""
    owner = getattr(method, "__self__", method)
    if isinstance(owner, torch.nn.Module):
        for prefix, part in module.named_modules():
            if part is owner:
                name = "" if method is owner else method.__name__  # type: ignore[union-attr]
                return f"{prefix}.{name}".strip(".") or None
    elif method is None or callable(method):
        return method
    elif isinstance(method, str):
        with contextlib.suppress(AttributeError):
            if callable(operator.attrgetter(method)(module)):
                return method
    raise AttributeError(f"{type(module).__name__} has no method {method!r} to wrap.")


def lost_state_error(names: Collection[str], option: str) -> BridgeError:
    """`option` is a sentence that spells out the `mutable=` to pass."""
    return BridgeError(
        f"changes {', '.join(names)} when it is called, and a later call would read that, but JAX "
        f"carries only params and state from one call to the next. {option} If only its first call "
        "does this, to initialize itself, call the module once in torch before wrapping it."
    )
