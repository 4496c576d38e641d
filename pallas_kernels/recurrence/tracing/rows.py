"""Shows that a step treats each row of the batch by itself, and all rows alike.

The kernels are built from a trace of one row, where nothing can show otherwise. So the step is also
traced on two larger batches: an axis whose size differs between the two holds the rows.
"""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from pallas_kernels.recurrence.expression import NotFusableError
from pallas_kernels.recurrence.tracing.jaxprs import (
    CALLS,
    CUSTOM_CALLS,
    equation_function,
    is_float,
)

# The parameters that name the axes along which a primitive reorders, combines or numbers entries.
_ACTS_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"),
    **dict.fromkeys(("split", "unstack", "top_k"), "axis"),
    **dict.fromkeys(("sort", "concatenate"), "dimension"),
    "rev": "dimensions",
}
# The parameters that give a shape, and so may hold the number of rows.
_SHAPES = {"shape", "new_sizes", "limit_indices", "slice_sizes"}
_OPAQUE = {"pure_callback", "ffi_call", "custom_partitioning", "pallas_call", "shard_map"}
_DEPENDS_ON_BATCH = "depends on the batch size"


def check_rows(small: Any, large: Any, rows: tuple[int, int], *, with_rules: bool = True) -> None:
    """Takes a step's jaxprs for two numbers of rows.

    With `with_rules`, each custom derivative is checked too.

    Raises:
        NotFusableError: If a row's results may depend on other rows, or on its place among them.
    """
    for ours, theirs in _pairs(getattr(small, "consts", ()), getattr(large, "consts", ())):
        if ours is not theirs and not _same_in_every_row(ours, theirs, rows):
            raise NotFusableError(_DEPENDS_ON_BATCH)
    small, large = (getattr(each, "jaxpr", each) for each in (small, large))
    _row_axes(small.outvars, large.outvars, rows)
    for ours, theirs in _pairs(small.eqns, large.eqns):
        name = ours.primitive.name
        if ours.primitive is not theirs.primitive:
            raise NotFusableError(_DEPENDS_ON_BATCH)
        for inner, other in _pairs(
            *(list(jaxprs_in_params(each.params)) for each in (ours, theirs))
        ):
            check_rows(inner, other, rows, with_rules=with_rules and name not in CUSTOM_CALLS)
        before = _row_axes(ours.invars, theirs.invars, rows)
        after = _row_axes(ours.outvars, theirs.outvars, rows)
        if with_rules and name in CUSTOM_CALLS:
            rule, other = _derivative(small, ours, before), _derivative(large, theirs, before)
            check_rows(rule, other, rows, with_rules=False)
        if name in CALLS | CUSTOM_CALLS or name in ("while", "cond"):
            continue
        if name in _OPAQUE and any(axis is not None for axis in before):
            raise NotFusableError(f"uses `{name}`, which may mix rows")
        if _mixes_rows(ours, before, after):
            raise NotFusableError(f"mixes rows, or tells them apart, in `{name}`")
        for key in ours.params.keys() - _SHAPES:
            if _is_plain(ours.params[key]) and str(ours.params[key]) != str(theirs.params[key]):
                raise NotFusableError(_DEPENDS_ON_BATCH)


def _derivative(jaxpr: Any, equation: Any, row_axes: list[int | None]) -> Any:
    """A jaxpr of the cotangents of a custom call's operands that have rows."""
    call = equation_function(jaxpr, equation)
    types = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
    moving = [i for i, axis in enumerate(row_axes) if axis is not None and is_float(types[i])]

    def pull_back(*operands: jax.Array) -> Any:
        def of_moving(moved: dict[int, jax.Array]) -> list[jax.Array]:
            return list(filter(is_float, call(*(moved.get(*each) for each in enumerate(operands)))))

        results, pull = jax.vjp(of_moving, {index: operands[index] for index in moving})
        return pull(results)

    return jax.make_jaxpr(pull_back)(*types)


def _pairs(ours: Any, theirs: Any) -> Any:
    if len(ours) != len(theirs):
        raise NotFusableError(_DEPENDS_ON_BATCH)
    return zip(ours, theirs, strict=True)


def _same_in_every_row(ours: Any, theirs: Any, rows: tuple[int, int]) -> bool:
    """Whether two constants are equal, or hold copies of one row."""
    if ours.shape == theirs.shape:
        return _same_values(ours, theirs)
    if (ours.shape[1:], (len(ours), len(theirs))) != (theirs.shape[1:], rows):
        return False
    return all(_same_values(each, np.broadcast_to(ours[0], each.shape)) for each in (ours, theirs))


def _same_values(ours: Any, theirs: Any) -> bool:
    try:
        return np.array_equal(ours, theirs, equal_nan=True)
    except TypeError:  # a PRNG key
        return ours.shape == theirs.shape and bool((ours == theirs).all())


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | np.integer)


def _row_axes(ours: Any, theirs: Any, rows: tuple[int, int]) -> list[int | None]:
    """Each array's axis of rows, which may have a whole number of entries for each, or None."""
    axes: list[int | None] = []
    for small, large in _pairs(ours, theirs):
        if isinstance(small, Literal) and not _same_values(small.val, getattr(large, "val", None)):
            raise NotFusableError(_DEPENDS_ON_BATCH)
        sizes = list(_pairs(small.aval.shape, large.aval.shape))
        found = [axis for axis, (a, b) in enumerate(sizes) if a != b]
        if len(found) > 1 or any(a != b and a * rows[1] != b * rows[0] for a, b in sizes):
            raise NotFusableError("mixes rows")
        axes.append(found[0] if found else None)
    return axes


def _mixes_rows(equation: Any, before: list[int | None], after: list[int | None]) -> bool:
    name, options = equation.primitive.name, equation.params
    if all(axis is None for axis in before):  # only copies of one row may come from no rows
        copies = name == "broadcast_in_dim" or (name == "iota" and options["dimension"] != after[0])
        return not copies and any(axis is not None for axis in after)
    if name in ("scan", "optimization_barrier"):
        return False
    if None in after:
        return True
    if (axis := before[0]) is None:
        return False
    shape = equation.invars[0].aval.shape
    match name:
        case "reshape":
            ahead = equation.outvars[0].aval.shape[: after[0]]
            return options["dimensions"] is not None or np.prod(shape[:axis]) != np.prod(ahead)
        case "pad":
            return any(options["padding_config"][axis])
        case "tile":
            return options["reps"][axis] != 1
        case "gather":
            return axis in options["dimension_numbers"].start_index_map
        case "dot_general":
            return axis in options["dimension_numbers"][0][0]
        case "conv_general_dilated":
            return axis != options["dimension_numbers"].lhs_spec[0]
        case "fft":
            return axis >= len(shape) - len(options["fft_lengths"])
    if name.startswith("scatter"):
        return axis in options["dimension_numbers"].scatter_dims_to_operand_dims
    if name.startswith("reduce_window"):
        return options["window_dimensions"][axis] != 1
    return name in _ACTS_ALONG and axis in np.mod(options[_ACTS_ALONG[name]], len(shape)).ravel()
