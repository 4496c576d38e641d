"""How sure the model is of each label of an alignment."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jrnn import _checks
from jrnn._logits._arguments import check_logits, check_sequences
from jrnn._logits._frames import log_probabilities
from jrnn._logits._rows import map_rows
from jrnn.ctc._align import CTCAlignment


def ctc_label_scores(
    logits: ArrayLike, alignment: CTCAlignment, *, time_major: bool = False
) -> Array:
    """Each label's mean log-probability over its frames. Its exponential serves as a confidence.

    Args:
        logits: Scores or log-probabilities `[B, T, V]`, with any number of batch axes.
        alignment: What `ctc_align` returned for them.
        time_major: Whether `logits` is `[T, B, V]`.

    Returns:
        Natural logs `[B, N]`. They are 0 in the padding, at a wildcard, and in a row that no path
        spells. A row whose alignment has score NaN is NaN.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> logits = jnp.log(jnp.array([[0.1, 0.9, 0.0], [0.2, 0.1, 0.7]]))
        >>> scores = jrnn.ctc_label_scores(logits, jrnn.ctc_align(logits, [1, 2]))
        >>> [round(confidence, 2) for confidence in jnp.exp(scores).tolist()]
        [0.9, 0.7]
    """
    logits = check_logits(logits, time_major)
    if not isinstance(alignment, CTCAlignment):
        raise TypeError(
            f"alignment must be what ctc_align returned, but is {_checks.describe(alignment)}."
        )
    batch_shape, fix = logits.shape[:-2], "Pass the same logits and time_major as to ctc_align."
    path = _checks.integers("alignment.path", alignment.path)
    _checks.shape(
        "alignment.path", path, logits.shape[:-1], f"logits needs {logits.shape[:-1]}", fix
    )
    scores = _checks.floats("alignment.scores", alignment.scores)
    _checks.shape("alignment.scores", scores, batch_shape, f"logits needs {batch_shape}", fix)
    starts = check_sequences("alignment.starts", alignment.starts, batch_shape, like="logits")
    ends = _checks.integers("alignment.ends", alignment.ends)
    _checks.shape("alignment.ends", ends, starts.shape, f"its starts have {starts.shape}")
    return _label_scores(logits, CTCAlignment(path, scores, starts, ends))  # type: ignore[arg-type]


@jax.jit
def _label_scores(logits: Array, alignment: CTCAlignment) -> Array:
    return map_rows(_row_scores, logits, alignment, batch_rank=logits.ndim - 2)


def _row_scores(logits: Array, alignment: CTCAlignment) -> Array:
    path, starts, ends = (each.astype(jnp.int32) for each in (alignment.path, *alignment[2:]))
    (frames, classes), labels = logits.shape, starts.shape[0]
    log_probs = log_probabilities(logits, (path >= 0).sum(dtype=jnp.int32), blank_id=0)
    is_class = (path >= 0) & (path < classes)
    columns = jnp.where(is_class, path, 0)[:, None]
    on_path = jnp.take_along_axis(log_probs, columns, axis=1, mode="promise_in_bounds")[:, 0]

    def passed(marks: Array) -> Array:
        """How many of the marks are at or before each frame."""
        counts = jnp.zeros(frames + 1, jnp.int32).at[jnp.where(starts >= 0, marks, frames)].add(1)
        return jnp.cumsum(counts[:frames], dtype=jnp.int32)

    owners = jnp.where(is_class & (passed(starts) > passed(ends)), passed(starts) - 1, labels)
    totals = jnp.zeros(labels + 1, on_path.dtype).at[owners].add(on_path)[:labels]
    means = totals / jnp.maximum(ends - starts, 1).astype(totals.dtype)
    return _checks.spoil_rows(means, ~jnp.isnan(alignment.scores))
