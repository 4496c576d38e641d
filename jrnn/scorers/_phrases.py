"""Hot words: an Aho–Corasick automaton, whose state is the longest begun phrase."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypedDict, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jrnn import _checks
from jrnn.scorers._arcs import NO_ARC, Arcs, build_arcs, find_arcs
from jrnn.scorers._scorer import Scorer

_ROOT = 0


class _Automaton(TypedDict):
    arcs: Arcs  # the moves that continue a phrase
    targets: Array  # [1 + arcs]
    beginnings: Array  # [V]: where each label leads otherwise
    finished: Array  # [states]: the summed lengths of the phrases that end here
    unfinished: Array  # [states]: the labels seen of the longest phrase that can go on


@final
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(init=False, eq=False, repr=False)
class Phrases(Scorer):
    """Favours given phrases, such as names: 1 for each label of each occurrence of one.

    Occurrences may overlap. A phrase is credited label by label, so that it survives in the beam,
    and the credit is taken back if it isn't finished.

    Args:
        phrases: Sequences of classes, of any lengths. One that is given twice counts once.
        num_classes: V, the blank included.

    Examples:
        >>> names = jrnn.scorers.Phrases([[2, 1]], num_classes=3)
        >>> decoder = jrnn.CTCDecoder(3, beam_width=4, scorers=[(names, 1.0)])
        >>> decoder(jnp.array([[0.0, 5, 4], [0, 5, 0]])).labels[0].tolist()
        [2, 1]
    """

    automaton: _Automaton

    def __init__(self, phrases: Iterable[Sequence[int]], num_classes: int) -> None:
        classes = _checks.size("num_classes", num_classes)
        checked = [_check(f"phrases[{n}]", phrase, classes) for n, phrase in enumerate(phrases)]
        self.automaton = _build(checked, classes)

    def initial_state(self) -> Array:
        return jnp.int32(_ROOT)

    def scores(self, state: Array) -> Array:
        tables = self.automaton
        after = self.advance(state, jnp.arange(len(tables["beginnings"]), dtype=jnp.int32))
        return tables["finished"][after] + tables["unfinished"][after] + self.final_score(state)

    def advance(self, state: Array, label: Array) -> Array:
        tables = self.automaton
        arc = find_arcs(tables["arcs"], state, jnp.asarray(label, jnp.int32))
        return jnp.where(arc == NO_ARC, tables["beginnings"][label], tables["targets"][arc])

    def final_score(self, state: Array) -> Array:
        return -self.automaton["unfinished"][state]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey("automaton"), self.automaton)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[Any]) -> Self:
        scorer = object.__new__(cls)
        [scorer.automaton] = children
        return scorer


def _check(name: str, phrase: Sequence[int], classes: int) -> list[int]:
    if isinstance(phrase, str):
        raise TypeError(f"{name} must be classes, but is the text {phrase!r}. Tokenize it first.")
    labels = np.asarray(_checks.integers(name, phrase))
    _checks.shape(name, labels, (labels.size,), "must be one sequence", "Pass a list of phrases.")
    if len(bad := labels[(labels < 0) | (labels >= classes)]):
        raise ValueError(
            f"{name} must hold classes between 0 and {classes - 1}, but holds {bad[0]}. "
            "Pass phrases without padding."
        )
    return labels.tolist()


def _build(phrases: list[list[int]], classes: int) -> _Automaton:
    children, depths, ends = _prefix_tree(phrases)
    finished, unfinished = np.zeros((2, len(children)), np.float32)
    moves: list[dict[int, int]] = [{} for _ in children]
    # A state's suffix is the longest other state that it ends with. Being shorter, it comes first.
    waiting = collections.deque((state, _ROOT) for state in children[_ROOT].values())
    while waiting:
        state, suffix = waiting.popleft()
        moves[state] = moves[suffix] | children[state]
        finished[state] = finished[suffix] + (depths[state] if state in ends else 0)
        unfinished[state] = depths[state] if children[state] else unfinished[suffix]
        for label, child in children[state].items():
            waiting.append((child, moves[suffix].get(label) or children[_ROOT].get(label, _ROOT)))

    arcs = ((state, *move) for state, row in enumerate(moves) for move in row.items())
    sources, labels, targets = np.fromiter(arcs, np.dtype((np.int32, 3))).T
    beginnings = [children[_ROOT].get(label, _ROOT) for label in range(classes)]
    return _Automaton(
        arcs=build_arcs(sources, labels, classes),
        targets=jnp.asarray(np.insert(targets, 0, _ROOT)),
        beginnings=jnp.asarray(np.array(beginnings, np.int32)),
        finished=jnp.asarray(finished),
        unfinished=jnp.asarray(unfinished),
    )


def _prefix_tree(phrases: list[list[int]]) -> tuple[list[dict[int, int]], list[int], set[int]]:
    """Each state's children by label, each state's depth, and the states that are phrases."""
    children: list[dict[int, int]] = [{}]
    depths, ends = [0], set()
    for phrase in phrases:
        state = _ROOT
        for depth, label in enumerate(phrase, 1):
            state = children[state].setdefault(label, len(children))
            if state == len(children):
                children.append({})
                depths.append(depth)
        ends.add(state)
    return children, depths, ends
