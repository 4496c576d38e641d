"""The built-in cells, one step at a time: equations, parameters and options."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import eval_sh_legendre

import jrnn
from jrnn import ShapeError
from tests.recurrence import reference
from tests.recurrence.helpers import (
    assert_equal,
    in_float64,
    normal,
    random_params,
    random_state,
)
from tests.support import assert_close, tolerance

KEY = jax.random.key(0)
LSTM = {"input_kernel": (3, 20), "recurrent_kernel": (5, 20), "bias": (20,)}
GRU = {"input_kernel": (3, 15), "recurrent_kernel": (5, 15), "bias": (15,)}
PEEPHOLES = {"input_peephole": (5,), "forget_peephole": (5,), "output_peephole": (5,)}
PARAMETERS = {
    jrnn.LSTMCell(5): LSTM,
    jrnn.LSTMCell(5, peephole=True, cell_clip=0.3, forget_bias=1.0): LSTM | PEEPHOLES,
    jrnn.LSTMCell(5, projection_size=2, use_bias=False): {
        "input_kernel": (3, 20),
        "recurrent_kernel": (2, 20),
        "projection_kernel": (5, 2),
    },
    jrnn.LSTMCell(5, layer_norm=True): LSTM
    | {"input_scale": (20,), "recurrent_scale": (20,), "cell_scale": (5,), "cell_offset": (5,)},
    jrnn.GRUCell(5): GRU | {"candidate_bias": (5,)},
    jrnn.GRUCell(5, use_bias=False): {"input_kernel": (3, 15), "recurrent_kernel": (5, 15)},
    jrnn.GRUCell(5, reset_after=False): GRU,
    jrnn.GRUCell(5, layer_norm=True): GRU
    | {"candidate_bias": (5,), "input_scale": (15,), "recurrent_scale": (15,)},
    jrnn.GRUCell(5, reset_after=False, layer_norm=True): GRU
    | {"input_scale": (15,), "recurrent_scale": (15,)},
    jrnn.ElmanCell(5): {"input_kernel": (3, 5), "recurrent_kernel": (5, 5), "bias": (5,)},
    jrnn.MinGRUCell(5): {"input_kernel": (3, 10), "bias": (10,)},
    jrnn.LMUCell(5, order=4, theta=6.0, memory_size=2): {
        "input_encoder": (3, 2),
        "hidden_encoder": (5, 2),
        "memory_encoder": (8, 2),
        "input_kernel": (3, 5),
        "recurrent_kernel": (5, 5),
        "memory_kernel": (8, 5),
        "bias": (5,),
    },
}


@pytest.mark.parametrize("cell", PARAMETERS, ids=repr)
def test_a_step_follows_the_equations(cell):
    params, state, x = random_params(cell, 3), random_state(cell, (2,)), normal(2, 3)
    assert {name: value.shape for name, value in params.items()} == PARAMETERS[cell]
    new_state, y = in_float64(jax.jit(cell.step), params, state, x)
    expected = reference.run(cell, params, x[:, None], state)
    assert_close((new_state, y[:, None]), expected, tolerance(jnp.float64))


@pytest.mark.parametrize("cell", [*PARAMETERS, jrnn.SLSTMCell(6, num_heads=2)], ids=repr)
@pytest.mark.parametrize("batch_shape", [(), (2, 4)])
def test_step_fits_lax_scan_with_16_bit_weights_and_any_batch_axes(cell, batch_shape):
    def unroll(xs):
        params = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), random_params(cell, 3))
        step = functools.partial(cell.step, params)
        return jax.lax.scan(step, cell.initial_state(batch_shape), xs)

    state, ys = jax.eval_shape(unroll, jax.ShapeDtypeStruct((7, *batch_shape, 3), jnp.bfloat16))
    assert (ys.shape, ys.dtype) == ((7, *batch_shape, cell.output_size), jnp.bfloat16)
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(state))


def test_default_initializers():
    cell = jrnn.GRUCell(32)

    @jax.jit
    def draw():
        return cell.init(KEY, 100), cell.init(KEY, 100, dtype=jnp.bfloat16)

    params, narrow = jax.device_get(draw())
    blocks = np.split(params["recurrent_kernel"], 3, axis=1)
    for block in blocks:
        assert_close(block.T @ block, np.eye(32))
    assert not np.allclose(blocks[0], blocks[1])
    assert params["input_kernel"].std() == pytest.approx(0.1, rel=0.05)
    assert not params["bias"].any()
    assert not params["candidate_bias"].any()
    assert_equal(narrow, jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params))


def test_initializers_can_be_replaced():
    fills = {"kernel_init": 1.0, "recurrent_kernel_init": 2.0, "bias_init": 3.0}
    cell = jrnn.GRUCell(2, **jax.tree.map(jax.nn.initializers.constant, fills))
    params = jax.jit(cell.init, static_argnums=1)(KEY, 3)
    values = {name: np.unique(value).item() for name, value in params.items()}
    assert values == {"input_kernel": 1, "recurrent_kernel": 2, "bias": 3, "candidate_bias": 3}


def test_an_lstm_state_has_no_order():
    state = jrnn.LSTMCell(2).initial_state((1,))
    with pytest.raises(TypeError):
        _h, _c = state
    with pytest.raises(TypeError):
        jrnn.LSTMState(state.h, state.c)


@pytest.mark.parametrize("delay", [10, 25, 50])
def test_the_lmu_memory_reconstructs_a_delayed_signal(delay):
    """Hidden unit 0 is set to read the Legendre polynomials at `delay`, inside tanh's range."""
    order, theta = 12, 50
    cell = jrnn.LMUCell(1, order=order, theta=theta)
    params = jax.tree.map(np.zeros_like, random_params(cell, 1))
    params["input_encoder"] += 1
    params["memory_kernel"][:, 0] = eval_sh_legendre(np.arange(order), delay / theta)

    def signal(t):
        return (np.sin(t / 6) + np.cos(t / 11 + 1)) / 4

    times = np.arange(400)
    _, ys = jrnn.run(cell, params, signal(times)[:, None].astype(np.float32))
    # An input is held for a whole step, so at the step's end it is half a step old on average.
    assert_close(np.arctanh(np.asarray(ys)[200:, 0]), signal(times[200:] + 0.5 - delay), 0.01)


