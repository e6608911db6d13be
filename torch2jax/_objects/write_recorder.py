"""Sees what one thread writes during a run, so that those writes, and no others, can be taken back.

A difference between two snapshots would not say who made it: another thread, another process or a
signal handler may have. So a dispatch mode sees the operators of this thread alone, and while a
recorder runs, the setters of `nn.Module` tell it of this thread's assignments.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from torch2jax._objects import kinds, write_log
from torch2jax._objects.write_log import Write, WriteLog, tensors_of
from torch2jax._torch import patches, signals, thread_state, torch_private
from torch2jax._torch.dataflow import Dataflow, OperatorCall, storage_key
from torch2jax._torch.tensors import has_memory, tensors_in, unwrap

T = TypeVar("T")
Module = torch.nn.Module
Owner = tuple[Module, str]  # A module, and its name for a tensor.


class WriteRecorder:
    """Watches one run, which may call the function once for each row."""

    def __init__(
        self, modules: Sequence[Module], tensors: Sequence[torch.Tensor], follows_others: bool
    ) -> None:
        """`modules` and `tensors` are those that the function is known to reach.

        Without `follows_others`, all other modules are taken for twins, which tidy up themselves.
        """
        self.log, self.flow = WriteLog(), Dataflow(self._before_write)
        self._modules, self._follows_others = modules, follows_others
        self._module_ids = set(map(id, modules))
        self._tensors = tensors
        self._owners = {
            storage_key(tensor): (module, name)
            for module in modules
            for name, tensor in tensors_of(module).items()
        }
        self._called: list[Module] = []  # Outermost first.
        self._met: dict[int, Module] = {}  # Holding them keeps their ids from being used again.
        # The writes that each module got outside any call, by the module's id.
        self._by_methods: dict[int, list[Write]] = {}
        self._undo: thread_state.Undo = []

    def run(self, inputs: Iterable[torch.Tensor], action: Callable[[], T]) -> T:
        return thread_state.protected((), self._run, inputs, action)

    def _run(
        self, inputs: Iterable[torch.Tensor], action: Callable[[], T], undo: thread_state.Undo
    ) -> T:
        self._undo = undo
        for module in self._modules:
            self._meet(module)
        for tensor in self._tensors:  # A hook may have saved one under a vmap that has ended.
            self.flow.meet(unwrap(tensor))
        self.flow.mark_inputs(map(unwrap, inputs))
        undo.append(self._seal)
        _PATCH.hold(undo)
        undo.append(vars(_thread).clear)
        _thread.recorder = self
        undo.append(self.flow.stop)
        self.flow.start()
        return action()

    def stop(self) -> None:
        """Leave the rest of the run unwatched: torch's compiler would trace the recorder."""
        for step in reversed(self._undo[1:]):
            step()

    def is_from_inputs(self, tensor: torch.Tensor) -> bool:
        return self.flow.is_from_inputs(unwrap(tensor))

    # What the setters and the operators report.

    def _is_followed(self, module: Module) -> bool:
        return self._follows_others or id(module) in self._module_ids

    def call(self, module: Module, /, *args: object, **kwargs: object) -> object:
        run = functools.partial(torch_private.call_uncompiled, module, *args, **kwargs)
        if not self._is_followed(module):
            return run()
        self._meet(module)
        if not self._called:
            self._find_new_data(in_call=False)
        self._called.append(module)
        try:
            if not any(map(torch.nn.parameter.is_lazy, tensors_of(module).values())):
                return run()
            # A lazy layer takes its shape in a hook, and cannot do so twice. This hook comes next.
            count = len(self.log.writes)
            with module.register_forward_pre_hook(lambda *_: self._keep_set_up_since(count)):
                return run()
        finally:
            if len(self._called) == 1:
                self._find_new_data(in_call=True)
            self._called.pop()

    def _keep_set_up_since(self, count: int) -> None:
        for place in list(self.log.writes)[count:]:
            del self.log.writes[place]

    def _meet(self, module: Module) -> None:
        """No setter tells of an entry appended to a list, or of an assignment to `.data`."""
        if id(module) in self._met:
            return
        self._met[id(module)] = module
        for tensor in tensors_of(module).values():
            if storage_key(tensor := unwrap(tensor)) not in self.flow.made:
                self.flow.meet(tensor)
        for name, value in list(kinds.attributes(module).items()):
            if type(value) is list:
                appended = write_log.Appended(module, name, self.is_from_inputs)
                self.log.writes[id(module), name, id(value)] = appended

    def before_assignment(self, module: Module, name: str) -> None:
        place = id(module), name
        if place in self.log.writes or not self._is_followed(module):
            return
        is_called = self._is_called(module)
        if is_called or id(module) in self._module_ids:  # Any other is still being built.
            self._meet(module)
            self._add(place, write_log.Assignment(module, name), is_called)

    def after_new_hook(self, module: Module, handle: Any) -> None:
        if self._is_followed(module) and self._is_called(module):
            self._add((id(module), handle.id), write_log.NewHook(handle), True)

    def _is_called(self, module: Module) -> bool:
        """Whether it is being called, or is a part of a module that is."""
        if any(each is module for each in self._called):
            return True
        return any(part is module for each in self._called for part in each.modules())

    def _add(self, place: Hashable, write: Write, is_in_call: bool) -> None:
        if signals.in_handler():  # A handler runs on this thread, but is no part of the function.
            return
        self.log.writes[place] = write
        write.is_own_state = is_in_call
        if write.module is not None and not is_in_call:
            self._by_methods.setdefault(id(write.module), []).append(write)

    def _before_write(self, tensor: torch.Tensor, call: OperatorCall) -> None:
        key = storage_key(tensor)
        has_strides = tensor.layout == torch.strided and not tensor.is_nested
        view = (tensor.storage_offset(), tensor.shape, tensor.stride()) if has_strides else None
        place = key, view, call[1:]
        if place in self.log.writes:
            self.log.writes[place].is_from_inputs |= call.is_from_inputs
            return
        if key in self.flow.made:
            # Most are temporaries. But a module that the run has built must not keep statistics.
            owner = _owner_among(self._called[-1:], key)
            if owner is None or not (call.is_from_inputs or call.updates):
                return
        else:
            owner = self._called_owner(key)
        is_in_call = owner is not None
        owner = owner or self._owner_of_buffer(key)
        if not (self._follows_others or owner or call.is_from_inputs):
            return
        # Weights that are loaded on first use stay, and may be too large to copy.
        if not (is_in_call or call.is_from_inputs or call.updates or self.flow.has_read_values):
            return
        write: Write
        if call.reshapes:
            write = write_log.NewData(tensor, tensor.detach())
        else:
            write = write_log.InPlace(tensor)
        write.module, write.name = owner or (None, "")
        write.is_from_inputs = call.is_from_inputs
        self._add(place, write, is_in_call)

    def _called_owner(self, key: int) -> Owner | None:
        parts = (part for module in reversed(self._called) for part in module.modules())
        return _owner_among(parts, key)

    def _owner_of_buffer(self, key: int) -> Owner | None:
        """Outside its call, what writes to a module's parameter is an optimizer."""
        owner = self._owners.get(key)
        is_parameter = owner and isinstance(tensors_of(owner[0]).get(owner[1]), torch.nn.Parameter)
        return None if is_parameter else owner

    def _seal(self) -> None:
        self._find_new_data(in_call=False)
        self.log.seal()
        with torch_private.plain_tensors():
            for tensor, _, gradient in self.flow.older.values():
                new = tensor.grad if tensor.is_leaf else None
                if new is not None and new is not gradient and storage_key(new) in self.flow.made:
                    self.log.writes[id(tensor), "grad"] = write_log.NewGradient(tensor, gradient)
        for write in self.log.writes.values():
            if isinstance(write, write_log.Assignment):
                write.is_from_inputs = any(map(self.is_from_inputs, tensors_in(write.values()[1])))
        # A method that gives its module a value from the inputs, as a metric's `update` does,
        # counts as a call of that module.
        given = {id(w.module) for w in self.log.writes.values() if _is_by_method_from_inputs(w)}
        for identity in given:
            for write in self._by_methods.get(identity, ()):
                write.is_own_state = True

    def _find_new_data(self, in_call: bool) -> None:
        """An older tensor that is now on memory which this run has made got it from this run."""
        for tensor, alias, _ in list(self.flow.older.values()):
            key, place = storage_key(tensor), (id(tensor), "data")
            if key not in self.flow.made or place in self.log.writes or not has_memory(tensor):
                continue
            owner = self._called_owner(key) if in_call else None
            write = write_log.NewData(tensor, alias)
            write.module, write.name = owner or self._owner_of_buffer(write.key) or (None, "")
            write.is_from_inputs = self.flow.is_from_inputs(tensor)
            self._add(place, write, owner is not None)


