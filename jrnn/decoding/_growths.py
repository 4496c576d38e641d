"""The pairs of an entry of the beam and a label of the frame that can reach the next beam.

Pairs are ordered by entry, and then by label. Both kinds take a pytree of arrays `[W]` or `[K]`,
and give each pair's part of it.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrnn.decoding._ranking import pick


class AllPairs(NamedTuple):
    """With scorers, any of `[W, K]` can. It broadcasts, as gathers would split a GPU's kernels."""

    width: int
    labels: int

    def of_entries(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf[:, None], self), tree)

    def of_labels(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf[None], self), tree)


class LeadingPairs(NamedTuple):
    """Without scorers, and with both entries and labels best first, about W log W can.

    Each of the first i + 1 entries has k + 1 labels as good as pair (i, k), one of which may be
    held back as a repeat. If (i + 1) * k exceeds W, the beam fills without the pair.
    """

    entries: np.ndarray
    ranks: np.ndarray  # of the labels

    @classmethod
    def among(cls, width: int, labels: int) -> Self:
        entries = np.arange(width, dtype=np.int32)
        counts = np.minimum(labels, width // (entries + 1) + 1)
        ranks = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return cls(np.repeat(entries, counts), ranks.astype(np.int32))

    def of_entries(self, tree: Any) -> Any:
        return pick(tree, self.entries)

    def of_labels(self, tree: Any) -> Any:
        return pick(tree, self.ranks)
