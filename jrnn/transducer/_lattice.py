"""The sum over the paths of one row's lattice, on `lax.scan`.

Node (t, n) is entered from (t - 1, n) and (t, n - 1), so the nodes of one anti-diagonal, t + n = d,
can all be computed at once from the one before. The forward pass (Graves 2012, "Sequence
Transduction with Recurrent Neural Networks") notes what share of each node's sum came by a label.
The backward pass hands probability 1 back along those shares, which gives each edge's occupancy:
minus the derivative of the loss by its log-probability. All of it can be differentiated again.

Past its last frame a row has certain blanks and no labels. So every row takes T + N steps, and
ends in the column of its own label count.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jrnn._logits._frames import real_steps
from jrnn._logits._rows import map_rows
from jrnn._logits._shifts import advance, retreat
from jrnn._logits._split_log import SplitLog
from jrnn._varying import varying_alike
from pallas_kernels.transducer import Edges, Sizes


@jax.jit
def loss(edges: Edges, sizes: Sizes) -> Array:
    """The loss of each row: +inf, with zero gradient, where no path exists."""
    return map_rows(_row_loss, edges, sizes.frames, sizes.counts - 1, batch_rank=sizes.frames.ndim)


def _row_loss(edges: Edges, logit_length: Array, label_length: Array) -> Array:
    frames, counts = edges.blank.shape
    real = real_steps(frames, logit_length)[:, None]
    has_blank = real & real_steps(counts, label_length + 1)[None]
    has_label = real & real_steps(counts, label_length)[None]
    diagonals = Edges(
        _by_diagonal(jnp.where(has_blank, edges.blank, 0), 0),
        _by_diagonal(jnp.where(has_label, edges.label, -jnp.inf), -jnp.inf),
    )
    return _diagonal_loss(*varying_alike((diagonals, label_length)))


def _by_diagonal(nodes: Array, fill: float) -> Array:
    """Moves entry (t, n) of `[T, N + 1]` to (t + n, n) of `[T + N, N + 1]`."""
    frames, counts = nodes.shape
    columns = jnp.pad(nodes.T, ((0, 0), (0, counts)), constant_values=fill)
    # Read back with a stride that is one shorter, each column starts one later than the last.
    steps = frames + counts - 1
    return columns.reshape(-1)[: counts * steps].reshape(counts, steps).T


@jax.custom_jvp
def _diagonal_loss(diagonals: Edges, label_length: Array) -> Array:
    return _sum_paths(diagonals, label_length)[0]


@_diagonal_loss.defjvp
def _diagonal_loss_jvp(
    primals: tuple[Edges, Array], tangents: tuple[Edges, Array]
) -> tuple[Array, Array]:
    value, shares = _sum_paths(*primals)
    by_edge = zip(_occupancy(shares, primals[1]), tangents[0], strict=True)
    blank, label = (used * jnp.where(value == jnp.inf, 0, tangent) for used, tangent in by_edge)
    return value, -jnp.sum(blank + label)


def _sum_paths(diagonals: Edges, label_length: Array) -> tuple[Array, Array]:
    """The loss, and the share `[T + N, N + 1]` of each node's probability that came by a label."""

    def step(alpha: SplitLog, edges: Edges) -> tuple[SplitLog, Array]:
        emitted = alpha.times(edges.label)
        by_label = SplitLog(advance(emitted.whole, -jnp.inf), advance(emitted.fraction, 0))
        return alpha.times(edges.blank).plus(by_label)

    zeros = jnp.zeros_like(diagonals.blank, shape=diagonals.blank.shape[1:])
    alpha, shares = lax.scan(step, SplitLog(zeros.at[1:].set(-jnp.inf), zeros), diagonals)
    log_probability = alpha.value[label_length]
    excess = lax.stop_gradient(jnp.maximum(log_probability, 0))  # from rounding, in a certain row
    return excess - log_probability, shares


def _occupancy(shares: Array, label_length: Array) -> Edges:
    """The probability that a path takes each edge, by diagonal."""

    def step(nodes: Array, share: Array) -> tuple[Array, Edges]:
        by_label = nodes * share
        taken = Edges(nodes - by_label, retreat(by_label, 0))
        return taken.blank + taken.label, taken

    ending = jax.nn.one_hot(label_length, shares.shape[1], dtype=shares.dtype)
    return lax.scan(step, ending, shares, reverse=True)[1]
