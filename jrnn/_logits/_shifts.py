"""Moving a vector of lattice states along by one label."""

import jax.numpy as jnp
from jax import Array


def advance(states: Array, fill: float) -> Array:
    """Moves entry n to n + 1."""
    return jnp.pad(states[:-1], (1, 0), constant_values=fill)


def retreat(states: Array, fill: float) -> Array:
    """Moves entry n to n - 1."""
    return jnp.pad(states[1:], (0, 1), constant_values=fill)
