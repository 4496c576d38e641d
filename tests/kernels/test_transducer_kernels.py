"""The transducer's kernels against float64, across the boundaries of teams, chunks and strips."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jrnn
from pallas_kernels import transducer
from pallas_kernels.transducer import Nodes, Sizes
from pallas_kernels.transducer.team import TeamShape
from tests.kernels.test_ctc_kernels import ROUNDING, needs_mosaic, weights_for
from tests.support import assert_close
from tests.transducer.oracles import forward_backward

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def make_nodes(lengths, classes, dtype="float32", blank_id=0, seed=0):
    """A row for each (frames, labels), with NaN and wild labels in the padding."""
    rng = np.random.default_rng(seed)
    frames, labels = np.int32(lengths).T
    shape = len(frames), frames.max(), labels.max() + 1, classes
    logits = 2 * rng.standard_normal(shape, np.float32)
    ids = (rng.integers(1, classes, shape[::2], np.int32) + blank_id) % classes
    for row, (steps, count) in enumerate(zip(frames, labels, strict=True)):
        logits[row, steps:] = logits[row, :, count + 1 :] = np.nan
        ids[row, count:] = (-1) ** row * 2**30
    return Nodes(logits.astype(jnp.dtype(dtype)), ids, Sizes(frames, labels + 1))


@functools.partial(jax.jit, static_argnames="blank_id")
def loss_and_gradient(nodes, weights, blank_id=0):
    edges, softmax = transducer.measure_edges(nodes, blank_id=blank_id)
    loss, shares = transducer.sum_paths(edges, nodes.sizes, with_shares=True)
    d_edges = transducer.backtrace(shares, nodes.sizes, loss, weights)
    return loss, transducer.write_gradient(nodes, softmax, d_edges, blank_id=blank_id)


def check(nodes, blank_id=0):
    """Compares every row with the textbook's recursion, and returns the kernels' results."""
    weights = weights_for(nodes)
    result = jax.device_get(loss_and_gradient(nodes, weights, blank_id=blank_id))
    for logits, ids, frames, counts, weight, loss, gradient in zip(
        *jax.tree.leaves(nodes), weights, *result, strict=True
    ):
        if frames:
            real = np.s_[:frames, :counts]
            expected_loss, expected = forward_backward(logits[real], ids[: counts - 1], blank_id)
            assert_allclose(loss, expected_loss, rtol=1e-5, atol=1e-6)
            assert_close(gradient[real], weight * expected, ROUNDING[logits.dtype.name])
        else:
            assert loss == (0 if counts == 1 else np.inf)
        assert not gradient[np.isnan(logits.astype(np.float32))].astype(np.float32).any()
    return result


@pytest.mark.default_flags
@pytest.mark.parametrize(
    ("classes", "dtype", "gpu"),
    [
        (29, "bfloat16", "T4"),
        (1028, "float32", "H100"),
        slow(6, "float16", "T4"),
        slow(33, "float32", "A100"),
        slow(264, "bfloat16", "H100"),
        slow(1025, "float16", "L4"),
    ],
)
def test_every_kind_of_team(kernels, classes, dtype, gpu):
    rows = [(9, 4), (0, 0), (0, 1), (1, 0), (1, 4), (8, 3), (3, 1)]
    with jrnn.assume_gpu(gpu):
        check(make_nodes(rows, classes, dtype, blank_id=classes - 1), classes - 1)


@pytest.mark.default_flags
@pytest.mark.parametrize(
    ("frames", "labels"),
    [(11, [31, 32, 127]), slow(1, [128, 9]), slow(10, [383, 384, 512]), slow(3, [1024, 767, 5])],
    ids=["warps", "one frame", "two strips", "three strips"],
)
def test_rows_around_every_boundary(kernels, frames, labels):
    check(make_nodes([(max(1, frames - row), count) for row, count in enumerate(labels)], 3))


@pytest.mark.slow
def test_special_values_cross_strips_but_not_rows(kernels):
    nodes = make_nodes([(10, 512)] * 3, 3)
    nodes.logits[:, 1:-1:3, ::5, 0] = -2e4
    losses, gradient = check(nodes)

    nodes.logits[nodes.logits == -2e4] = -np.inf
    nodes.logits[0, 4, 100, 2] = np.nan
    nodes.logits[1, :, 383] = -np.inf
    spoiled = jax.device_get(loss_and_gradient(nodes, weights_for(nodes), blank_id=0))
    assert_array_equal(spoiled[0][:2], [np.nan, np.inf])
    assert np.isnan(spoiled[1][0]).all()
    assert not spoiled[1][1].any()
    assert not spoiled[1][2][nodes.logits[2] == -np.inf].any()
    assert_close([each[2] for each in spoiled], [losses[2], gradient[2]], 1e-5)


def test_teams_cover_any_number_of_classes():
    for classes, dtype in itertools.product([*range(1, 4200), 50_001, 2**18], ROUNDING):
        shape = TeamShape.choose(classes, jnp.dtype(dtype))
        covered = shape.lanes * shape.vector * shape.loads * shape.tiles
        assert classes <= covered < 2 * classes
        assert classes % shape.vector == 0
        assert shape.vector * jnp.dtype(dtype).itemsize <= 16
        assert 32 % shape.lanes == 0
        assert 1 <= shape.nodes <= shape.lanes
        assert shape.tiles == 1 or (shape.lanes, shape.nodes) == (32, 1)


def describe(batch, frames, counts, classes, dtype="float32"):
    logits = jax.ShapeDtypeStruct((batch, frames, counts, classes), jnp.dtype(dtype))
    labels, size = (jax.ShapeDtypeStruct(shape, "i4") for shape in [(batch, counts), (batch,)])
    return Nodes(logits, labels, Sizes(size, size))


@needs_mosaic
@pytest.mark.slow
def test_lowers_for_cuda_as_four_launches():
    arguments = describe(8, 500, 600, 4096, "bfloat16"), jax.ShapeDtypeStruct((8,), "f4")
    lowered = loss_and_gradient.trace(*arguments).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic") == 4


@pytest.mark.parametrize(
    ("nodes", "blank_id", "message"),
    [
        (describe(2**11, 2**10, 2**10, 2), 0, r"B \* T \* \(N \+ 1\) up to"),
        (describe(1, 9, 3, 2, "float8_e5m2"), 0, "not float8_e5m2"),
        (describe(1, 9, 3, 2), 2, "blank_id is 2"),
        (describe(1, 9, 3, 2)._replace(next_labels=np.int32([[1, 1]])), 0, "next_labels must be"),
        (describe(2, 9, 3, 2)._replace(sizes=Sizes(*np.int32([[9], [3]]))), 0, "sizes must be"),
    ],
)
def test_what_would_leave_its_arrays_is_refused(nodes, blank_id, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(transducer.measure_edges, blank_id=blank_id), nodes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "frames", "labels", "classes", "dtype"),
    [
        (300, 17, 40, 29, "float32"),
        (67, 33, 0, 2, "bfloat16"),
        (5, 200, 511, 12, "float32"),
        (2, 700, 2100, 5, "float32"),
        (3, 40, 16, 5000, "bfloat16"),
        (7, 25, 7, 500, "float32"),
    ],
)
def test_awkward_sizes_are_right_and_repeat_exactly(batch, frames, labels, classes, dtype):
    others = np.random.default_rng(0).integers(0, [frames + 1, labels + 1], (batch - 1, 2))
    nodes = make_nodes([(frames, labels), *others], classes, dtype, blank_id=1)
    first = check(nodes, blank_id=1)
    for _ in range(3):
        again = loss_and_gradient(nodes, weights_for(nodes), blank_id=1)
        assert [np.asarray(x).tobytes() for x in again] == [x.tobytes() for x in first]
