"""The table's machinery, and its rows for attention and the norm layers."""

import contextlib
import threading

import jax
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, normal, run_script, tensor

from torch2jax import torch2jax
from torch2jax._torch import remedies
from torch2jax._torch.remedies.row import Remedy, When


@contextlib.contextmanager
def higher_order():
    remedies.switch_on(batched=False, differentiated=True, higher_order=True)
    try:
        yield
    finally:
        remedies.switch_off()


def is_fused():
    return remedies.replaces(F.layer_norm(torch.ones(3, requires_grad=True), (3,)).grad_fn)


@pytest.mark.parametrize("batched", [False, True])
def test_first_order_keeps_the_fused_kernels(batched):
    remedies.switch_on(batched=batched, differentiated=True, higher_order=False)
    try:
        assert is_fused()
    finally:
        remedies.switch_off()


def test_rows_apply_on_one_thread_until_switched_off():
    elsewhere = []
    with higher_order():
        thread = threading.Thread(target=lambda: elsewhere.append(is_fused()))
        thread.start()
        thread.join()
        assert not is_fused()
        with remedies.without("layer_norm"):
            assert is_fused()
        assert not is_fused()
    remedies.switch_off()
    assert is_fused()
    assert elsewhere == [True]


def test_rows_for_one_operator_compose():
    rows = [
        Remedy("neg", When.HIGHER_ORDER, lambda original, x: original(x) * 2, ""),
        Remedy("neg", When.BATCHED, lambda original, x: original(x) * 100, ""),
        Remedy("neg", When.BATCHED | When.HIGHER_ORDER, lambda original, x: original(x) + 1, ""),
    ]
    with higher_order():
        assert remedies._remedied(rows, torch.neg)(torch.tensor(5.0)) == -8


@pytest.mark.slow
def test_an_interrupt_at_any_line_of_the_first_switch_leaves_later_calls_right():
    run_script("""
        import itertools, sys
        from torch2jax._torch import remedies

        def is_fused():
            return remedies.replaces(torch.layer_norm(torch.ones(3).requires_grad_(), (3,)).grad_fn)

        def on():
            remedies.switch_on(batched=True, differentiated=True, higher_order=True)

        for line in itertools.count():
            remedies._kernels._registered, lines = False, itertools.count()

            def trace(frame, event, _):
                if "torch2jax" not in frame.f_code.co_filename:
                    return None
                if event == "line" and next(lines) == line:
                    raise KeyboardInterrupt
                return trace

            sys.settrace(trace)
            try:
                on()
                remedies.switch_off()
                break
            except KeyboardInterrupt:
                remedies.switch_off()
            finally:
                sys.settrace(None)
            assert is_fused()
            on()
            assert not is_fused()
            remedies.switch_off()
        assert line > 20
    """)


def third_derivative(function, x):
    """Of a scalar function along one direction, by autograd and by differences of the second."""
    direction = torch.linspace(-1, 2, x.numel(), dtype=x.dtype).reshape(x.shape).sin()

    def derivative(order, step):
        t = torch.tensor(step, dtype=x.dtype, requires_grad=True)
        y = (function(x + t * direction) * direction).sin().sum()
        for _ in range(order):
            (y,) = torch.autograd.grad(y, t, create_graph=True)
        return y.item()

    return derivative(3, 0.0), (derivative(2, 1e-5) - derivative(2, -1e-5)) / 2e-5


NORMS = {
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "instance_norm": F.instance_norm,
    "_weight_norm": lambda x: torch._weight_norm(x, x[:, :1, :1]),
}


@pytest.mark.parametrize("operator", NORMS)
def test_torch_still_needs_the_row_for_a_norm(operator):
    x = torch.randn(2, 3, 4, dtype=torch.float64)
    with higher_order():
        found, expected = third_derivative(NORMS[operator], x)
    assert found == pytest.approx(expected, rel=1e-5)
    try:
        assert third_derivative(NORMS[operator], x)[0] != pytest.approx(expected, rel=1e-5)
    except RuntimeError as error:  # Torch 2.16 refuses some that earlier versions got wrong.
        assert "does not support 3rd+ order derivatives" in str(error)


def test_torch_still_needs_the_row_for_attention():
    with pytest.raises(RuntimeError, match="not implemented"):
        third_derivative(lambda x: F.scaled_dot_product_attention(x, x, x), torch.ones(1, 2, 8, 8))


ATTENTION = {
    "plain": lambda: {},
    "causal": lambda: {"is_causal": True, "scale": 0.3},
    "added mask": lambda: {"attn_mask": torch.arange(25.0).reshape(5, 5).sin()},
    "a row masked": lambda: {"attn_mask": torch.ones(5, 5, dtype=torch.bool).tril(-1)},
    "grouped": lambda: {"enable_gqa": True},
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("case", ATTENTION)
def test_forward_mode_of_attention(case, autocast):
    def attend(x):
        shared = x[:, :2] if case == "grouped" else x
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            return F.scaled_dot_product_attention(x, shared, shared, **ATTENTION[case]())

    xs, t = normal(0, 2, 1, 4, 5, 8), normal(1, 1, 4, 5, 8)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        rows = [torch.autograd.functional.jvp(attend, tensor(x), tensor(t)) for x in xs]
    wrapped = torch2jax(attend)
    found = jax.vmap(lambda x: jax.jvp(wrapped, (x,), (t,)))(xs)
    expected = [torch.stack(column) for column in zip(*rows, strict=True)]
    assert_close(found, expected, 3e-2 if autocast else 1e-5)
