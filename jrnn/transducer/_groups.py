"""A batch as `[G, R]`: a group of R rows for each of the G devices that may share it.

A loop over the batch would visit one device's rows at a time. A loop over R keeps all of them busy.
`shard_map` can't do this job, since it refuses a `join` that closes over a sharded array.
"""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jrnn import _checks


@dataclasses.dataclass(frozen=True)
class Groups:
    """How a batch is grouped, and how Explicit sharding spreads it, if it does."""

    count: int
    batch_shape: _checks.Shape
    mesh: AbstractMesh
    batch_spec: PartitionSpec

    @classmethod
    def of(cls, batch_shape: _checks.Shape, *arrays: Array) -> Self:
        """The groups for arrays whose first axes are `batch_shape`."""
        shardings = [jax.typeof(array).sharding for array in arrays]
        specs = [PartitionSpec(*sharding.spec[: len(batch_shape)]) for sharding in shardings]
        spec = next((spec for spec in specs if any(spec)), PartitionSpec())
        mesh = max((sharding.mesh for sharding in shardings), key=lambda mesh: mesh.size)
        explicit = _size(mesh, _mesh_axes(spec))
        # Auto sharding is settled after tracing, and jit's in_shardings don't even show the mesh.
        auto = jax.device_count() if mesh.empty else _size(mesh, mesh.auto_axes)
        if _checks.is_symbolic(batch_shape):
            return cls(explicit, batch_shape, mesh, spec)
        return cls(math.gcd(math.prod(batch_shape), explicit * auto), batch_shape, mesh, spec)

    @property
    def on_one_device(self) -> int:
        """How many groups a device may have to hold: with no mesh in sight, all of them."""
        return self.count if self.mesh.empty else 1

    def split(self, array: Array) -> Array:
        """From `[*batch_shape, ...]` to `[G, R, ...]`, sharded along G alone."""
        rows = math.prod(self.batch_shape) // self.count
        shape = (self.count, rows, *array.shape[len(self.batch_shape) :])
        return self._reshape(array, shape, PartitionSpec(_mesh_axes(self.batch_spec) or None))

    def merge(self, array: Array) -> Array:
        """The inverse of `split`."""
        return self._reshape(array, self.batch_shape + array.shape[2:], self.batch_spec)

    def _reshape(self, array: Array, shape: _checks.Shape, spec: PartitionSpec) -> Array:
        if not self.mesh.explicit_axes:
            return array.reshape(shape)
        return jnp.reshape(array, shape, out_sharding=NamedSharding(self.mesh, spec))


def _mesh_axes(spec: PartitionSpec) -> tuple[str, ...]:
    return tuple(jax.tree.leaves(tuple(spec)))


def _size(mesh: AbstractMesh, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
