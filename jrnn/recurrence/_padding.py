"""What a step is fed where a row is padded.

The rows of a batch step together, so a padded step is computed and then dropped. That is harmless
only if the step stays finite: its cotangent is zero, but zero times NaN still reaches the weights.
No constant is safe for every cell, nor is the state that a row ends in. So a padded step repeats
one that is really taken, its *stand-in*: the row's first real step, with the state it starts from.

A step that is made only of operations that are finite everywhere, as an LSTM's is, is fed zeros.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jrnn._pytrees import where
from jrnn.cells._layer import Output, Params, State
from jrnn.recurrence._rows import RowInputs
from pallas_kernels.recurrence import TracedStep
from pallas_kernels.recurrence.frontend.rules import is_always_finite

_NEVER = 2**31 - 1  # an index past every real one


class _StandIn(NamedTuple):
    """The arguments of one step for each row, in the order of `take_step`."""

    state: State
    x: jax.Array
    extras: Any
    context: Any
    dropout_mask: jax.Array | None


def takes_zeros(traced: TracedStep | None, inputs: RowInputs) -> bool:
    """Whether a step is sure to be finite on zeros."""
    reads_only_x = inputs.extras is None and inputs.context is None
    return bool(traced and reads_only_x and all(map(is_always_finite, traced.program.nodes)))


def run_on_zeros(
    run: Callable[[jax.Array, RowInputs], tuple[State, Output]],
    xs: jax.Array,
    inputs: RowInputs,
    *,
    reverse: bool,
) -> tuple[State, Output]:
    """Calls `run` with zeros for the padding, and for each state that no real step starts from."""
    mask, resets, fresh = inputs.mask, inputs.resets, inputs.reset_state
    assert mask is not None

    def zero_unless(used: jax.Array, tree: Any) -> Any:
        return where(used, tree, jax.tree.map(jnp.zeros_like, tree))

    if resets is None:
        resets, fresh = jnp.zeros_like(mask), inputs.state
    order = _order(mask, reverse)
    after_reset = order >= jnp.where(resets, order, _NEVER).min(axis=1, keepdims=True)
    uses_first, uses_fresh = (mask & ~after_reset).any(axis=1), (mask & after_reset).any(axis=1)
    safe = dataclasses.replace(inputs, state=zero_unless(uses_first, inputs.state))
    if inputs.resets is not None:
        safe = dataclasses.replace(safe, reset_state=zero_unless(uses_fresh, fresh))
    state, ys = run(zero_unless(mask, xs), safe)
    ends = where(uses_fresh, state, fresh), where(uses_first, state, inputs.state)
    return where(resets.any(axis=1), *ends), ys


def with_stand_ins(
    params: Params,
    xs: jax.Array,
    inputs: RowInputs,
    closed_over: Sequence[jax.Array] | None,
    *,
    reverse: bool,
) -> tuple[Params, jax.Array, RowInputs, State]:
    """The arguments with every padded step made safe, and the state that it starts from.

    `closed_over` is None if the step couldn't be traced.
    """
    mask = inputs.mask
    assert mask is not None
    stand_in, any_real = _find_stand_in(*jax.lax.stop_gradient((xs, inputs)), mask, reverse)
    at_each_step = jax.tree.map(lambda leaf: leaf[:, None], (stand_in.x, stand_in.extras))
    xs, extras = where(mask, (xs, inputs.extras), at_each_step)
    context = inputs.context
    if context is not None:
        operands = jax.tree.leaves((params, xs, inputs, closed_over))
        differentiated = jnp.float32(1) if closed_over is None else _is_differentiated(operands)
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
            return where(has_own, own, lent)
        return where(has_own | (differentiated == 0), own, lent)

    return jax.tree.map(fill, context, lent)


@jax.custom_jvp
def _is_differentiated(operands: list[jax.Array]) -> jax.Array:
    """The constant 1 if a derivative is being taken by any of the operands, and otherwise 0."""
    return jnp.float32(0)


_is_differentiated.defjvp(lambda primals, tangents: (jnp.float32(1), jnp.float32(0)))


def _find_stand_in(
    xs: jax.Array, inputs: RowInputs, mask: jax.Array, reverse: bool
) -> tuple[_StandIn, jax.Array]:
    """Each row's stand-in, and whether any step at all is real.

    A row with no real step borrows another row's. If there is none to borrow, x is made up.
    """
    order = _order(mask, reverse)
    first = jnp.where(mask, order, _NEVER).min(axis=1, keepdims=True)
    state = inputs.state
    if inputs.resets is not None:
        was_reset = (inputs.resets & (order <= first)).any(axis=1)
        state = where(was_reset, inputs.reset_state, state)
    x, extras = _pick((xs, inputs.extras), order == first)
    own = _StandIn(state, x, extras, inputs.context, inputs.dropout_mask)

    has_own = mask.any(axis=1)
    lent, found = _lend(own, has_own)
    # Positive and all different, for steps that take a logarithm or divide by a spread.
    made_up = jnp.linspace(0.25, 0.75, xs.shape[-1], dtype=xs.dtype)
    lent = lent._replace(x=jnp.where(found, lent.x, made_up))
    return where(has_own, own, jax.tree.map(lambda leaf: leaf[None], lent)), found


def _order(mask: jax.Array, reverse: bool) -> jax.Array:
    """How many steps are taken before each one, `[1, T]`."""
    return jnp.arange(mask.shape[1], dtype=jnp.int32)[None, :: -1 if reverse else 1]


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
        alone = where(chosen, leaf, jnp.zeros_like(leaf))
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
