"""A cell's step with everything explicit, as both engines take it."""

from typing import Any

import jax
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn.cells._all_states import AllStates
from jrnn.cells._cell import Cell
from jrnn.cells._keywords import keywords_for
from jrnn.cells._layer import Output, Params, State, checked_result
from jrnn.cells._precision import cast_floats, state_type


def take_step(
    cell: Cell,
    dtype: DTypeLike,
    params: Params,
    state: State,
    x: jax.Array,
    extras: Any = None,
    context: Any = None,
    dropout_mask: jax.Array | None = None,
) -> tuple[State, Output]:
    """One step on arrays `[B, ...]`, whose results are checked and in their final types.

    The cell is given `x` in `dtype`, its parameters in the state's type, and those of the other
    inputs that its step names. Nothing but casts is added to the cell's own operations.
    """
    params = cast_floats(params, state_type(dtype))
    keywords = keywords_for(cell, dtype, extras=extras, context=context, dropout_mask=dropout_mask)
    result = cell.step(params, state, x.astype(dtype), **keywords)

    source = f"{type(cell).__name__}.step()"
    if type(result) not in (tuple, list) or len(result) != 2:
        raise TypeError(
            f"{source} must be a tuple of 2, the new state and the output, "
            f"but is {_checks.describe(result)}."
        )
    new_state, output = checked_result(f"{source}[0]", result[0], state), result[1]
    if isinstance(cell, AllStates) and output is result[0]:
        return new_state, new_state
    return new_state, _checked_output(f"{source}[1]", output, cell, x.shape[:-1], dtype)


def _checked_output(
    name: str, output: Output, cell: Cell, batch: _checks.Shape, dtype: DTypeLike
) -> Output:
    if jax.tree_util.treedef_is_leaf(jax.tree.structure(output)) and jax.tree.leaves(output):
        return checked_result(name, output, jax.ShapeDtypeStruct((*batch, cell.output_size), dtype))

    def checked(path: Any, leaf: Any) -> jax.Array:
        label = name + jax.tree_util.keystr(path)
        leaf = _checks.jax_array(label, leaf)
        because = f"every array of an output must begin with the batch shape, {batch}"
        _checks.shape(label, leaf, (*batch, *leaf.shape[len(batch) :]), because)
        return leaf

    return jax.tree.map_with_path(checked, output)
