"""`rnnt_loss` and `rnnt_joint_loss`: check, choose an implementation, compute.

Both find the log-probabilities of the lattice's edges, each in its own way, and then sum the paths.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks, _dispatch
from jrnn._errors import ShapeError
from jrnn._logits._arguments import (
    Frames,
    Integers,
    check_blank,
    check_labels,
    check_lengths,
    check_sequences,
)
from jrnn._logits._rows import map_rows
from jrnn.decoding._arguments import check_weight
from jrnn.transducer import _edges, _fused, _joiner, _lattice, _tiles
from pallas_kernels.transducer import Edges, Nodes, Sizes


def rnnt_loss(
    logits: ArrayLike,
    labels: Integers,
    *,
    logit_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    blank_id: int = 0,
    delay_penalty: ArrayLike = 0.0,
    implementation: _dispatch.Implementation | None = None,
) -> Array:
    """The transducer (RNN-T) loss of each row.

    `loss = -log(sum of the probabilities of all paths that emit the labels)`. On frame t with n
    labels behind it, a path either emits the next label and stays on that frame, or emits the
    blank and moves on to the next. It ends with a blank at the last frame.

    Args:
        logits: Scores `[B, T, N + 1, V]`, with any number of batch axes. Log-softmax is applied
            inside, so log-probabilities serve too. A class at -inf is forbidden.
        labels: Integers `[B, N]`, each a class other than the blank.
        logit_lengths: The number of real frames in each row, `[B]`. None means T. Anything may
            stand in the padding.
        label_lengths: The number of real labels in each row, `[B]`. None means N.
        blank_id: The blank's class. A negative one counts from the end.
        delay_penalty: Favours early labels. `delay_penalty * ((T - 1) / 2 - t)` is added to the
            log-probability of a label on frame t, where T is the row's own length.
        implementation: `"scan"`, `"pallas"` (the kernel), or None for the kernel where it applies.

    Returns:
        The losses `[B]`, in float32, or in float64 for float64 logits. A row with no possible path
        is +inf, and one with a bad traced length or label is NaN. Neither adds to the gradient.

    Raises:
        ShapeError: If the shapes don't agree.
        ValueError: If a concrete length or label is out of range, or a label is the blank.
        UnsupportedError: If `implementation="pallas"` can't serve the call.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> logits = jnp.zeros((2, 4, 3, 5))
        >>> losses = jrnn.rnnt_loss(logits, [[1, 2], [2, 0]], label_lengths=[2, 1])
        >>> [round(loss, 3) for loss in losses.tolist()]
        [7.354, 6.661]
    """
    logits = _checks.floats("logits", logits)
    _checks.min_rank("logits", logits, 3, "[..., T, N + 1, V]")
    rows = _check_rows(logits.shape, labels, logit_lengths, label_lengths, blank_id)
    nodes = Nodes(logits, rows.next_labels, rows.sizes)
    if _takes_kernels("rnnt_loss", logits.shape, logits.dtype, implementation):
        edges, sum_paths = _fused.from_logits(nodes, rows.blank_id), _fused.loss
    else:
        edges, sum_paths = _scan_edges(nodes, rows.blank_id), _lattice.loss
    return _losses(sum_paths, edges, rows, delay_penalty)


def rnnt_joint_loss(
    join: _joiner.Join,
    params: Any,
    encoded: ArrayLike,
    predicted: ArrayLike,
    labels: Integers,
    *,
    logit_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    blank_id: int = 0,
    delay_penalty: ArrayLike = 0.0,
    implementation: _dispatch.Implementation | None = None,
) -> Array:
    """`rnnt_loss` of the joiner's logits, without the memory to hold them all.

    It equals `rnnt_loss(join(params, encoded[:, :, None], predicted[:, None]), labels)`. The logits
    are made one tile at a time, and made again for the gradient. Where a row spans many tiles,
    those that are all padding are skipped. Gradients reach `params`, `encoded`, `predicted` and
    whatever `join` closes over.

    Args:
        join: `join(params, e, p)` gives logits `[..., V]` for `e [..., E]` and `p [..., P]`, whose
            leading axes broadcast. It must treat each pair of vectors alone, and all pairs alike,
            so dropout and batch normalisation inside it are refused.
        params: Anything. It is handed to `join`.
        encoded: The encoder's output `[B, T, E]`, with any number of batch axes.
        predicted: The predictor's output before any label, then after each: `[B, N + 1, P]`.
        labels: Integers `[B, N]`, each a class other than the blank.
        logit_lengths: The number of real frames in each row, `[B]`. None means T. Anything may
            stand in the padding of `encoded` and of `predicted`.
        label_lengths: The number of real labels in each row, `[B]`. None means N.
        blank_id: The blank's class. A negative one counts from the end.
        delay_penalty: Favours early labels. `delay_penalty * ((T - 1) / 2 - t)` is added to the
            log-probability of a label on frame t, where T is the row's own length.
        implementation: `"scan"`, `"pallas"` (the kernel), or None for the kernel where it applies.

    Returns:
        The losses `[B]`, as from `rnnt_loss`, which also lists the errors.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> def join(weights, e, p):
        ...     return jnp.tanh(e + p) @ weights
        >>> encoded, predicted = jnp.ones((1, 4, 8)), jnp.ones((1, 3, 8))
        >>> losses = jrnn.rnnt_joint_loss(join, jnp.zeros((8, 5)), encoded, predicted, [[1, 2]])
        >>> round(losses.item(), 3)
        7.354
    """
    _checks.function("join", join, _joiner.EXAMPLE)
    encoded, predicted = _checks.floats("encoded", encoded), _checks.floats("predicted", predicted)
    _checks.min_rank("encoded", encoded, 2, "[..., T, E]")
    _checks.min_rank("predicted", predicted, 2, "[..., N + 1, P]")
    batch_shape = encoded.shape[:-2]
    because = f"encoded has batch shape {batch_shape}"
    _checks.shape("predicted", predicted, batch_shape + predicted.shape[-2:], because)

    checked_join = functools.partial(_joiner.joined, join, params)
    one_node = _joiner.one_node(checked_join, encoded, predicted)
    shape = (*encoded.shape[:-1], predicted.shape[-2], one_node.shape[-1])
    names = {"frames_of": "encoded", "counts_of": "predicted"}
    rows = _check_rows(shape, labels, logit_lengths, label_lengths, blank_id, **names)
    fused = _takes_kernels("rnnt_joint_loss", shape, one_node.dtype, implementation)
    inputs = encoded, predicted, rows.next_labels, rows.sizes
    edges = _tiles.joint_edges(checked_join, one_node, *inputs, rows.blank_id, on_kernels=fused)
    return _losses(_fused.loss if fused else _lattice.loss, edges, rows, delay_penalty)


class _Rows(NamedTuple):
    """Checked arguments. A row with a bad traced value is not `valid`, and has lengths 0."""

    next_labels: Array  # [..., N + 1]: the labels, and one of padding
    sizes: Sizes
    blank_id: int  # counted from the start
    valid: Array | None


def _check_rows(
    shape: _checks.Shape,
    labels: Integers,
    logit_lengths: Integers | None,
    label_lengths: Integers | None,
    blank_id: int,
    frames_of: str = "logits",
    counts_of: str = "logits",
) -> _Rows:
    """Checks against the logits' `shape`, whose T and N + 1 come from the arguments named."""
    *batch_shape, steps, counts, classes = shape
    if classes == 0:
        raise ShapeError(f"The logits have shape {shape}, but their last axis must hold the blank.")
    labels = check_sequences("labels", labels, tuple(batch_shape), like=frames_of)
    if counts != labels.shape[-1] + 1:
        raise ShapeError(
            f"labels has shape {labels.shape}, so {counts_of} needs {labels.shape[-1] + 1} entries "
            f"on its second-to-last axis, but has {counts}. Give the predictor the blank's class "
            "first, then the labels."
        )
    lengths, valid = check_lengths("logit_lengths", logit_lengths, shape[:-2], of=frames_of)
    # CTC's check reads nothing of its logits but their shape.
    like_ctc = cast(Array, jax.ShapeDtypeStruct((*batch_shape, steps, classes), jnp.float32))
    frames = Frames(like_ctc, lengths, check_blank(blank_id, classes), valid)
    frames, (ids, label_lengths) = check_labels(frames, labels, label_lengths)
    ids = jnp.pad(ids, [(0, 0)] * len(batch_shape) + [(0, 1)])
    return _Rows(ids, Sizes(frames.lengths, label_lengths + 1), frames.blank_id, frames.valid)


