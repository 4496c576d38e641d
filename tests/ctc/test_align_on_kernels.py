"""How `ctc_align` chooses the kernel, and that it equals scan there under every transform."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jrnn
from tests.ctc.batches import Batch, random_batch
from tests.support import assert_close
from tests.transforms.problems import Problem, assert_only_sums_weights, problem
from tests.transforms.table import TABLE

pytestmark = pytest.mark.usefixtures("kernels")

QUICK = {"explicit_sharding"}  # the other transforms wait for --slow


def path_losses(implementation, weights, xs, extras):
    logits = xs * weights["scale"][None, None] + weights["shift"][None, None]
    return -jrnn.ctc_align(logits, **extras, implementation=implementation).scores


@functools.cache
def alignment_problem():
    like = problem("ctc_loss")
    return Problem(path_losses, like.weights, like.xs, like.extras)


@pytest.mark.parametrize(
    "transform",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in TABLE],
)
def test_transform_equals_the_plain_call_on_scan(transform):
    row, case = TABLE[transform], alignment_problem()
    function, arguments, expected = row.build(functools.partial(path_losses, "pallas"), case)
    staged = function if hasattr(function, "lower") else jax.jit(function)
    compiled = staged.lower(*arguments).compile()

    assert_close(compiled(*arguments), expected)
    program = compiled.as_text()
    assert "mosaic_gpu" in program or "pallas_kernels_host_call" in program
    if row.data_parallel and jax.device_count() >= 4:
        assert_only_sums_weights(program, case.weights)


def both(batch, **options):
    """The alignment on the kernel, which must equal scan's, with every array traced."""

    @jax.jit
    def align(batch):
        call = functools.partial(batch.call, jrnn.ctc_align, **options)
        return call(implementation="pallas"), call(implementation="scan")

    found, expected = jax.device_get(align(batch))
    assert_close(found.scores, expected.scores, 1e-6)
    jax.tree.map(assert_array_equal, found._replace(scores=0), expected._replace(scores=0))
    return found


def test_bad_rows_wildcards_and_two_batch_axes():
    batch = random_batch(rows=8, frames=9, labels=4, blank_id=2)
    batch.logit_lengths[:], batch.label_lengths[:] = 8, 3
    batch.logits[0, 1, 2], batch.logits[1, 7, 0] = np.nan, np.inf
    batch.logit_lengths[2], batch.labels[3, 0] = 10, 2
    batch.logits[4, 3] = batch.logits[5, 3] = batch.logits[6, ::2, 0] = -np.inf
    batch.labels[5:7, 1], batch.logits[:, 8] = 50, np.nan
    batch = batch._replace(logits=batch.logits.astype(jnp.bfloat16))
    batch = jax.tree.map(lambda array: array.reshape(2, 4, *array.shape[1:]), batch)
    scores = both(batch, blank_id=-1, wildcard_id=50).scores
    assert np.isnan(scores[0]).all()
    assert np.isfinite(scores[1]).tolist() == [False, True, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 1), (4, 3)], ids=str)
def test_no_rows_frames_labels_or_batch_axes(shape):
    batch = Batch(np.zeros(shape, np.float32), np.zeros((*shape[:-2], 0), int), None, None)
    assert_array_equal(both(batch).path, 0)


def decision(dtype="float32", **options):
    logits = jax.ShapeDtypeStruct((5, 2, 3), jnp.dtype(dtype))
    [found] = jrnn.explain(jrnn.ctc_align, logits, [[1], [2]], time_major=True, **options)
    assert (found.operation, found.shape) == ("ctc_align", (5, 2, 3))
    return found


def test_the_kernel_is_the_default():
    assert decision().implementation == "pallas"


def test_float64_is_left_to_scan():
    with jax.enable_x64(), pytest.raises(jrnn.UnsupportedError, match="not in float64"):
        decision("float64", implementation="pallas")
