"""Lets a loop over time run on a sharded batch.

A loop's carry must keep its type, and a type says how the array is spread over devices.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jrnn._varying import varying_alike


def batch_sharding(shared: Any, rows: Any) -> NamedSharding | None:
    """How Explicit sharding splits the first axis of `rows`, or None if it splits no array."""
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves((rows, shared))]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    row_specs = (sharding.spec for sharding in shardings[: len(jax.tree.leaves(rows))])
    batch_axes = next((spec[0] for spec in row_specs if spec and spec[0]), None)
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(batch_axes))


def on_each_device(function: Callable[[Any, Any], Any], shared: Any, rows: Any) -> Any:
    """`function(shared, rows)`, with all arguments placed alike.

    Every array of `rows` and of the result has the batch as its first axis. Where Explicit
    sharding splits it, each device loops over its own rows, so that the gradients of `shared` are
    summed across devices once and not at every step.
    """
    if (by_row := batch_sharding(shared, rows)) is None:
        return function(*varying_alike((shared, rows)))
    whole = by_row.update(spec=PartitionSpec())
    return jax.shard_map(
        lambda *arguments: function(*varying_alike(arguments)),
        mesh=by_row.mesh,
        in_specs=(whole.spec, by_row.spec),
        out_specs=by_row.spec,
        axis_names=frozenset(by_row.mesh.explicit_axes),
    )(jax.sharding.reshard(shared, whole), jax.sharding.reshard(rows, by_row))
