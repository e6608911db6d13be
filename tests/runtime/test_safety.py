"""Whatever the torch function does to its inputs, its results and torch's modes."""

import gc
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import ShapeDtypeStruct
from modes import PAIRWISE, Mode, in_modes
from support import assert_close, normal
from torch_code import with_backward

from torch2jax import torch2jax

pytestmark = pytest.mark.filterwarnings("ignore::torch2jax.FallbackWarning")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU's memory")

LARGE = 50_000  # Above the default threshold, so that some tests run without lowering it.
SCALAR = ShapeDtypeStruct((), "float32")
ERRORS = (RuntimeError, ValueError)  # JAX's fast path turns a failed call into a ValueError.


def through_data(x):
    x.data.mul_(2)
    return x * x


def through_numpy(x):
    x.detach().numpy()[...] *= 2
    return x * x


WRITERS = [
    (lambda x: x.relu_() * x, lambda x: jax.nn.relu(x) ** 2, lambda x: 2 * jax.nn.relu(x)),
    (through_data, lambda x: 4 * x * x, lambda x: 4 * x),
    pytest.param(through_numpy, lambda x: 4 * x * x, lambda x: 4 * x, marks=on_cpu),
]


@pytest.mark.parametrize(("writer", "value", "slope"), WRITERS)
def test_writing_to_an_input_is_harmless(writer, value, slope, mode):
    x, wrap = normal(0, 4), lambda f: mode.wrap(f, lambda x, *_: x)
    mode.assert_matches(wrap(writer), value, x)
    total = jax.value_and_grad(lambda x, f=wrap(writer): f(x).sum())
    mode.assert_matches(total, lambda x: (value(x).sum(), slope(x)), x)
    rows = jax.vmap(wrap(lambda x, c: writer(x) * c.item()), (None, 0))
    mode.assert_matches(rows, lambda x, c: c[:, None] * value(x), x, jnp.ones(2))


def test_a_backward_may_write_to_its_cotangent_and_saved_input(mode):
    def pulls(f, x, cotangent):
        pull = jax.vjp(f, x)[1]
        rows = jax.vmap(lambda x: jax.vjp(f, x)[1](cotangent))(jnp.stack([x, x]))
        return pull(cotangent), pull(cotangent), rows

    f = mode.wrap(with_backward(torch.square, lambda x, cotangent: cotangent.mul_(x.mul_(2))))
    mode.assert_matches(partial(pulls, f), partial(pulls, jnp.square), normal(0, 4), normal(1, 4))


def rarely_writes(x):
    return x.clamp_(max=1).sum() if x.max() > 100 else x.sum()


@pytest.mark.parametrize("copy_inputs", [False, True])
def test_a_rare_write_is_harmless(copy_inputs, jit):
    f = jit(torch2jax(rarely_writes, copy_inputs=copy_inputs))
    for value in (1.0, 1.0, 200.0, 1.0, 300.0):
        x = jnp.full(LARGE, value)
        assert f(x) == LARGE and x.min() == value


def test_a_rare_write_under_grad_is_harmless():
    grad = jax.grad(torch2jax(rarely_writes))
    assert_close([grad(jnp.ones(2)), grad(jnp.array([200.0, 0]))], [np.ones(2), np.array([0, 1])])


@pytest.mark.parametrize("from_call", [0, 3])
@pytest.mark.parametrize("transform", [lambda f: f, jax.value_and_grad, jax.grad])
def test_a_kept_input_keeps_its_values(from_call, transform, mode):
    kept = {}

    def keeps(x):
        if x[0] >= from_call + 1:
            kept[int(x[0].item())] = x.detach()[1:]
        return x.sum()

    f = mode.wrap(keeps, SCALAR, use_torch_vjp=False)
    g = mode.jit(lambda value: transform(f)(jnp.full(4, value) + 1))
    for value in range(8):
        jax.block_until_ready(g(float(value)))
    assert sorted(kept) == list(range(from_call + 1, 9))
    for value, view in kept.items():
        assert (view == value).all()


