"""Runs one entry through every column."""

import collections
import itertools
import warnings

import jax
import numpy as np

from conformance.carriers import Alone, OneModule, Pack
from conformance.columns import COLUMNS
from conformance.reference import Reference, ShapeDependsOnValues
from conformance.report import VERDICTS
from conformance.tasks import Task, patterns
from torch2jax import FallbackWarning

CALLS = 2  # The first call of a compiled function takes other paths than the rest.


def run_entry(make_cases, seed, columns=COLUMNS):
    """For each column, `{verdict: [description, ...]}`; and a count of each reason to skip."""
    with jax.enable_x64(True), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        cases, skipped = make_cases(seed)
        skipped, references, verdicts = collections.Counter(skipped), [], {}
        for case in cases:
            try:
                references.append(Reference(case))
            except Exception:
                skipped["plain torch raises at the point"] += 1
        for column in columns:
            tasks = _tasks(references, column, skipped)
            found = collections.defaultdict(list)
            for verdict, description in _verdicts(tasks):
                found[verdict].append(description)
            if found:
                verdicts[column.name] = found
    return verdicts, skipped


def _tasks(references, column, skipped):
    tasks = []
    for reference in references:
        if column.order and not reference.differentiable:
            continue
        for masks in patterns(reference.case, column.depth):
            try:
                tasks.append(Task(reference, column, masks))
            except ShapeDependsOnValues:
                skipped["the rows' results differ in shape"] += 1
            except Exception:
                skipped["plain torch raises at the point"] += 1
    return tasks


def _verdicts(tasks):
    if tasks:
        yield from _carry(Pack(tasks))
    if ordinary := [task for task in tasks if task.column.alone and not task.case.special]:
        # The first with most results among those that map the most arguments.
        yield from _carry(Alone([max(ordinary, key=lambda t: (min(t.masks), t.reference.outputs))]))
    if modules := [task for task in tasks if task.case.module and not task.case.special]:
        # One task also goes through `wrap_module`: that of the module with the most weights.
        yield from _carry(OneModule([max(modules, key=lambda task: len(task.masks))]))


def _carry(carrier):
    tasks, refusal = carrier.tasks, None
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter("always", FallbackWarning)
        try:
            calls = carrier.answers(CALLS)
        except Exception as error:
            refusal = _reason(error)
    # One task that raises takes the whole pack off its route, which would hide the others' faults.
    groups = [tasks]
    if 0 < len(carrier.raised) < len(tasks):
        groups = [[t for t in tasks if (t in carrier.raised) == side] for side in (True, False)]
    elif refusal or ((caught or carrier.looped) and not carrier.raised):
        groups = _apart(tasks)
    if len(groups) == 1 and not refusal:
        strays = [t for t, answer in zip(tasks, calls[0], strict=True) if _has_stray_nan(t, answer)]
        groups = [*([task] for task in strays), [task for task in tasks if task not in strays]]
        groups = list(filter(None, groups))
    if len(groups) > 1:
        yield from itertools.chain.from_iterable(_carry(Pack(group)) for group in groups)
    elif refusal:
        yield from [("refused", refusal)] * len(tasks)
    else:
        for task, first, *later in zip(tasks, *calls, strict=True):
            others = [other for other in later if not np.array_equal(other, first, equal_nan=True)]
            verdicts = [task.judge(answer) for answer in (first, *others)]
            if task in carrier.misshapen:
                verdicts = [("wrong", "a result has the wrong shape")]
            verdict, remark = min(verdicts, key=lambda pair: VERDICTS.index(pair[0]))
            yield verdict, remark and f"{task}: {remark}"


def _has_stray_nan(task, answer):
    """Forward mode by pulls sums over all arguments, so one task's NaN would reach the rest."""
    return (np.isnan(answer) & np.isfinite(task.plain)).any()


def _apart(tasks):
    groups = collections.defaultdict(list)
    for task in tasks:
        groups[task.case.sample, task.case.special].append(task)
    return list(groups.values())


def _reason(error):
    text = str(error).rpartition("INTERNAL: ")[2].partition(": ")[2]
    return text.strip().partition("\n")[0][:240] or type(error).__name__
