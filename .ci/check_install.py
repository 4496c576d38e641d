"""Checks that an installed jrnn is whole, and trains with nothing but its own dependencies."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import jrnn
import pallas_kernels

checkout = Path(__file__).parent.parent
for package in (jrnn, pallas_kernels):
    installed, source = Path(package.__file__).parent, checkout / package.__name__
    assert installed.is_relative_to(sys.prefix), f"{package.__name__} came from {installed}"
    for path in [source / "py.typed", *source.rglob("*.py")]:
        assert (installed / path.relative_to(source)).is_file(), f"{path} was not installed"


def loss(model):
    _, logits = model(jnp.ones((2, 6, 3)), lengths=[6, 4])
    return jrnn.ctc_loss(logits, [[1, 2], [3, 3]], logit_lengths=[6, 4]).mean()


model = jrnn.nnx.LSTM(3, 4, bidirectional=True, rngs=nnx.Rngs(0))
value, gradients = nnx.jit(nnx.value_and_grad(loss))(model)
assert value > 0
assert all(jnp.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradients))
print(f"jrnn works from {sys.prefix} with JAX {jax.__version__}")
