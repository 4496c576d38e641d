"""Layer normalisation (Ba, Kiros and Hinton, 2016), as the LSTM and the GRU use it."""

import jax
import jax.numpy as jnp

from jrnn.cells._precision import per_unit

_EPSILON = 1e-5


def normalize(x: jax.Array, scale: jax.Array) -> jax.Array:
    """Gives the last axis mean 0 and variance 1, then scales each unit."""
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = jnp.square(centred).mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + _EPSILON) * per_unit(scale, x)


def init_scales(width: int) -> dict[str, jax.Array]:
    """The scales of the two normalised matmuls."""
    return {name: jnp.ones(width, jnp.float32) for name in ("input_scale", "recurrent_scale")}
