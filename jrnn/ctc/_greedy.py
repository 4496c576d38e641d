"""Best-path decoding."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jrnn.ctc._arguments import Integers, check_frames, check_logits
from jrnn.ctc._decoding import NO_LABEL, CTCDecoding, pack
from jrnn.ctc._frames import log_probabilities, real_steps
from jrnn.ctc._search import search_rows


def ctc_greedy_decode(
    logits: ArrayLike, *, logit_lengths: Integers | None = None, blank_id: int = 0
) -> CTCDecoding:
    """Takes the likeliest class of each frame, merges repeats, and drops blanks.

    Args:
        logits: Scores or log-probabilities `[B, T, V]`, with any number of batch axes. Of equal
            classes, the lowest is taken.
        logit_lengths: The number of real frames in each row, `[B]`. None means T.
        blank_id: The blank's class. A negative one counts from the end.

    Returns:
        `.labels [B, T]` padded with -1, `.lengths [B]`, and `.scores [B]`, the log-probability of
        that one path. A row with a NaN in a real frame, or with a bad traced length, has score NaN
        and all integers -1.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> logits = jax.nn.one_hot(jnp.array([[1, 1, 0, 1, 2]]), 3)
        >>> decoding = jrnn.ctc_greedy_decode(logits)
        >>> decoding.labels.tolist(), decoding.lengths.tolist()
        ([[1, 1, 2, -1, -1]], [3])
    """
    return search_rows(_decode_row, check_frames(check_logits(logits), logit_lengths, blank_id))


def _decode_row(logits: Array, length: Array, *, blank_id: int) -> CTCDecoding:
    # Of the logits themselves, since normalising can round two classes to a tie.
    path = jnp.argmax(logits, axis=-1).astype(jnp.int32)
    previous = jnp.pad(path, (1, 0), constant_values=blank_id)[:-1]
    emits = real_steps(path.shape[0], length) & (path != blank_id) & (path != previous)
    score = log_probabilities(logits, length, blank_id).max(axis=-1).sum()
    return pack(jnp.where(emits, path, NO_LABEL), score)
