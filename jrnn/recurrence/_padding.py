"""What a step is fed where a row is padded.

The rows of a batch step together, so a padded step is computed and then dropped. That is harmless
only if the step stays finite: its cotangent is zero, but zero times NaN still reaches the weights.
No constant is safe for every cell, nor is the state that a row ends in. So a padded step repeats
one that is really taken, its *stand-in*: the row's first real step, with the state it starts from.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn.cells import ElmanCell, GRUCell, LMUCell, LSTMCell, MinGRUCell, SLSTMCell
from jrnn.cells._all_states import unwrapped
from jrnn.cells._cell import Cell
from jrnn.cells._layer import Params, State
from jrnn.cells._mgu import MGUCell
from jrnn.cells._step import take_step
from jrnn.recurrence._rows import RowInputs, where_rows

_NEVER = 2**31 - 1  # an index past every real one
_FINITE_CELLS = (ElmanCell, GRUCell, LMUCell, LSTMCell, MGUCell, MinGRUCell, SLSTMCell)
_FINITE_ACTIVATIONS = (jnp.tanh, jax.nn.tanh, jax.nn.sigmoid, jax.nn.hard_sigmoid, jax.nn.relu)


class _StandIn(NamedTuple):
    """The arguments of one step for each row, in the order of `take_step`."""

    state: State
    x: jax.Array
    extras: Any
    context: Any
    dropout_mask: jax.Array | None


def fill_padding(
    cell: Cell, dtype: DTypeLike, params: Params, xs: jax.Array, inputs: RowInputs, *, reverse: bool
) -> tuple[Params, jax.Array, RowInputs, State | None]:
    """The arguments with every padded step made safe, and the state that such a step starts from.

    That state is None if the row's own will do.
    """
    mask = inputs.mask
    if mask is None:
        return params, xs, inputs, None
    if _is_always_finite(unwrapped(cell)):
        return params, where_rows(mask, xs, 0), inputs, None
    stand_in, any_real = _find_stand_in(*jax.lax.stop_gradient((xs, inputs)), mask, reverse)
    at_each_step = jax.tree.map(lambda leaf: leaf[:, None], (stand_in.x, stand_in.extras))
    xs, extras = where_rows(mask, (xs, inputs.extras), at_each_step)
    context = inputs.context
    if context is not None:
        closed_over = _closed_over(cell, dtype, params, stand_in)
        operands = jax.tree.leaves((params, xs, inputs, closed_over))
        differentiated = _is_differentiated([a for a in operands if isinstance(a, jax.Array)])
        context = _fill_context(context, stand_in.context, mask.any(axis=1), differentiated)
    inputs = dataclasses.replace(
        inputs, extras=extras, context=context, dropout_mask=stand_in.dropout_mask
    )
    return _without_gradient_unless(any_real, params), xs, inputs, stand_in.state


def _fill_context(context: Any, lent: Any, has_own: jax.Array, differentiated: jax.Array) -> Any:
    """The context, with the stand-in's in the rows that have no real step.

    That takes a copy, which only derivatives and checks for NaN need. Without a derivative, an
    array of more than a vector a row, such as attention's source, is left as it is: the select's
    condition is then a constant, and XLA drops it.
    """

    def fill(own: jax.Array, lent: jax.Array) -> jax.Array:
        if own.ndim <= 2 or jax.debug_nans.value:
            return where_rows(has_own, own, lent)
        return where_rows(has_own | (differentiated == 0), own, lent)

    return jax.tree.map(fill, context, lent)


def _closed_over(cell: Cell, dtype: DTypeLike, params: Params, arguments: _StandIn) -> list[Any]:
    """The arrays that the step reads beside its arguments. They may have gradients too."""
    return jax.make_jaxpr(functools.partial(take_step, cell, dtype))(params, *arguments).consts


@jax.custom_jvp
def _is_differentiated(operands: list[jax.Array]) -> jax.Array:
    """The constant 1 if a derivative is being taken by any of the operands, and otherwise 0."""
    return jnp.float32(0)


_is_differentiated.defjvp(lambda primals, tangents: (jnp.float32(1), jnp.float32(0)))


def _is_always_finite(cell: Cell) -> bool:
    """Whether the step is known to be finite on zeros and any state, and needs no stand-in."""
    activations = (value for name, value in vars(cell).items() if name.endswith("activation"))
    return type(cell) in _FINITE_CELLS and all(each in _FINITE_ACTIVATIONS for each in activations)


def _find_stand_in(
    xs: jax.Array, inputs: RowInputs, mask: jax.Array, reverse: bool
) -> tuple[_StandIn, jax.Array]:
    """Each row's stand-in, and whether any step at all is real.

    A row with no real step borrows another row's. If there is none to borrow, x is made up.
    """
    order = jnp.arange(mask.shape[1], dtype=jnp.int32)[None, :: -1 if reverse else 1]
    first = jnp.where(mask, order, _NEVER).min(axis=1, keepdims=True)
    state = inputs.state
    if inputs.resets is not None:
        was_reset = (inputs.resets & (order <= first)).any(axis=1)
        state = where_rows(was_reset, inputs.reset_state, state)
    x, extras = _pick((xs, inputs.extras), order == first)
    own = _StandIn(state, x, extras, inputs.context, inputs.dropout_mask)

    has_own = mask.any(axis=1)
    lent, found = _lend(own, has_own)
    # Positive and all different, for steps that take a logarithm or divide by a spread.
    made_up = jnp.linspace(0.25, 0.75, xs.shape[-1], dtype=xs.dtype)
    lent = lent._replace(x=jnp.where(found, lent.x, made_up))
    return where_rows(has_own, own, jax.tree.map(lambda leaf: leaf[None], lent)), found


def _without_gradient_unless(condition: jax.Array, tree: Any) -> Any:
    """`tree`, whose gradient is exactly zero if `condition` is False, whatever arrives."""
    return jax.tree.map(lambda leaf: jnp.where(condition, leaf, jax.lax.stop_gradient(leaf)), tree)


def _first_row(rows: Any, wanted: jax.Array) -> tuple[Any, jax.Array]:
    """The first of `rows` that is `wanted`, or else the very first, and whether any is wanted."""
    found, index = wanted.any(), jnp.arange(wanted.shape[0], dtype=jnp.int32)
    eligible = wanted | ~found
    chosen = eligible & (index == jnp.where(eligible, index, _NEVER).min(initial=_NEVER))
    return _pick(rows, chosen), found


def _pick(tree: Any, chosen: jax.Array) -> Any:
    """Of each leaf, the one entry along the last axis of `chosen` at which that is True."""

    def pick(leaf: jax.Array) -> jax.Array:  # a sum, since a sharded axis can't be indexed
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = pick(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        alone = where_rows(chosen, leaf, jnp.zeros_like(leaf))
        return alone.sum(axis=chosen.ndim - 1).astype(leaf.dtype)

    return jax.tree.map(pick, tree)


_lend = jax.custom_batching.custom_vmap(_first_row)


@_lend.def_vmap
def _lend_across_examples(size: int, mapped: Any, rows: Any, wanted: jax.Array) -> Any:
    """Under `vmap` the examples lend to one another, as rows do.

    If `found` were mapped, `_without_gradient_unless` would copy the weights for each example.
    """
    axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
    result = _lend(*jax.vmap(_first_row, axes, axis_size=size)(rows, wanted))
    return result, jax.tree.map(lambda _: False, result)
