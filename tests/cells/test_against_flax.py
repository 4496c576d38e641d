"""The same weights in Flax's cells give the same outputs and gradients."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jrnn
from tests.recurrence.helpers import in_float64, normal, random_params, weighted_sum
from tests.support import assert_close, tolerance


def by_gate(params, gates, prefix, **names):
    """Flax keeps a dense layer for each gate: `names` maps its keys to jrnn's."""
    parts = {key: jnp.split(params[name], len(gates), axis=-1) for key, name in names.items()}
    return {
        prefix + gate: {key: blocks[index] for key, blocks in parts.items()}
        for index, gate in enumerate(gates)
    }


def lstm_weights(params):
    inputs = by_gate(params, "ifgo", "i", kernel="input_kernel")
    return inputs | by_gate(params, "ifgo", "h", kernel="recurrent_kernel", bias="bias")


def gru_weights(params, gates=("r", "z", "n")):
    weights = by_gate(params, gates, "i", kernel="input_kernel", bias="bias")
    weights |= by_gate(params, gates, "h", kernel="recurrent_kernel")
    if "candidate_bias" in params:
        weights["hn"]["bias"] = params["candidate_bias"]
    return weights


@pytest.mark.parametrize(
    ("cell", "flax_cell", "convert"),
    [
        (jrnn.LSTMCell(4), nn.OptimizedLSTMCell, lstm_weights),
        (jrnn.GRUCell(4), nn.GRUCell, gru_weights),
        (jrnn.ElmanCell(4), nn.SimpleCell, lambda params: gru_weights(params, gates=[""])),
    ],
    ids=["lstm", "gru", "elman"],
)
def test_outputs_and_gradients(cell, flax_cell, convert):
    rnn = nn.RNN(flax_cell(4, param_dtype=jnp.float64))

    def ours(params, xs):
        return weighted_sum(jrnn.run(cell, params, xs, implementation="scan")[1])

    def theirs(params, xs):
        return weighted_sum(rnn.apply({"params": {"cell": convert(params)}}, xs))

    @jax.jit
    def both(*inputs):
        return [jax.value_and_grad(loss, (0, 1))(*inputs) for loss in (ours, theirs)]

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        results = in_float64(both, random_params(cell, 3), normal(2, 6, 3))
    assert_close(*results, tolerance(jnp.float64))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell_type", "flax_cell", "convert"),
    [(jrnn.LSTMCell, nn.OptimizedLSTMCell, lstm_weights), (jrnn.GRUCell, nn.GRUCell, gru_weights)],
    ids=["lstm", "gru"],
)
def test_other_activations(cell_type, flax_cell, convert, implementation):
    cell = cell_type(4, state_activation=jax.nn.soft_sign, gate_activation=jax.nn.hard_sigmoid)
    rnn = nn.RNN(flax_cell(4, activation_fn=jax.nn.soft_sign, gate_fn=jax.nn.hard_sigmoid))

    def ours(params, xs):
        _, ys = jrnn.run(cell, params, xs, implementation=implementation)
        return weighted_sum(ys), ys

    def theirs(params, xs):
        ys = rnn.apply({"params": {"cell": convert(params)}}, xs)
        return weighted_sum(ys), ys

    inputs = random_params(cell, 3), 3 * normal(2, 6, 3)  # large enough to saturate some gates
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.grad(theirs, (0, 1), has_aux=True))(*inputs)
    assert_close(jax.jit(jax.grad(ours, (0, 1), has_aux=True))(*inputs), expected)