def _losses(
    sum_paths: Callable[[Edges, Sizes], Array],
    precise: _edges.PreciseEdges,
    rows: _Rows,
    delay_penalty: ArrayLike,
) -> Array:
    penalty = check_weight("delay_penalty", delay_penalty)
    edges, tolls = _edges.without_tolls(precise, rows.sizes)
    if isinstance(penalty, float) and penalty == 0:
        return _checks.spoil_rows(sum_paths(edges, rows.sizes) - tolls, rows.valid)

    # The lattice takes log-probabilities, none above 0. So each label is charged for its distance
    # from the frame that is favoured most, and what it would earn there is added at the end.
    dtype = edges.label.dtype
    penalty, last = jnp.asarray(penalty, dtype), (rows.sizes.frames - 1).astype(dtype)
    favoured = jnp.where(penalty > 0, 0, last)
    times = lax.broadcasted_iota(dtype, edges.label.shape, favoured.ndim)
    charged = edges._replace(label=edges.label + penalty * (favoured[..., None, None] - times))
    earned = penalty * (last / 2 - favoured) * (rows.sizes.counts - 1).astype(dtype)
    return _checks.spoil_rows(sum_paths(charged, rows.sizes) - earned - tolls, rows.valid)


def _takes_kernels(
    operation: str, shape: _checks.Shape, dtype: DTypeLike, requested: str | None
) -> bool:
    chosen = _dispatch.choose(
        operation,
        layer=None,
        shape=shape,
        requested=requested,
        reason=lambda: _fused.unsupported_reason(shape, dtype),
    )
    return chosen == "pallas" and math.prod(shape) > 0


@functools.partial(jax.jit, static_argnames="blank_id")
def _scan_edges(nodes: Nodes, blank_id: int) -> _edges.PreciseEdges:
    row = functools.partial(_edges.from_logits, blank_id=blank_id)
    recomputed = jax.checkpoint(row, policy=_edges.is_costly)
    return map_rows(recomputed, nodes, batch_rank=nodes.logits.ndim - 3)
