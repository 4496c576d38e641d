"""`ctc_loss` behind optax's signature."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jrnn import _checks
from jrnn._logits._arguments import Integers, check_logits, check_sequences
from jrnn._logits._rows import map_rows
from jrnn.ctc import ctc_loss


def optax_ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: Integers,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
) -> Array:
    """`jrnn.ctc_loss` with the arguments of `optax.ctc_loss`.

    Unlike optax, it gives +inf, not about 1e5, where no path spells the labels; and it refuses a
    label that is out of range or the blank, or gives NaN for its row when traced.

    Args:
        logits: Scores `[B, T, V]`.
        logit_paddings: `[B, T]`, 1 at padded frames and 0 at real ones. Padded frames may stand
            anywhere. Moving them to the end costs a copy of the logits, which `ctc_loss` saves.
        labels: Integers `[B, N]`.
        label_paddings: `[B, N]`, 0 at real labels, then 1 at the padding.
        blank_id: The blank's class. A negative one counts from the end.

    Returns:
        The losses `[B]`.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> logits, labels = jnp.zeros((1, 4, 3)), jnp.array([[2, 0]])
        >>> logit_paddings, label_paddings = jnp.zeros((1, 4)), jnp.array([[0.0, 1.0]])
        >>> losses = jrnn.interop.optax_ctc_loss(logits, logit_paddings, labels, label_paddings)
        >>> round(losses.item(), 3)
        2.092
    """
    logits = check_logits(logits)
    labels = check_sequences("labels", labels, logits.shape[:-2], like="logits")
    frame_flags = _paddings("logit_paddings", logit_paddings, logits.shape[:-1], "logits")
    label_flags = _paddings("label_paddings", label_paddings, labels.shape, "labels")

    logit_lengths = _lengths("logit_paddings", frame_flags, at_end=False)
    label_lengths = _lengths("label_paddings", label_flags, at_end=True)
    if not (isinstance(frame_flags, np.ndarray) and _is_at_end(frame_flags).all()):
        padded = jnp.asarray(frame_flags != 0)
        logits = map_rows(_move_padding_to_end, logits, padded, batch_rank=logits.ndim - 2)
    return ctc_loss(
        logits, labels, logit_lengths=logit_lengths, label_lengths=label_lengths, blank_id=blank_id
    )


def _paddings(name: str, value: Any, shape: tuple[int, ...], of: str) -> _checks.AnyArray:
    """Float32 flags, in NumPy if they are concrete."""
    flags = _checks.array(name, value)
    _checks.shape(name, flags, shape, f"{of} needs {shape}", "Pass one 0 or 1 for each step.")
    known = _checks.concrete(flags)
    return (flags if known is None else known).astype(np.float32)


def _lengths(name: str, flags: _checks.AnyArray, *, at_end: bool) -> _checks.AnyArray:
    """The number of zeros in each row. A bad traced row gets -1, which `ctc_loss` turns to NaN."""
    sound = ((flags == 0) | (flags == 1)).all(axis=-1)
    if at_end:
        sound &= _is_at_end(flags)
    lengths = (flags == 0).sum(axis=-1)
    if not isinstance(flags, np.ndarray):
        return jnp.where(sound, lengths, -1)
    if not sound.all():
        expected = "zeros and then ones" if at_end else "only zeros and ones"
        raise ValueError(
            f"{name} must hold {expected}, but has the row {flags[~sound][0]}. "
            "Pass 1 for padding and 0 for real steps."
        )
    return lengths


def _is_at_end(flags: _checks.AnyArray) -> Any:
    return (flags[..., 1:] >= flags[..., :-1]).all(axis=-1)


def _move_padding_to_end(logits: Array, padded: Array) -> Array:
    order = jnp.argsort(padded, stable=True)
    return logits.at[order].get(unique_indices=True, mode="promise_in_bounds")
