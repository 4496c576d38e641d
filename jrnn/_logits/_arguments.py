"""The arguments that functions of logits share, checked and made safe to compute on."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jrnn import _checks
from jrnn._errors import ShapeError
from jrnn._logits._frames import real_steps

Integers = ArrayLike | Sequence[Any]

_LARGEST_ID = 2**31 - 1


class Frames(NamedTuple):
    """Checked logits. `valid` is False in rows with a bad traced value, or None if none can be."""

    logits: Array  # [..., T, V]
    lengths: Array  # [...], int32, in range; 0 where not valid
    blank_id: int  # counted from the start
    valid: Array | None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.logits.shape[:-2]


class Labels(NamedTuple):
    """Checked labels: all in range and none the blank, in the padding too."""

    ids: Array  # [..., N], int32
    lengths: Array  # [...], int32, in range; 0 where not valid


def check_logits(logits: ArrayLike, time_major: bool = False) -> Array:
    """The logits, batch-major."""
    time_major, logits = _checks.flag("time_major", time_major), _checks.floats("logits", logits)
    _checks.min_rank("logits", logits, 2, "[T, ..., V]" if time_major else "[..., T, V]")
    if logits.shape[-1] == 0:
        raise ShapeError(
            f"logits has shape {logits.shape}, but its last axis must hold at least the blank."
        )
    return jnp.moveaxis(logits, 0, -2) if time_major else logits


def check_frames(logits: Array, logit_lengths: Integers | None, blank_id: int) -> Frames:
    """Adds lengths and the blank to what `check_logits` returned."""
    blank_id = check_blank(blank_id, logits.shape[-1])
    lengths, valid = check_lengths("logit_lengths", logit_lengths, logits.shape[:-1], of="logits")
    return Frames(logits, lengths, blank_id, valid)


def check_blank(blank_id: int, classes: int) -> int:
    """The blank's class, counted from the start."""
    blank_id = _checks.integer("blank_id", blank_id)
    if not -classes <= blank_id < classes:
        raise ValueError(
            f"blank_id must be between {-classes} and {classes - 1}, since there are {classes} "
            f"classes, but is {blank_id}. Count the blank among the classes."
        )
    return blank_id % classes


def check_wildcard(wildcard_id: int | None, classes: int) -> int | None:
    """None, or an int32 that is no class."""
    if wildcard_id is None:
        return None
    if not classes <= _checks.integer("wildcard_id", wildcard_id) <= _LARGEST_ID:
        raise ValueError(
            f"wildcard_id must be between {classes} and 2**31 - 1, so that it is none of the "
            f"{classes} classes, but is {wildcard_id}. Pass wildcard_id={classes}."
        )
    return int(wildcard_id)


def check_labels(
    frames: Frames, labels: Integers, label_lengths: Integers | None, wildcard_id: int | None = None
) -> tuple[Frames, Labels]:
    """Checks labels against their frames. A row with any bad traced value is emptied of both.

    A label equal to `wildcard_id` is accepted, and becomes class V.
    """
    ids = check_sequences("labels", labels, frames.batch_shape, like="logits")
    lengths, valid = check_lengths("label_lengths", label_lengths, ids.shape, of="labels")

    classes = frames.logits.shape[-1]
    if valid is None and (known_ids := _checks.concrete(ids)) is not None:
        known_lengths = np.asarray(ids.shape[-1] if label_lengths is None else label_lengths)
        _refuse_bad_labels(known_ids, known_lengths, classes, frames.blank_id, wildcard_id)
    if isinstance(ids, np.ndarray) and ids.itemsize == 8:  # JAX would keep only the low 32 bits
        ids = np.where(ids <= _LARGEST_ID, ids.astype(np.int64).clip(-1), -1)

    valid = all_valid(frames.valid, valid)
    checked, logit_lengths, valid = _empty_bad_rows(
        ids, lengths, frames.lengths, valid, classes, frames.blank_id, wildcard_id
    )
    return frames._replace(lengths=logit_lengths, valid=valid), checked


def check_sequences(
    name: str, value: Integers, batch_shape: tuple[int, ...] | None = None, *, like: str = ""
) -> _checks.AnyArray:
    """Integers `[..., N]`, whose batch shape, if given, is that of the argument named `like`."""
    ids = _checks.integers(name, value)
    _checks.min_rank(name, ids, 1, "[..., N]")
    if batch_shape is not None:
        _checks.shape(
            name,
            ids,
            (*batch_shape, ids.shape[-1]),
            f"{like} has batch shape {batch_shape}",
            "Pass one padded sequence a row.",
        )
    return ids


def check_lengths(
    name: str, value: Integers | None, shape: tuple[int, ...], *, of: str
) -> tuple[Array, Array | None]:
    """Lengths along the last axis of `shape`, which None fills, and which of them are valid."""
    if value is None:
        return jnp.full(shape[:-1], shape[-1], jnp.int32), None
    return _checks.lengths(name, value, shape[:-1], shape[-1], of=of)


def all_valid(first: Array | None, second: Array | None) -> Array | None:
    """The rows that passed both checks."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def _refuse_bad_labels(
    ids: np.ndarray, lengths: np.ndarray, classes: int, blank_id: int, wildcard_id: int | None
) -> None:
    real = np.arange(ids.shape[-1]) < lengths[..., None]
    if wildcard_id is not None:
        real = real & (ids != wildcard_id)
    bad = np.argwhere(real & ((ids < 0) | (ids >= classes) | (ids == blank_id)))
    if len(bad):
        found = ids[tuple(bad[0])]
        raise ValueError(
            f"labels must be between 0 and {classes - 1} and not the blank ({blank_id}), but "
            f"labels{bad[0].tolist()} is {found}. If that is padding, pass label_lengths."
        )


@functools.partial(jax.jit, static_argnames=("classes", "blank_id", "wildcard_id"), inline=True)
def _empty_bad_rows(
    ids: Array,
    lengths: Array,
    logit_lengths: Array,
    valid: Array | None,
    classes: int,
    blank_id: int,
    wildcard_id: int | None,
) -> tuple[Labels, Array, Array]:
    ids = jnp.where(_checks.within(ids, _LARGEST_ID), ids.astype(jnp.int32), -1)
    usable = (ids >= 0) & (ids < classes) & (ids != blank_id)
    if wildcard_id is not None:
        usable, ids = usable | (ids == wildcard_id), jnp.minimum(ids, classes)
    sound = jnp.all(usable | ~real_steps(ids.shape[-1], lengths), axis=-1)
    valid = sound if valid is None else sound & valid
    ids = jnp.where(usable, ids, (blank_id + 1) % classes)
    return Labels(ids, jnp.where(valid, lengths, 0)), jnp.where(valid, logit_lengths, 0), valid
