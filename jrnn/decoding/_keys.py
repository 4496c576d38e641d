"""Tells label sequences apart by a 64-bit hash, at a cost that doesn't grow with their length."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jrnn._hashing import mix
from jrnn._pytrees import exportable
from jrnn.decoding import _ranking

_MOST_TO_COMPARE = 64  # keys; beyond, sorting them beats comparing every pair


@exportable
class Key(NamedTuple):
    """Two uint32 halves, since JAX has no wider integers by default."""

    high: Array
    low: Array

    def paired_with(self, labels: Array) -> "Key":
        """A key for this sequence and one more label, which costs little but can't be extended."""
        return Key(self.high, self.low ^ labels.astype(jnp.uint32))

    def extended(self, labels: Array) -> "Key":
        """The longer sequence's key. Keys that differ still differ after the same label."""
        high, low = self.paired_with(labels)
        low = mix(low + mix(high + np.uint32(1)))
        high = mix(high + low)
        return Key(high, mix(low + high))


def look_up(keys: Key, usable: Array, values: Any, wanted: Key) -> Any:
    """For each `wanted` key, the entry of the pytree `values` that has it and is `usable`.

    Where there is none, floats are -inf and integers -1. Other integers must not be negative.
    """

    def where_found(found: Array, leaf: Array) -> Array:
        return jnp.where(found, leaf, -jnp.inf if jnp.issubdtype(leaf.dtype, jnp.floating) else -1)

    if len(usable) > _MOST_TO_COMPARE:
        places = _search(keys, usable, wanted)
        found = (keys.high[places] == wanted.high) & (keys.low[places] == wanted.low)
        found &= usable[places]
    else:
        equal = (keys.high[None] == wanted.high[:, None]) & (keys.low[None] == wanted.low[:, None])
        equal &= usable[None]
        if _ranking.on_gpu():  # where a gather would be a kernel of its own
            return jax.tree.map(lambda leaf: where_found(equal, leaf[None]).max(axis=1), values)
        places = where_found(equal, jnp.arange(len(usable), dtype=jnp.int32)[None]).max(axis=1)
        found = places >= 0
    return jax.tree.map(lambda leaf: where_found(found, leaf[places]), values)


def _search(keys: Key, usable: Array, wanted: Key) -> Array:
    """The place of the largest key that doesn't exceed each wanted one; of equals, the usable."""
    count = len(usable)
    high, low, _, places = lax.sort((*keys, usable, jnp.arange(count, dtype=jnp.int32)), num_keys=3)

    def narrow(last: Array, stride: Array) -> tuple[Array, None]:
        trial = jnp.minimum(last + stride, count - 1)
        is_tie = high[trial] == wanted.high
        fits = jnp.where(is_tie, low[trial] <= wanted.low, high[trial] < wanted.high)
        return jnp.where(fits, trial, last), None

    strides = 1 << jnp.arange(count.bit_length(), dtype=jnp.int32)
    return places[lax.scan(narrow, jnp.zeros_like(wanted.low, jnp.int32), strides, reverse=True)[0]]
