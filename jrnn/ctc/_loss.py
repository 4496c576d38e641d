"""`ctc_loss`: check, choose an implementation, compute."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jrnn import _checks, _dispatch
from jrnn._logits._arguments import Integers, check_frames, check_labels, check_logits
from jrnn._logits._rows import map_rows
from jrnn.ctc import _fused, _scan


def ctc_loss(
    logits: ArrayLike,
    labels: Integers,
    *,
    logit_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    blank_id: int = 0,
    zero_infinity: bool = False,
    time_major: bool = False,
    implementation: _dispatch.Implementation | None = None,
) -> Array:
    """The connectionist temporal classification loss of each row.

    `loss = -log(sum of the probabilities of all paths that spell the labels)`. A path picks one
    class a frame, and spells what is left when repeats are merged and blanks then dropped.

    Args:
        logits: Scores `[B, T, V]`, with any number of batch axes. Log-softmax is applied inside,
            so log-probabilities serve too. A class at -inf is forbidden.
        labels: Integers `[B, N]`, each a class other than the blank.
        logit_lengths: The number of real frames in each row, `[B]`. None means T. Anything may
            stand in the padding.
        label_lengths: The number of real labels in each row, `[B]`. None means N.
        blank_id: The blank's class. A negative one counts from the end.
        zero_infinity: Whether a row that no path can spell has loss 0 rather than +inf. Its
            gradient is zero either way.
        time_major: Whether `logits` is `[T, B, V]`. `labels` stays `[B, N]`.
        implementation: `"scan"`, `"pallas"` (the kernel), or None for the kernel where it applies.

    Returns:
        The losses `[B]`, in float32, or in float64 for float64 logits. A row with a bad traced
        length or label is NaN, and adds nothing to the gradient.

    Raises:
        ShapeError: If the shapes don't agree.
        ValueError: If a concrete length or label is out of range, or a label is the blank.
        UnsupportedError: If `implementation="pallas"` can't serve the call.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> logits = jnp.zeros((2, 4, 3))
        >>> losses = jrnn.ctc_loss(logits, [[1, 2], [2, 0]], label_lengths=[2, 1])
        >>> [round(loss, 3) for loss in losses.tolist()]
        [1.686, 2.092]
    """
    zero_infinity = _checks.flag("zero_infinity", zero_infinity)
    logits = _checks.floats("logits", logits)
    given_shape = logits.shape
    logits = check_logits(logits, time_major)
    frames = check_frames(logits, logit_lengths, blank_id)
    frames, (ids, lengths) = check_labels(frames, labels, label_lengths)
    if logits.shape[-1] == 1:
        ids = ids[..., :0]  # the blank is the only class, so all of them are padding

    chosen = _dispatch.choose(
        "ctc_loss",
        layer=None,
        shape=given_shape,
        requested=implementation,
        reason=lambda: _fused.unsupported_reason(*map(_as_flat_batch, (logits, ids), (2, 1))),
    )
    engine = _fused if chosen == "pallas" and logits.size else _scan
    loss = functools.partial(engine.loss, blank_id=frames.blank_id)
    losses = _over_batch_axes(loss, logits, ids, frames.lengths, lengths)

    if zero_infinity:
        losses = jnp.where(losses == jnp.inf, 0, losses)
    return _checks.spoil_rows(losses, frames.valid)


def _as_flat_batch(array: Array, row_rank: int) -> jax.ShapeDtypeStruct:
    rows = math.prod(array.shape[:-row_rank])
    return jax.ShapeDtypeStruct((rows, *array.shape[-row_rank:]), array.dtype)


def _over_batch_axes(loss: Callable[..., Array], logits: Array, *others: Array) -> Array:
    """Calls an engine, which takes one batch axis, on any number of them."""
    if logits.ndim == 2:
        return loss(logits[None], *(array[None] for array in others))[0]
    if logits.ndim == 3:
        return loss(logits, *others)
    # Merging the axes would fail on a batch that is sharded along any but the first.
    return map_rows(loss, logits, *others, batch_rank=logits.ndim - 2, own_axes=1)
