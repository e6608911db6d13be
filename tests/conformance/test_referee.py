"""Finite differences must judge where a derivative exists, and only there."""

import numpy as np
import pytest
import torch

from conformance.cases import VARIANTS, Case
from conformance.columns import COLUMNS
from conformance.reference import Differences, Reference
from conformance.tasks import Task

COLUMN = {column.name: column for column in COLUMNS}
POINTS = [-1.5, 0.0, 0.7]


def reference_of(function, points=POINTS):
    values = [torch.tensor(points, dtype=torch.float64)] * VARIANTS
    return Reference(Case("case", lambda tensors: function(*tensors), [values], [0], sample=0))


@pytest.mark.parametrize("thorough", [False, True])
def test_differences_find_both_derivatives_of_a_smooth_function(thorough):
    reference = reference_of(torch.sin)
    slopes = Differences(reference.row((0,)), thorough)
    t, c = reference.tangents[0], reference.cotangents[0]
    np.testing.assert_allclose(slopes.push(0), np.cos(POINTS) * t, atol=1e-8)
    np.testing.assert_allclose(slopes.pull(0), np.cos(POINTS) * c, atol=1e-8)
    np.testing.assert_allclose(slopes.hessian_product(0, 0), -np.sin(POINTS) * c * t, atol=1e-8)


@pytest.mark.parametrize("function", [torch.abs, lambda x: x + 1e-9 * x.sign()])
def test_differences_find_none_at_a_kink_or_a_small_jump(function):
    slopes = Differences(reference_of(function).row((0,)), thorough=False)
    assert np.isnan(slopes.push(0)).tolist() == [False, True, False]


def test_differences_judge_a_second_derivative_that_torch_lacks():
    reference = reference_of(lambda x: torch.nn.functional.hardsigmoid(x) ** 2)
    task = Task(reference, COLUMN["grad(grad)"], (0,))
    assert np.ma.getmaskarray(task.plain).all()
    truth = reference.cotangents[0] * reference.tangents[0] / 18
    assert task.judge(truth)[0] == "right"
    assert task.judge(truth * 1.01)[0] == "wrong"
