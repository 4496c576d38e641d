"""An n-gram model over the acoustic model's own tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Self, final

import jax
import jax.numpy as jnp
from jax import Array

from jrnn._pytrees import exportable
from jrnn.scorers import _back_off
from jrnn.scorers._arpa import FilePath, read_arpa
from jrnn.scorers._back_off import History
from jrnn.scorers._scorer import LookUpScorer
from jrnn.scorers._vocabulary import check_vocabulary, composed, refuse_mismatch, refuse_other_names


@final
@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NGram(LookUpScorer):
    r"""A back-off language model whose words are the tokens: letters, phones or word pieces.

    Its total is the natural log of the probability of the tokens, from `<s>` through `</s>`.

    Examples:
        >>> import pathlib, jax.numpy as jnp, jrnn
        >>> lines = ["\\data\\", "ngram 1=4", "\\1-grams:", "-99 <s>", "-1 </s>", "-2 a", "-0.1 b"]
        >>> _ = pathlib.Path("letters.arpa").write_text("\n".join([*lines, "\\end\\"]))
        >>> letters = jrnn.scorers.NGram.from_arpa("letters.arpa", ["_", "a", "b"])
        >>> decoder = jrnn.CTCDecoder(3, beam_width=4, scorers=[(letters, 0.5)])
        >>> decoder(jnp.array([[0.0, 5.0, 4.0]])).labels[0].tolist()
        [2]
    """

    model: _back_off.BackOffModel
    words: Array  # [V]: each class's word in the model

    @classmethod
    def from_arpa(cls, path: FilePath, vocabulary: Sequence[str]) -> Self:
        """Reads a model.

        Args:
            path: An ARPA file in UTF-8, plain or gzipped.
            vocabulary: The token of each of the V classes; any string for the blank. A token that
                the model lacks counts as `<unk>`.

        Raises:
            ValueError: If the file is not sound, or writes its tokens unlike the vocabulary.
        """
        tokens = check_vocabulary(vocabulary)
        arpa = read_arpa(path)
        model = _back_off.build_model(arpa, _back_off.UNLISTED_UNKNOWN)
        listed = _back_off.ordinary_words(arpa)
        words = {composed(word): number for word, number in listed.items()} | listed
        tokens = [token if token in listed else composed(token) for token in tokens]
        refuse_mismatch(
            path,
            tokens,
            listed,
            usable=len(words.keys() & tokens),
            usable_in_any_case=len({*map(str.lower, words)} & {*map(str.lower, tokens)}),
            possible=min(len(listed), len(tokens)),
        )
        refuse_other_names(path, [*map(composed, tokens)], [*map(composed, listed)])
        unknown = _back_off.unknown_word(arpa)
        return cls(model, jnp.array([words.get(token, unknown) for token in tokens], jnp.int32))

    def initial_state(self) -> History:
        return _back_off.start(self.model)

    def scores(self, state: History) -> Array:
        return _back_off.log_probability(self.model, state, self.words)

    def advance(self, state: History, label: Array) -> History:
        return _back_off.extend(self.model, state, self.words[label])

    def final_score(self, state: History) -> Array:
        return _back_off.log_probability(self.model, state, self.model["end"])

    def _scores_of(self, state: History, labels: Array) -> Array:
        return _back_off.log_probability(self.model, state, self.words[labels])
