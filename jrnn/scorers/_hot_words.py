"""Hot words from text. A lexicon finds the words, and an automaton the phrases among them."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypedDict, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jrnn import _checks
from jrnn._pytrees import exportable
from jrnn.scorers._lexicon import EMPTY, OUTSIDE, Lexicon, build_lexicon, spell
from jrnn.scorers._phrase_automaton import ROOT, Automaton, build_automaton, move
from jrnn.scorers._scorer import CreditScorer, LookUpScorer
from jrnn.scorers._vocabulary import Spelling, check_vocabulary, composed

_State = tuple[Array, Array]  # the automaton's after the finished words, and the lexicon's


class _Tables(TypedDict):
    automaton: Automaton  # over the lexicon's words
    lexicon: Lexicon
    prefix_lengths: Array  # for each of the lexicon's states
    ends_word: Array  # [V]: whether each class ends the word before it


@final
@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(init=False, eq=False, repr=False)
class HotWords(CreditScorer, LookUpScorer):
    """Favours names and other phrases: 1 for each character of each occurrence as whole words.

    The spaces inside a phrase count, and it doesn't matter which tokens spell it. Occurrences may
    overlap. A phrase is credited as it is spelled, so that it survives in the beam, and the credit
    is taken back if it isn't finished.

    Args:
        phrases: Texts, in the vocabulary's letter case. One that is given twice counts once.
        vocabulary: The token of each of the V classes; any string for the blank. A token that
            starts with `▁` or `Ġ` begins a word.
        separator: The token that ends a word. None if each sequence is a single word.
        tables: In place of all those, what a checkpoint holds: `HotWords(**restored)`.

    Raises:
        ValueError: If the tokens can't spell a phrase, or if no token parts words.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> names = jrnn.scorers.HotWords(["ba"], ["_", "a", "b", " "])
        >>> decoder = jrnn.CTCDecoder(4, beam_width=4, scorers=[(names, 1.0)])
        >>> decoder(jnp.array([[0.0, 5, 4, 0], [0, 5, 0, 0]])).labels[0].tolist()
        [2, 1]
    """

    tables: _Tables

    def __init__(
        self,
        phrases: Iterable[str] = (),
        vocabulary: Sequence[str] = (),
        *,
        separator: str | None = " ",
        tables: _Tables | None = None,
    ) -> None:
        if tables is None:
            tables = _build(_check(phrases), Spelling.of(check_vocabulary(vocabulary), separator))
        self.tables = tables

    def initial_state(self) -> _State:
        return jnp.int32(ROOT), jnp.int32(EMPTY)

    def scores(self, state: _State) -> Array:
        return self._scores_of(state, jnp.arange(len(self.tables["ends_word"]), dtype=jnp.int32))

    def advance(self, state: _State, label: Array) -> _State:
        ends_word = self.tables["ends_word"][label]
        begun = jnp.where(ends_word, self._finish_word(state)[0], state[0])
        return begun, spell(self.tables["lexicon"], state[1], label, ends_word)

    def final_score(self, state: _State) -> Array:
        return self._finish_word(state)[1] - self._credit(state)

    def _scores_of(self, state: _State, labels: Array) -> Array:
        finishing = jnp.where(self.tables["ends_word"][labels], self._finish_word(state)[1], 0)
        return finishing + self._credit(self.advance(state, labels)) - self._credit(state)

    def _credit(self, state: _State) -> Array:
        """For the begun phrase and the word so far, as long as that may be a word of any phrase."""
        begun, prefix = state
        words = self.tables["automaton"]["unfinished"][begun]
        return jnp.where(prefix == OUTSIDE, 0, words + self.tables["prefix_lengths"][prefix])

    def _finish_word(self, state: _State) -> tuple[Array, Array]:
        """The automaton's state after the word that is being spelled, if any, and what it earns."""
        (begun, prefix), automaton = state, self.tables["automaton"]
        after = move(automaton, begun, self.tables["lexicon"]["words"][prefix])
        earned = jnp.where(prefix == EMPTY, 0, automaton["finished"][after])
        return jnp.where(prefix == EMPTY, begun, after), earned


def _check(phrases: Iterable[str]) -> list[str]:
    if isinstance(phrases, str):
        raise TypeError(f"phrases must be a list of texts, but is one text. Pass [{phrases!r}].")
    phrases = list(phrases)
    for index, phrase in enumerate(phrases):
        if not isinstance(phrase, str):
            raise TypeError(
                f"phrases[{index}] must be text, but is {_checks.describe(phrase)}. "
                "For sequences of classes, use Phrases."
            )
    return phrases


def _build(phrases: list[str], spelling: Spelling) -> _Tables:
    sizes = {
        spelling.written(word): len(composed(word)) for each in phrases for word in each.split()
    }
    written = {phrase: list(map(spelling.written, phrase.split())) for phrase in phrases}
    for phrase, words in written.items():
        if not spelling.can_spell(words):
            raise ValueError(
                f"The vocabulary's tokens can't spell the phrase {phrase!r}. Write it in their "
                "letters and their letter case, with spaces between the words."
            )
    numbers = {word: number for number, word in enumerate(sizes, 1)}  # 0 is any other word
    numbered = [[numbers[word] for word in words] for words in written.values()]
    lexicon, trie = build_lexicon(numbers, spelling.texts)
    return _Tables(
        automaton=build_automaton(numbered, [0, *sizes.values()], gap=1),
        lexicon=lexicon,
        prefix_lengths=jnp.asarray(trie.depths.astype(np.float32)),
        ends_word=jnp.array(spelling.ends_word),
    )
