"""What a decoder returns."""

import dataclasses

import jax
from jax import Array

from jrnn._pytrees import exportable


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Hypotheses:
    """W label sequences for each row, best first. An unused entry has score -inf and length 0.

    An entry that has outgrown L keeps its rank, with score NaN and all its integers -1.

    Attributes:
        labels: int32 `[B, W, L]`, padded with -1.
        lengths: The number of labels in each sequence, int32 `[B, W]`.
        scores: Natural logs, `[B, W]`.
        frames: The frame at which each label begins on the likeliest kept path, counted from the
            start of the stream: int32 `[B, W, L]`, padded with -1.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> found = jrnn.CTCDecoder(3)(jax.nn.one_hot(jnp.array([0, 1, 1, 2]), 3))
        >>> length = found.lengths[0]
        >>> found.labels[0, :length].tolist(), found.frames[0, :length].tolist()
        ([1, 2], [1, 3])
    """

    labels: Array
    lengths: Array
    scores: Array
    frames: Array
