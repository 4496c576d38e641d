"""What XLA does ahead of the loop: all of a step that needs no state, for every row and step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag

from pallas_kernels.recurrence.expression import FLOAT
from pallas_kernels.recurrence.host.columns import places_of, take, to_columns
from pallas_kernels.recurrence.passes import Passes, operand_name
from pallas_kernels.recurrence.tracing.entries import Matmul
from pallas_kernels.recurrence.tracing.jaxprs import Varies
from pallas_kernels.recurrence.tracing.moves import MOVES
from pallas_kernels.recurrence.tracing.step import Step

Arrays = Sequence[jax.Array]
_LEADING_AXES = {Varies.NEVER: 0, Varies.BY_WEIGHTS: 0, Varies.BY_ROW: 1, Varies.BY_STEP: 2}


class Sources(NamedTuple):
    """Each direction's weights and `[B, ...]` inputs, and the `[B, T, ...]` inputs of both."""

    weights: Sequence[Arrays]
    rows: Sequence[Arrays]
    steps: Arrays


def hoist(passes: Passes, sources: Sources) -> dict[str, jax.Array]:
    """The kernels' inputs and weights, by name, with the directions side by side.

    Weights are float32, so that their gradients are. A projection is left as its weights and its
    operand, under `operand_name`.
    """
    step, graph, alignment = passes.step, passes.step.value, passes.alignment
    directions = [_evaluate(step, *own, sources.steps) for own in zip(*sources[:2], strict=True)]
    arrays = {}
    for cut in graph.inputs:
        subject, places = cut.subject, places_of(cut, alignment)
        if isinstance(subject, Matmul):
            assert subject.operand
            xs = directions[0][subject.operand.var]
            arrays[operand_name(cut.name)] = to_columns(xs, np.asarray(subject.places), 2)
            parts = [take(_matrix(subject, own)[0], places.ravel()) for own in directions]
        else:
            axes, dtype = _LEADING_AXES[passes.varies(cut)], passes.storage_type(cut)
            parts = [to_columns(own[subject.var].astype(dtype), places, axes) for own in directions]
        arrays[cut.name] = jnp.concatenate(parts, axis=-1)
    for operand, result in zip(graph.operands, graph.results, strict=True):
        matrices = [_matrix(operand.subject, own) for own in directions]
        if len(matrices[0]) > step.heads:
            matrices = [block_diag(*blocks)[None] for blocks in matrices]
        rows, columns = (places_of(cut, alignment)[0] for cut in (operand, result))
        arrays[operand.name] = take(take(jnp.concatenate(matrices), rows, axis=1), columns)
    return arrays


def _evaluate(step: Step, weights: Arrays, rows: Arrays, steps: Arrays) -> dict[Any, jax.Array]:
    """The hoisted variables, each with a leading axis for B and for T if it varies with them."""
    jaxpr, hoisted = step.jaxpr, step.hoisted
    inputs = [var for var in jaxpr.inputs if jaxpr.varies(var) < Varies.BY_STATE]
    function = jaxpr.function(inputs, hoisted)

    def at_step(rows: Arrays, steps: Arrays) -> list[jax.Array]:
        return function(*weights, *(array[None] for array in (*rows, *steps)))

    def axes(least: Varies) -> list[int | None]:
        return [0 if jaxpr.varies(var) >= least else None for var in hoisted]

    of_row = jax.vmap(at_step, (None, 0), axes(Varies.BY_STEP))
    return dict(zip(hoisted, jax.vmap(of_row, 0, axes(Varies.BY_ROW))(rows, steps), strict=True))


def _matrix(matmul: Matmul, values: dict[Any, jax.Array]) -> jax.Array:
    """A product's weights, `[blocks, inner, outer]`."""
    parts = []
    for matrix in matmul.matrices:
        blocks = values[matrix.var].astype(FLOAT).transpose(matrix.order).reshape(matrix.shape)
        parts.append(jnp.repeat(take(blocks, matrix.rows, axis=1), matrix.repeats, axis=0))
    return jnp.concatenate(parts, axis=-1)


def with_stand_ins(step: Step, sources: Sources, mask: jax.Array) -> Sources:
    """The sources, with a real step's inputs at each masked step.

    A masked step's cotangent is zero, but zero times NaN would still reach the weights, and no
    constant is safe for every function. A row with no real step borrows another row's.
    """
    jaxpr = step.jaxpr
    by_row = [e for e in jaxpr.needed(step.hoisted) if jaxpr.varies(e.outvars[0]) >= Varies.BY_ROW]
    if all(
        each.primitive.name in (*MOVES, "convert_element_type", "stop_gradient") for each in by_row
    ):
        return sources
    has_real = mask.any(axis=1)
    lender = jnp.where(has_real, jnp.arange(len(mask)), has_real.argmax())
    first = mask.argmax(axis=1)[lender]

    def replaced(array: jax.Array, kept: jax.Array, other: jax.Array) -> jax.Array:
        kept = jnp.expand_dims(kept, range(kept.ndim, array.ndim))
        return jnp.where(kept, array, jax.lax.stop_gradient(other))

    return Sources(
        jax.tree.map(lambda array: replaced(array, mask.any(), array), sources.weights),
        jax.tree.map(lambda array: replaced(array, has_real, array[lender]), sources.rows),
        [replaced(array, mask, array[lender, first][:, None]) for array in sources.steps],
    )
