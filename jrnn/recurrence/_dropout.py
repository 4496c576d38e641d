"""Dropout, and the keys that it draws from."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def dropout(key: jax.Array, values: jax.Array, rate: float) -> jax.Array:
    """Zeroes each value with probability `rate`, and scales the rest by 1 / (1 - rate)."""
    kept = jax.random.bernoulli(key, jnp.float32(1 - rate), values.shape)
    return jnp.where(kept, values / (1 - rate), 0)


def split_key(key: jax.Array | None, count: int) -> Sequence[jax.Array | None]:
    """`count` independent keys, or as many Nones when dropout is off."""
    return [None] * count if key is None else list(jax.random.split(key, count))
