"""The modules refuse what a user of Flax's own RNNs might pass, and say what to do instead."""

import flax.linen as nn
import jax
import pytest
from flax import nnx

import jrnn
from tests.interop.arrays import BATCH, INPUTS, UNITS, XS


def test_two_inputs_are_refused():
    linen, key = jrnn.linen.GRU(UNITS), jax.random.key(0)
    with pytest.raises(TypeError, match=r"xs must be one array.*extras"):
        linen.init(key, (XS, XS))
    for module in (linen.bind(linen.init(key, XS)), jrnn.nnx.GRU(INPUTS, UNITS, rngs=nnx.Rngs(0))):
        with pytest.raises(TypeError, match=r"xs must be one array.*extras"):
            module((XS, XS))
        with pytest.raises(TypeError, match=r"x must be one array.*extras"):
            module.step(module.initial_state((2, BATCH)), (XS[:, 0], XS[:, 1]))


@pytest.mark.parametrize(
    "make",
    [
        jrnn.linen.RNN,
        jrnn.linen.Cell,
        jrnn.nnx.RNN,
        jrnn.Bidirectional,
        lambda cell: jrnn.Stack([cell]),
        lambda cell: jrnn.run(cell, {}, XS),
        lambda cell: jrnn.nnx.RNN(layer=cell, in_features=INPUTS, rngs=nnx.Rngs(0)),
        lambda cell: jrnn.nnx.Cell(cell, INPUTS, rngs=nnx.Rngs(0)),
    ],
)
def test_flaxs_own_cells_are_refused_with_a_way_to_run_them(make):
    for cell in (nn.GRUCell(UNITS), nnx.GRUCell(INPUTS, UNITS, rngs=nnx.Rngs(0))):
        with pytest.raises(
            TypeError, match=r"Flax module GRUCell.*jrnn\.fuse.*jrnn\.interop\.from_flax"
        ):
            make(cell)


def test_a_subclass_may_take_a_flax_cell():
    class Converted(jrnn.nnx.RNN):
        def __init__(self, cell):
            super().__init__(jrnn.interop.from_flax(cell)[0], INPUTS, rngs=nnx.Rngs(0))

    assert Converted(nnx.GRUCell(INPUTS, UNITS, rngs=nnx.Rngs(0))).layer == jrnn.GRUCell(UNITS)
