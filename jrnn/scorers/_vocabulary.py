"""Checks a vocabulary, and that it suits a language model."""

from collections.abc import Collection, Sequence

from jrnn import _checks
from jrnn.scorers._arpa import FilePath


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
    if 2 * usable < usable_in_any_case:
        cause = "They differ in letter case: change the vocabulary's to the model's."
    elif 10 * usable < possible or not usable:
        cause = "Use NGram for a model of tokens, and WordNGram for a model of words."
    else:
        return
    raise ValueError(
        f"The vocabulary and {path} share almost nothing: {usable} of the model's {len(words)} "
        f"words can occur. It has {list(words)[-3:]}, and the vocabulary {tokens[-3:]}. {cause}"
    )
