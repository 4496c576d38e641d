"""The states through which the paths of one row spell its labels.

After any frame a path has spelled n labels, for n in 0..N, and stands either on label n or on a
blank after it. That makes two vectors of N + 1 states, in which "label 0" is never reached.

    blank[n]  is entered from  blank[n], label[n]
    label[n]  is entered from  label[n], blank[n - 1], and label[n - 1] unless it repeats it
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jrnn import _checks
from jrnn._logits._shifts import advance, retreat
from jrnn._logits._split_log import SplitLog

States = tuple[SplitLog, SplitLog]  # blank [N + 1], label [N + 1]
Join = Callable[[SplitLog, SplitLog], tuple[SplitLog, Array]]


class Lattice(NamedTuple):
    """What the recursions of the loss and of the alignment read."""

    classes: Array  # [N + 1]: the blank, then the labels
    needs_blank: Array  # [N + 1]: whether label n + 1 repeats label n
    tolls: Array | None = None  # [N + 1]: a whole log-probability for each stay on label n

    def start(self, log_probs: Array) -> States:
        """The states before the first frame."""
        # Made from the inputs, so that a scan's carry varies over the same devices as its steps.
        zeros = jnp.zeros_like(self.classes, log_probs.dtype) + jnp.zeros_like(log_probs, shape=())
        never = zeros - jnp.inf
        return SplitLog(never.at[0].set(0), zeros), SplitLog(never, zeros)

    def sweep(
        self, join: Join, states: States, log_probs: Array
    ) -> tuple[States, tuple[Array, Array]]:
        """The states after the frames `log_probs [T, V]`, and what `join` said at each of them of
        the paths that were on label n. If that is not used, nothing outgrows `log_probs`.

        `join` is `SplitLog.plus` to sum over paths, or `SplitLog.larger` to keep the best.
        """
        sizes = self.classes.shape[0], log_probs.shape[1]
        if not _checks.is_symbolic(sizes) and sizes[0] <= sizes[1]:
            return lax.scan(functools.partial(self._step, join), states, self._pick(log_probs))
        return lax.scan(
            lambda states, frame: self._step(join, states, self._pick(frame)), states, log_probs
        )

    def _pick(self, log_probs: Array) -> Array:
        picked = log_probs.at[..., self.classes]
        return picked.get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _step(
        self, join: Join, states: States, log_probs: Array
    ) -> tuple[States, tuple[Array, Array]]:
        blank, label = states
        either, into_blank = join(blank, label)
        ready = blank.where(self.needs_blank, either)
        arriving = SplitLog(advance(ready.whole, -jnp.inf), advance(ready.fraction, 0))
        staying = label if self.tolls is None else label._replace(whole=label.whole + self.tolls)
        entered, into_label = join(arriving, staying)
        return (either.times(log_probs[0]), entered.times(log_probs)), (into_blank, into_label)


def build_lattice(labels: Array, blank_id: int) -> Lattice:
    classes = advance(jnp.pad(labels, (0, 1)), blank_id)
    return Lattice(classes, classes == retreat(classes, blank_id))
