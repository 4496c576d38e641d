"""A cell in the form that the kernels take, or the reason that it has none."""

import dataclasses
from typing import Any

import jax

from jrnn.cells._cell import Cell
from jrnn.cells._key import LayerKey, cache_like_jit
from jrnn.cells._layer import Params
from jrnn.cells._step import take_step
from jrnn.recurrence._rows import RowInputs, step_shapes
from pallas_kernels import recurrence as kernels


@dataclasses.dataclass(frozen=True)
class TracedCell:
    """A cell, with its equations as they were when `run` was called.

    JAX builds the kernels later, when whatever the step reads from outside may have changed.

    Attributes:
        outputs: The structure of the step's output.
    """

    key: LayerKey[Cell]
    step: kernels.Step
    outputs: Any


@cache_like_jit(0, 1, 2)
def trace_cell(
    key: LayerKey[Cell],
    options: Any,
    reverse: tuple[bool, ...],
    all_params: tuple[Params, ...],
    xs: jax.Array,
    inputs: tuple[RowInputs, ...],
) -> TracedCell | str:
    """Traces a cell on an engine's arguments, or says why the kernels can't run it.

    The cache's key holds all that scan is compiled for, so that the two implementations trace
    the step afresh on the same occasions.
    """
    name, outputs = type(key.layer).__name__, set()
    params, state, x, extras, context, dropout_mask = step_shapes(all_params[0], xs, inputs[0])
    groups = params, (context, dropout_mask), (x, extras), state
    types, trees = zip(*map(jax.tree.flatten, groups), strict=True)

    def step(arguments: kernels.Arguments) -> tuple[list[jax.Array], list[jax.Array]]:
        params, (context, dropout_mask), (x, extras), state = map(
            jax.tree.unflatten, trees, arguments
        )
        # Nothing needs the gradient of the dropout mask.
        others = extras, context, jax.lax.stop_gradient(dropout_mask)
        state, output = take_step(key.layer, options.dtype, params, state, x, *others)
        outputs.add(jax.tree.structure(output))
        return jax.tree.leaves(state), jax.tree.leaves(output)

    try:
        traced = kernels.trace_step(step, kernels.Arguments(*types))
    except kernels.NotFusableError as error:
        return f"{name}'s step {error}"
    except Exception as error:  # it may yet work on scan, which raises the error if it doesn't
        summary = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
        return f"{name}'s step fails when it is traced for the kernel ({summary})"
    return TracedCell(key, traced, outputs.pop())
