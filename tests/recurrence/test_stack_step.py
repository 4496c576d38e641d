"""`Stack.step` is one step of `run`."""

import jax
import jax.numpy as jnp
import pytest

import jrnn
from tests.recurrence import reference
from tests.recurrence.helpers import (
    Adder,
    ContextAdder,
    DirectionCell,
    normal,
    random_params,
    random_state,
)
from tests.support import assert_close

STACK = jrnn.Stack([jrnn.LSTMCell(4), jrnn.Stack([DirectionCell(2), jrnn.GRUCell(5)])], dropout=0.5)
PARAMS, STATE, X = random_params(STACK, 3), random_state(STACK, (2,)), normal(2, 3)


def test_a_step_follows_the_equations():
    state, y = jax.jit(STACK.step)(PARAMS, STATE, X)
    assert_close((state, y[:, None]), reference.run(STACK, PARAMS, X[:, None], STATE))


@pytest.mark.parametrize("batch_shape", [(), (2, 4)])
def test_types_and_batch_axes(batch_shape):
    state, x = random_state(STACK, batch_shape), normal(*batch_shape, 3)
    state, y = jax.eval_shape(lambda: STACK.step(PARAMS, state, x, dtype=jnp.bfloat16))
    assert (y.shape, y.dtype) == ((*batch_shape, 5), jnp.bfloat16)
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(state))


def test_each_cell_is_given_what_its_step_names():
    stack, extras, context = jrnn.Stack([Adder(), ContextAdder()]), 2 * X, 4 * X
    assert_close(stack.step(({}, {}), ((), ()), X, extras=extras, context=context)[1], 11 * X)


@pytest.mark.parametrize(
    ("layers", "arrays", "error", "message"),
    [
        ([jrnn.Stack([jrnn.Bidirectional(Adder())])], {}, ValueError, "needs one-way layers"),
        ([jrnn.AllStates(jrnn.LSTMCell(3)), Adder()], {}, ValueError, "only the last layer"),
        ([ContextAdder()], {"extras": X}, ValueError, "extras was given, but no cell"),
        ([Adder()], {"context": X.T}, jrnn.ShapeError, r"x has batch shape \(2,\)"),
    ],
)
def test_a_slip_is_named(layers, arrays, error, message):
    stack = jrnn.Stack(layers)
    with pytest.raises(error, match=message):
        jax.eval_shape(
            lambda: stack.step(random_params(stack, 3), stack.initial_state((2,)), X, **arrays)
        )
