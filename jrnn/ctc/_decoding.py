"""What `ctc_greedy_decode` and `ctc_beam_search` return."""

from typing import NamedTuple

from jax import Array

from jrnn._pytrees import exportable


@exportable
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
