"""Calls a function twice on equal inputs, to find whether it keeps state in what it captures.

A module's updates of itself are taken back after each run, and are allowed. Any other state that a
later call reads is an error. Other threads may be at work on the same objects meanwhile, so a
change counts only with a reason to think it the function's: this thread's operators made it, or the
code assigns that name, or results differ and nothing changes while the function is not running.
"""

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from torch2jax._errors import BridgeError, ImpureFunction
from torch2jax._objects import structure, write_log
from torch2jax._objects.captured_use import Captured, CapturedUse, WatchedRun
from torch2jax._objects.snapshot import Difference, Snapshot
from torch2jax._objects.structure import Structure
from torch2jax._torch import randomness, signals
from torch2jax._torch.dataflow import storage_key
from torch2jax._torch.tensors import are_far_apart, differs, has_memory

Tensors = Sequence[torch.Tensor]

# How long to wait for another thread to show that a change was its own, beyond the runs' own time.
_PAUSE_SECONDS = 0.2


class _Outcome(NamedTuple):
    watched: WatchedRun
    leaves: Sequence[object]
    draws: int  # How many it made.
    # As the run left them, before anything was taken back:
    updated_from_inputs: Tensors
    updated: Tensors
    changed_values: Sequence[object]


class Examination:
    drew = False  # Whether its last run drew. One that builds a model draws only in its first.

    def __init__(
        self,
        captured: Captured,
        call: Callable[[Tensors], Sequence[object]],
        tensors: Tensors,
        weight_count: int,
        own_values: Structure | None = None,
    ) -> None:
        """`call` starts from one key each time, and gives copies of the leaves of its result.

        `own_values` records those `captured.values` that are the bridge's own copies.
        """
        self._captured, self._call, self._own_values = captured, call, own_values
        # A run may write to its arguments or keep them, so each later one gets new ones.
        self._first: Tensors | None = tensors
        self._weights = tensors[:weight_count]
        self._arguments = list(map(_new_leaf, tensors[weight_count:]))
        self._snapshot = Snapshot(captured.roots, captured.values)
        self._unsettled: list[WatchedRun] = []
        self._runs = 0
        self._earlier: list[str] = []  # What the first run changed, and its code reads.
        self._set_up: list[object] = []  # What that run stored before it could see its inputs.
        self.changed_values: set[tuple[int, str]] = set()  # The entries of `own_values`.

    def run_once(self) -> None:
        try:
            self._run()
        finally:
            self._take_back()

    def run(self) -> CapturedUse:
        try:
            return self._examine()
        finally:
            self._take_back()

    def _run(self, arguments: Tensors = ()) -> _Outcome:
        arguments = arguments or self._arguments
        tensors = self._first or [*self._weights, *map(_new_leaf, arguments)]
        self._first, self._runs = None, self._runs + 1
        self._unsettled.append(watched := WatchedRun(self._captured, self._snapshot))
        if self._runs == 1:
            watched.flow.before_export = self._note_set_up
        before = randomness.current().count
        try:
            leaves = watched.run(tensors, lambda: self._call(tensors))
        except Exception as error:
            if self._runs == 1 or isinstance(error, BridgeError) or signals.interruption(error):
                raise
            self._take_back()
            own = [d.path for d in self._snapshot.differences() if d.is_read]
            self._refuse(own or self._earlier, f"a later, equal call raised {error!r}")
        finally:
            # `flow` is in a cycle. Through `self`, the function would seem to keep its weights.
            watched.flow.before_export = None
        draws = randomness.current().count - before
        self.drew = draws > 0
        updated = watched.updated_tensors(True), watched.updated_tensors(False)
        return _Outcome(watched, leaves, draws, *updated, watched.log.changed_values())

    def _note_set_up(self) -> None:
        if "tolist" not in self._snapshot.reach.named:  # No operator shows that one.
            changes = self._snapshot.structure.changes()
            self._set_up = [part for change in changes for part in change.new]

    def _take_back(self) -> None:
        while self._unsettled:
            watched = self._unsettled.pop()
            watched.log.take_back(also=lambda _: self._runs > 1)  # By then no write is set-up.
            restored = [w.key for w in watched.log.writes.values() if w.is_taken_back]
            watched.flow.note_leftovers(restored)
        if self._own_values:
            changes = self._own_values.changes()
            self.changed_values |= {(id(change.node.value), change.name) for change in changes}
            structure.undo(changes)

    def _differences(self) -> list[Difference]:
        """Those since this was last asked."""
        found = self._snapshot.differences()
        if found:
            self._snapshot = Snapshot(self._captured.roots, self._captured.values)
        return found

    def _examine(self) -> CapturedUse:
        first = self._run()
        self._take_back()
        self._refuse_tensors(first.watched.flow.leftovers_read, "reads what an earlier trace left")
        self._refuse_tensors(first.updated_from_inputs, "it writes there, after reading it")
        use, first_differences = first.watched.use(), self._differences()
        own = [d for d in first_differences if d.is_written and d.is_read]
        self._earlier = [d.path for d in own]
        may_draw = self._snapshot.names_entropy() or randomness.current().alias_may_have_drawn()
        has_written = first.watched.log.writes or first_differences or self.changed_values
        if self._captured.module is not None and not (may_draw or has_written):
            return dataclasses.replace(use, is_examined=True)

        second = self._run()
        self._take_back()
        has_set_up = first.watched.log.settle(second.watched.log)
        if has_set_up:  # That run lacked what has now been put back.
            second = self._run()
            self._take_back()
        has_set_up |= first.draws != second.draws
        self._refuse_tensors(second.watched.flow.leftovers_read, "the next call reads that")
        self._refuse_tensors(second.updated, "each call changes it in place")
        later = second.watched.use()
        use = dataclasses.replace(later, changed=use.changed | later.changed, is_examined=True)
        again = [d for d in self._differences() if d.is_written and d.is_read]
        late = [d for d in own if not any(d.new is value for value in self._set_up)]
        set_from_inputs = _set_from_inputs(first.watched, second.watched, late)
        self._refuse_advancing(set_from_inputs, again, may_draw)
        if _differ(first.leaves, second.leaves):
            if own and not (has_set_up or may_draw):
                self._refuse(self._earlier, "a second, equal call gave another result")
            use = dataclasses.replace(use, is_repeatable=self._is_repeatable(may_draw))
        gathered = [d for d in again if d.old is d.new]  # The collections that go on growing.
        if _exports_floats(first.watched) or first.watched.flow.integers_read:
            gathered += late
        if gathered and use.is_repeatable:
            self._refuse_history([d.path for d in gathered], second)
        if second.changed_values or self.changed_values:
            return self._with_module_state(use)
        return use

    def _refuse_advancing(
        self, set_from_inputs: Sequence[Difference], again: Sequence[Difference], may_draw: bool
    ) -> None:
        if kept := [each.path for each in set_from_inputs if self._snapshot.still_holds(each.new)]:
            remedy = "If it does not depend on them, call the function once in torch beforehand"
            self._refuse(kept, f"only the first call sets it, maybe from its inputs. {remedy}")
        advancing = [
            each.path
            for each in again
            if each.is_counted or write_log.is_another(each.old, each.new)
            if not (may_draw and isinstance(each.new, float))  # It may be a time.
        ]
        if advancing:
            self._refuse(advancing, "a second, equal call changed it again")

    def _refuse_history(self, paths: Sequence[str], earlier: _Outcome) -> None:
        """Equal calls do not move the mean or the maximum of what a function has gathered."""
        reads = earlier.watched.use()
        version = reads.version()
        # One lowers a probability and one raises it, but neither makes it invalid.
        for change in (lambda x: x / 2, lambda x: x.abs().sqrt()):
            with signals.suppress_errors():  # The function need not accept such values.
                self._run([change(x) if _is_dense_float(x) else x for x in self._arguments])
            self._take_back()
        later = self._run()
        self._take_back()
        if _differ(earlier.leaves, later.leaves) and reads.version() == version:
            self._refuse(paths, "its result depends on the inputs of earlier calls")

    def _is_repeatable(self, may_draw: bool) -> bool:
        """Two more runs, after any set-up. It raises if nothing innocent makes them differ."""
        roots, values, _, _ = self._captured
        snapshot, start = Snapshot(roots, values, with_arrays=True), time.monotonic()
        third = self._run()
        self._take_back()
        reads = third.watched.use()
        version = reads.version()
        fourth = self._run()
        self._take_back()
        if not _differ(third.leaves, fourth.leaves):
            return True
        changed = [difference for difference in snapshot.differences() if difference.is_read]
        if any(d.is_assignment and not d.is_written for d in changed):
            return True
        if may_draw and not changed:
            return False
        quiet = Snapshot(roots, values, with_arrays=True)
        time.sleep(_PAUSE_SECONDS + 2 * (time.monotonic() - start))
        if reads.version() != version or any(d.is_read for d in quiet.differences()):
            return not may_draw
        if may_draw and not snapshot.moved():
            return False
        self._refuse([d.path for d in changed], "a second, equal call gave another result")

    def _with_module_state(self, use: CapturedUse) -> CapturedUse:
        """Tell a module's state from its records, by a run that starts where another has ended."""
        before = self._run()
        left = before.watched.log.assigned_from_inputs()
        after = self._run()
        reads_own_writes = use.is_repeatable and _differ(before.leaves, after.leaves)
        changed = after.changed_values
        has_tensors = any(isinstance(value, torch.Tensor | tuple) for value in changed)
        return dataclasses.replace(
            use,
            builds_on_writes=bool(changed),
            updates_tensors=has_tensors,
            reads_own_writes=reads_own_writes,
            reads_earlier_inputs=not after.watched.flow.read_first.isdisjoint(
                map(storage_key, left)
            ),
        )

    def _refuse_tensors(self, tensors: Tensors, finding: str) -> None:
        if self._captured.module is not None:  # A twin's own tensors are in no snapshot.
            known = set(map(storage_key, self._snapshot.tensors))
            tensors = [tensor for tensor in tensors if storage_key(tensor) in known]
        if tensors:
            self._refuse(map(self._snapshot.path_of, tensors[:3]), finding)

    def _refuse(self, paths: Iterable[str], finding: str) -> NoReturn:
        names = ", ".join(list(dict.fromkeys(paths))[:3]) or "an object that it captures"
        raise ImpureFunction(
            f"keeps state in {names}: {finding}. JAX takes a function to be pure, and may drop, "
            "repeat or reorder its calls. Tracing has already run it, maybe on dummy values, so "
            "reset that state. Then wrap it with stateful=True and output_shapes=, or pass the "
            "state in and return it, or keep it in a module's buffer."
        )


