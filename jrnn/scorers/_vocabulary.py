"""How tokens spell words, and checks that a vocabulary suits a language model."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Self

from jrnn import _checks
from jrnn.scorers._arpa import FilePath

_WORD_STARTS = ("▁", "Ġ")  # the marks of SentencePiece and of byte-level BPE
_SPACES = (" ", "|", "<space>", "<sp>", *_WORD_STARTS)  # what vocabularies call the space
_FIRST_CLASS_CODE = 100  # NeMo's models of word pieces write class i as chr(100 + i)

# Byte-level BPE writes a byte as its Latin-1 character, and the invisible ones from U+0100 on.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LETTERS = {byte: chr(byte) for byte in range(256)}
_BYTE_LETTERS |= {byte: chr(256 + rank) for rank, byte in enumerate(_INVISIBLE_BYTES)}

composed = functools.partial(unicodedata.normalize, "NFC")
decomposed = functools.partial(unicodedata.normalize, "NFD")


@dataclasses.dataclass(frozen=True)
class Spelling:
    """What each class does to the word that is being spelled."""

    ends_word: list[bool]  # whether it ends that word
    texts: list[str]  # what it then adds
    in_bytes: bool  # whether the tokens are byte-level BPE's

    @classmethod
    def of(cls, tokens: Sequence[str], separator: str | None) -> Self:
        ends_word = [token == separator or token.startswith(_WORD_STARTS) for token in tokens]
        if separator is not None and not any(ends_word):
            raise ValueError(
                f"separator is {separator!r}, which is not in the vocabulary, and no token starts "
                "with ▁ or Ġ. Pass the token that parts words, or None for single words."
            )
        texts = [
            "" if token == separator else token[1:] if ends else token
            for token, ends in zip(tokens, ends_word, strict=True)
        ]
        in_bytes = set(tokens).issuperset(_BYTE_LETTERS.values())
        return cls(ends_word, texts if in_bytes else list(map(decomposed, texts)), in_bytes)

    def written(self, word: str) -> str:
        """The word in the letters of `texts`, whichever Unicode normal form it is in."""
        if self.in_bytes:
            return composed(word).encode().decode("latin-1").translate(_BYTE_LETTERS)
        return decomposed(word)

    def can_spell(self, words: Sequence[str]) -> bool:
        """Whether any sequence of tokens spells these written words."""
        for place, word in enumerate(words):
            reached = [0] if place == 0 else []  # the first word needs no token to begin it
            for end in range(len(word) + 1):
                goes_on = any((False, word[start:end]) in self._tokens for start in reached[::-1])
                if goes_on or (True, word[:end]) in self._tokens:
                    reached.append(end)
            if len(word) not in reached:
                return False
        return True

    @functools.cached_property
    def _tokens(self) -> set[tuple[bool, str]]:
        return set(zip(self.ends_word, self.texts, strict=True))


def check_vocabulary(vocabulary: Sequence[str]) -> list[str]:
    """The token of each class."""
    try:
        tokens = [vocabulary[index] for index in range(len(vocabulary))]
    except (KeyError, TypeError):
        raise TypeError(
            f"vocabulary must list each class's token, but is a {type(vocabulary).__name__}. "
            "For a dict from tokens to classes, pass sorted(vocabulary, key=vocabulary.get)."
        ) from None
    for index, token in enumerate(tokens):
        if not isinstance(token, str):
            raise TypeError(
                f"vocabulary[{index}] must be a string, but is {_checks.describe(token)}. "
                "Any string serves for the blank."
            )
    return tokens


def refuse_mismatch(
    path: FilePath,
    tokens: Sequence[str],
    words: Collection[str],
    *,
    usable: int,
    usable_in_any_case: int,
    possible: int,
) -> None:
    """Refuses a model of which the tokens can use a small part of the `possible` words."""
    codes = {chr(_FIRST_CLASS_CODE + label) for label in range(len(tokens))}
    if 2 * usable < usable_in_any_case:
        cause = "They differ in letter case: change the vocabulary's to the model's."
    elif codes.issuperset(words) and not set("".join(tokens)).issuperset(words):
        raise ValueError(
            f"{path} writes class i as chr({_FIRST_CLASS_CODE} + i), but the vocabulary doesn't. "
            f"Pass NGram the vocabulary [chr({_FIRST_CLASS_CODE} + i) for i in "
            f"range({len(tokens)})]."
        )
    elif 10 * usable < possible or not usable:
        cause = "Use NGram for a model of tokens, and WordNGram for a model of words."
    else:
        return
    raise ValueError(
        f"The vocabulary and {path} share almost nothing: {usable} of the model's {len(words)} "
        f"words can occur. It has {list(words)[-3:]}, and the vocabulary {tokens[-3:]}. {cause}"
    )


def refuse_other_names(path: FilePath, tokens: Sequence[str], words: Collection[str]) -> None:
    """Refuses a model of tokens that writes the space, or an accent, unlike the vocabulary.

    Both must be in one Unicode normal form.
    """
    lacking, unused = set(tokens).difference(words), set(words).difference(tokens)
    spaces = [token for token in _SPACES if token in tokens]
    # The blank is often written _, and so in some models is the space.
    signs = [word for word in words if word in unused or word == "_"]
    signs = [word for word in signs if re.fullmatch(r"<.+>|[\W_Ġ]", word)]
    if spaces and lacking.issuperset(spaces) and signs:
        signs.sort(key=lambda sign: sign not in _SPACES)
        raise ValueError(
            f"{path} lacks the vocabulary's token {spaces[0]!r}, so the search would drop every "
            f"space. If the model calls it {signs[0]!r}, call it so in the vocabulary too."
        )
    for wholes, parts in (lacking, unused), (unused, lacking):
        accents = set(filter(unicodedata.combining, (part for part in parts if len(part) == 1)))
        if split := [whole for whole in wholes if accents.intersection(decomposed(whole)[1:])]:
            raise ValueError(
                f"The vocabulary and {path} differ in Unicode normal form: {min(split)!r} is one "
                "token in one of them, and in the other its accent is a token apart. Estimate the "
                "model on text that is split into the vocabulary's tokens."
            )
