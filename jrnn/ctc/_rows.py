"""Mapping a function of one row over a batch, however the batch is shaped and sharded."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.sharding import PartitionSpec

Result = TypeVar("Result")


def map_rows(function: Callable[..., Result], *arrays: Array, batch_rank: int = 1) -> Result:
    """Maps `function` over the first `batch_rank` axes of all the arrays."""
    for _ in range(batch_rank):
        function = jax.vmap(function)
    return function(*_shard_alike(arrays, batch_rank))


def _shard_alike(arrays: tuple[Array, ...], batch_rank: int) -> tuple[Array, ...]:
    """Under explicit sharding, splits every array by rows, like the first that is, and no more."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    split = [sharding for sharding in shardings if any(sharding.spec)]
    if not split:
        return arrays
    model = next((each for each in split if any(each.spec[:batch_rank])), split[0])
    by_rows = model.update(spec=PartitionSpec(*model.spec[:batch_rank]))
    return tuple(jax.sharding.reshard(array, by_rows) for array in arrays)
