"""Checks of a decoder's scorers, weights, state and size."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jrnn import _checks
from jrnn._errors import ShapeError
from jrnn.decoding._scoring import labels_tried
from jrnn.scorers import Scorer

_BYTES_A_STEP, _BYTES_A_CANDIDATE = 64, 32  # for each entry of the beam


def check_weight(name: str, value: Any) -> Any:
    """A finite float, or a traced scalar."""
    if not isinstance(value, _checks.AnyArray):
        return _checks.number(name, value)
    _checks.shape(name, value, (), "must be one number", "To try several, use jax.vmap.")
    known = _checks.concrete(value)
    return value if known is None else _checks.number(name, known.item())


def check_scorers(pairs: Any, classes: int) -> tuple[tuple[Scorer, Any], ...]:
    """Pairs of a scorer for this many classes and a weight."""
    if not isinstance(pairs, Sequence):
        raise TypeError(
            "scorers must be a list of pairs, such as [(scorer, 0.5)], but is "
            f"{_checks.describe(pairs)}."
        )
    checked = []
    for index, pair in enumerate(pairs):
        name = f"scorers[{index}]"
        if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], Scorer)):
            raise TypeError(
                f"{name} must be a jrnn.scorers.Scorer and then its weight, but is "
                f"{_checks.describe(pair)}. Pass a list of pairs, such as [(scorer, 0.5)]."
            )
        _check_scorer(name, pair[0], classes)
        checked.append((pair[0], check_weight(f"{name}'s weight", pair[1])))
    return tuple(checked)


def _check_scorer(name: str, scorer: Scorer, classes: int) -> None:
    owner = type(scorer).__name__
    if jax.tree_util.all_leaves([scorer]):
        raise TypeError(
            f"{name} must be a pytree, but {owner} is not one. "
            "Make it a dataclass, and decorate it with jax.tree_util.register_dataclass."
        )

    def probe(scorer: Scorer) -> Any:
        state = jax.tree.map(jnp.asarray, scorer.initial_state())
        later = scorer.advance(state, jnp.int32(0))
        return state, later, jnp.asarray(scorer.scores(state)), scorer.final_score(state)

    state, later, scores, final = jax.eval_shape(probe, scorer)
    because, fix = f"num_classes is {classes}", "Give every class an entry, the blank too."
    _checks.shape(f"{name}: {owner}.scores(state)", scores, (classes,), because, fix)
    _checks.shape(f"{name}: {owner}.final_score(state)", final, (), "must be one number")
    before, after = (jax.tree.map(jnp.shape, tree) for tree in (state, later))
    if before != after:
        raise ShapeError(
            f"{name}: {owner}.advance must keep the state's shapes, {before}, but gives {after}."
        )


def check_state_type(state: Any, kind: type) -> Any:
    """A state of this type, with arrays for its leaves."""
    if not isinstance(state, kind):
        raise TypeError(
            "state must come from initial_state or update of this decoder, but is "
            f"{_checks.describe(state)}."
        )
    return jax.tree.map(functools.partial(_checks.array, "state"), state)


def check_room(
    batch_shape: _checks.Shape,
    width: int,
    classes: int,
    scorers: Sequence[tuple[Scorer, Any]],
    steps: int,
    steps_name: str,
) -> None:
    """Refuses a beam search that can't be indexed in int32, or that can't fit."""
    candidates = 1 + labels_tried(width, classes, scorers)  # for each entry
    if not scorers:
        candidates = min(candidates, 2 + int(math.log(width)))
    search = f"beam_width={width} with {steps_name} = {steps} and batch shape {batch_shape}"
    if width * max(steps, candidates) >= 2**31 - 1:
        raise ValueError(f"{search} needs 2**31 entries a row or more. Pass a smaller beam_width.")
    rows = 1 if _checks.is_symbolic(batch_shape) else math.prod(batch_shape)
    row_bytes = width * (_BYTES_A_STEP * steps + _BYTES_A_CANDIDATE * candidates)
    needed = max(1, rows // jax.device_count()) * row_bytes
    _checks.memory(search, needed, "Pass a smaller beam_width, or fewer rows at a time.")
