"""An automaton that follows tokens as they spell a word. Its states are the words' prefixes."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import jax.numpy as jnp
import numpy as np
from jax import Array

from jrnn.scorers._arcs import Arcs, build_arcs, find_arcs

OUTSIDE, EMPTY = 0, 1  # the states for text that begins no word, and for no text
NO_WORD = 0
_NO_TEXT = 0


class Lexicon(TypedDict):
    texts: Array  # [V]: a number for the text that each class adds
    arcs: Arcs  # from a state, with such a number
    targets: Array  # [1 + arcs]
    words: Array  # [states]: the word that the prefix is, or NO_WORD
    best_log_probs: Array  # [states]: of the likeliest word that begins with the prefix


def build_lexicon(words: Mapping[str, int], log_probs: np.ndarray, texts: Sequence[str]) -> Lexicon:
    """`log_probs` is indexed by the words' numbers, and `texts` by class."""
    states, best = {"": EMPTY}, [-np.inf, 0.0]
    for word in sorted(words, key=lambda word: -log_probs[words[word]]):
        prefix, log_prob = word, float(log_probs[words[word]])
        while prefix not in states:
            states[prefix] = len(best)
            best.append(log_prob)
            prefix = prefix[:-1]
    state_words = np.full(len(best), NO_WORD, np.int32)
    state_words[[states[word] for word in words]] = list(words.values())

    numbers = {text: number for number, text in enumerate(sorted({"", *texts}))}
    sizes = sorted(set(map(len, texts)) - {0})
    arcs = (
        (states[prefix[:-size]], numbers[prefix[-size:]], state)
        for prefix, state in states.items()
        for size in sizes
        if size <= len(prefix) and prefix[-size:] in numbers
    )
    sources, labels, targets = np.fromiter(arcs, np.dtype((np.int32, 3))).T
    return Lexicon(
        texts=jnp.array([numbers[text] for text in texts], jnp.int32),
        arcs=build_arcs(sources, labels, len(numbers)),
        targets=jnp.asarray(np.insert(targets, 0, OUTSIDE)),
        words=jnp.asarray(state_words),
        best_log_probs=jnp.asarray(np.array(best, np.float32)),
    )


def spell(lexicon: Lexicon, states: Array, labels: Array) -> Array:
    """Each state after its label's text."""
    texts = lexicon["texts"][labels]
    targets = lexicon["targets"][find_arcs(lexicon["arcs"], states, texts)]
    return jnp.where(texts == _NO_TEXT, states, targets)
