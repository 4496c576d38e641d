"""One row of logits, read as a distribution over classes at each frame."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def result_type(dtype: DTypeLike) -> jnp.dtype:
    """The type in which logits of this type are computed, and of their scores."""
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32)


def real_steps(size: int, length: Array) -> Array:
    """Which of `size` steps come before the padding: `[..., size]` for a `length` of `[...]`."""
    steps = jnp.expand_dims(jnp.arange(size, dtype=jnp.int32), range(length.ndim))
    return steps < length[..., None]


def log_probabilities(logits: Array, length: Array, blank_id: int) -> Array:
    """Log-softmax of `logits [T, V]`, with every frame past `length` a certain blank.

    A certain blank changes neither what a path spells nor its probability, so no recursion over
    the result needs the length. A frame whose logits are all -inf stays so.
    """
    shifted, log_total = softmax_terms(logits, length, blank_id)
    return shifted - log_total


def softmax_terms(logits: Array, length: Array, blank_id: int) -> tuple[Array, Array]:
    """The two terms whose difference is `log_probabilities`: each logit less its frame's largest,
    `[T, V]`, and the log of the sum of their exponentials, `[T, 1]`."""
    frames, classes = logits.shape
    dtype = result_type(logits.dtype)
    certain_blank = jnp.full(classes, -jnp.inf, dtype).at[blank_id].set(0)
    real = real_steps(frames, length)
    logits = jnp.where(real[:, None], logits.astype(dtype), certain_blank[None])

    peak = lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    forbidden = peak == -jnp.inf
    shifted = logits - jnp.where(forbidden, 0, peak)
    return shifted, jnp.log(jnp.where(forbidden, 1, jnp.exp(shifted).sum(axis=-1, keepdims=True)))
