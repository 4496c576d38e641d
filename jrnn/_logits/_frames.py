"""One row of logits, read as a distribution over classes at each frame."""

from typing import NamedTuple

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


class Softmax(NamedTuple):
    """The terms of a log-softmax, which is `(logits - peak) - log_total`."""

    logits: Array  # [T, V], in the result's type
    peak: Array  # [T, 1]: each frame's largest logit, or 0 if all are -inf
    log_total: Array  # [T, 1]

    @property
    def log_probs(self) -> Array:
        return (self.logits - self.peak) - self.log_total


def log_probabilities(logits: Array, length: Array, blank_id: int) -> Array:
    """Log-softmax of `logits [T, V]`, with every frame past `length` a certain blank.

    A certain blank changes neither what a path spells nor its probability, so no recursion over
    the result needs the length. A frame whose logits are all -inf stays so.
    """
    return softmax_terms(logits, length, blank_id).log_probs


def softmax_terms(logits: Array, length: Array, blank_id: int) -> Softmax:
    """The terms of `log_probabilities`."""
    frames, classes = logits.shape
    dtype = result_type(logits.dtype)
    certain_blank = jnp.full(classes, -jnp.inf, dtype).at[blank_id].set(0)
    real = real_steps(frames, length)
    logits = jnp.where(real[:, None], logits.astype(dtype), certain_blank[None])

    peak = lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    forbidden = peak == -jnp.inf
    peak = jnp.where(forbidden, 0, peak)
    total = jnp.exp(logits - peak).sum(axis=-1, keepdims=True)
    return Softmax(logits, peak, jnp.log(jnp.where(forbidden, 1, total)))
