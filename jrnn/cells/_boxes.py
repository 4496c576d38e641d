"""The boxes in which Flax's `with_partitioning` returns an array with the names of its axes.

Cells hold plain arrays, and the Flax modules put the boxes back. Boxes are told by their
attributes, so that nothing here imports Flax.
"""

import dataclasses
from typing import Any

import jax


def box_api(value: Any) -> str | None:
    """Whose box `value` is, "linen" or "nnx", or None if it is no box."""
    if hasattr(value, "replace_boxed"):  # an AxisMetadata, such as Partitioned
        return "linen"
    return "nnx" if hasattr(value, "raw_value") and dataclasses.is_dataclass(value) else None


def unbox(value: Any) -> Any:
    """The array in a box. Anything else is returned as it is."""
    if box_api(value) == "linen":  # its own unbox would shard what may be just one gate's block
        return jax.tree.leaves(value)[0]
    return value.raw_value if box_api(value) == "nnx" else value


def rebox(box: Any, array: jax.Array | None) -> Any:
    """`array` in a box like `box`, or by itself if that is no box."""
    if box_api(box) == "linen":
        return box.replace_boxed(array)
    return dataclasses.replace(box, raw_value=array) if box_api(box) == "nnx" else array
