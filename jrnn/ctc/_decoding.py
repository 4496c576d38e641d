"""What the decoders return, and how they pack it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

NO_LABEL = -1


class CTCDecoding(NamedTuple):
    """Label sequences and their scores. Beam search adds an axis W after the batch axes.

    Attributes:
        labels: int32 `[B, T]`, padded with -1.
        lengths: The number of labels in each sequence, int32 `[B]`.
        scores: Natural logs of probabilities, `[B]`.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> decoding = jrnn.ctc_greedy_decode(jnp.eye(3))
        >>> decoding.labels[: decoding.lengths].tolist()
        [1, 2]
    """

    labels: Array
    lengths: Array
    scores: Array


def pack(emitted: Array, score: Array) -> CTCDecoding:
    """Gathers at the front the labels of `emitted [T]`, which is `NO_LABEL` at other frames."""
    is_label = emitted != NO_LABEL
    places = jnp.where(is_label, jnp.cumsum(is_label, dtype=jnp.int32) - 1, emitted.shape[0])
    labels = jnp.full_like(emitted, NO_LABEL).at[places].set(emitted, mode="drop")
    return CTCDecoding(labels, is_label.sum(dtype=jnp.int32), score)
