"""Mapping a function of one row over a batch, however the batch is shaped and sharded."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec

Result = TypeVar("Result")


def map_rows(
    function: Callable[..., Result], *arrays: Any, batch_rank: int = 1, own_axes: int = 0
) -> Result:
    """Maps `function` over the first `batch_rank` axes, but for the last `own_axes` of those.

    Each of `arrays` may be a pytree. Under explicit sharding each device maps over its own rows,
    since gathers and loops in a row can't tell by themselves that they need no communication.
    """
    for _ in range(batch_rank - own_axes):
        function = jax.vmap(function)

    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves(arrays)]
    split = [sharding for sharding in shardings if any(sharding.spec)]
    if not split:
        return function(*arrays)
    model = next((each for each in split if any(each.spec[:batch_rank])), split[0])
    rows, mesh = PartitionSpec(*model.spec[:batch_rank]), model.mesh
    on_each_device = jax.shard_map(
        function, mesh=mesh, in_specs=rows, out_specs=rows, axis_names=set(mesh.explicit_axes)
    )
    return on_each_device(*jax.sharding.reshard(arrays, model.update(spec=rows)))
