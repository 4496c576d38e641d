"""Picks the best few of many scores. All ways of doing so give the same answer."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_MOST_TO_COUNT = 600


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def best(scores: Array, count: int, items: Any) -> Any:
    """The entries of the pytree `items` that have the `count` highest scores, best first.

    A NaN comes first, and of equal scores the earlier.
    """
    scores = lax.stop_gradient(jnp.where(jnp.isnan(scores), jnp.inf, scores))
    places = jnp.arange(len(scores), dtype=jnp.int32)
    if not on_gpu() or len(scores) * count > _MOST_TO_COUNT**2:
        return pick(items, lax.top_k(scores, count)[1])
    if len(scores) <= _MOST_TO_COUNT:
        return _by_counting(scores, places, count, items)

    # The best scores lie in the groups that have the best maxima.
    size = math.isqrt(len(scores) // count)
    groups = jnp.pad(scores, (0, -len(scores) % size), constant_values=-jnp.inf).reshape(-1, size)
    numbers = places[: len(groups)]
    numbers = _by_counting(groups.max(axis=1), numbers, count, numbers)
    members = (numbers[:, None] * size + places[None, :size]).ravel()
    return pick(items, _by_counting(groups[numbers].ravel(), members, count, members))


def pick(tree: Any, places: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[places], tree)


def _by_counting(scores: Array, places: Array, count: int, items: Any) -> Any:
    """Counts who beats each score. A GPU does so at once, where a sort has dozens of stages."""
    scores = lax.optimization_barrier(scores)  # or XLA may store all the pairs
    mine, theirs = scores[:, None], scores[None]
    beaten = jnp.where(places[None] < places[:, None], theirs >= mine, theirs > mine)
    ranks = beaten.sum(axis=1, dtype=jnp.int32)
    is_at = ranks[None] == jnp.arange(count, dtype=jnp.int32)[:, None]
    return jax.tree.map(lambda leaf: jnp.where(is_at, leaf[None], 0).sum(1, leaf.dtype), items)
