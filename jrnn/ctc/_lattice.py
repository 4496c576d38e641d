"""The states through which the paths of one row spell its labels.

After any frame a path has spelled n labels, for n in 0..N, and stands either on label n or on a
blank after it. That makes two vectors of N + 1 states, in which "label 0" is never reached.

    blank[n]  is entered from  blank[n], label[n]
    label[n]  is entered from  label[n], blank[n - 1], and label[n - 1] unless it repeats it
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Lattice(NamedTuple):
    """What the recursions of the loss and of the alignment read."""

    classes: Array  # [N + 1]: the blank, then the labels
    log_probs: Array  # [T, N + 1]: of those classes
    needs_blank: Array  # [N + 1]: whether label n + 1 repeats label n

    def start(self) -> tuple[Array, Array]:
        """Log-probabilities of the blank and the label states before the first frame."""
        # Made from an input, so that a scan's carry varies over the same devices as its steps.
        never = jnp.full_like(self.log_probs[0], -jnp.inf)
        return never.at[0].set(0), never


def build_lattice(log_probs: Array, labels: Array, blank_id: int) -> Lattice:
    """Pick out of `log_probs [T, V]` what the paths for `labels [N]` can use."""
    classes = advance(jnp.pad(labels, (0, 1)), blank_id)
    picked = log_probs.at[:, classes].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return Lattice(classes, picked, classes == retreat(classes, blank_id))


def advance(states: Array, fill: float) -> Array:
    """Move entry n to n + 1."""
    return jnp.pad(states[:-1], (1, 0), constant_values=fill)


def retreat(states: Array, fill: float) -> Array:
    """Move entry n to n - 1."""
    return jnp.pad(states[1:], (0, 1), constant_values=fill)
