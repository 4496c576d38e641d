"""Inside `shard_map`, the mesh axes that arrays vary over. A loop's carry must keep its own."""

from typing import Any

import jax


def varying_alike(tree: Any) -> Any:
    """Makes every leaf vary over each mesh axis that any leaf varies over."""
    axes = set().union(*map(varying_axes, jax.tree.leaves(tree)))

    def vary(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes.difference(varying_axes(leaf))))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(vary, tree)


def varying_axes(array: jax.Array | jax.ShapeDtypeStruct) -> tuple[str, ...]:
    return tuple(sorted(jax.typeof(array).manual_axis_type.varying))
