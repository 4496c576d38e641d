"""`Stack`, `Bidirectional`, and dropout."""

import functools
import pickle

import jax
import numpy as np
import pytest

import jrnn
from jrnn.recurrence._reversed import Reversed
from tests.recurrence import reference
from tests.recurrence.helpers import (
    assert_equal,
    bits,
    normal,
    random_params,
    random_state,
    runner,
)
from tests.support import assert_close

ELMAN, GRU = jrnn.ElmanCell(4), jrnn.GRUCell(4)
NEST = jrnn.Stack(
    [
        jrnn.Bidirectional(jrnn.Stack([ELMAN, GRU]), backward=jrnn.LSTMCell(2)),
        jrnn.Stack([jrnn.Bidirectional(ELMAN, backward=GRU, merge="mul")]),
    ]
)
XS = normal(2, 5, 3)
ARRAYS = {"lengths": np.array([5, 3]), "resets": bits("10010", "01001")}


@pytest.mark.parametrize(
    "layer",
    [*(jrnn.Bidirectional(ELMAN, merge=merge) for merge in ("concat", "sum", "mean", "mul")), NEST],
    ids=["concat", "sum", "mean", "mul", "nest"],
)
def test_reversed_layers_equal_the_numpy_loop(layer):
    inputs = (random_params(layer, 3), XS, random_state(layer, (2,)))
    state, ys = runner(layer, reverse=True, implementation="scan")(*inputs, **ARRAYS)
    assert ys.shape[-1] == layer.output_size
    assert_close((state, ys), reference.run(layer, *inputs, reverse=True, **ARRAYS))


def test_a_layer_that_always_reads_backwards():
    params = random_params(Reversed(ELMAN), 3)
    result = runner(Reversed(ELMAN), implementation="scan")(params, XS, **ARRAYS)
    assert_close(result, reference.run(ELMAN, params, XS, reverse=True, **ARRAYS))


def test_parameters_nest_as_states_do():
    (first, lstm), ((_, gru),) = random_params(NEST, 3)
    (first_state, lstm_state), ((_, gru_state),) = NEST.initial_state((2,))
    assert (len(first), len(first_state)) == (2, 2)
    assert (lstm["input_kernel"].shape, lstm_state.c.shape) == ((3, 8), (2, 2))
    assert (gru["input_kernel"].shape, gru_state.shape) == ((6, 12), (2, 4))


def test_equal_cells_get_weights_of_their_own():
    cell = jrnn.ElmanCell(4, recurrent_kernel_init=jax.nn.initializers.uniform())
    layer = jrnn.Stack([jrnn.Bidirectional(cell, merge="sum"), cell])
    (forward, backward), last = layer.init(jax.random.key(0), 4)
    assert len({each["input_kernel"].tobytes() for each in (forward, backward, last)}) == 3


def test_layers_are_frozen_hashable_and_picklable():
    assert {jrnn.Stack([GRU, ELMAN]), jrnn.Stack((jrnn.GRUCell(4), ELMAN))} == {
        jrnn.Stack([GRU, ELMAN])
    }
    assert jrnn.Stack([GRU]) != jrnn.Stack([GRU], dropout=0.1)
    assert pickle.loads(pickle.dumps(jrnn.Stack([GRU]))) == jrnn.Stack([GRU])
    with pytest.raises(AttributeError):
        NEST.dropout = 0.5


def test_lists_from_a_checkpoint_stand_for_tuples():
    layer = jrnn.Stack([ELMAN, ELMAN])
    params, state = random_params(layer, 3), random_state(layer, (2,))
    run = functools.partial(jrnn.run, layer, implementation="scan")
    assert_equal(run(list(params), XS, list(state)), run(params, XS, state))


def identity(x):
    return x


def linear_params(size, *, recurrent):
    eye = np.eye(size, dtype=np.float32)
    return {"input_kernel": eye, "recurrent_kernel": eye * recurrent}


def test_dropout_between_layers_zeroes_a_share_and_scales_the_rest():
    cell = jrnn.ElmanCell(16, activation=identity, use_bias=False)
    engine = runner(jrnn.Stack([cell, cell], dropout=0.75), implementation="scan")
    params, xs = (linear_params(16, recurrent=0),) * 2, np.ones((8, 32, 16), np.float32)
    (first, _), ys = jax.device_get(engine(params, xs, dropout_key=jax.random.key(0)))
    assert set(np.unique(ys)) == {0, 4}  # not 16: nothing is dropped before or after the stack
    assert (ys == 0).mean() == pytest.approx(0.75, abs=0.03)
    assert (ys[:, 0] != ys[:, 1]).any()
    assert (first == 1).all()
    assert_equal(engine(params, xs)[1], xs)


def test_recurrent_dropout_draws_one_mask_a_sequence_and_direction():
    cell = jrnn.ElmanCell(64, activation=identity, use_bias=False, recurrent_dropout=0.75)
    engine = runner(jrnn.Bidirectional(cell), implementation="scan")
    params, xs = (linear_params(64, recurrent=1),) * 2, np.zeros((16, 3, 64), np.float32)
    ones = (np.ones((16, 64), np.float32),) * 2
    (forward, backward), _ = jax.device_get(engine(params, xs, ones, dropout_key=jax.random.key(0)))
    assert set(np.unique(forward)) == {0, 4**3}
    assert (forward == 0).mean() == pytest.approx(0.75, abs=0.05)
    assert (forward[0] != forward[1]).any()
    assert (forward != backward).any()
    assert_equal(engine(params, xs, ones)[0], ones)


def test_recurrent_dropout_spares_the_state_that_a_gru_carries():
    cell = jrnn.GRUCell(4, recurrent_dropout=0.5)
    params = random_params(cell, 3) | {"recurrent_kernel": np.zeros((4, 12), np.float32)}
    result = runner(cell, implementation="scan")(params, XS, dropout_key=jax.random.key(0))
    assert_close(result, reference.run(cell, params, XS))
