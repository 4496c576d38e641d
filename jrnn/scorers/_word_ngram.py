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
from jrnn._pytrees import exportable, where
from jrnn.scorers import _back_off
from jrnn.scorers._arpa import FilePath, read_arpa
from jrnn.scorers._back_off import History
from jrnn.scorers._lexicon import EMPTY, NO_WORD, Lexicon, build_lexicon, spell
from jrnn.scorers._scorer import LookUpScorer
from jrnn.scorers._vocabulary import Spelling, check_vocabulary, refuse_mismatch

_LOWEST_GUESS = _back_off.UNLISTED_UNKNOWN  # a guess of -inf could never be taken back

_State = tuple[History, Array]  # the finished words, and the lexicon's state


class _LookAheadLexicon(Lexicon):
    best_log_probs: Array  # [states]: of the likeliest word that begins with the prefix


@final
@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WordNGram(LookUpScorer):
    r"""A back-off language model of words, for tokens that are letters or word pieces.

    Its total is the natural log of the probability of the words, from `<s>` through `</s>`. It
    looks ahead: an unfinished word is charged the 1-gram of the likeliest word that it can become,
    and the difference when it ends.

    Examples:
        >>> import pathlib, jax.numpy as jnp, jrnn
        >>> lines = ["\\data\\", "ngram 1=3", "\\1-grams:", "-99 <s>", "-1 </s>", "-1 ab"]
        >>> _ = pathlib.Path("words.arpa").write_text("\n".join([*lines, "\\end\\"]))
        >>> words = jrnn.scorers.WordNGram.from_arpa("words.arpa", ["_", "a", "b", " "])
        >>> decoder = jrnn.CTCDecoder(4, beam_width=4, scorers=[(words, 0.5)])
        >>> decoder(jnp.array([[0.0, 9, 0, 0], [0, 9, 8, 0]])).labels[0].tolist()
        [1, 2]
    """

    model: _back_off.BackOffModel
    lexicon: _LookAheadLexicon
    ends_word: Array  # [V]: whether each class ends the word before it
    unknown_score: Array

    @classmethod
    def from_arpa(
        cls,
        path: FilePath,
        vocabulary: Sequence[str],
        *,
        separator: str | None = " ",
        unknown_score: float = -8.0,
    ) -> Self:
        """Reads a model.

        Args:
            path: An ARPA file in UTF-8, plain or gzipped.
            vocabulary: The token of each of the V classes; any string for the blank. A token that
                starts with `▁` or `Ġ` begins a word.
            separator: The token that ends a word. None if each sequence is a single word.
            unknown_score: What a word outside the model adds, besides counting as `<unk>`. With
                -inf, only the model's words can be spelled. If the file has no `<unk>`, that is as
                likely as its rarest word.

        Raises:
            ValueError: If the file is not sound, if the tokens can spell almost none of its words,
                or if no token parts words.
        """
        tokens = check_vocabulary(vocabulary)
        if unknown_score != -math.inf:
            unknown_score = _checks.number("unknown_score", unknown_score)
        spelling = Spelling.of(tokens, separator)

        arpa = read_arpa(path)
        model = _back_off.build_model(arpa, _back_off.rarest_log_prob(arpa))
        listed = _back_off.ordinary_words(arpa)
        guesses = np.maximum(np.asarray(model["log_probs"])[: 1 + len(arpa.words)], _LOWEST_GUESS)
        words = _as_written(listed, spelling, guesses)
        usable = _within_alphabet(words, spelling.texts)
        in_any_case = usable
        if len(usable) < len(words):
            lower = dict.fromkeys(map(str.lower, words), NO_WORD)
            in_any_case = _within_alphabet(lower, map(str.lower, spelling.texts))
        refuse_mismatch(
            path,
            tokens,
            listed,
            usable=len(usable),
            usable_in_any_case=len(in_any_case),
            possible=len(listed),
        )
        lexicon, trie = build_lexicon(usable, spelling.texts)
        word_guesses = guesses[np.asarray(lexicon["words"])[trie.ends]]
        best_log_probs = jnp.asarray(trie.highest_below(word_guesses))
        return cls(
            model,
            _LookAheadLexicon(**lexicon, best_log_probs=best_log_probs),
            jnp.array(spelling.ends_word),
            jnp.float32(unknown_score),
        )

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

    def _is_after_separator(self, state: _State, last_label: Array) -> Array:
        return self.ends_word[last_label] & (state[1] == EMPTY)

    def _finished_words(self, state: _State) -> tuple[Array, Array]:
        """The last words, without one that may not end here, and whether there is no such word."""
        history, score = self._finish_word(state)
        can_end = score != -jnp.inf
        return jnp.stack(where(can_end, history, state[0])), can_end

    def _spell(self, prefix: Array, labels: Array) -> Array:
        return spell(self.lexicon, prefix, labels, self.ends_word[labels])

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


def _as_written(words: dict[str, int], spelling: Spelling, log_probs: np.ndarray) -> dict[str, int]:
    """The words' numbers by how the tokens write them. Of two that are alike, the likelier's."""
    if spelling.written(text := "\n".join(words)) == text:
        return words
    written = dict(zip(map(spelling.written, words), words.values(), strict=True))
    if len(written) < len(words):
        likeliest_last = sorted(words, key=lambda word: log_probs[words[word]])
        written = {spelling.written(word): words[word] for word in likeliest_last}
    return written


def _within_alphabet(words: dict[str, int], texts: Iterable[str]) -> dict[str, int]:
    """The words whose every character is in some token's text."""
    alphabet = set("".join(texts))
    if alphabet.issuperset("".join(words)):
        return words
    return {word: number for word, number in words.items() if alphabet.issuperset(word)}
