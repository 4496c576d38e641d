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