def test_an_input_that_a_failed_call_kept_stays_valid(mode):
    kept = []

    def keeps_and_raises(x):
        if x[0] == 3:
            kept.append(x)
            raise KeyError
        return x.sum()

    f = mode.jit(lambda value, f=mode.wrap(keeps_and_raises, SCALAR): f(jnp.full(4, value)))
    f(1.0).block_until_ready()
    with pytest.raises(ERRORS, match="KeyError"):
        f(3.0).block_until_ready()
    f(5.0).block_until_ready()
    assert (kept[0] == 3).all()


@in_modes([Mode(declared=False, large=large, jitted=False) for large in (False, True)])
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: lambda x: jax.vjp(f, x)[0]])
@pytest.mark.parametrize(
    ("later", "message"),
    [
        (lambda x: x.half(), r"output\['y'\] has dtype torch.float16, but had dtype torch.float32"),
        (lambda x: (x, x), r"structure {'y': \(tensor, tensor\)}, but had structure {'y': tensor}"),
        (lambda x: None, r"structure {'y': None}"),
        (lambda x: x.to_sparse(), r"output\['y'\] has layout torch.sparse_coo.*to_dense"),
        (lambda x: x.to("meta"), r"output\['y'\] is on device meta, but the call runs on"),
        (lambda x: 1.0, r"output\['y'\] has shape \(\), but had shape"),
        (lambda x: "text", r"output\['y'\] is of type str"),
    ],
)
def test_a_result_unlike_the_traced_one_is_named(later, message, transform, mode):
    f = transform(mode.wrap(lambda x: {"y": later(x) if x[0] < 0 else x}))
    f(jnp.ones(3))
    with pytest.raises(ERRORS, match=message):
        jax.block_until_ready(f(-jnp.ones(3)))
    assert_close(f(jnp.ones(3)), np.ones(3))


@in_modes([Mode(declared=False, large=large, jitted=True) for large in (False, True)])
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: lambda x: jax.vjp(f, x)[0]])
def test_a_shape_may_depend_on_values_only_outside_jit(transform, mode):
    f = transform(mode.wrap(lambda x: {"y": x[:1] if x[0] < 0 else x}))
    compiled, ones = mode.jit(f), jnp.ones(3)
    compiled(ones)
    message = r"output\['y'\] has shape \(1,\), but had shape \(3,\).*\n.*mask"
    with pytest.raises(ERRORS, match=message):
        jax.block_until_ready(compiled(-ones))
    assert_close([compiled(ones), f(ones), f(-ones), f(ones)], [ones, ones, -ones[:1], ones])


@pytest.mark.parametrize(
    "declared",
    [ShapeDtypeStruct((2, 3), "float32"), ShapeDtypeStruct((3,), "float16"), {"y": np.ones(3)}],
)
def test_a_result_unlike_the_declared_one_is_named(declared):
    with pytest.raises(ERRORS, match=r"output has .* but output_shapes declares"):
        jax.block_until_ready(torch2jax(torch.sin, output_shapes=declared)(jnp.ones(3)))


@in_modes(PAIRWISE)
@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap])
def test_an_int64_that_does_not_fit_is_refused(transform, mode):
    f = mode.jit(transform(mode.wrap(lambda x: x << 20)))
    assert f(jnp.array([1])) == 2**20
    with pytest.raises(ERRORS, match="jax_enable_x64"):
        f(jnp.array([2**20])).block_until_ready()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.vmap])
def test_an_exception_arrives_whole_and_the_next_call_works(transform, mode):
    def picky(x):
        if x.min() < 0:
            raise KeyError("négative input")
        return x.sum()

    f = mode.jit(transform(mode.wrap(picky)))
    message = r"(?s)KeyError: 'négative input'.*test_safety.py.*in picky"
    for value in (1.0, 2.0, 3.0):
        with pytest.raises(ERRORS, match=message):
            f(jnp.full(2, -value)).block_until_ready()
        assert_close(f(jnp.full(2, value)), transform(jnp.sum)(jnp.full(2, value)))


def test_a_shared_module_is_right_across_threads_and_within_one_jit():
    net = torch.nn.Linear(64, 64, bias=False)
    net.register_forward_pre_hook(lambda *_: time.sleep(1e-4))
    f = torch2jax(lambda w, x: torch.func.functional_call(net, {"weight": w}, x))
    both = jax.jit(lambda w, x: (f(w, x), f(-w, x)))
    x = normal(0, 512, 64)

    def work(seed):
        w = normal(seed, 64, 64)
        assert_close(both(w, x), (x @ w.T, -x @ w.T), 1e-3)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(60)))