CELL = jrnn.LSTMCell(4)
STEP = {"params": random_params(CELL, 3), "state": random_state(CELL, (2,)), "x": normal(2, 3)}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jrnn.GRUCell(0), ShapeError, "hidden_size must be at least 1, but is 0"),
        (lambda: jrnn.GRUCell(4.0), TypeError, "hidden_size must be an integer"),
        (lambda: jrnn.GRUCell(4, 8), TypeError, "positional"),
        (lambda: jrnn.GRUCell(4, use_bias="no"), TypeError, "use_bias must be True or False"),
        (lambda: jrnn.GRUCell(4, reset_after=None), TypeError, "reset_after must be True or"),
        (lambda: jrnn.GRUCell(4, recurrent_dropout=1.0), ValueError, "recurrent_dropout must be"),
        (lambda: jrnn.GRUCell(4, kernel_init="ones"), TypeError, "kernel_init must be a function"),
        (lambda: jrnn.LSTMCell(4, cell_clip=-1.0), ValueError, "cell_clip must be finite and"),
        (lambda: jrnn.LSTMCell(4, forget_bias=np.nan), ValueError, "forget_bias must be finite"),
        (lambda: jrnn.LSTMCell(4, projection_size=0), ShapeError, "projection_size must be at"),
        (lambda: jrnn.ElmanCell(4, activation="relu"), TypeError, "activation must be a function"),
        (lambda: jrnn.LSTMCell(4, state_activation="relu"), TypeError, "state_activation must be"),
        (lambda: jrnn.GRUCell(4, gate_activation=None), TypeError, "gate_activation must be a"),
        (lambda: jrnn.LMUCell(4, order=0, theta=1), ShapeError, "order must be at least 1"),
        (lambda: jrnn.LMUCell(4, order=2, theta=0), ValueError, "theta must be finite and above"),
        (
            lambda: jrnn.GRUCell(4, bias_init=lambda *_: np.ones(1)).init(KEY, 3),
            ShapeError,
            r"bias_init\(\) has shape \(1,\), but was asked for \(12,\)",
        ),
        (
            lambda: jrnn.GRUCell(4, kernel_init=lambda *_: {"value": 1}).init(KEY, 3),
            TypeError,
            r"kernel_init\(\) must return an array",
        ),
        (lambda: CELL.init(0, 3), TypeError, "key must be a PRNG key"),
        (lambda: CELL.init(KEY, (2, 3)), TypeError, "input_size must be an integer"),
        (lambda: CELL.init(KEY, 0), ShapeError, "input_size must be at least 1"),
        (lambda: CELL.init(KEY, 3, dtype=int), TypeError, "dtype must be one of"),
        (
            lambda: CELL.initial_state(2),
            TypeError,
            r"batch_shape must be a tuple, such as \(batch,",
        ),
        (lambda: CELL.initial_state((-1,)), ValueError, "batch_shape must be at least 0"),
        (lambda: CELL.step(**STEP | {"x": normal(2, 2)}), ShapeError, "inputs of size 2"),
        (lambda: CELL.step(**STEP | {"x": normal(1, 3)}), ShapeError, "state.h has shape"),
        (lambda: CELL.step(**STEP | {"x": np.float32(1)}), ShapeError, r"x has shape \(\)"),
        (lambda: CELL.step(**STEP | {"x": np.ones((2, 3), int)}), TypeError, "x must be floating"),
        (lambda: CELL.step(**STEP | {"state": (1, 2)}), TypeError, "state must be LSTMState"),
    ],
)
def test_a_bad_argument_is_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_initializer_that_returns_integers_gives_floats():
    cell = jrnn.GRUCell(4, bias_init=lambda key, shape, dtype: np.full(shape, 1))
    params = jax.eval_shape(lambda: cell.init(KEY, 3))
    assert {leaf.dtype.name for leaf in params.values()} == {"float32"}
