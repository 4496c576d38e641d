"""from_equinox, against Equinox."""

import equinox as eqx
import jax
import pytest

import jrnn
from jrnn.interop import from_equinox
from tests.interop.arrays import BATCH, INPUTS, UNITS, XS, normal
from tests.support import assert_close

KEY = jax.random.key(0)


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("kind", [eqx.nn.LSTMCell, eqx.nn.GRUCell])
def test_outputs_and_gradients(kind, use_bias):
    is_lstm = kind is eqx.nn.LSTMCell
    h, c = normal(BATCH, UNITS), normal(BATCH, UNITS, seed=1)

    def ours(cell):
        return jrnn.run(*from_equinox(cell), XS, jrnn.LSTMState(h=h, c=c) if is_lstm else h)[1]

    def theirs(cell):
        def step(state, x):
            state = jax.vmap(cell)(x, state)
            return state, state[0] if is_lstm else state

        return jax.lax.scan(step, (h, c) if is_lstm else h, XS.swapaxes(0, 1))[1].swapaxes(0, 1)

    def gradient(outputs):
        return jax.jit(jax.grad(lambda cell: (outputs(cell) ** 2).sum()))(cell)

    cell = kind(INPUTS, UNITS, use_bias, key=KEY)
    assert_close(ours(cell), theirs(cell))
    assert_close(gradient(ours), gradient(theirs))


def test_a_subclass_is_refused_only_if_it_may_compute_something_else():
    class Sized(eqx.nn.GRUCell):
        def __init__(self):
            super().__init__(INPUTS, UNITS, key=KEY)

    class Doubled(Sized):
        def __call__(self, x, h):
            return super().__call__(2 * x, h)

    assert from_equinox(Sized())[0] == jrnn.GRUCell(UNITS)
    with pytest.raises(ValueError, match="Doubled overrides '__call__'"):
        from_equinox(Doubled())


def test_refuses():
    with pytest.raises(ValueError, match=r"LSTMCell or GRUCell, but is a .*Linear"):
        from_equinox(eqx.nn.Linear(INPUTS, UNITS, key=KEY))
    cell = eqx.nn.GRUCell(INPUTS, UNITS, key=KEY)
    with pytest.raises(jrnn.ShapeError, match="bias_n has shape"):
        from_equinox(eqx.tree_at(lambda cell: cell.bias_n, cell, normal(1)))
