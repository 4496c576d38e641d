"""Both engines against float64: outputs, final states and every gradient."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrnn
from tests.recurrence import reference
from tests.recurrence.helpers import (
    MinimalCell,
    TraceCell,
    assert_equal,
    bits,
    differentiator,
    in_float64,
    normal,
    random_params,
    random_state,
    take,
)
from tests.support import assert_close, tolerance

B, T, D, H = 5, 9, 6, 12
LENGTHS = {"lengths": np.array([9, 0, 4, 1, 7])}
RAGGED = LENGTHS | {
    "mask": bits("110111011", "111111111", "011111111", "111111111", "001101111"),
    "resets": bits("001001000", "100000000", "100010000", "000000000", "010000100"),
}


@dataclasses.dataclass(frozen=True)
class Case:
    layer: object
    arrays: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    dtype: object = jnp.float32


CASES = {
    "lstm": Case(jrnn.LSTMCell(H)),
    "lstm-options-reverse": Case(
        jrnn.LSTMCell(H, peephole=True, cell_clip=0.8, forget_bias=1.0), RAGGED, {"reverse": True}
    ),
    "gru": Case(jrnn.GRUCell(64), RAGGED),  # wide enough for scan to multiply gate by gate
    "elman-no-bias": Case(jrnn.ElmanCell(H, activation=jax.nn.relu, use_bias=False), LENGTHS),
    "user-cell-both-ways": Case(jrnn.Bidirectional(TraceCell(H, decay=0.7)), RAGGED),
    "user-cell-checkpoint": Case(MinimalCell(H), RAGGED, {"checkpoint_every": 4, "reverse": True}),
    "stack-dropout": Case(
        jrnn.Stack([jrnn.GRUCell(H, recurrent_dropout=0.3), jrnn.ElmanCell(H)], dropout=0.2),
        LENGTHS | {"dropout_key": np.array([0, 7], np.uint32)},
    ),
    "lstm-bfloat16": Case(jrnn.LSTMCell(H), RAGGED, dtype=jnp.bfloat16),
    "gru-float16": Case(jrnn.GRUCell(H, use_bias=False), dtype=jnp.float16),
}


@functools.cache
def inputs_and_truth(name):
    case = CASES[name]
    params, xs = jax.tree.map(
        lambda leaf: leaf.astype(case.dtype), (random_params(case.layer, D), normal(B, T, D))
    )
    inputs = (params, xs, random_state(case.layer, (B,)))
    reverse = case.options.get("reverse", False)
    exact = differentiator(case.layer, reverse=reverse, implementation="scan")
    truth = in_float64(exact, *inputs, **case.arrays)
    if "dropout_key" not in case.arrays:
        in_numpy = reference.run(case.layer, *inputs, reverse=reverse, **case.arrays)
        assert_close(truth[0], in_numpy, tolerance(jnp.float64))
    return inputs, truth


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.bfloat16 if "bfloat16" in name else ())
        for name in CASES
    ],
)
def test_values_and_gradients(name, implementation, engine_of):
    case = CASES[name]
    inputs, truth = inputs_and_truth(name)
    (state, ys), gradients = engine_of(name, implementation)(*inputs, **case.arrays)
    assert_close(((state, ys), gradients), truth, tolerance(case.dtype))
    assert ys.dtype == case.dtype
    assert {leaf.dtype for leaf in jax.tree.leaves(state)} == {np.dtype("float32")}


@pytest.fixture(scope="module")
def engine_of():
    """The tests below reuse what the one above compiled."""

    @functools.cache
    def engine_of(name, implementation):
        case = CASES[name]
        return differentiator(case.layer, implementation=implementation, **case.options)

    return engine_of


RAGGED_CASES = [name for name, case in CASES.items() if case.arrays is RAGGED]


@pytest.mark.parametrize("name", RAGGED_CASES)
def test_padding_is_never_used(name, implementation, engine_of):
    (params, xs, state), _ = inputs_and_truth(name)
    real = RAGGED["mask"] & (np.arange(T) < RAGGED["lengths"][:, None])
    poisoned = xs.copy()
    poisoned[~real] = np.nan
    engine = engine_of(name, implementation)
    result = (_, ys), (_, d_xs, _) = engine(params, poisoned, state, **RAGGED)
    assert_equal(result, engine(params, xs, state, **RAGGED))
    assert not np.asarray(ys)[~real].any()
    assert not np.asarray(d_xs)[~real].any()


@pytest.mark.parametrize("name", ["lstm", *RAGGED_CASES])
def test_nan_stays_in_its_row(name, implementation, engine_of):
    (params, xs, state), _ = inputs_and_truth(name)
    poisoned = xs.copy()
    poisoned[2, 1] = np.nan
    engine, arrays = engine_of(name, implementation), CASES[name].arrays
    result, (_, *row_gradients) = engine(params, poisoned, state, **arrays)
    clean_result, (_, *clean_gradients) = engine(params, xs, state, **arrays)
    others = [0, 1, 3, 4]
    assert np.isnan(np.asarray(result[1], float)[2, 1]).all()
    assert_equal(
        take((result, row_gradients), others), take((clean_result, clean_gradients), others)
    )


@pytest.mark.parametrize("name", ["gru", "user-cell-both-ways", "user-cell-checkpoint"])
@pytest.mark.parametrize("bad", [-1, T + 1, 2**31 - 1])
def test_a_bad_traced_length_spoils_its_row_and_adds_no_gradient(
    name, bad, implementation, engine_of
):
    (params, xs, state), _ = inputs_and_truth(name)
    engine = engine_of(name, implementation)
    lengths = RAGGED["lengths"].copy()
    lengths[1] = bad  # the row that was empty
    spoilt_state = jax.tree.map(
        lambda leaf: np.where(np.arange(B)[:, None] == 1, np.nan, leaf), state
    )
    result, gradients = engine(params, xs, spoilt_state, **RAGGED | {"lengths": lengths})
    good_result, good_gradients = engine(params, xs, state, **RAGGED)

    others = [0, 2, 3, 4]
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(take(result, 1)))
    assert_equal(take(result, others), take(good_result, others))
    assert_equal(gradients[:2], good_gradients[:2])
    assert not any(leaf.any() for leaf in jax.tree.leaves(take(gradients[2], 1)))


def test_a_loss_that_is_nan_in_a_bad_row_still_has_a_finite_gradient(implementation):
    cell = jrnn.ElmanCell(H)
    params, xs = random_params(cell, D), normal(B, T, D)

    @jax.jit
    @jax.grad
    def gradient(inputs, lengths):
        state, ys = jrnn.run(cell, *inputs, lengths=lengths, implementation=implementation)
        return (ys**2).sum() + (state**2).sum()

    bad, empty = np.array([9, 10, 4, 1, 7]), LENGTHS["lengths"]
    assert_equal(gradient((params, xs), bad), gradient((params, xs), empty))
