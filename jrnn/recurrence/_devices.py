"""Lets a loop over time run on a sharded batch.

A loop's carry must keep its type, and a type says how the array is spread over devices.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jrnn._varying import varying_alike


def on_each_device(function: Callable[[Any, Any], Any], shared: Any, rows: Any) -> Any:
    """`function(shared, rows)`, with all arguments placed alike.

    Every array of `rows` and of the result has the batch as its first axis. Where Explicit
    sharding splits it, each device loops over its own rows, so that the gradients of `shared` are
    summed across devices once and not at every step.
    """
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves((rows, shared))]
    split = [sharding for sharding in shardings if any(sharding.spec)]
    if not split:
        return function(*varying_alike((shared, rows)))

    mesh = split[0].mesh
    row_specs = (sharding.spec for sharding in shardings[: len(jax.tree.leaves(rows))])
    batch_axes = next((spec[0] for spec in row_specs if spec and spec[0]), None)
    specs = (PartitionSpec(), PartitionSpec(batch_axes))
    shared, rows = (
        jax.sharding.reshard(tree, NamedSharding(mesh, spec))
        for tree, spec in zip((shared, rows), specs, strict=True)
    )
    return jax.shard_map(
        lambda *arguments: function(*varying_alike(arguments)),
        mesh=mesh,
        in_specs=specs,
        out_specs=specs[1],
        axis_names=frozenset(mesh.explicit_axes),
    )(shared, rows)
