"""What a step is fed where a row is padded.

The rows of a batch step together, so a padded step is computed and then dropped. That is harmless
only if the step stays finite: its cotangent is zero, but zero times NaN still reaches the weights.
No constant is safe for every cell, nor is the state that a row ends in. So a padded step repeats
one that is really taken, its *stand-in*: the row's first real step, with the state it starts from.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jrnn.cells import ElmanCell, GRUCell, LMUCell, LSTMCell
from jrnn.cells._cell import Cell
from jrnn.cells._layer import State
from jrnn.cells._mgu import MGUCell
from jrnn.recurrence._sweep import Sweep, where_rows

_NEVER = 2**31 - 1  # an index past every real one
_FINITE_CELLS = (ElmanCell, GRUCell, LMUCell, LSTMCell, MGUCell)
_FINITE_ACTIVATIONS = (jnp.tanh, jax.nn.tanh, jax.nn.sigmoid, jax.nn.hard_sigmoid, jax.nn.relu)


class StandIn(NamedTuple):
    """The arguments of one step for each row. `keep` is recurrent dropout's mask."""

    x: jax.Array
    state: State
    keep: jax.Array | None


def is_always_finite(cell: Cell) -> bool:
    """Whether the step is known to be finite on zeros and any state, and needs no stand-in."""
    activations = (value for name, value in vars(cell).items() if name.endswith("activation"))
    return type(cell) in _FINITE_CELLS and all(each in _FINITE_ACTIVATIONS for each in activations)


def find_stand_in(
    xs: jax.Array, mask: jax.Array, sweep: Sweep, fresh: State | None, *, reverse: bool
) -> tuple[StandIn, jax.Array]:
    """Each row's stand-in, which has no gradient, and whether any step at all is real.

    A row with no real step borrows another row's. If there is none to borrow, x is made up.
    """
    xs, sweep, fresh = jax.lax.stop_gradient((xs, sweep, fresh))
    order = jnp.arange(mask.shape[1], dtype=jnp.int32)[None, :: -1 if reverse else 1]
    first = jnp.where(mask, order, _NEVER).min(axis=1, keepdims=True)
    state = sweep.state
    if sweep.resets is not None:
        state = where_rows((sweep.resets & (order <= first)).any(axis=1), fresh, state)
    own = StandIn(where_rows(order == first, xs, 0).sum(axis=1), state, sweep.keep)

    has_own = mask.any(axis=1)
    lent, found = _lend(own, has_own)
    # Positive and all different, for steps that take a logarithm or divide by a spread.
    made_up = jnp.linspace(0.25, 0.75, xs.shape[-1], dtype=xs.dtype)
    lent = lent._replace(x=jnp.where(found, lent.x, made_up))
    return where_rows(has_own, own, jax.tree.map(lambda leaf: leaf[None], lent)), found


def without_gradient_unless(condition: jax.Array, tree: Any) -> Any:
    """`tree`, whose gradient is exactly zero if `condition` is False, whatever arrives."""
    return jax.tree.map(lambda leaf: jnp.where(condition, leaf, jax.lax.stop_gradient(leaf)), tree)


def _first_row(rows: Any, wanted: jax.Array) -> tuple[Any, jax.Array]:
    """The first of `rows` that is `wanted`, or else the very first, and whether any is wanted."""
    found, index = wanted.any(), jnp.arange(wanted.shape[0], dtype=jnp.int32)
    eligible = wanted | ~found
    chosen = eligible & (index == jnp.where(eligible, index, _NEVER).min(initial=_NEVER))

    def pick(leaf: jax.Array) -> jax.Array:  # a sum, since a sharded axis can't be indexed
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = pick(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return where_rows(chosen, leaf, jnp.zeros_like(leaf)).sum(axis=0).astype(leaf.dtype)

    return jax.tree.map(pick, rows), found


_lend = jax.custom_batching.custom_vmap(_first_row)


@_lend.def_vmap
def _lend_across_examples(size: int, mapped: Any, rows: Any, wanted: jax.Array) -> Any:
    """Under `vmap` the examples lend to one another, as rows do.

    If `found` were mapped, `without_gradient_unless` would copy the weights for each example.
    """
    axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
    result = _lend(*jax.vmap(_first_row, axes, axis_size=size)(rows, wanted))
    return result, jax.tree.map(lambda _: False, result)
