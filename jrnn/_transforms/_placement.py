"""Where a call's arrays lie, as far as their types tell: Explicit shardings and varying axes."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jrnn._transforms._calls import Arrays, Call, Mask

MeshAxes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Placement:
    """All of a call's arrays split their leading axes alike, and no other axis."""

    call: Call
    mesh: Any
    leading: tuple[MeshAxes, ...]  # the mesh axes that each leading axis is split over
    varying: frozenset[str] = frozenset()  # inside shard_map

    @classmethod
    def of(cls, call: Call, mesh: Any, operands: Sequence[Any]) -> "Placement":
        """Splits each leading axis as the first operand that splits it evenly does."""
        leading: list[MeshAxes] = [()] * call.leading_axes(False)
        for operand, shared in zip(operands, call.shared_operands, strict=True):
            spec = getattr(operand.sharding, "spec", PartitionSpec())
            for axis, entry in enumerate(spec.partitions[: call.leading_axes(shared)]):
                names = (entry,) if isinstance(entry, str) else tuple(entry or ())
                free = not leading[axis] and set(names).isdisjoint(sum(leading, ()))
                if free and operand.shape[axis] % devices_along(mesh, names) == 0:
                    leading[axis] = names
        return cls(call, mesh, tuple(leading))

    @classmethod
    def of_types(cls, call: Call, types: Sequence[Any]) -> "Placement":
        meshes = [jax.sharding.get_abstract_mesh(), *(each.sharding.mesh for each in types)]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        varying = frozenset().union(*(each.manual_axis_type.varying for each in types))
        return dataclasses.replace(cls.of(call, mesh, types), varying=varying)

    @property
    def row_axes(self) -> MeshAxes:
        """The mesh axes over which the rows of one set of weights are spread."""
        return sum(self.leading[self.call.looped :], ())

    def spec(self, shared: bool) -> PartitionSpec:
        leading = self.leading[: self.call.leading_axes(shared)]
        return PartitionSpec(*(names or None for names in leading))

    def sharding(self, shared: bool) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(shared))

    def type(self, shape: tuple[int, ...], dtype: Any, shared: bool) -> Any:
        varying = jax.sharding.ManualAxisType(varying=self.varying)
        sharding = self.sharding(shared)
        return jax.core.ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=varying)

    def put(self, arrays: Arrays, shared: Mask) -> list[jax.Array]:
        """Gives arrays this placement.

        JAX's own operations do that, so their transposes sum a weight's gradient over the devices.
        """
        return [self._put(*each) for each in zip(arrays, shared, strict=True)]

    def _put(self, array: jax.Array, shared: bool) -> jax.Array:
        found, wanted = jax.typeof(array), self.type(array.shape, array.dtype, shared)
        if self.mesh.explicit_axes and found.sharding != wanted.sharding:
            array = jax.sharding.reshard(array, wanted.sharding)
        if missing := self.varying - found.manual_axis_type.varying:
            names = tuple(name for name in self.mesh.axis_names if name in missing)
            array = jax.lax.pcast(array, names, to="varying")
        return array


def devices_along(mesh: Any, names: Iterable[str]) -> int:
    return math.prod(mesh.shape[name] for name in names)
