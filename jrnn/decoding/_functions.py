"""`CTCDecoder`'s two searches as plain functions, for whole rows without scorers."""

from jax.typing import ArrayLike

from jrnn import _checks
from jrnn._logits._arguments import Integers, check_logits
from jrnn.ctc._decoding import CTCDecoding
from jrnn.decoding._decoder import CTCDecoder


def ctc_greedy_decode(
    logits: ArrayLike,
    *,
    logit_lengths: Integers | None = None,
    blank_id: int = 0,
    time_major: bool = False,
) -> CTCDecoding:
    """Takes the likeliest class of each frame, merges repeats, and drops blanks.

    Args:
        logits: Scores or log-probabilities `[B, T, V]`, with any number of batch axes. Of equal
            classes, the lowest is taken.
        logit_lengths: The number of real frames in each row, `[B]`. None means T.
        blank_id: The blank's class. A negative one counts from the end.
        time_major: Whether `logits` is `[T, B, V]`. The results stay batch-major.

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
    logits = check_logits(logits, time_major)
    found = CTCDecoder(logits.shape[-1], blank_id=blank_id)(logits, logit_lengths)
    return CTCDecoding(
        found.labels.squeeze(-2), found.lengths.squeeze(-1), found.scores.squeeze(-1)
    )


def ctc_beam_search(
    logits: ArrayLike,
    *,
    beam_width: int = 16,
    logit_lengths: Integers | None = None,
    blank_id: int = 0,
    time_major: bool = False,
) -> CTCDecoding:
    """Finds likely label sequences, adding up the paths that spell the same one.

    After each frame the `beam_width` likeliest prefixes are kept. If no prefix is ever dropped, the
    scores equal minus `ctc_loss`; otherwise they lack the paths through the dropped ones. For
    language models, time stamps and streams, use `CTCDecoder`.

    Args:
        logits: Scores or log-probabilities `[B, T, V]`, with any number of batch axes.
        beam_width: W, the number of sequences kept and returned.
        logit_lengths: The number of real frames in each row, `[B]`. None means T.
        blank_id: The blank's class. A negative one counts from the end.
        time_major: Whether `logits` is `[T, B, V]`. The results stay batch-major.

    Returns:
        `.labels [B, W, T]` padded with -1, `.lengths [B, W]`, and `.scores [B, W]`, the natural
        logs of the summed probabilities, best first. A row's sequences are all different. Unused
        entries have score -inf and length 0. A row with a NaN in a real frame, or with a bad traced
        length, has scores NaN and all integers -1.

    Examples:
        The best path is two blanks, but three paths spell `[1]`, and together they are likelier.

        >>> import jax.numpy as jnp, jrnn
        >>> logits = jnp.log(jnp.array([[0.6, 0.4], [0.6, 0.4]]))
        >>> beams = jrnn.ctc_beam_search(logits, beam_width=2)
        >>> beams.labels.tolist(), [round(p, 2) for p in jnp.exp(beams.scores).tolist()]
        ([[1, -1], [-1, -1]], [0.64, 0.36])
    """
    width = _checks.integer("beam_width", beam_width, minimum=1)
    logits = check_logits(logits, time_major)
    found = CTCDecoder(logits.shape[-1], beam_width=width, blank_id=blank_id)(logits, logit_lengths)
    return CTCDecoding(found.labels, found.lengths, found.scores)
