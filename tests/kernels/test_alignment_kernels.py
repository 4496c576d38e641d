"""The alignment kernels find scan's very path, across the boundaries of segments and windows."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jrnn
from jrnn import _platform
from jrnn._logits._frames import softmax_terms
from jrnn.ctc import _viterbi
from pallas_kernels.ctc import Problem, alignment
from pallas_kernels.ctc.alignment import Tiling
from tests.ctc.batches import Batch
from tests.kernels.test_ctc_kernels import describe, make_problem, needs_mosaic

SMALL = Tiling(segment=16, most_threads=128)  # windows start at states 0, 112, 224, ...
HOUR = (1, 180_000, 32, 50_000)


@functools.partial(jax.jit, static_argnames=("blank_id", "tiling"))
def on_kernels(problem, blank_id=0, tiling=None):
    return alignment.best_path(problem, blank_id=blank_id, tiling=tiling)


@functools.partial(jax.jit, static_argnames="blank_id")
def on_scan(problem, blank_id=0):
    def row(scores, labels, frames, label_length):
        padding = softmax_terms(scores, jnp.int32(0), blank_id)[0]
        real = jnp.arange(len(scores)) < frames
        scores = jnp.where(real[:, None], scores, padding)
        possible, columns = _viterbi.best_path(scores, labels, label_length, blank_id=blank_id)
        return possible, jnp.where(possible, columns, 0)

    return jax.vmap(row)(*problem)


def check(problem, blank_id=0, tiling=None):
    """Compares with scan, and returns which rows have a path."""
    expected = on_scan(problem, blank_id)
    jax.tree.map(assert_array_equal, on_kernels(problem, blank_id, tiling), expected)
    return np.asarray(expected[0])


def without_repeats(labels):
    return np.arange(labels.shape[-1]) % 2 + 1


def around_each_boundary():
    """Rows that end around a segment's end, and whose labels just fill windows or spill over."""
    short = [(0, 0), (0, 1), (1, 1), (2, 3), (15, 4), (16, 4), (17, 4), (31, 0), (32, 16)]
    problem = make_problem([*short, (200, 127), (208, 128), (241, 239), (240, 240), (255, 240)], 4)
    problem.labels[-3:] = without_repeats(problem.labels)  # paths along a window's very edge
    return problem


def test_rows_around_every_boundary(kernels):
    problem = around_each_boundary()
    problem.logits[::2] = problem.logits[::2].round()  # ties
    assert np.flatnonzero(~check(problem, tiling=SMALL)).tolist() == [1, 3]


@pytest.mark.slow
def test_checkpoints_in_groups_give_the_same_path(kernels):
    tiling = Tiling(segment=16, most_threads=128, checkpoint_bytes=450_000)
    assert tiling.groups(14, 255, 240) == (3, 6)
    assert check(around_each_boundary(), tiling=tiling).sum() == 12


@pytest.mark.slow
@pytest.mark.default_flags
def test_the_usual_tiling_with_only_the_oldest_instructions(kernels):
    problem = make_problem([(720, 520), (530, 511), (239, 100), (480, 256)], 9, blank_id=8)
    problem.labels[1] = without_repeats(problem.labels)
    with jrnn.assume_gpu("T4"):
        assert check(problem, blank_id=8).all()


# Each makes scores from standard normal ones. Near ties are decided by how the sums round.
SCORES = {
    "ties": lambda x: np.round(x) / 2,
    "near ties": lambda x: np.round(x) * 0.3,
    "all alike": np.zeros_like,
    "forbidden": lambda x: np.where(x < -1.2, -np.inf, x),
    "where halves run out": lambda x: np.round(2 * x) / 2 - np.where(x < 0, 2**23, 2**22),
    "masked by a number": lambda x: np.where(x < 0, -1e9, x),
    "sums that overflow": lambda x: np.where(x < -0.5, np.finfo(np.float32).min, x),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SCORES)
def test_sums_round_as_on_scan(kernels, kind):
    problem = make_problem([(40, count) for count in range(24)], 4)
    scores = SCORES[kind](problem.logits / 2).astype(np.float32)
    assert check(problem._replace(logits=scores), tiling=SMALL).any()


def test_nan_and_bad_values_stay_in_their_rows_and_inside_the_arrays(kernels):
    problem = make_problem([(40, count) for count in range(24)], 4)
    clean = on_scan(problem)
    problem.logits[1, 7], problem.logits[2, 20, 1], problem.logits[3, 0] = np.nan, np.nan, np.inf
    problem.labels[4], problem.labels[5] = -7, 2**31 - 1
    problem.logit_lengths[6:8] = problem.label_lengths[8:10] = -1, 2**31 - 1
    for actual, expected in zip(on_kernels(problem, 0, SMALL), clean, strict=True):
        assert_array_equal(actual[10:], expected[10:])


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize("shape", [HOUR, (4, 1_800_000, 32, 500_000)], ids=["an hour", "days"])
def test_long_rows_lower_for_cuda_with_no_array_of_every_label_at_every_frame(shape, monkeypatch):
    monkeypatch.setattr(_platform, "unsupported_reason", lambda: None)
    align = jax.jit(functools.partial(jrnn.ctc_align, implementation="pallas"))
    text = align.trace(*describe(*shape)[:2]).lower(lowering_platforms=("cuda",)).as_text()
    sizes = [math.prod(map(int, each.split("x"))) for each in re.findall(r"<([\dx]*\d)x", text)]
    assert "custom_call @mosaic" in text
    assert 4 * max(sizes) < (1e9 if shape == HOUR else 3e9)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (describe(1, 9, 3, 2**28), "V and N below"),
        (describe(2**20, 2**8, 3, 2), "V and N below"),
        (describe(1, 9, 3, 2, "bfloat16"), "not in bfloat16"),
        (Problem(*describe(2, 9, 3, 2)[:3], np.int32([2])), "label_lengths must be"),
    ],
)
def test_what_would_leave_its_arrays_is_refused(problem, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(on_kernels, problem)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        (300, 64, 100, 20, "bfloat16"),
        (33, 800, 1025, 255, "float16"),
        (5, 9000, 3, 4000, "float32"),
    ],
    ids=str,
)
def test_large_batches_follow_scan_and_repeat_exactly(shape):
    batch, frames, classes, labels, dtype = shape
    others = np.random.default_rng(0).integers(0, [frames + 1, labels + 1], (batch - 1, 2))
    rows = Batch(*make_problem([(frames, labels), *others], classes, dtype))
    align = jax.jit(
        lambda rows, name: rows.call(jrnn.ctc_align, implementation=name), static_argnums=1
    )
    expected = align(rows, "scan")
    assert np.isfinite(expected.scores[0])
    for _ in range(5):
        found = align(rows, "pallas")
        for name in ("path", "starts", "ends"):
            assert_array_equal(getattr(found, name), getattr(expected, name))


@pytest.mark.gpu
def test_two_hours_follow_the_planted_path():
    frames, labels = 2 * HOUR[1], 2 * HOUR[3]
    assert Tiling().groups(1, frames, labels)[0] > 1
    rng = np.random.default_rng(0)
    ids, path = rng.integers(1, 32, labels), np.zeros(frames, int)
    path[2 * np.sort(rng.choice(frames // 2, labels, replace=False))] = ids
    logits = rng.random((frames, 32), np.float32) + 2 * np.eye(32, dtype=np.float32)[path]
    assert_array_equal(jrnn.ctc_align(logits, ids, implementation="pallas").path, path)
