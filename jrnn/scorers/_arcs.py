"""The arcs of an automaton, in a hash table that answers in a fixed number of steps.

It is a cuckoo table (Pagh and Rodler, 2001): an arc stands in one of two slots, so a look-up reads
both and needs no loop. Arcs are numbered from 1, and 0 means that there is none. An array that says
something about each arc can thus keep its default in row 0.
"""

import itertools
from typing import Any, TypedDict

import jax.numpy as jnp
import numpy as np
from jax import Array

from jrnn._hashing import mix

NO_ARC = 0

_SLOTS_PER_ARC = 1.3  # in each half. Placing fails ever more often as this nears 1.
_MOST_ROUNDS = 500


class Arcs(TypedDict):
    keys: Array  # [1 + arcs, 2]: each arc's source state and label
    slots: Array  # [2, size]: arc numbers
    seeds: Array  # [2]: of the hash for each half of `slots`


def build_arcs(sources: Any, labels: Any) -> Arcs:
    """A table of distinct pairs of non-negative integers, numbered in the order given."""
    keys = np.full((1 + len(sources), 2), -1, np.int32)
    keys[1:, 0], keys[1:, 1] = sources, labels
    for attempt in itertools.count():
        seeds = np.random.default_rng(attempt).integers(2**32, size=2, dtype=np.uint32)
        if (slots := _place(keys, seeds)) is not None:
            break
    return Arcs(keys=jnp.asarray(keys), slots=jnp.asarray(slots), seeds=jnp.asarray(seeds))


def find_arcs(arcs: Arcs, sources: Array, labels: Array) -> Array:
    """The number of the arc from each state with each label, or `NO_ARC`. The two broadcast."""
    keys, slots = arcs["keys"], arcs["slots"]
    found = jnp.int32(NO_ARC)
    for half in range(2):
        arc = slots[half, _slot(sources, labels, arcs["seeds"][half], slots.shape[1])]
        found = jnp.where((keys[arc, 0] == sources) & (keys[arc, 1] == labels), arc, found)
    return found


def _slot(sources: Any, labels: Any, seed: Any, size: int) -> Any:
    bits = mix(mix(sources.astype(np.uint32) ^ seed) + labels.astype(np.uint32))
    return (bits % np.uint32(size)).astype(np.int32)


def _place(keys: np.ndarray, seeds: np.ndarray) -> np.ndarray | None:
    """The slots, or None if these seeds leave some arc without one.

    In each round all waiting arcs move into one half. Those that were there, and those that lost
    a slot to another, wait for the other half.
    """
    size = int(_SLOTS_PER_ARC * len(keys)) + 8
    slots = np.full((2, size), NO_ARC, np.int32)
    waiting = np.arange(1, len(keys), dtype=np.int32)
    for half in itertools.islice(itertools.cycle(range(2)), _MOST_ROUNDS):
        wanted = _slot(keys[waiting, 0], keys[waiting, 1], seeds[half], size)
        before = slots[half, wanted]
        slots[half, wanted] = waiting
        waiting = np.where(slots[half, wanted] == waiting, before, waiting)
        waiting = waiting[waiting != NO_ARC]
        if not len(waiting):
            return slots
    return None
