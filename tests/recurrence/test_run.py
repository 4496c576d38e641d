"""What `run` promises beyond its values: types, empty inputs, streaming and compilation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jrnn
from tests.recurrence import reference
from tests.recurrence.helpers import (
    DirectionCell,
    TraceCell,
    all_finite,
    assert_equal,
    bits,
    differentiator,
    in_float64,
    normal,
    random_params,
    random_state,
    runner,
    take,
)
from tests.support import assert_close, tolerance

CELL = jrnn.ElmanCell(4)
PARAMS, XS = random_params(CELL, 3), normal(2, 5, 3)
run = functools.partial(jrnn.run, implementation="scan")


@pytest.mark.parametrize(
    ("xs_type", "params_type", "dtype", "output_type", "state_type"),
    [
        ("bfloat16", "bfloat16", None, "bfloat16", "float32"),
        ("bfloat16", "float32", None, "float32", "float32"),
        ("float16", "bfloat16", None, "float32", "float32"),
        ("float32", "float32", "bfloat16", "bfloat16", "float32"),
        ("float32", "float32", None, "float32", "float32"),
        ("float64", "float32", None, "float64", "float64"),
    ],
)
def test_types(xs_type, params_type, dtype, output_type, state_type):
    params = jax.tree.map(lambda leaf: leaf.astype(params_type), PARAMS)
    given = np.zeros((2, 4), np.float16)
    with jax.enable_x64(True):
        engine = differentiator(CELL, dtype=dtype, implementation="scan")
        (state, ys), gradients = engine.eval_shape(params, XS.astype(xs_type), given)
    assert (ys.dtype, state.dtype) == (output_type, state_type)
    assert (gradients[0]["bias"].dtype, gradients[1].dtype) == (params_type, xs_type)


@pytest.mark.parametrize("checkpoint_every", [None, 2])
def test_the_gradient_of_16_bit_weights_is_summed_in_float32(checkpoint_every):
    params = jax.tree.map(lambda leaf: np.zeros_like(leaf, jnp.bfloat16), PARAMS)
    xs = np.ones((1, 2048, 3), jnp.bfloat16)  # a bfloat16 sum of ones sticks at 256

    def loss(params):
        return run(CELL, params, xs, checkpoint_every=checkpoint_every)[1].sum()

    assert_equal(jax.jit(jax.grad(loss))(params)["input_kernel"], np.full((3, 4), 2048))


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (0, 3), (2, 0, 5, 3)])
def test_empty_inputs_give_empty_outputs(shape, implementation):
    layer = jrnn.Stack([jrnn.Bidirectional(jrnn.LSTMCell(2)), jrnn.GRUCell(4)], dropout=0.5)
    params, state = random_params(layer, 3), random_state(layer, shape[:-2])
    engine = differentiator(layer, checkpoint_every=2, implementation=implementation)
    arrays = {"lengths": np.zeros(shape[:-2], int), "resets": np.ones(shape[:-1], bool)}
    (final, ys), gradients = engine(params, np.zeros(shape, np.float32), state, **arrays)
    assert ys.shape == (*shape[:-1], 4)
    assert_equal(final, state)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradients[0]))


def test_lists_and_strided_numpy_arrays_are_accepted():
    xs = normal(5, 2, 6).swapaxes(0, 1)[..., ::2]
    mask = bits("11011", "01111")
    result = run(CELL, PARAMS, xs, lengths=[5, 3], mask=mask.tolist())
    assert_close(result, reference.run(CELL, PARAMS, xs, lengths=[5, 3], mask=mask))
    assert run(CELL, PARAMS, xs[:0], lengths=[])[1].shape == (0, 5, 4)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32])
def test_traced_lengths_may_be_any_integer_type(dtype):
    xs, lengths = normal(2, 300, 3), np.array([100, 0], dtype)
    result = runner(CELL, implementation="scan")(PARAMS, xs, lengths=lengths)
    assert_close(result, reference.run(CELL, PARAMS, xs, lengths=lengths))


@pytest.mark.parametrize(
    ("arrays", "reverse", "restarts"),
    [
        ({"resets": bits("10000")}, True, True),
        ({"resets": bits("00010"), "lengths": [3]}, False, False),
        ({"resets": bits("00010"), "mask": bits("11100")}, False, True),
    ],
    ids=["before-step-0-in-reverse", "past-the-length", "on-a-masked-step"],
)
def test_which_resets_reach_the_returned_state(arrays, reverse, restarts):
    cell = TraceCell(4)
    state, _ = run(cell, random_params(cell, 3), XS[:1], reverse=reverse, **arrays)
    assert np.array_equal(state.trace, cell.initial_state((1,)).trace) == restarts


def test_a_reset_clears_nan():
    xs = XS.copy()
    xs[:, 1] = np.nan
    state, ys = run(CELL, PARAMS, xs, resets=bits("00100", "00100"))
    assert_close((state, np.asarray(ys)[:, 2:]), reference.run(CELL, PARAMS, xs[:, 2:]))


@pytest.mark.parametrize("reverse", [False, True])
def test_chunks_with_the_state_carried_equal_the_whole(reverse):
    layer = jrnn.Stack([TraceCell(4), jrnn.GRUCell(2)])
    params, xs = random_params(layer, 3), normal(2, 6, 3)
    arrays = {"mask": bits("110111", "011110"), "resets": bits("001000", "100010")}
    engine, state = runner(layer, reverse=reverse, implementation="scan"), layer.initial_state((2,))
    ys = np.zeros((2, 6, 2))
    for start in (4, 2, 0) if reverse else (0, 2, 4):
        chunk = np.s_[:, start : start + 2]
        state, ys[chunk] = engine(params, xs[chunk], state, **take(arrays, chunk))
    assert_close((state, ys), reference.run(layer, params, xs, reverse=reverse, **arrays))


def test_masked_steps_are_safe_for_a_step_that_is_undefined_at_zero():
    cell, mask = DirectionCell(4), bits("11011", "00000")
    xs = np.where(mask[..., None], XS, 0)
    assert all_finite(differentiator(cell)(random_params(cell, 3), xs, mask=mask))


@pytest.mark.parametrize(("size", "reverse"), [(1, True), (4, False), (50, False)])
def test_checkpoints_change_no_value_and_no_gradient(size, reverse):
    inputs = (PARAMS, normal(2, 9, 3), random_state(CELL, (2,)))
    arrays = {"resets": bits("000100100", "100001001")}
    engine = functools.partial(differentiator, CELL, reverse=reverse, implementation="scan")
    assert_close(
        in_float64(engine(checkpoint_every=size), *inputs, **arrays),
        in_float64(engine(), *inputs, **arrays),
        tolerance(jnp.float64),
    )


def test_checkpoints_keep_one_state_a_chunk(implementation):
    cell = jrnn.LSTMCell(8)
    params, xs = random_params(cell, 1), normal(1, 10_007, 1)

    def backward_pass(params, xs):
        engine = functools.partial(jrnn.run, cell, implementation=implementation)
        return jax.vjp(functools.partial(engine, checkpoint_every=100), params, xs)[1]

    kept = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(backward_pass, params, xs)))
    assert kept < xs.size + 4 * 101 * 16


def test_explain_gives_the_shape_as_the_caller_had_it():
    layer, xs = jrnn.Stack([CELL, CELL]), normal(5, 2, 7, 3)
    decisions = jrnn.explain(run, layer, random_params(layer, 3), xs, time_major=True)
    assert [decision.shape for decision in decisions] == [(5, 2, 7, 3), (5, 2, 7, 4)]


def test_one_export_serves_every_batch_size_and_length():
    batch, steps = jax.export.symbolic_shape("batch, steps")
    exported = jax.export.export(runner(CELL, implementation="scan"))(
        PARAMS,
        jax.ShapeDtypeStruct((batch, steps, 3), jnp.float32),
        lengths=jax.ShapeDtypeStruct((batch,), jnp.int32),
    )
    result = exported.call(PARAMS, XS, lengths=np.array([5, 2], np.int32))
    assert_close(result, reference.run(CELL, PARAMS, XS, lengths=[5, 2]))


def test_eager_calls_are_traced_once():
    traces = []

    def activation(x):
        traces.append(x.shape)
        return jnp.tanh(x)

    run(jrnn.ElmanCell(4, activation=activation), PARAMS, XS, lengths=[5, 3])
    count = len(traces)
    run(jrnn.ElmanCell(4, activation=activation), PARAMS, XS + 1, lengths=[2, 4])
    assert len(traces) == count > 0


def test_cells_that_differ_only_in_an_attribute_do_not_share_a_trace():
    params = random_params(DirectionCell(4), 3)
    for cell in (DirectionCell(4, leak=0.1), DirectionCell(4, leak=0.9)):
        assert_close(jrnn.run(cell, params, XS), reference.run(cell, params, XS))


def test_a_state_may_hold_integers():
    @dataclasses.dataclass(frozen=True)
    class Counter(jrnn.Cell):
        output_size = 3

        def init(self, key, input_size, *, dtype=jnp.float32):
            return {}

        def initial_state(self, batch_shape, *, dtype=jnp.float32):
            return {"count": jnp.zeros(batch_shape, jnp.int32)}

        def step(self, params, state, x, *, dtype=None):
            return {"count": state["count"] + 1}, x

    state, _ = runner(Counter())({}, XS, lengths=np.array([3, 6]))
    assert state["count"].dtype == np.int32
    assert state["count"].tolist() == [3, -1]


def test_a_later_batch_axis_may_be_the_sharded_one():
    devices = jax.device_count()
    xs, lengths = normal(2, devices, 5, 3), np.arange(2 * devices).reshape(2, devices) % 6
    with jax.set_mesh(jax.make_mesh((devices,), ("data",))):
        rows = jax.device_put((xs, lengths), PartitionSpec(None, "data"))
        _, ys = runner(CELL, implementation="scan")(PARAMS, rows[0], lengths=rows[1])
    assert ys.sharding.spec[1] == "data"
    _, expected = reference.run(CELL, PARAMS, xs.reshape(-1, 5, 3), lengths=lengths.ravel())
    assert_close(ys, expected.reshape(ys.shape))
