"""The CTC loss on `lax.scan`, written for one row and mapped over the batch.

The forward pass sums the paths into each state of the lattice, and notes what share of each sum
came from where. The backward pass hands probability 1 back along those shares, which gives the
occupancy of each state at each frame. The gradient is the softmax minus the occupancy of its class.
All of it can be differentiated again.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jrnn import _checks
from jrnn._logits._frames import Softmax, real_steps, softmax_terms
from jrnn._logits._rows import map_rows
from jrnn._logits._shifts import retreat
from jrnn._logits._split_log import SplitLog
from jrnn.ctc._lattice import Lattice, build_lattice
from jrnn.ctc._tolls import without_tolls

_BYTES_A_STATE = 12  # at each frame: two shares and an occupancy


@functools.partial(jax.jit, static_argnames="blank_id")
def loss(
    logits: Array, labels: Array, logit_lengths: Array, label_lengths: Array, *, blank_id: int
) -> Array:
    """The loss `[B]` of checked inputs: +inf, with zero gradient, where no path exists."""
    row_loss = functools.partial(_row_loss, blank_id)
    return map_rows(row_loss, logits, labels, logit_lengths, label_lengths)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _row_loss(
    blank_id: int, logits: Array, labels: Array, logit_length: Array, label_length: Array
) -> Array:
    softmax = softmax_terms(logits, logit_length, blank_id)
    return _sum_paths(build_lattice(labels, blank_id), softmax, label_length, blank_id)[0]


@_row_loss.defjvp
def _row_loss_jvp(
    blank_id: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    logits, labels, logit_length, label_length = primals
    if not _checks.is_symbolic(sizes := (logits.shape[0], labels.shape[0])):
        work = f"The gradient of ctc_loss for a row with T, N = {sizes}"
        needed = _BYTES_A_STATE * math.prod(sizes)
        _checks.memory(work, needed, "Cut the row into pieces, where ctc_align puts its pauses.")
    softmax = softmax_terms(logits, logit_length, blank_id)
    lattice = build_lattice(labels, blank_id)
    value, shares, ending = _sum_paths(lattice, softmax, label_length, blank_id)
    occupancy = _exactly_summable(_occupancy(lattice, shares, ending))
    by_class = jnp.zeros_like(softmax.logits).at[:, lattice.classes].add(occupancy)

    counts = (real_steps(logits.shape[0], logit_length) & (value != jnp.inf))[:, None]
    gradient = jnp.where(counts, jnp.exp(softmax.log_probs) - by_class, 0)
    return value, jnp.sum(gradient * jnp.where(counts, tangents[0], 0).astype(gradient.dtype))


# One entry for the blank states, and one for the label states.
_Pair = tuple[Array, Array]


def _sum_paths(
    lattice: Lattice, softmax: Softmax, label_length: Array, blank_id: int
) -> tuple[Array, _Pair, _Pair]:
    """The loss, the shares, and the occupancy at the last frame.

    `shares[kind][t, n]` is the part of that state's probability that was on label n a frame before.
    """
    sizes = lattice.classes.shape[0], softmax.logits.shape[1]
    if not _checks.is_symbolic(sizes) and sizes[0] < sizes[1]:  # spare the other classes the work
        softmax, blank_id = softmax._replace(logits=softmax.logits[:, lattice.classes]), 0
        lattice = lattice._replace(classes=jnp.arange(sizes[0], dtype=jnp.int32))
    scores, tolls = without_tolls(softmax, blank_id)
    # Charged again for each stay, a toll is missing from every path just once for each label.
    log_probs, tolls = scores - softmax.log_total, tolls[lattice.classes]
    lattice = lattice._replace(tolls=tolls)
    (blank, label), shares = lattice.sweep(SplitLog.plus, lattice.start(log_probs), log_probs)
    either, share = blank.plus(label)

    missing = jnp.where(real_steps(tolls.shape[0], label_length + 1), tolls, 0).sum()
    value = -either.value[label_length] - missing
    # Rounding can leave a certain row just below zero; lifting it must not stop its derivative.
    value = jnp.where(value == jnp.inf, jnp.inf, value - lax.stop_gradient(jnp.minimum(value, 0)))
    last = jnp.arange(share.shape[0], dtype=jnp.int32) == label_length
    return value, shares, (jnp.where(last, 1 - share, 0), jnp.where(last, share, 0))


def _occupancy(lattice: Lattice, shares: _Pair, ending: _Pair) -> Array:
    """The probability `[T, N + 1]` of being on any blank, then of being on each label."""

    def step(states: _Pair, frame_shares: _Pair) -> tuple[_Pair, Array]:
        blank, label = states
        blank_share, label_share = frame_shares
        stayed = label * label_share
        left = retreat(label - stayed, 0)
        either = blank + jnp.where(lattice.needs_blank, 0, left)
        from_label = either * blank_share
        earlier = (blank + left - from_label, stayed + from_label)
        return earlier, label.at[0].set(blank.sum())

    return lax.scan(step, ending, shares, reverse=True)[1]


def _exactly_summable(probabilities: Array) -> Array:
    """Rounds to multiples of epsilon, whose sums below 2 are exact.

    A GPU adds the occupancies of equal labels in any order. Exact sums don't depend on it.
    """
    epsilon = float(jnp.finfo(probabilities.dtype).eps)
    rounded = jnp.round(probabilities / epsilon) * epsilon
    return probabilities + lax.stop_gradient(rounded - probabilities)
