"""Mapping a function of one row over a batch, however the batch is sharded."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.sharding import PartitionSpec

Result = TypeVar("Result")


def map_rows(function: Callable[..., Result], *arrays: Array) -> Result:
    """`jax.vmap(function)(*arrays)`, for arrays that may be sharded in different ways."""
    return jax.vmap(function)(*shard_alike(*arrays, batch_rank=1))


def shard_alike(*arrays: Array, batch_rank: int) -> tuple[Array, ...]:
    """Under explicit sharding, split every array by rows, like the first that is, and no more."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    split = [sharding for sharding in shardings if any(sharding.spec)]
    if not split:
        return arrays
    model = next((each for each in split if any(each.spec[:batch_rank])), split[0])
    by_rows = model.update(spec=PartitionSpec(*model.spec[:batch_rank]))
    return tuple(jax.sharding.reshard(array, by_rows) for array in arrays)