def _is_by_method_from_inputs(write: Write) -> bool:
    return write.module is not None and write.is_from_inputs and not write.is_own_state


def _owner_among(modules: Iterable[Module], key: int) -> Owner | None:
    for module in modules:
        for name, tensor in tensors_of(module).items():
            if storage_key(unwrap(tensor)) == key:
                return module, name
    return None


class _Thread(threading.local):
    recorder: WriteRecorder | None = None


_thread = _Thread()


class _OnCall:
    """`Module.__call__` prefers this attribute, which is None until `module.compile()` sets it.

    To other threads it stays None. Torch's global forward hooks would reach those too, and would
    make every compiled module warn.
    """

    def __get__(self, module: Module | None, kind: object = None) -> Callable[..., object] | None:
        recorder = _thread.recorder
        if recorder is None or module is None:
            return None
        return functools.partial(recorder.call, module)


def _on_setter(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def assign(module: Module, /, name: str, *args: object, **kwargs: object) -> object:
        if _thread.recorder is not None:
            _thread.recorder.before_assignment(module, name)
        return original(module, name, *args, **kwargs)

    return assign


def _on_new_hook(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def register(module: Module, /, *args: object, **kwargs: object) -> object:
        handle = original(module, *args, **kwargs)
        if _thread.recorder is not None:
            _thread.recorder.after_new_hook(module, handle)
        return handle

    return register


_SETTERS = "__setattr__", "__delattr__", "register_buffer", "register_parameter", "add_module"
_HOOKS = "forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"
_PATCH = patches.Patch(
    patches.Change(
        lambda: False,
        lambda is_on: setattr(Module, torch_private.COMPILED_CALL, _OnCall() if is_on else None),
        lambda _: True,
    ),
    *(patches.attribute(Module, name, _on_setter) for name in _SETTERS),
    *(patches.attribute(Module, f"register_{name}", _on_new_hook) for name in _HOOKS),
)
