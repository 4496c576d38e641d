"""An affine step runs in chunks of time, and stays what the sequential loop makes it."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jrnn
from jrnn._self_check._gate import kernel_type
from pallas_kernels import simulate
from pallas_kernels.recurrence.planner import fastest, use_planner
from pallas_kernels.recurrence.planning.chunk_tiling import ChunkTiling
from pallas_kernels.recurrence.schedules import ChunkSchedule
from tests.loops.helpers import assert_same, check, on_kernel
from tests.promotion import default_promotion
from tests.recurrence.helpers import normal
from tests.support import assert_close, tolerance

T, B, H = 53, 3, 5  # the last chunk is short
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


# A block's columns and chunks, and the blocks that share the time. Each leaves a short remainder.
TILINGS = {"tiles": (64, 2, 1), "spans": (32, 4, 2), "spans of one chunk": (32, 1, 3)}


@pytest.fixture(params=["tiles", "spans", slow("spans of one chunk")])
def chunked(kernels, request):
    """Takes chunks wherever it can, and lists the passes that did: True for a backward one."""
    passes = []

    def planner(problem):
        if not problem.chunk_shape:
            return fastest(problem)
        passes.append(problem.backward)
        shape, (lanes, chunks, spans) = problem.chunk_shape, TILINGS[request.param]
        if shape.at_once < shape.checkpoint_every:  # too large for tiles, and for some GPUs' blocks
            lanes, chunks = 32, 1
        return ChunkSchedule.of(ChunkTiling(problem, lanes, chunks, spans))

    with use_planner(planner):
        yield passes


def gated(scan, p, xs, **options):
    def step(h, x):
        h = jnp.where(x[:, :1] > 1.5, 0, h) * jnp.tanh(p + x) + x
        return h, jnp.sin(h)

    return scan(step, xs[0], xs, **options)


def in_reverse(scan, p, xs):
    return gated(scan, p, xs, reverse=True)


def mapped_weights(scan, p, xs):
    return jax.vmap(lambda p: gated(scan, p, xs))(jnp.stack([p, -p]))


def rotating(scan, p, xs):
    last, hs = scan(lambda h, x: (0.9 * jnp.exp(1j * p) * h + x,) * 2, xs[0] * 1j, xs)
    return last.real, hs.imag


def state_space(scan, p, xs):
    matrix = jnp.outer(p[0], p[1]) / 20 + 0.6 * jnp.eye(H)[::-1]
    return scan(lambda h, x: (h @ matrix + x, h.sum(-1)), xs[0], xs)


def selective(scan, p, xs):
    def step(h, x):
        h = jnp.exp(-jnp.abs(x[..., None] * p[0])) * h + x[..., None] * x[:, None, ::-1]
        return h, jnp.einsum("bhn,bn->bh", h, x)

    return scan(step, jnp.zeros((B, H, H)), xs)


def with_a_running_sum(scan, p, xs):
    def step(carry, x):
        level, total = carry
        return (p[0, 0] / 9 * level - x, total + level / 2), level

    return scan(step, (xs[0, :, 0], xs[1, :, 0]), xs[..., 0])


@pytest.mark.parametrize(
    "program",
    [
        gated,
        *map(
            slow, [in_reverse, mapped_weights, rotating, state_space, selective, with_a_running_sum]
        ),
    ],
)
def test_chunks_equal_single_steps(program, chunked):
    check(program, normal(B, H), normal(T, B, H))
    assert set(chunked) == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("program", [gated, rotating, state_space])
def test_chunks_equal_single_steps_in_float64(program, chunked):
    with jax.enable_x64():
        check(program, np.float64(normal(B, H)), np.float64(normal(T, B, H)), limit=1e-12)


def shared_inputs(scan, rates, *xs):
    """A selective scan, wide enough for the kernel to sum the cotangents of `b` and `c`."""

    def step(h, x):
        u, b, c = x
        h = jnp.exp(-jnp.abs(u[..., None]) * rates) * h + u[..., None] * b[:, None]
        return h, jnp.einsum("bhn,bn->bh", h, c)

    return scan(step, jnp.zeros((xs[0].shape[1], *rates.shape)), xs)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(33, 2, 130, 16), (48, 9, 131, 2), (40, 50, 21, 2)])
@pytest.mark.parametrize("rate", [1, -0.3])  # the second is taken in order
def test_inputs_that_all_units_share(shape, rate, chunked):
    *leading, units, states = shape
    rates = np.abs(normal(units, states))
    rates[7] = rate
    b, c = normal(2, *leading, states)
    check(shared_inputs, rates, normal(*leading, units), b, c)
    assert set(chunked) == {False, True}


def test_the_gradient_of_a_selective_scan_stores_no_states():
    steps, rows, units, states = 512, 2, 256, 16
    shapes = (units, states), (steps, rows, units), *[(steps, rows, states)] * 2
    gradient = jax.grad(lambda *xs: shared_inputs(on_kernel, *xs)[1].sum(), range(4))
    with simulate(), default_promotion():
        text = jax.jit(gradient).lower(*(jax.ShapeDtypeStruct(x, "f4") for x in shapes)).as_text()
    arrays = re.findall(r"tensor<([\dx]+)xf32>", text)
    largest = max(math.prod(map(int, shape.split("x"))) for shape in arrays)
    assert largest < steps * rows * units * states / 2


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "dtype"), [(64, "float32"), (75, "float32"), (75, "bfloat16")])
def test_a_replay_follows_masks_resets_and_both_directions(steps, dtype, chunked):
    layer, dtype = jrnn.Bidirectional(jrnn.MinGRUCell(H)), kernel_type(dtype)
    mask, resets = normal(2, B, steps) > np.reshape([-1, 1.5], (2, 1, 1))
    options = {"mask": mask, "resets": resets, "dtype": dtype}

    def run(implementation, params, xs):
        return jrnn.run(layer, params, xs, **options, implementation=implementation)

    both = (functools.partial(run, each) for each in ("pallas", "scan"))
    arguments = layer.init(jax.random.key(0), 4), normal(B, steps, 4)
    assert_same(*both, *arguments, limit=3 * tolerance(dtype))
    assert set(chunked) == {False, True}


def linear(scan, first, factors, xs):
    return scan(lambda h, x: (jnp.where(x[0] == 7, 0, h) * x[0] + x[1],) * 2, first, (factors, xs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "factor", "x", "changes"),
    [
        (1, 0, 1, {}),
        (1, -1.5, 1, {}),
        (1, 2, -1, {}),  # a fixed point that no error may leave
        (1, 1.25, -0.25, {}),
        (0, 1e20, 0, {}),
        (1e-37, 20, 0, {}),
        (np.inf, 0.5, 1, {}),
        *((1e20, 1, 0, {t: (1e20, 0), t + 1: (1e-20, 0)}) for t in (9, 10)),  # overflow in a chunk
        (1, 0.5, 1, {20: (0.5, np.nan), 41: (7, 1)}),  # a NaN, and later a reset
        (1, 0.5, 1, {21: (np.nan, 0), 22: (7, 1)}),
    ],
)
def test_extreme_factors_and_states(first, factor, x, changes, chunked):
    """They are in one row, and the others stay as they are to the last bit."""
    usual = np.ones((B, H), "f4"), np.tanh(normal(T, B, H)), normal(T, B, H)
    firsts, factors, xs = map(np.copy, usual)
    firsts[1], factors[:, 1], xs[:, 1] = first, factor, x
    for step, (own_factor, own_x) in changes.items():
        factors[step, 1], xs[step, 1] = own_factor, own_x
    run = jax.jit(functools.partial(linear, on_kernel))
    found, expected = run(firsts, factors, xs), linear(lax.scan, firsts, factors, xs)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), found, expected
    )
    np.testing.assert_array_equal(found[1][:, ::2], run(*usual)[1][:, ::2])
    assert chunked


@pytest.mark.slow
def test_errors_that_grow_slowly_never_leave_a_fixed_point(chunked):
    """No chunk of a tile has a large factor."""
    factors = np.full((400, B, H), 1.07, "f4")
    _, ys = linear(on_kernel, np.ones((B, H), "f4"), factors, 1 - factors)
    np.testing.assert_array_equal(ys, 1)


@pytest.mark.slow
@pytest.mark.parametrize("angle", [0.01, 0.2, 1.5])
def test_a_resonant_filter_is_as_near_to_float64_as_the_sequential_loop(angle, chunked):
    a = np.float32([2 * 0.999 * np.cos(angle), -(0.999**2)])

    def step(z, x):
        y = a[0] * z[0] + a[1] * z[1] + x
        return (y, z[0]), y

    xs, z, exact = normal(1500, 2), (0, 0), []
    for x in xs.astype(float):
        z, y = step(z, x)
        exact.append(y)
    ours, theirs = (scan(step, (jnp.zeros(2),) * 2, xs)[1] for scan in (on_kernel, lax.scan))
    assert np.linalg.norm(np.subtract(ours, exact)) < 10 * np.linalg.norm(
        np.subtract(theirs, exact)
    )
    assert chunked


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "dtype"),
    [
        (lambda h, x: jnp.where(h > 0, h / 2, h) + x, "float32"),
        (lambda h, x: h * h[..., ::-1] / 9 + x / 2, "float32"),
        (lambda h, x: x / (h * 0 + 2), "float32"),
        (lambda h, x: h.astype(kernel_type("bfloat16")).astype("float32") / 2 + x, "float32"),
        (lambda h, x: h / 2 + x, "bfloat16"),
    ],
)
def test_a_step_that_only_looks_affine_stays_sequential(step, dtype, chunked):
    xs = jnp.asarray(normal(T, B, 2), kernel_type(dtype))
    found, expected = (s(lambda h, x: (step(h, x), h), xs[0], xs) for s in (on_kernel, lax.scan))
    assert_close(found, expected, tolerance("bfloat16"))
    assert not chunked


@pytest.mark.parametrize(
    ("shape", "way"),
    [
        ((65536, 2, 64), "spans"),
        ((480_000, 4), "spans"),
        ((8192, 8, 1024), "tiles"),
        ((2048, 512, 1024), "in order"),
        ((20, 2, 64), "in order"),
    ],
)
def test_the_planner_takes_chunks_for_few_rows_and_many_steps(shape, way):
    ways = []

    def smooth(xs):
        return jrnn.scan(lambda h, x: (h / 2 + x,) * 2, xs[0], xs)

    def planner(problem):
        tiling = getattr(fastest(problem), "tiling", ChunkTiling(problem, 32))
        ways.append("spans" if tiling.spans > 1 else "tiles" if tiling.in_tiles else "in order")
        return fastest(problem)

    with jrnn.assume_gpu("H100"), default_promotion(), use_planner(planner):
        [decision] = jrnn.explain(smooth, jax.ShapeDtypeStruct(shape, "float32"))
    assert decision.implementation == "pallas"
    assert set(ways) == {way}


def test_a_long_filter_reads_its_inputs_where_they_lie(kernels):
    """So it needs no memory for copies of them, and isn't cut into pieces to bound that."""

    def smooth(pole, xs):
        return on_kernel(lambda y, x: (pole * y + (1 - pole) * x,) * 2, jnp.zeros(4), xs)[1]

    shapes = (4,), (2**25, 4)
    program = str(jax.make_jaxpr(smooth)(*(jax.ShapeDtypeStruct(x, "f4") for x in shapes)))
    assert "jrnn_kernel" in program
    assert "dynamic_slice" not in program
