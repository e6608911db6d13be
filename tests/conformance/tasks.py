"""A case under one column, with a choice of mapped arguments, and the verdict on an answer."""

import functools
import itertools
import random

import numpy as np

from conformance.cases import ROWS
from conformance.columns import INNER, OUTER
from conformance.reference import Differences

BOTH = OUTER | INNER
MOST_PATTERNS = 4  # For one sample. Each sample draws its own, so an entry sees more.


def patterns(case, depth):
    """Masks for the arguments: all of them mapped, and each in turn mapped unlike the rest."""
    count = len(case.variants)
    if depth == 0:
        return [(0,) * count]
    if count == 0:
        return []
    every = (OUTER if depth == 1 else BOTH,) * count
    if case.special:
        return [every] if depth == 1 else []
    masks = (0, OUTER) if depth == 1 else (0, OUTER, INNER, BOTH)
    others = {
        tuple(one if index == odd else rest for index in range(count))
        for odd in range(count)
        for one, rest in itertools.permutations(masks, 2)
    }
    # Every vmap must map something.
    others = sorted(p for p in others - {every} if np.bitwise_or.reduce(p) == every[0])
    random.Random(case.sample).shuffle(others)
    return [every, *others][: MOST_PATTERNS if depth == 1 else MOST_PATTERNS - 1]


def variant(mask, i, j):
    """Which of an argument's values the row (i, j) gets. One vmap alone is the outer one."""
    return {0: 0, OUTER: i, INNER: j, BOTH: i + ROWS * j}[mask]


class Task:
    def __init__(self, reference, column, masks):
        """Raises what plain torch raises on any of the rows."""
        self.reference, self.case, self.column, self.masks = (
            reference,
            reference.case,
            column,
            masks,
        )
        self.plain = self._expected(lambda row: row)

    def __str__(self):
        return self.case.label + (f", mapped {self.masks}" if self.column.depth else "")

    def _expected(self, source):
        def row(i=0, j=0):
            return source(self.reference.row(tuple(variant(mask, i, j) for mask in self.masks)))

        answer = _stacked(self.column.expected(row))
        if self.column.sums_rows:  # The sum then stands in every row.
            shared = [self.masks[index] == 0 for index in self.case.moving]
            answer = np.where(np.repeat(shared, self.reference.sizes), answer.sum(0), answer)
        return answer

    def judge(self, found):
        """One of `report.VERDICTS`, and unless that is "right", a description."""
        plain, tolerance = np.ma.filled(self.plain, np.nan), self.case.eps**0.5
        agrees = ~np.ma.getmaskarray(self.plain) & _close(found, plain, tolerance)
        if agrees.all() and not self.column.audited:
            return "right", ""
        if self.column.order == 0:
            return "wrong", _contrast(found, plain, ~agrees)
        for thorough in (False, True):
            slopes = self._expected(functools.partial(Differences, thorough=thorough))
            verdict, where = self._refereed(found, plain, agrees, slopes)
            if verdict == "right":
                return verdict, ""
        return verdict, _contrast(found, plain, where, slopes)

    def _refereed(self, found, plain, agrees, slopes):
        exists = np.isfinite(slopes)
        confirmed = exists & _close(found, slopes, 1e-5)
        if self.column.order == 1 and not self.case.special:
            # At an ordinary point, a gradient is what torch defines: `padding_idx` gets none.
            confirmed &= agrees | ~np.isfinite(plain)
        wrong = ~(agrees | confirmed)
        if wrong.any():
            # With no derivative, and no number from plain torch, there is nothing to compare with.
            decided = exists | (np.isfinite(plain) & self._survives_rounding(plain))
            if self.column.order == 2 and (np.isinf(found).any() or self._has_no_gradient()):
                decided = exists  # Torch's finite number then comes from an epsilon or a mask.
            if self.column.order == 2 and self._torch_contradicts_itself():
                decided = exists & _close(plain, slopes, 1e-5)  # Only where it is right after all.
            if self.case.special:  # A NaN where plain torch raises is a refusal too.
                decided &= ~(np.isnan(found) & np.ma.getmaskarray(self.plain))
            if (wrong & decided).any():
                return "wrong", wrong & decided
        shared = agrees & exists & ~_close(found, slopes, 1e-3)
        if self.column.audited and shared.any():
            return "as wrong as torch", shared
        return ("undecided", wrong) if wrong.any() else ("right", None)

    def _rows(self):
        choices = {tuple(variant(mask, i, 0) for mask in self.masks) for i in range(ROWS)}
        return map(self.reference.row, choices)

    def _has_no_gradient(self):
        return not all(np.isfinite(row.pull(0)).all() for row in self._rows())

    def _torch_contradicts_itself(self):
        return any(row.contradicts_itself() for row in self._rows())

    def _survives_rounding(self, plain):
        """Next to a pole, the last bit of the input decides plain torch's answer."""
        factors = [1 + bits * 2**-52 for bits in (4, -3, 7, -11)]  # One for all keeps ties tied.
        try:
            again = [self._expected(lambda row, f=f: row.moved(factor=f)) for f in factors]
        except Exception:
            return True
        return np.all([_close(np.ma.getdata(a), plain, self.case.eps**0.5) for a in again], 0)


def _stacked(nested):
    if not isinstance(nested, list):
        return nested
    parts = [_stacked(part) for part in nested]
    return (np.ma if any(map(np.ma.isMaskedArray, parts)) else np).stack(parts)


def _close(found, expected, tolerance):
    """Relative to the largest number in the row. Infinities and NaN all count as one value."""
    finite = np.isfinite(expected)
    scale = np.abs(np.where(finite, expected, 0)).max(-1, keepdims=True, initial=1e-2)
    return np.where(finite, abs(found - expected) <= tolerance * scale, ~np.isfinite(found))


def _contrast(found, plain, where, slopes=None):
    at = tuple(int(index[0]) for index in np.nonzero(where))
    text = f"{where.sum()} of {where.size} differ; at {at}: {found[at]:.9g}, torch {plain[at]:.9g}"
    return text if slopes is None else f"{text}, differences {slopes[at]:.9g}"
