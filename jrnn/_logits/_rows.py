"""Mapping a function of one row over a batch, however the batch is shaped and sharded."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec

Result = TypeVar("Result")


def map_rows(
    function: Callable[..., Result],
    *arrays: Any,
    batch_rank: int = 1,
    own_axes: int = 0,
    shared: Sequence[Any] = (),
) -> Result:
    """Maps `function(*shared, *arrays)` over the first `batch_rank` axes of `arrays`, but for the
    last `own_axes` of those. Every argument may be a pytree.

    Under explicit sharding each device maps over its own rows, since gathers and loops in a row
    can't tell by themselves that they need no communication.
    """

    def mapped(shared: Sequence[Any], arrays: Sequence[Any]) -> Result:
        on_rows: Callable[..., Result] = functools.partial(function, *shared)
        for _ in range(batch_rank - own_axes):
            on_rows = jax.vmap(on_rows)
        return on_rows(*arrays)

    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves(arrays)]
    split = [sharding for sharding in shardings if any(sharding.spec)]
    placed = next((sharding for sharding in shardings if sharding.mesh.explicit_axes), None)
    if not split and placed:
        # An enclosing vmap may hide a split axis, along which JAX won't index an unmapped array.
        with jax.sharding.use_abstract_mesh(placed.mesh):
            return jax.sharding.auto_axes(mapped, out_sharding=PartitionSpec())(shared, arrays)
    if not split:
        return mapped(shared, arrays)
    model = next((each for each in split if any(each.spec[:batch_rank])), split[0])
    whole, rows, mesh = PartitionSpec(), PartitionSpec(*model.spec[:batch_rank]), model.mesh
    on_each_device = jax.shard_map(
        mapped,
        mesh=mesh,
        in_specs=(whole, rows),
        out_specs=rows,
        axis_names=set(mesh.explicit_axes),
    )
    return on_each_device(
        jax.sharding.reshard(shared, model.update(spec=whole)),
        jax.sharding.reshard(arrays, model.update(spec=rows)),
    )
