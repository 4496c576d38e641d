"""What the scorers and the bonus add, for all W entries of a beam, and whom they keep in it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jrnn._pytrees import where
from jrnn.scorers import WordNGram
from jrnn.scorers._scorer import CreditScorer, LookUpScorer, Scorer

_FEWEST_LOOK_UPS = 32  # labels that each entry tries, with a scorer that pays for each

States = tuple[Any, ...]  # one for each scorer. Every leaf has a first axis W.


class Scoring(NamedTuple):
    """The results have the type of the bonus, which the weights share."""

    scorers: tuple[tuple[Scorer, Array], ...]
    label_bonus: Array

    def start(self, width: int) -> States:
        def start(scorer: Scorer) -> Any:
            state = jax.tree.map(jnp.asarray, scorer.initial_state())
            # A state may start as a plain 0 and go on as floats, but a loop needs one type.
            later = jax.eval_shape(lambda: scorer.advance(state, jnp.int32(0)))
            return jax.tree.map(
                lambda leaf, like: jnp.broadcast_to(leaf, (width, *leaf.shape)).astype(like.dtype),
                state,
                later,
            )

        return tuple(start(scorer) for scorer, _ in self.scorers)

    def gains(self, states: States, labels: Array, counts: Array) -> Array:
        """What each of `labels`, `[K]` or `[W, K]`, adds to each entry.

        Outside `counts [W, K]` a scorer may say anything, and isn't heard.
        """
        gains = jnp.full(counts.shape, self.label_bonus)
        for scorer, weight, each in self.paired_with(states):
            scores = _over_entries(functools.partial(_scores_of, scorer), each, labels)
            gains += jnp.where(counts, _weigh(weight, scores), 0)
        return gains

    def advance(self, states: States, labels: Array, grows: Array) -> States:
        """The states of each entry, after its label where it `grows`."""
        return tuple(
            where(grows, jax.vmap(scorer.advance)(each, labels), each)
            for scorer, _, each in self.paired_with(states)
        )

    def final_scores(self, states: States, scores: Array) -> Array:
        """The entries' scores if they ended here."""
        used = scores != -jnp.inf
        for scorer, weight, each in self.paired_with(states):
            scores += jnp.where(used, _weigh(weight, jax.vmap(scorer.final_score)(each)), 0)
        return scores

    def credits(self, states: States, labels: Array | None = None) -> Array | None:
        """The part of each entry's score that may be taken back, or None if no scorer lends any.

        With `labels` as for `gains`, it is that of each entry after each label.
        """

        def credit(scorer: CreditScorer, state: Any, labels: Array | None) -> Array:
            return scorer._credit(state if labels is None else scorer.advance(state, labels))

        credits = [
            _weigh(weight, _over_entries(functools.partial(credit, scorer), each, labels))
            for scorer, weight, each in self.paired_with(states)
            if isinstance(scorer, CreditScorer)
        ]
        return functools.reduce(jnp.add, credits) if credits else None

    def fallback(self, states: States, scores: Array) -> Array | bool:
        """Marks an entry that a word model lets end here, if it allows none but its own words.

        Otherwise a long word fills the beam with its beginnings, and there is no result until it
        ends. This prefers the best entry's finished words, and then the best score.
        """
        marked: Array | bool = False
        for scorer, weight, each in self.paired_with(states):
            if isinstance(scorer, WordNGram):
                history, can_end = jax.vmap(scorer._finished_words)(each)
                can_end &= scores != -jnp.inf
                agrees = can_end & (history == history[scores.argmax()][None]).all(axis=1)
                best = jnp.where(
                    jnp.where(agrees.any(), agrees, can_end), scores, -jnp.inf
                ).argmax()
                applies = (scorer.unknown_score == -jnp.inf) & (weight != 0)
                marked |= applies & can_end & (jnp.arange(len(scores)) == best)
        return marked

    def paired_with(self, states: States) -> Iterator[tuple[Scorer, Array, Any]]:
        return ((*pair, each) for pair, each in zip(self.scorers, states, strict=True))


def labels_tried(width: int, classes: int, scorers: Sequence[tuple[Scorer, Any]]) -> int:
    """K, the number of likeliest labels that an entry may grow by."""
    if not scorers:
        return min(width + 1, classes)  # no other can reach the beam
    if any(isinstance(scorer, LookUpScorer) for scorer, _ in scorers):
        return min(max(width, _FEWEST_LOOK_UPS), classes)
    return classes


def _scores_of(scorer: Scorer, state: Any, labels: Array) -> Array:
    if isinstance(scorer, LookUpScorer):
        return scorer._scores_of(state, labels)
    return jnp.asarray(scorer.scores(state))[labels]


def _over_entries(function: Any, states: Any, labels: Array | None) -> Array:
    are_shared = labels is None or labels.ndim == 1
    return jax.vmap(function, (0, None if are_shared else 0))(states, labels)


def _weigh(weight: Array, scores: Any) -> Array:
    """What a scorer forbids is forbidden at every weight but 0."""
    scores = jnp.asarray(scores).astype(weight.dtype)
    forbidden = scores == -jnp.inf
    return jnp.where(forbidden & (weight != 0), -jnp.inf, weight * jnp.where(forbidden, 0, scores))
