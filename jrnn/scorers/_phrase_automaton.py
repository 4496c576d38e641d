"""An Aho–Corasick automaton for phrases of symbols. Its state is the longest begun phrase."""

import collections
from collections.abc import Sequence
from typing import TypedDict

import jax.numpy as jnp
import numpy as np
from jax import Array

from jrnn.scorers._arcs import NO_ARC, Arcs, build_arcs, find_arcs

ROOT = 0


class Automaton(TypedDict):
    arcs: Arcs  # the moves that continue a phrase
    targets: Array  # [1 + arcs]
    beginnings: Array  # [symbols]: where each symbol leads otherwise
    finished: Array  # [states]: the summed lengths of the phrases that end here
    unfinished: Array  # [states]: the length so far of the longest phrase that can go on


def build_automaton(phrases: list[list[int]], sizes: Sequence[int], gap: int) -> Automaton:
    """A phrase's length is the sum of its symbols' `sizes`, with `gap` between neighbours."""
    children, lengths, ends = _prefix_tree(phrases, sizes, gap)
    finished, unfinished = np.zeros((2, len(children)), np.float32)
    moves: list[dict[int, int]] = [{} for _ in children]
    # A state's suffix is the longest other state that it ends with. Being shorter, it comes first.
    waiting = collections.deque((state, ROOT) for state in children[ROOT].values())
    while waiting:
        state, suffix = waiting.popleft()
        moves[state] = moves[suffix] | children[state]
        finished[state] = finished[suffix] + (lengths[state] if state in ends else 0)
        unfinished[state] = lengths[state] if children[state] else unfinished[suffix]
        for symbol, child in children[state].items():
            waiting.append((child, moves[suffix].get(symbol) or children[ROOT].get(symbol, ROOT)))

    arcs = ((state, *move) for state, row in enumerate(moves) for move in row.items())
    sources, symbols, targets = np.fromiter(arcs, np.dtype((np.int32, 3))).T
    beginnings = [children[ROOT].get(symbol, ROOT) for symbol in range(len(sizes))]
    return Automaton(
        arcs=build_arcs(sources, symbols, len(sizes)),
        targets=jnp.asarray(np.insert(targets, 0, ROOT)),
        beginnings=jnp.asarray(np.array(beginnings, np.int32)),
        finished=jnp.asarray(finished),
        unfinished=jnp.asarray(unfinished),
    )


def move(automaton: Automaton, state: Array, symbols: Array) -> Array:
    """The state after each of the symbols."""
    arcs = find_arcs(automaton["arcs"], state, jnp.asarray(symbols, jnp.int32))
    return jnp.where(arcs == NO_ARC, automaton["beginnings"][symbols], automaton["targets"][arcs])


def _prefix_tree(
    phrases: list[list[int]], sizes: Sequence[int], gap: int
) -> tuple[list[dict[int, int]], list[int], set[int]]:
    """Each state's children by symbol, each state's length, and the states that are phrases."""
    children: list[dict[int, int]] = [{}]
    lengths, ends = [-gap], set()
    for phrase in phrases:
        state = ROOT
        for symbol in phrase:
            if symbol not in children[state]:
                children[state][symbol] = len(children)
                children.append({})
                lengths.append(lengths[state] + gap + sizes[symbol])
            state = children[state][symbol]
        ends.add(state)
    return children, lengths, ends
