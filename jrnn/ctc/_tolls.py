"""Finds the classes that are all but forbidden throughout a row, as by a mask of -1e9.

Each path pays that much for each such label, and beside it all other costs would be rounded away.
So a class's *toll*, its best score if even that is vast, is taken off its logits before anything
else is. The kernels do the same in `pallas_kernels/ctc/tolls.py`.
"""

import jax.numpy as jnp
from jax import Array, lax

from jrnn._logits._frames import Softmax
from pallas_kernels.ctc import VAST


def without_tolls(softmax: Softmax, blank_id: int) -> tuple[Array, Array]:
    """Each logit less its class's toll and its frame's peak, `[T, V]`, and the tolls `[V]`.

    A toll is a whole number. That of the blank, and of any usual class, is 0.
    """
    best = lax.stop_gradient(softmax.logits - softmax.peak).max(axis=0, initial=-jnp.inf)
    tolls = jnp.where((best < VAST) & (best > -jnp.inf), jnp.round(best), 0).at[blank_id].set(0)
    return (softmax.logits - tolls[None]) - softmax.peak, tolls
