"""Inside `shard_map`, the mesh axes that arrays vary over. A loop's carry must keep its own."""

from collections.abc import Iterable
from typing import Any

import jax


def varying_alike(tree: Any) -> Any:
    """Makes every leaf vary over each mesh axis that any leaf varies over."""
    axes = set().union(*map(varying_axes, jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: varying_over(axes, leaf), tree)


def varying_over(axes: Iterable[str], array: jax.Array) -> jax.Array:
    missing = tuple(sorted(set(axes).difference(varying_axes(array))))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def varying_axes(array: jax.Array | jax.ShapeDtypeStruct) -> tuple[str, ...]:
    return tuple(sorted(jax.typeof(array).manual_axis_type.varying))
