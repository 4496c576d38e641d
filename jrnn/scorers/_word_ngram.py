"""An n-gram model over the words that tokens spell."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jrnn import _checks
from jrnn._pytrees import where
from jrnn.scorers import _back_off
from jrnn.scorers._arpa import FilePath, read_arpa
from jrnn.scorers._back_off import History
from jrnn.scorers._lexicon import EMPTY, NO_WORD, Lexicon, build_lexicon, spell
from jrnn.scorers._scorer import LookUpScorer
from jrnn.scorers._vocabulary import check_vocabulary, refuse_mismatch

_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's mark
_LOWEST_GUESS = _back_off.UNLISTED_UNKNOWN  # a guess of -inf could never be taken back

_State = tuple[History, Array]  # the finished words, and the lexicon's state


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WordNGram(LookUpScorer):
    r"""A back-off language model of words, for tokens that are letters or word pieces.

    Its total is the natural log of the probability of the words, from `<s>` through `</s>`. It
    looks ahead: an unfinished word is charged the 1-gram of the likeliest word that it can become,
    and the difference when it ends.

    Examples:
        >>> import pathlib
        >>> lines = ["\\data\\", "ngram 1=3", "\\1-grams:", "-99 <s>", "-1 </s>", "-1 ab"]
        >>> _ = pathlib.Path("words.arpa").write_text("\n".join([*lines, "\\end\\"]))
        >>> words = jrnn.scorers.WordNGram.from_arpa("words.arpa", ["_", "a", "b", " "])
        >>> decoder = jrnn.CTCDecoder(4, beam_width=4, scorers=[(words, 0.5)])
        >>> decoder(jnp.array([[0.0, 9, 0, 0], [0, 9, 8, 0]])).labels[0].tolist()
        [1, 2]
    """

    model: _back_off.BackOffModel
    lexicon: Lexicon
    ends_word: Array  # [V]: whether each class ends the word before it
    unknown_score: Array

    @classmethod
    def from_arpa(
        cls,
        path: FilePath,
        vocabulary: Sequence[str],
        *,
        separator: str | None = " ",
        unknown_score: float = -20.0,
    ) -> Self:
        """Reads a model.

        Args:
            path: An ARPA file in UTF-8, plain or gzipped.
            vocabulary: The token of each of the V classes; any string for the blank. A token that
                starts with `▁` begins a word.
            separator: The token that ends a word. None if each sequence is a single word.
            unknown_score: What a word outside the model adds, besides counting as `<unk>`. With
                -inf, only the model's words can be spelled.

        Raises:
            ValueError: If the file is not sound, if the tokens can spell almost none of its words,
                or if no token parts words.
        """
        tokens = check_vocabulary(vocabulary)
        if unknown_score != -math.inf:
            unknown_score = _checks.number("unknown_score", unknown_score)
        ends_word = [token == separator or token.startswith(_WORD_START) for token in tokens]
        if separator is not None and not any(ends_word):
            raise ValueError(
                f"separator is {separator!r}, which is not in the vocabulary, and no token starts "
                f"with {_WORD_START}. Pass the token that parts words, or None for single words."
            )
        texts = ["" if each == separator else each.removeprefix(_WORD_START) for each in tokens]

        arpa = read_arpa(path)
        model, words = _back_off.build_model(arpa), _back_off.ordinary_words(arpa)
        usable = _within_alphabet(words, texts)
        in_any_case = _within_alphabet(map(str.lower, words), map(str.lower, texts))
        refuse_mismatch(
            path,
            tokens,
            words,
            usable=len(usable),
            usable_in_any_case=len(set(in_any_case)),
            possible=len(words),
        )
        guesses = np.maximum(np.asarray(model["log_probs"])[: 1 + len(arpa.words)], _LOWEST_GUESS)
        lexicon = build_lexicon({word: words[word] for word in usable}, guesses, texts)
        return cls(model, lexicon, jnp.array(ends_word), jnp.float32(unknown_score))

    def initial_state(self) -> _State:
        return _back_off.start(self.model), jnp.int32(EMPTY)

    def scores(self, state: _State) -> Array:
        return self._scores_of(state, jnp.arange(len(self.ends_word), dtype=jnp.int32))

    def advance(self, state: _State, label: Array) -> _State:
        history, prefix = state
        history = where(self.ends_word[label], self._finish_word(state)[0], history)
        return history, self._spell(prefix, label)

    def final_score(self, state: _State) -> Array:
        history, score = self._finish_word(state)
        ending = _back_off.log_probability(self.model, history, self.model["end"])
        return score + ending - self._paid(state)

    def _scores_of(self, state: _State, labels: Array) -> Array:
        finishing = jnp.where(self.ends_word[labels], self._finish_word(state)[1], 0)
        return finishing + self._guess(self._spell(state[1], labels)) - self._paid(state)

    def _context(self, state: _State) -> _State:
        """The part of a state that later scores depend on. The longest n-gram isn't continued."""
        history, prefix = state
        return history[:-1], prefix

    def _spell(self, prefix: Array, labels: Array) -> Array:
        return spell(self.lexicon, jnp.where(self.ends_word[labels], EMPTY, prefix), labels)

    def _finish_word(self, state: _State) -> tuple[History, Array]:
        """The history with the word that is being spelled, if any, and that word's score."""
        history, prefix = state
        word = self.lexicon["words"][prefix]
        penalty = jnp.where(word == NO_WORD, self.unknown_score, 0)
        word = jnp.where(word == NO_WORD, self.model["unknown"], word)
        score = _back_off.log_probability(self.model, history, word) + penalty
        longer = _back_off.extend(self.model, history, word)
        return where(prefix == EMPTY, history, longer), jnp.where(prefix == EMPTY, 0, score)

    def _guess(self, prefixes: Array) -> Array:
        """The look-ahead: what each unfinished word is charged."""
        unknown = jnp.maximum(self.model["log_probs"][self.model["unknown"]], _LOWEST_GUESS)
        guesses = jnp.maximum(
            self.lexicon["best_log_probs"][prefixes], unknown + self.unknown_score
        )
        return jnp.where(prefixes == EMPTY, 0, guesses)

    def _paid(self, state: _State) -> Array:
        guess = self._guess(state[1])
        return jnp.where(guess == -jnp.inf, 0, guess)  # a forbidden word stays forbidden


def _within_alphabet(words: Iterable[str], texts: Iterable[str]) -> list[str]:
    """The words whose every character is in some token's text."""
    return list(filter(set("".join(texts)).issuperset, words))
