"""From logits to the log-probabilities of the two edges that leave each node of the lattice.

At node (t, n) a path is on frame t and has emitted n labels. The blank takes it to (t + 1, n), and
the next label to (t, n + 1). Nothing else about the node's V logits matters to the loss.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jrnn._logits._frames import real_steps, result_type
from pallas_kernels.transducer import Edges, Nodes

_NORMALISER = "jrnn_transducer_normaliser"
# A policy for `jax.checkpoint` that spares the backward pass the softmax's maximum and sum.
is_costly = jax.checkpoint_policies.save_only_these_names(_NORMALISER)


@functools.partial(jax.jit, static_argnames="blank_id", inline=True)
def from_logits(nodes: Nodes, blank_id: int) -> Edges:
    """Two entries of each node's log-softmax, in float32 or float64, for any number of batch axes.

    A node whose logits are all -inf has no way out. Logits in the padding are not read and get zero
    gradient, and their edges may hold anything.
    """
    logits, next_labels, sizes = nodes
    real_frames, real_counts = map(real_steps, logits.shape[-3:-1], sizes)
    real = real_frames[..., :, None, None] & real_counts[..., None, :, None]
    logits = jnp.where(real, logits.astype(result_type(logits.dtype)), 0)
    peak = checkpoint_name(lax.stop_gradient(logits).max(axis=-1, keepdims=True), _NORMALISER)
    shifted = logits - jnp.where(peak == -jnp.inf, 0, peak)
    total = checkpoint_name(jnp.exp(shifted).sum(axis=-1), _NORMALISER)
    log_total = jnp.log(jnp.where(total == 0, 1, total))
    classes = jnp.expand_dims(jnp.arange(logits.shape[-1], dtype=jnp.int32), range(total.ndim))

    def pick(wanted: Array | int) -> Array:
        # A gather's gradient would be a scatter into one more array of the logits' size.
        return jnp.where(classes == wanted, shifted, 0).sum(axis=-1) - log_total

    return Edges(pick(blank_id), pick(next_labels[..., None, :, None]))
