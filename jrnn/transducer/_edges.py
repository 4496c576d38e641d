"""From logits to the log-probabilities of the two edges that leave each node of the lattice.

At node (t, n) a path is on frame t and has emitted n labels. The blank takes it to (t + 1, n), and
the next label to (t, n + 1). Nothing else about the node's V logits matters to the loss.

A label that is masked in all frames, as with -1e9, costs every path that much, and beside it all
other costs would be rounded away. Each path emits it once, so that *toll* is left out of the sums.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jrnn._logits._frames import real_steps, result_type
from pallas_kernels.ctc import VAST
from pallas_kernels.transducer import Edges, Nodes, Sizes

_NORMALISER = "jrnn_transducer_normaliser"
# A policy for `jax.checkpoint` that spares the backward pass the softmax's maximum and sum.
is_costly = jax.checkpoint_policies.save_only_these_names(_NORMALISER)
# What a label's best edge is left with, so that the sum of all paths stays below 1.
_AFTER_TOLL = -32.0


class PreciseEdges(NamedTuple):
    """`Edges`, and what rounding took from each label's edge that is below `VAST`."""

    blank: Array
    label: Array
    remainder: Array  # it has no gradient

    @classmethod
    def of(cls, edges: Edges, logit: Array, peak: Array, log_total: Array) -> "PreciseEdges":
        """From the terms of the label's edge, which is `logit - peak - log_total`."""
        terms = lax.stop_gradient((logit, edges.label, peak, log_total))
        logit, label, peak, log_total = (jnp.where(_is_vast(edges.label), x, 0) for x in terms)
        return cls(*edges, logit - label - peak - log_total)


@jax.jit
def without_tolls(edges: PreciseEdges, sizes: Sizes) -> tuple[Edges, Array]:
    """The edges with each label's toll taken off, and the sum of each row's tolls."""
    *_, frames, counts = edges.label.shape
    real_frames, real_labels = (
        real_steps(frames, sizes.frames),
        real_steps(counts, sizes.counts - 1),
    )
    real = real_frames[..., :, None] & real_labels[..., None, :]

    def best(label: Array) -> Array:
        candidates = jnp.where(real, lax.stop_gradient(label), -jnp.inf)
        return candidates.max(axis=-2, keepdims=True, initial=-jnp.inf)

    has_toll = _is_vast(roughly := best(edges.label))
    roughly = jnp.where(has_toll, roughly, 0)
    label = edges.label - roughly + jnp.where(has_toll, lax.stop_gradient(edges.remainder), 0)
    rest = jnp.where(has_toll, best(label) - _AFTER_TOLL, 0)
    return Edges(edges.blank, label - rest), (roughly + rest).sum(axis=(-2, -1))


def _is_vast(log_probability: Array) -> Array:
    return (log_probability < VAST) & (log_probability > -jnp.inf)


@functools.partial(jax.jit, static_argnames="blank_id", inline=True)
def from_logits(nodes: Nodes, blank_id: int) -> PreciseEdges:
    """Two entries of each node's log-softmax, in float32 or float64, for any number of batch axes.

    A node whose logits are all -inf has no way out. Logits in the padding are not read and get zero
    gradient, and their edges may hold anything.
    """
    logits, next_labels, sizes = nodes
    real_frames, real_counts = map(real_steps, logits.shape[-3:-1], sizes)
    real = real_frames[..., :, None, None] & real_counts[..., None, :, None]
    logits = jnp.where(real, logits.astype(result_type(logits.dtype)), 0)
    peak = checkpoint_name(lax.stop_gradient(logits).max(axis=-1, keepdims=True), _NORMALISER)
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    total = checkpoint_name(jnp.exp(logits - peak).sum(axis=-1), _NORMALISER)
    log_total = jnp.log(jnp.where(total == 0, 1, total))
    classes = jnp.expand_dims(jnp.arange(logits.shape[-1], dtype=jnp.int32), range(total.ndim))

    def pick(wanted: Array | int) -> Array:
        # A gather's gradient would be a scatter into one more array of the logits' size.
        return jnp.where(classes == wanted, logits, 0).sum(axis=-1)

    blank, label = pick(blank_id), pick(next_labels[..., None, :, None])
    edges = Edges(*(logit - peak[..., 0] - log_total for logit in (blank, label)))
    return PreciseEdges.of(edges, label, peak[..., 0], log_total)
