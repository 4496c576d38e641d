"""Picks the best few of many scores: a NaN first, and of equal scores the earlier.

On a GPU `lax.top_k` sorts all the scores, so there are two ways round it, with the same answer.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jrnn._platform import on_gpu

_MOST_TO_COUNT = 600
_MOST_IN_ONE_ROUND = 256
_ENTRANTS_A_PLACE = 4  # in a heat
_GROUP = 8


def best(scores: Array, count: int, items: Any) -> Any:
    """The entries of the pytree `items` that have the `count` highest scores, best first.

    This is for a loop, where waiting costs more than work. A GPU counts who beats each score all
    at once, where a sort has dozens of stages. If the pairs are too many, it first counts in heats.
    """
    scores = _comparable(scores)
    if not on_gpu() or len(scores) > _MOST_TO_COUNT:
        return pick(items, lax.top_k(scores, count)[1])
    heats = len(scores) // (_ENTRANTS_A_PLACE * count)
    if len(scores) > _MOST_IN_ONE_ROUND and heats > 1:
        scores, items = _best_of_heats(scores, count, items, heats)
    return _best_by_counting(scores, count, items)


def shortlist(scores: Array, count: int, items: Any) -> Any:
    """`best` for all frames at once, where work costs more than waiting.

    A GPU sorts only the scores in the groups that have the best maxima.
    """
    scores = _comparable(scores)
    if not on_gpu() or len(scores) < 2 * _GROUP * count:
        return pick(items, lax.top_k(scores, count)[1])
    groups = jnp.pad(scores, (0, -len(scores) % _GROUP), constant_values=-jnp.inf)
    groups = groups.reshape(-1, _GROUP)
    numbers = jnp.sort(lax.top_k(groups.max(axis=1), count)[1])
    places = lax.top_k(groups[numbers].ravel(), count)[1]
    return pick(items, numbers[places // _GROUP] * _GROUP + places % _GROUP)


def priorities(
    scores: Array, width: int, credits: Array | None, reserved: Array | bool = False
) -> tuple[Array, Array | float]:
    """The scores, with +inf for those that keep their place in the beam whatever the others score.

    These are the `reserved`, and half a beam of the best without their `credits`. Otherwise the
    credit for a long phrase that isn't being said would push out all that is. The second result is
    what a score without its credit must beat to be among that half.
    """
    floor: Array | float = jnp.inf
    if width == 1:
        return scores, floor
    if credits is not None:
        settled = scores - credits
        items = jnp.arange(len(scores), dtype=jnp.int32), settled
        places, leading = best(settled, width // 2, items)
        reserved |= jnp.zeros_like(scores, bool).at[places].set(True, mode="promise_in_bounds")
        floor = leading[-1]
    return jnp.where(reserved & (scores != -jnp.inf), jnp.inf, scores), floor


def pick(tree: Any, places: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[places], tree)


def _best_by_counting(scores: Array, count: int, items: Any) -> Any:
    scores = lax.optimization_barrier(scores)  # or XLA may store all the pairs
    places, mine, theirs = jnp.arange(len(scores), dtype=jnp.int32), scores[:, None], scores[None]
    beaten = jnp.where(places[None] < places[:, None], theirs >= mine, theirs > mine)
    is_at = beaten.sum(axis=1, dtype=jnp.int32)[None] == places[:count, None]
    return jax.tree.map(lambda leaf: jnp.where(is_at, leaf[None], 0).sum(1, leaf.dtype), items)


def _best_of_heats(scores: Array, count: int, items: Any, heats: int) -> tuple[Array, Any]:
    """The `count` best scores and items of each run of neighbours. Equals keep their order."""

    def split(leaf: Array, filler: float = 0) -> Array:
        return jnp.pad(leaf, (0, -len(leaf) % heats), constant_values=filler).reshape(heats, -1)

    def run(scores: Array, items: Any) -> Any:
        return _best_by_counting(scores, count, (scores, items))

    winners = jax.vmap(run)(split(scores, -jnp.inf), jax.tree.map(split, items))
    return jax.tree.map(jnp.ravel, winners)


def _comparable(scores: Array) -> Array:
    return lax.stop_gradient(jnp.where(jnp.isnan(scores), jnp.inf, scores))
