"""What one weighted scorer adds, for all W entries of a beam."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jrnn._pytrees import where
from jrnn.scorers._scorer import LookUpScorer, Scorer


class Weighted(NamedTuple):
    """Every leaf of its `states` has a first axis W. The results have the weight's type."""

    scorer: Scorer
    weight: Array

    def start(self, width: int) -> Any:
        state = jax.tree.map(jnp.asarray, self.scorer.initial_state())
        # A state may start as a plain 0 and go on as floats, but a loop needs one type.
        later = jax.eval_shape(lambda: self.scorer.advance(state, jnp.int32(0)))
        return jax.tree.map(
            lambda leaf, like: jnp.broadcast_to(leaf, (width, *leaf.shape)).astype(like.dtype),
            state,
            later,
        )

    def gains(self, states: Any, labels: Array) -> Array:
        """What each of `labels [K]` adds to each entry, `[W, K]`."""

        def scores(state: Any) -> Array:
            if isinstance(self.scorer, LookUpScorer):
                return self.scorer._scores_of(state, labels)
            return jnp.asarray(self.scorer.scores(state))[labels]

        return self._weigh(jax.vmap(scores)(states))

    def advance(self, states: Any, entries: Array, labels: Array, grows: Array) -> Any:
        """The state of each of `entries`, after its label where it `grows`."""

        def advance(state: Any, label: Array, grows: Array) -> Any:
            after = self.scorer.advance(state, label)
            return where(grows, after, state)

        return jax.vmap(advance)(jax.tree.map(lambda leaf: leaf[entries], states), labels, grows)

    def final_gains(self, states: Any) -> Array:
        return self._weigh(jnp.asarray(jax.vmap(self.scorer.final_score)(states)))

    def _weigh(self, scores: Array) -> Array:
        """What a scorer forbids is forbidden at every weight but 0."""
        forbidden = scores.astype(self.weight.dtype) == -jnp.inf
        weighted = self.weight * jnp.where(forbidden, 0, scores.astype(self.weight.dtype))
        return jnp.where(forbidden & (self.weight != 0), -jnp.inf, weighted)
