"""jrnn.nnx.Cell and jrnn.linen.Cell, inside Flax's own RNN and Bidirectional."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jrnn
from tests.interop.arrays import BATCH, INPUTS, LENGTHS, STEPS, UNITS, XS, random_params
from tests.support import assert_close

KEY = jax.random.key(0)
LSTM, GRU = jrnn.LSTMCell(UNITS, peephole=True), jrnn.GRUCell(UNITS)
LMU = jrnn.LMUCell(UNITS, order=3, theta=4.0)


def nnx_cell(cell, **options):
    module = nnx.eval_shape(lambda: jrnn.nnx.Cell(cell, INPUTS, rngs=nnx.Rngs(0), **options))
    module.weights = jax.tree.map(nnx.Param, random_params(cell))
    return module


def in_nnx(*cells, dtype=None, **keywords):
    rnns = [nnx.RNN(nnx_cell(cell, dtype=dtype)) for cell in cells]
    module = nnx.Bidirectional(*rnns) if len(rnns) == 2 else rnns[0]
    return nnx.jit(lambda module: module(XS, return_carry=True, **keywords))(module)


def in_linen(*cells, dtype=None, **keywords):
    rnns = [nn.RNN(jrnn.linen.Cell(cell, dtype=dtype)) for cell in cells]
    module = nn.Bidirectional(*rnns) if len(rnns) == 2 else rnns[0]
    params = [{"cell": random_params(cell)} for cell in cells]
    both = dict(zip(["forward_rnn", "backward_rnn"], params, strict=False))
    variables = {"params": both if len(cells) == 2 else params[0]}
    made = jax.eval_shape(module.init, KEY, XS)
    assert jax.tree.map(np.shape, made) == jax.tree.map(np.shape, variables)
    return jax.jit(lambda: module.apply(variables, XS, return_carry=True, **keywords))()


either_api = pytest.mark.parametrize("inside", [in_nnx, in_linen])


@either_api
def test_in_an_rnn(inside):
    assert_close(inside(LMU), jrnn.run(LMU, random_params(LMU), XS))


@either_api
def test_in_a_bidirectional_with_lengths(inside):
    with jax.numpy_rank_promotion("allow"):  # Flax relies on it to flip sequences
        state, ys = inside(LSTM, GRU, seq_lengths=jnp.asarray(LENGTHS))
    real = np.arange(STEPS) < LENGTHS[:, None]  # Flax leaves values in the padding
    layer, params = (
        jrnn.Bidirectional(LSTM, backward=GRU),
        (random_params(LSTM), random_params(GRU)),
    )
    expected = jrnn.run(layer, params, XS, lengths=LENGTHS)
    assert_close((state, np.where(real[..., None], ys, 0)), expected)


@either_api
def test_in_half_precision_the_state_stays_float32(inside):
    state, ys = jax.eval_shape(lambda: inside(GRU, dtype=jnp.bfloat16))
    assert (state.dtype, ys.dtype) == (jnp.float32, jnp.bfloat16)


def test_nnx_honours_carry_init():
    cell, ones = nnx_cell(LSTM), nnx.initializers.ones
    carry = cell.initialize_carry((BATCH, INPUTS), nnx.Rngs(0), carry_init=ones)
    assert_close(carry, jrnn.LSTMState(h=np.ones((BATCH, UNITS)), c=np.ones((BATCH, UNITS))))
    with pytest.raises(ValueError, match="rngs is None"):
        cell.initialize_carry((BATCH, INPUTS), carry_init=ones)


@pytest.mark.parametrize("wrap", [nnx_cell, jrnn.linen.Cell])
def test_refuses_what_needs_a_whole_sequence(wrap):
    with pytest.raises(TypeError, match="RNN module"):
        wrap(jrnn.Bidirectional(GRU))
    with pytest.raises(ValueError, match="recurrent_dropout"):
        wrap(jrnn.GRUCell(UNITS, recurrent_dropout=0.1))