def _new_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _set_from_inputs(
    first: WatchedRun, second: WatchedRun, own: Sequence[Difference]
) -> list[Difference]:
    """The numbers that Python may have computed from the inputs, as a scale by `.item()`.

    Most integers are sizes, so one counts only if the first run alone read it from a tensor.
    """
    integers = first.flow.integers_read - second.flow.integers_read

    def is_from_inputs(value: object) -> bool:
        if isinstance(value, float | np.floating | np.ndarray):
            return _exports_floats(first)
        if isinstance(value, list | tuple):
            return any(map(is_from_inputs, value[:1]))
        return type(value) is int and value in integers

    return [d for d in own if d.old is not d.new and is_from_inputs(d.new)]


def _exports_floats(watched: WatchedRun) -> bool:
    names = watched.snapshot.reach.named
    return watched.flow.has_read_values or not names.isdisjoint(("numpy", "tolist"))


def _is_dense_float(tensor: torch.Tensor) -> bool:
    return has_memory(tensor) and tensor.is_floating_point() and tensor.itemsize > 1


def _differ(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) != len(second) or any(map(_differs, first, second))


def _differs(first: object, second: object) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return not np.array_equal(first, second) and repr(first) != repr(second)  # type: ignore[arg-type]
    if not (has_memory(first) and first.is_floating_point() and first.shape == second.shape):
        return differs(first, second)
    return are_far_apart(first, second, min(10 * torch.finfo(first.dtype).eps, 1e-3))
