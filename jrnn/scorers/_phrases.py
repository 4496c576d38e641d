"""Hot words as sequences of classes."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jrnn import _checks
from jrnn._pytrees import exportable
from jrnn.scorers._phrase_automaton import ROOT, Automaton, build_automaton, move
from jrnn.scorers._scorer import CreditScorer


@final
@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(init=False, eq=False, repr=False)
class Phrases(CreditScorer):
    """Favours sequences of classes: 1 for each label of each occurrence of one.

    Occurrences may overlap, and may lie inside words: for text, use `HotWords`. A phrase is
    credited label by label, so that it survives in the beam, and the credit is taken back if it
    isn't finished.

    Args:
        phrases: Sequences of classes, of any lengths. One that is given twice counts once.
        num_classes: V, the blank included.
        automaton: In place of those, what a checkpoint holds: `Phrases(**restored)`.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> names = jrnn.scorers.Phrases([[2, 1]], num_classes=3)
        >>> decoder = jrnn.CTCDecoder(3, beam_width=4, scorers=[(names, 1.0)])
        >>> decoder(jnp.array([[0.0, 5, 4], [0, 5, 0]])).labels[0].tolist()
        [2, 1]
    """

    automaton: Automaton

    def __init__(
        self,
        phrases: Iterable[Sequence[int]] = (),
        num_classes: int | None = None,
        *,
        automaton: Automaton | None = None,
    ) -> None:
        if automaton is None:
            classes = _checks.size("num_classes", num_classes)
            checked = [_check(f"phrases[{n}]", each, classes) for n, each in enumerate(phrases)]
            automaton = build_automaton(checked, sizes=[1] * classes, gap=0)
        self.automaton = automaton

    def initial_state(self) -> Array:
        return jnp.int32(ROOT)

    def scores(self, state: Array) -> Array:
        after = self.advance(state, jnp.arange(len(self.automaton["beginnings"]), dtype=jnp.int32))
        return self.automaton["finished"][after] + self._credit(after) - self._credit(state)

    def advance(self, state: Array, label: Array) -> Array:
        return move(self.automaton, state, label)

    def final_score(self, state: Array) -> Array:
        return -self._credit(state)

    def _credit(self, state: Array) -> Array:
        return self.automaton["unfinished"][state]


def _check(name: str, phrase: Sequence[int], classes: int) -> list[int]:
    if isinstance(phrase, str):
        raise TypeError(
            f"{name} must be classes, but is the text {phrase!r}. Tokenize it, or use HotWords."
        )
    labels = np.asarray(_checks.integers(name, phrase))
    _checks.shape(name, labels, (labels.size,), "must be one sequence", "Pass a list of phrases.")
    if len(bad := labels[(labels < 0) | (labels >= classes)]):
        raise ValueError(
            f"{name} must hold classes between 0 and {classes - 1}, but holds {bad[0]}. "
            "Pass phrases without padding."
        )
    return labels.tolist()
