"""The CTC kernels against float64, across the boundaries of lanes, warps, blocks and tiles."""

import functools
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jrnn
from pallas_kernels import TARGETS, Target, ctc, current_target
from pallas_kernels.ctc import Problem, Tiling
from pallas_kernels.ctc.lattice import lattice_memory
from pallas_kernels.target import pin_target
from tests.ctc import oracles
from tests.support import assert_close

MOST_LABELS = 31_759
ROUNDING = {"float32": 1e-5, "bfloat16": 2**-8, "float16": 2**-11}
needs_mosaic = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2"
)


def make_problem(lengths, classes, dtype="float32", blank_id=0, seed=0):
    """A row for each (frames, labels), with NaN in the padding."""
    rng = np.random.default_rng(seed)
    frames, labels = np.int32(lengths).T
    logits = 2 * rng.standard_normal((len(frames), frames.max(), classes), np.float32)
    logits[np.arange(frames.max())[None] >= frames[:, None]] = np.nan
    ids = (rng.integers(1, classes, (len(frames), labels.max()), np.int32) + blank_id) % classes
    return Problem(logits.astype(jnp.dtype(dtype)), ids, frames, labels)


@functools.partial(jax.jit, static_argnames=("blank_id", "tiling"))
def loss_and_gradient(problem, weights, **options):
    residuals = ctc.forward(problem, **options)
    return residuals.loss, ctc.backward(problem, residuals, weights, **options)


def weights_for(problem):
    return np.resize(np.float32([2, -3, 1]), len(problem.logits))


def check(problem, blank_id=0, tiling=None):
    """Compares every row with the textbook's recursion, and returns the kernels' results."""
    weights = weights_for(problem)
    result = jax.device_get(loss_and_gradient(problem, weights, blank_id=blank_id, tiling=tiling))
    for logits, ids, frames, labels, weight, loss, gradient in zip(
        *problem, weights, *result, strict=True
    ):
        ids = ids[:labels]
        possible = frames >= labels + (ids[1:] == ids[:-1]).sum()
        if possible and frames:
            expected_loss, expected = oracles.textbook_loss(logits[:frames], ids, blank_id)
            assert_allclose(loss, expected_loss, rtol=1e-5, atol=1e-6)
            assert_close(gradient[:frames], weight * expected, ROUNDING[logits.dtype.name])
        else:
            assert loss == (0 if possible else np.inf)
        assert not gradient[frames if possible else 0 :].astype(np.float32).any()
    return result


