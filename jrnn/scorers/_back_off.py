"""A back-off n-gram model as flat arrays, and the probabilities that it gives.

Each n-gram is an arc from the n-gram without its last word, and is known by that arc's number. A
1-gram's number is its word's. A history is held as the numbers of its last word, its last two, and
so on, each `NO_ARC` if the model lacks it. So the look-ups at all orders are independent, none
follows a chain of back-offs, and a pruned model's missing suffixes need no care.
"""

import math
from typing import TypedDict

import jax.numpy as jnp
import numpy as np
from jax import Array

from jrnn.scorers._arcs import NO_ARC, Arcs, build_arcs, find_arcs
from jrnn.scorers._arpa import Arpa, Section, fault

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
UNLISTED_UNKNOWN = -100 * math.log(10)  # the log-probability that KenLM gives a missing <unk>
_NEVER = np.float32(-99 * math.log(10))
_NO_HISTORY = 2**31 - 1  # the source of the 1-grams, which are never looked up

# Scalars, not one array: XLA then puts the look-ups of all orders into a neighbour's GPU kernel.
History = tuple[Array, ...]


class BackOffModel(TypedDict):
    arcs: Arcs
    log_probs: Array  # [1 + arcs]; +inf where the n-gram only leads to longer ones
    back_offs: Array  # [1 + arcs]
    start: Array  # [order]: the history <s>
    end: Array  # the word </s>
    unknown: Array  # the word <unk>


def ordinary_words(arpa: Arpa) -> dict[str, int]:
    """The words other than the three markers."""
    words = arpa.words.copy()
    for marker in START, END, UNKNOWN if UNKNOWN in words else UNKNOWN.upper():
        words.pop(marker, None)
    return words


def unknown_word(arpa: Arpa) -> int:
    """The number of <unk>: one past the file's words if it has none."""
    return arpa.words.get(UNKNOWN) or arpa.words.get(UNKNOWN.upper()) or len(arpa.words) + 1


def rarest_log_prob(arpa: Arpa) -> float:
    """The lowest 1-gram, apart from the markers' and those at -99, which stands for never."""
    unigrams = arpa.sections[0]
    markers = [arpa.words.get(START, 0), arpa.words.get(END, 0)]
    counts = ~np.isin(unigrams.words[:, 0], markers) & (unigrams.log_probs > _NEVER)
    return unigrams.log_probs[counts].min(initial=0)


def build_model(arpa: Arpa, unlisted_unknown: float) -> BackOffModel:
    """`unlisted_unknown` is the log-probability of <unk> if the file has none."""
    if missing := [marker for marker in (START, END) if marker not in arpa.words]:
        raise ValueError(
            f"{arpa.path} has no 1-gram {missing[0]}. Estimate the model with sentence markers."
        )
    words = max(len(arpa.words), unknown_word(arpa))
    sections = [_with_each_marker_once(arpa), *arpa.sections[1:]]
    sources, labels, numbers = _number_ngrams(sections, words)

    log_probs = np.full(1 + len(sources), np.inf, np.float32)
    back_offs = np.zeros_like(log_probs)
    log_probs[unknown_word(arpa)] = unlisted_unknown
    for section, arcs in zip(sections, numbers, strict=True):
        _refuse_repeats(arpa, section, arcs)
        log_probs[arcs], back_offs[arcs] = section.log_probs, section.back_offs
    return BackOffModel(
        arcs=build_arcs(sources, labels, 1 + words),
        log_probs=jnp.asarray(log_probs),
        back_offs=jnp.asarray(back_offs),
        start=jnp.array([arpa.words[START]] + [NO_ARC] * (len(arpa.sections) - 1), jnp.int32),
        end=jnp.int32(arpa.words[END]),
        unknown=jnp.int32(unknown_word(arpa)),
    )


def start(model: BackOffModel) -> History:
    """The history <s>."""
    return tuple(model["start"])


def log_probability(model: BackOffModel, history: History, words: Array) -> Array:
    """Of each word after the history: the longest n-gram's, plus the back-offs of longer ones."""
    result = model["log_probs"][words]
    for context in history[:-1]:
        listed = model["log_probs"][find_arcs(model["arcs"], context, words)]
        result = jnp.where(listed < jnp.inf, listed, result + model["back_offs"][context])
    return result


def extend(model: BackOffModel, history: History, word: Array) -> History:
    """The history after one more word."""
    return word, *(find_arcs(model["arcs"], context, word) for context in history[:-1])


def _with_each_marker_once(arpa: Arpa) -> Section:
    """The 1-grams. As in KenLM, the first <s> and </s> count, and the last <unk>."""
    unigrams = arpa.sections[0]
    starts, ends, unknowns = (
        np.flatnonzero(unigrams.words[:, 0] == marker)
        for marker in (arpa.words[START], arpa.words[END], unknown_word(arpa))
    )
    repeats = np.concatenate([starts[1:], ends[1:], unknowns[:-1]])
    return Section(*(np.delete(field, repeats, axis=0) for field in unigrams))


def _number_ngrams(
    sections: list[Section], words: int
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """The source and label of an arc for each prefix of each n-gram, and each section's arcs."""
    sources = [np.full(words, _NO_HISTORY, np.int32)]
    labels = [np.arange(1, words + 1, dtype=np.int32)]
    prefixes = [section.words[:, 0] for section in sections]
    for place in range(1, len(sections)):
        longer = sections[place:]
        pairs = np.concatenate(prefixes[place:]).astype(np.int64) << 32
        pairs |= np.concatenate([section.words[:, place] for section in longer])
        pairs, ranks = np.unique(pairs, return_inverse=True)
        arcs = ranks.astype(np.int32) + 1 + sum(map(len, labels))
        prefixes[place:] = np.split(arcs, np.cumsum([len(each.lines) for each in longer[:-1]]))
        sources.append((pairs >> 32).astype(np.int32))
        labels.append(pairs.astype(np.int32))
    return np.concatenate(sources), np.concatenate(labels), prefixes


def _refuse_repeats(arpa: Arpa, section: Section, arcs: np.ndarray) -> None:
    if len(repeated := np.flatnonzero(np.bincount(arcs) > 1)):
        first, second = section.lines[arcs == repeated[0]][:2]
        raise fault(arpa.path, second, f"this n-gram is on line {first} already.")
