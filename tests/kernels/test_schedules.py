"""Every schedule of the recurrence kernels against scan in float64, and the planner's choices."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrnn
from jrnn import _platform
from pallas_kernels.recurrence import layer as kernel_layer
from pallas_kernels.recurrence import planner
from pallas_kernels.recurrence.plan import Plan, Work
from pallas_kernels.simt import SHARED_WORDS
from tests.recurrence.helpers import (
    MinimalCell,
    TraceCell,
    assert_equal,
    differentiator,
    in_float64,
    normal,
    random_params,
    random_state,
)
from tests.support import assert_close, tolerance

# name: layer, batch, dtype, and the plan's schedule, blocks, rows, warps, idle warps, splits and
# weight registers. No two share a layer, so none can be served by another's cached trace.
FORCED = {
    "thread": (jrnn.Bidirectional(jrnn.GRUCell(1)), 5, "float32", ("thread", 1, 2)),
    "thread-pair": (jrnn.LSTMCell(2, peephole=True), 3, "bfloat16", ("thread", 1, 1)),
    "block": (jrnn.GRUCell(19), 3, "float32", ("block", 1, 2, 8, 4, 2)),
    "block-passes": (jrnn.LSTMCell(34), 13, "float16", ("block", 1, 12, 4, 0, 1, 16)),
    "cluster": (jrnn.Bidirectional(TraceCell(37)), 7, "float32", ("cluster", 3, 6, 8, 4, 1)),
    "cluster-16-bit": (jrnn.GRUCell(50), 5, "bfloat16", ("cluster", 2, 4, 4, 0, 2, 8)),
    "grid": (jrnn.Bidirectional(MinimalCell(41)), 5, "float32", ("grid", 3, 2, 4, 0, 1, 8)),
    "grid-16-bit": (jrnn.LSTMCell(49), 11, "bfloat16", ("grid", 2, 10, 8, 4, 2)),
    "step": (jrnn.Bidirectional(TraceCell(35)), 7, "float32", ("step", 2, 3)),
    "step-16-bit": (jrnn.GRUCell(131), 5, "bfloat16", ("step", 1, 2)),
}


def random_problem(layer, batch, steps, inputs, dtype, kinds=("mask", "resets"), seed=0):
    random = np.random.default_rng(seed)
    choices = {
        "lengths": random.integers(0, steps + 1, batch),
        "mask": random.random((batch, steps)) < 0.8,
        "resets": random.random((batch, steps)) < 0.1,
    }
    arrays = {kind: choices[kind] for kind in kinds}
    xs = normal(batch, steps, inputs)
    if "mask" in arrays:
        xs[~arrays["mask"]] = np.nan
    params, xs = jax.tree.map(lambda x: x.astype(dtype), (random_params(layer, inputs), xs))
    return (params, xs, random_state(layer, (batch,))), arrays


def check(layer, arguments, arrays, **options):
    """Checks values and gradients, and that they are the same bits each time."""
    fused = differentiator(layer, implementation="pallas", **options)
    on_scan = differentiator(layer, implementation="scan", **options)
    results = fused(*arguments, **arrays)
    assert_close(results, in_float64(on_scan, *arguments, **arrays), tolerance(arguments[1].dtype))
    for _ in range(3 if jax.default_backend() == "gpu" else 0):
        assert_equal(fused(*arguments, **arrays), results)


@pytest.fixture(params=FORCED)
def forced(request, monkeypatch):
    """A layer and its arguments, with the planner overruled."""
    layer, batch, dtype, fields = FORCED[request.param]
    asked = set()

    def choose_plan(work):
        asked.add(work.backward)
        return Plan(work, *fields)

    monkeypatch.setattr(kernel_layer, "choose_plan", choose_plan)
    yield functools.partial(random_problem, layer, batch, dtype=dtype), layer
    assert asked == {False, True}


def test_each_schedule_equals_scan(kernels, forced):
    make_problem, layer = forced
    check(layer, *make_problem(steps=7, inputs=3))


@pytest.mark.parametrize("fields", [("cluster", 2, 2), ("step", 1, 2)], ids=lambda each: each[0])
def test_recurrent_dropout_crosses_blocks_and_launches(kernels, fields, monkeypatch):
    monkeypatch.setattr(kernel_layer, "choose_plan", lambda work: Plan(work, *fields))
    cell = jrnn.GRUCell(20 + fields[1], recurrent_dropout=0.4)
    arguments, arrays = random_problem(cell, 3, 4, 2, "float32")
    fused, on_scan = (
        differentiator(cell, implementation=name, dropout_key=jax.random.key(0))(
            *arguments, **arrays
        )
        for name in ("pallas", "scan")
    )
    assert_close(fused, on_scan, tolerance("float32"))


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2")
def test_each_schedule_lowers_for_cuda(forced, monkeypatch):
    monkeypatch.setattr(_platform, "unsupported_reason", lambda: None)
    make_problem, layer = forced
    arguments, arrays = make_problem(steps=11, inputs=3)
    traced = differentiator(layer, implementation="pallas").trace(*arguments, **arrays)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 2


def work(batch, hidden, dtype, backward, gates=4):
    return Work(batch, 1, hidden, gates, np.dtype(dtype), backward, streamed_words=15)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_at_a_small_batch_the_weights_stay_on_chip_at_every_size(dtype):
    sizes = itertools.product([1, 3, *range(16, 1025, 16)], (False, True))
    plans = [planner.choose_plan(work(1, hidden, dtype, backward)) for hidden, backward in sizes]
    assert "step" not in {plan.schedule for plan in plans}


def test_the_planner_uses_every_schedule():
    sizes = (32, 1), (32, 64), (32, 256), (32, 1024), (1024, 1024)
    plans = [planner.choose_plan(work(*size, jnp.bfloat16, False)) for size in sizes]
    assert [plan.schedule for plan in plans] == ["thread", "block", "cluster", "grid", "step"]


def test_weights_that_fit_on_no_chip_take_the_step_schedule():
    assert planner.choose_plan(work(1, 1024, jnp.float32, False, gates=16)).schedule == "step"


def test_inputs_that_overflow_the_thread_schedule_take_another():
    crowded = Work(5000, 1, 2, 60, np.dtype("float32"), backward=True, streamed_words=242)
    assert planner.choose_plan(crowded).grid.shared_words <= SHARED_WORDS


def test_64_bit_mode_changes_nothing(kernels):
    cell = jrnn.GRUCell(6)
    with jax.enable_x64(True):
        check(cell, *random_problem(cell, 3, 4, 2, "float32"))


def test_long_rows_that_are_padded_for_alignment_equal_scan(kernels):
    layer = jrnn.Bidirectional(jrnn.GRUCell(129))
    check(layer, *random_problem(layer, 3, 4, 130, "float32"))


def test_an_impossible_plan_is_refused():
    with pytest.raises(ValueError, match="can't follow"):
        Plan(work(8, 64, jnp.float32, False), "block", rows=5)


def test_a_cell_that_is_too_large_is_refused_with_the_reason(kernels):
    cell = jrnn.LSTMCell(1025)
    params = jax.eval_shape(lambda: cell.init(jax.random.key(0), 2))
    with pytest.raises(jrnn.UnsupportedError, match="limit of 1024"):
        jrnn.explain(jrnn.run, cell, params, np.ones((1, 1, 2), "f4"), implementation="pallas")


def test_more_steps_than_32_bits_count_are_refused(kernels):
    cell = jrnn.GRUCell(1)
    xs = jax.ShapeDtypeStruct((2**16, 2**15, 1), jnp.float32)
    with pytest.raises(jrnn.UnsupportedError, match="B · T"):
        jrnn.explain(jrnn.run, cell, random_params(cell, 1), xs, implementation="pallas")


HIDDEN_SIZES = [1, 2, 3, 15, 16, 17, 31, 33, 63, 64, 65, 96, 127, 128, 129, 200, 255, 257, 320]
HIDDEN_SIZES += [383, 511, 513, 650, 768, 769, 1023, 1024]
BATCHES = [1, 2, 3, 5, 7, 8, 9, 15, 17, 31, 33, 64, 67, 131, 133, 265, 500]
CELLS = [
    jrnn.LSTMCell,
    jrnn.GRUCell,
    jrnn.ElmanCell,
    functools.partial(jrnn.LSTMCell, peephole=True, forget_bias=1.0, use_bias=False),
    TraceCell,
]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5 * len(HIDDEN_SIZES)))
def test_awkward_sizes_equal_scan(seed):
    random = np.random.default_rng(seed)
    kind, size = divmod(seed, len(HIDDEN_SIZES))
    cell = CELLS[kind](HIDDEN_SIZES[size])
    layer = jrnn.Bidirectional(cell) if random.random() < 0.3 else cell
    sizes = [int(random.choice(each)) for each in (BATCHES, [1, 2, 3, 7, 8, 9, 17], [1, 5, 32])]
    dtype = random.choice(["float32", "bfloat16", "float16"])
    kinds = [kind for kind in ("lengths", "mask", "resets") if random.random() < 0.4]
    problem = random_problem(layer, *sizes, dtype, kinds, seed)
    check(layer, *problem, reverse=bool(random.random() < 0.3))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "hidden"), [(32, 64), (32, 256), (64, 512), (300, 1024)])
def test_long_sequences_equal_scan(batch, hidden):
    """Enough steps, and more teams than can run at once, for a race or a hang to show."""
    layer = jrnn.Bidirectional(jrnn.GRUCell(hidden))
    check(layer, *random_problem(layer, batch, 12_000 // batch, 8, "bfloat16"))


class WideCell(jrnn.GatedCell):
    num_gates = 10

    def gates(self, unit_params, state, from_input, from_hidden):
        return sum(jnp.tanh(x + h) for x, h in zip(from_input, from_hidden, strict=True)) / 10


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "cell", [jrnn.LSTMCell(1024, peephole=True), jrnn.GRUCell(901), WideCell(800)]
)
def test_large_batches_of_large_cells_equal_scan(cell, dtype):
    """The planner's own choice of the step schedule, with more steps than are unrolled."""
    check(cell, *random_problem(cell, 1001, 13, 133, dtype))