def around_each_window(tiling):
    """Rows that just fill some number of warps or just spill over, in unequal numbers of chunks."""
    stride = (32 - tiling.halo) * tiling.states
    full = range(32 * tiling.states - 1, tiling.width, stride)
    labels = [*full, *(count + 1 for count in full[:-1])]
    rows = [(count * 3 // 2 + index, count) for index, count in enumerate(labels)]
    return [*rows, (0, 0), (0, 1), (1, 1), (2, 0), (labels[-1] - 1, labels[-1])]


SEVERAL_BLOCKS = Tiling(states=2, chunk=3, warps=2, blocks=2, vector=1, loads=1)


@pytest.mark.parametrize(
    ("tiling", "classes", "dtype"),
    [
        (SEVERAL_BLOCKS, 37, "float32"),
        (Tiling(1, 8, 2, 1, vector=1, loads=2), 71, "bfloat16"),
        (Tiling(4, 8, 1, 3, vector=8, loads=1), 264, "float16"),
        pytest.param(Tiling(8, 1, 2, 1, vector=4, loads=2), 260, "float32", marks=pytest.mark.slow),
    ],
    ids=["blocks", "odd 16-bit frames", "wide loads", "many states"],
)
def test_rows_around_every_boundary(kernels, tiling, classes, dtype):
    blank_id = classes - 1
    check(make_problem(around_each_window(tiling), classes, dtype, blank_id), blank_id, tiling)


@pytest.mark.default_flags
@pytest.mark.parametrize(
    ("gpu", "tiling", "dtype"),
    [
        ("A100", SEVERAL_BLOCKS, "float32"),
        ("T4", Tiling(1, 8, 1, 1, vector=1, loads=2), "bfloat16"),
        pytest.param("T4", Tiling(4, 8, 1, 3, 1, 2), "float16", marks=pytest.mark.slow),
    ],
)
def test_rows_around_every_boundary_without_clusters(kernels, gpu, tiling, dtype):
    rows = around_each_window(tiling) if tiling.chain > 1 else [(50, 31), (9, 3), (0, 0), (2, 3)]
    with jrnn.assume_gpu(gpu):
        check(make_problem(rows, 37, dtype), tiling=tiling)


@pytest.mark.slow
@pytest.mark.parametrize("frame", [0, 90, 200], ids=["first frame", "first half", "second half"])
def test_extreme_logits_cross_blocks_but_not_rows(kernels, frame):
    problem = make_problem(around_each_window(SEVERAL_BLOCKS), 37, blank_id=36)
    problem.logits[:, frame, 36] = -2e5
    problem.logits[:, 1::7, 5] = -2e5
    losses, gradient = check(problem, 36, SEVERAL_BLOCKS)

    problem.logits[2, frame, 0] = np.nan
    problem.logits[3, frame] = -np.inf
    problem.logits[problem.logits == -2e5] = -np.inf
    problem.logits[5, :, 5] = np.maximum(problem.logits[5, :, 5], -1e30)
    weights = weights_for(problem)
    spoiled = jax.device_get(
        loss_and_gradient(problem, weights, blank_id=36, tiling=SEVERAL_BLOCKS)
    )
    assert_array_equal(spoiled[0][2:4], [np.nan, np.inf])
    assert not spoiled[1][3].any()
    assert not spoiled[1][problem.logits == -np.inf].any()
    others = [0, 1, 4, 5, 6]
    assert_close([each[others] for each in spoiled], [losses[others], gradient[others]], 1e-5)


def test_tolls_cross_warps_and_blocks(kernels):
    problem = make_problem(around_each_window(SEVERAL_BLOCKS), 37, blank_id=36)
    problem.logits[..., 5] = -1e7
    problem.logits[..., 6] -= 1e5
    problem.logits[:, :3, 7] = -1e9  # allowed later, so it has no toll
    problem.labels[:, :3] = 8, 9, 10
    check(problem, 36, SEVERAL_BLOCKS)


def describe(batch, frames, classes, labels, dtype="float32"):
    shapes = [(batch, labels), (batch,), (batch,)]
    logits = jax.ShapeDtypeStruct((batch, frames, classes), jnp.dtype(dtype))
    return Problem(logits, *(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes))


@needs_mosaic
@pytest.mark.parametrize(
    "shape",
    [
        (500, 100, 50_001, 0, "float16"),
        (8, 4000, 5000, 1000, "bfloat16"),
        pytest.param((1, 20_000, 32, 5000), marks=pytest.mark.slow),
        pytest.param((1, 40_000, 100, MOST_LABELS), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_lowers_for_cuda_as_three_launches(shape):
    weights = jax.ShapeDtypeStruct(shape[:1], jnp.float32)
    traced = loss_and_gradient.trace(describe(*shape), weights, blank_id=0)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic") == 3


@needs_mosaic
def test_the_value_alone_saves_nothing():
    traced = jax.jit(functools.partial(ctc.loss, blank_id=0)).trace(describe(3, 1000, 7, 200))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    shapes = re.findall(r"tensor<((?:\d+x)+)[if]32>", text)
    assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) == 3 * 1000 * 7
    assert text.count("custom_call @mosaic") == 2


def test_the_rule_fits_every_size_up_to_the_limit():
    with pin_target(TARGETS["H100"]):
        for labels in range(MOST_LABELS + 1):
            assert Tiling.choose(32, labels, jnp.float32).width > labels
    for classes, dtype in itertools.product(range(1, 2100), ROUNDING):
        tiling = Tiling.choose(classes, 1, jnp.dtype(dtype))
        assert classes % tiling.vector == 0
        assert tiling.vector * jnp.dtype(dtype).itemsize <= 16


@pytest.mark.parametrize("kib", [64, 99, 163, 227])
@pytest.mark.parametrize("sms", [1, 2, 3, 7, 14, 20, 200])
def test_any_gpu_takes_a_row_whole_or_says_why_not(sms, kib):
    with pin_target(Target.of((8, 0), sms, 1024 * kib)):
        for labels in [*range(0, MOST_LABELS, 97), MOST_LABELS]:
            if ctc.unsupported_reason((1, 9, 3), labels, "float32"):
                assert sms < 22
                continue
            tiling = Tiling.choose(3, labels, "float32")
            assert tiling.width > labels
            assert 2 * tiling.blocks <= sms
            assert (
                lattice_memory(tiling, with_occupancy=True).words <= current_target().shared_words
            )


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (describe(1, 9, 3, MOST_LABELS + 1), {}, f"up to {MOST_LABELS} labels"),
        (describe(2**20, 2**8, 3, 2), {}, r"B \* T and V below"),
        (describe(1, 9, 3, 2, "float8_e5m2"), {}, "not float8_e5m2"),
        (describe(1, 9, 3, 2), {"blank_id": 3}, "blank_id is 3"),
        (describe(2, 9, 3, 2)._replace(logit_lengths=np.int32([9])), {}, "logit_lengths must be"),
        (describe(1, 9, 3, 244), {"tiling": SEVERAL_BLOCKS}, "doesn't fit 244 labels"),
    ],
)
def test_what_would_leave_its_arrays_is_refused(problem, options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(ctc.loss, **{"blank_id": 0, **options}), problem)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(80))
def test_awkward_sizes_are_right_and_repeat_exactly(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice([0, 1, 7, 31, 32, 55, 56, 103, 104, 256, 391, 392, 487, 488, 967, 968])
    classes = rng.choice([2, 3, 31, 32, 33, 64, 66, 100, 129, 511, 513, 1024, 1028, 2050, 5001])
    batch = rng.choice([1, 2, 5] if labels > 104 or classes > 513 else [1, 3, 7, 67, 133])
    frames = labels * rng.choice([1, 2]) + rng.choice([1, 2, 15, 16, 17, 33])
    lengths = [(frames, labels), *rng.integers(0, [frames + 1, labels + 1], (batch - 1, 2))]
    blank_id = int(rng.integers(classes))
    problem = make_problem(lengths, classes, list(ROUNDING)[seed % 3], blank_id, seed)

    first = check(problem, blank_id)
    for _ in range(3):
        again = loss_and_gradient(problem, weights_for(problem), blank_id=blank_id, tiling=None)
        assert [np.asarray(x).tobytes() for x in again] == [x.tobytes() for x in first]


@pytest.mark.gpu
@pytest.mark.parametrize("labels", [3847, 3848, 7939, 7940, MOST_LABELS])
def test_the_longest_chains_follow_the_only_path(labels):
    """With as many frames as labels, and no two alike in a row, frame t must be label t."""
    problem = make_problem([(labels, labels)], 4)
    problem.labels[:] = 1 + np.arange(labels) % 3
    log_probs, path = oracles.log_probabilities(problem.logits[0]), np.eye(4)[problem.labels[0]]
    loss = jax.jit(functools.partial(ctc.loss, blank_id=0))(problem)
    assert_close(loss[0], -(log_probs * path).sum(), 1e-5)
    if labels < MOST_LABELS:  # which would take 12 GB
        _, gradient = loss_and_gradient(problem, np.float32([1]), blank_id=0)
        assert_close(gradient[0], np.exp(log_probs) - path, 1e-3)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31_do_not_wrap():
    row = make_problem([(90, 20)], 50_000, "bfloat16")
    expected = check(row)
    problem = Problem(*(jnp.repeat(array, 480, axis=0) for array in row))
    assert problem.logits.size > 2**31
    results = loss_and_gradient(problem, np.full(480, 2, np.float32), blank_id=0)
    assert [np.asarray(x[-1]).tobytes() for x in results] == [x.tobytes() for x in expected]