def test_lock_false_lets_calls_overlap():
    barrier = threading.Barrier(2, timeout=20)
    f = torch2jax(lambda x: x + barrier.wait(), output_shapes=lambda x: x, lock=False)
    inputs = [jax.device_put(np.zeros(()), device) for device in jax.devices("cpu")[:2]]
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(lambda x: float(f(x)), inputs)) == [0, 1]


def test_the_users_lock_is_held_in_the_forward_and_the_backward():
    lock, held = threading.Lock(), []
    note = lambda *args: held.append(lock.locked()) or 1 * args[-1]
    assert jax.grad(torch2jax(with_backward(note, note), lock=lock))(jnp.ones(())) == 1
    assert len(held) >= 3 and all(held) and not lock.locked()


def modes():
    kind = torch.empty(0).device.type
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(kind),
    )


@pytest.mark.parametrize(
    "callers",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast(torch.empty(0).device.type)],
)
def test_the_callers_modes_and_the_functions_stay_apart(callers, mode):
    seen = set()

    def switches(x):
        seen.add(modes())
        y = (x @ x).sum()
        torch.set_grad_enabled(False)
        torch.set_autocast_enabled(x.device.type, True)
        return y

    x, f = normal(0, 2, 2), mode.wrap(switches, SCALAR)
    plain, grad = mode.jit(f), mode.jit(jax.grad(f))
    for context in (callers, torch.enable_grad, callers):
        with context():
            before = modes()
            assert_close([plain(x), grad(x)], jax.value_and_grad(lambda x: (x @ x).sum())(x), 1e-4)
            assert modes() == before
    assert seen == {(True, False, False)}


def test_new_tensors_are_on_the_calls_device_whatever_the_callers_default():
    f, x = torch2jax(lambda x: x + torch.ones(2)), jnp.ones(2).block_until_ready()
    with torch.device("meta"):
        assert_close([f(x), f(x)], [np.full(2, 2)] * 2)


def test_the_thread_count_reaches_other_threads():
    threads = set()

    def count(x):
        threads.add(threading.get_ident())
        return torch.tensor(torch.get_num_threads())

    f, slow = jax.jit(torch2jax(count)), jax.jit(lambda x: (x @ x @ x)[0])
    original = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(1) as pool:
            for wanted in (2, 1, 3, 1):
                torch.set_num_threads(wanted)
                assert {int(f(slow(jnp.ones((600, 600))))) for _ in range(4)} == {wanted}
                assert pool.submit(lambda: int(f(jnp.ones(600)))).result() == wanted
    finally:
        torch.set_num_threads(original)
    assert threads - {threading.get_ident()}


def test_the_executable_owns_the_function_until_it_is_dropped():
    def make():
        weight = torch.full((3,), 2.0)
        f = torch2jax(lambda x: (x * weight).sum())
        jax.grad(f)(jnp.ones(3))
        return jax.jit(jax.value_and_grad(f)).lower(jnp.ones(3)).compile(), weakref.ref(weight)

    compiled, weight = make()
    gc.collect()
    assert_close(compiled(jnp.ones(3)), (6, np.full(3, 2)))
    del compiled
    jnp.zeros(1).block_until_ready()  # jaxlib releases what executables held at its next call.
    gc.collect()
    assert weight() is None


@torch2jax
def decorated(x):
    return 3 * x


def test_wrappers_pickle():
    used = torch2jax(torch.sin, torch.ones(2), chunk_size=2)
    used(jnp.ones(2))
    copies = pickle.loads(pickle.dumps([used, decorated]))
    assert_close([f(jnp.ones(2)) for f in copies], [jnp.sin(jnp.ones(2)), np.full(2, 3)])


def test_a_thousand_arrays_and_ten_thousand_rows():
    xs = [np.full(2, float(index), "float32") for index in range(1000)]
    f = torch2jax(lambda xs: sum((x * x).sum() for x in xs))
    assert_close(jax.jit(jax.grad(f))(xs), [2 * x for x in xs])
    rows = normal(0, 10_000)
    looped = jax.vmap(torch2jax(torch.sin, vmap_method="sequential"))
    assert_close(jax.grad(lambda rows: looped(rows).sum())(rows), jnp.cos(rows))
