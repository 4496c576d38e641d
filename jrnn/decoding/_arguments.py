"""Checks of a decoder's scorers, weights and size."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jrnn import _checks
from jrnn._errors import ShapeError
from jrnn.decoding._beam_search import labels_tried
from jrnn.scorers import Scorer

_BYTES_A_STEP, _BYTES_A_CANDIDATE = 32, 16  # for each entry, at the least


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


def check_room(
    batch_shape: _checks.Shape,
    width: int,
    classes: int,
    scorers: Sequence[Scorer],
    steps: int,
    steps_name: str,
) -> None:
    """Refuses a beam search that can't be indexed in int32, or that surely can't fit."""
    candidates = labels_tried(width, classes, scorers)
    if not scorers:
        candidates = min(candidates, int(math.log(width)) + 1)
    rows = 1 if _checks.is_symbolic(batch_shape) else math.prod(batch_shape)
    rows_a_device = max(1, rows / jax.device_count())
    needed = rows_a_device * width * (_BYTES_A_STEP * steps + _BYTES_A_CANDIDATE * (1 + candidates))
    if width * max(2, steps, 1 + candidates) >= 2**31 - 1:
        problem = "more than 2**31 entries a row"
    elif needed > (memory := _device_memory()):
        problem = f"at least {needed / 1e9:.0f} GB, and a device has {memory / 1e9:.0f}"
    else:
        return
    raise ValueError(
        f"beam_width={width} with {steps_name} = {steps} and batch shape {batch_shape} needs "
        f"{problem}. Pass a smaller beam_width, or fewer rows at a time."
    )


@functools.cache
def _device_memory() -> float:
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics.get("bytes_limit", math.inf)
    if os.name == "posix":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf
