"""The optional keywords of a step: which of them a cell is given, and their checks."""

import numbers
from typing import Any

import jax
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn._checks import Shape
from jrnn.cells._cell import Cell
from jrnn.cells._layer import Layer, takes_dtype


def keywords_for(cell: Cell, dtype: DTypeLike | None, **inputs: Any) -> dict[str, Any]:
    """Those of `dtype` and `inputs` that aren't None, and that the cell's step takes."""
    taken = {name: value for name, value in inputs.items() if cell._takes(name)}
    if takes_dtype(cell.step):
        taken["dtype"] = dtype
    return {name: value for name, value in taken.items() if value is not None}


def check_taken(layer: Layer, **inputs: Any) -> None:
    """Refuses an input that no cell of the layer would be given."""
    for name, value in inputs.items():
        if value is not None and not layer._takes(name):
            raise ValueError(
                f"{name} was given, but no cell of {layer!r} takes it. To receive it, a step must "
                f"name it, as in step(self, params, state, x, *, {name}); **kwargs doesn't count."
            )


def checked_input(layer: Layer, name: str, value: Any, leading: Shape, because: str) -> Any:
    """`extras` or `context` as a pytree of JAX arrays, if each shape begins with `leading`."""
    check_taken(layer, **{name: value})

    def checked(path: Any, leaf: Any) -> jax.Array:
        label = name + jax.tree_util.keystr(path)
        leaf = _checks.jax_array(label, leaf)
        expected = (*leading, *leaf.shape[len(leading) :])
        fix = f"Every array of {name} must begin with those axes."
        _checks.shape(label, leaf, expected, f"{because} {leading}", fix)
        return leaf

    return jax.tree.map_with_path(checked, value, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(node: Any) -> bool:
    """Such a list stands for an array. Any other is a part of the pytree."""
    return (
        type(node) is list
        and bool(node)
        and all(isinstance(item, numbers.Number) or _is_list_of_numbers(item) for item in node)
    )
