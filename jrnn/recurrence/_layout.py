"""The way between the caller's axes and the one flat `[B, T, ...]` form that the engines take."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jrnn import _checks
from jrnn._checks import Shape


@dataclasses.dataclass(frozen=True)
class Layout:
    """The axes of `xs`."""

    batch: Shape
    steps: int
    time_major: bool
    batch_spec: tuple[Any, ...]  # the Explicit mesh axes that each batch axis is split over

    @classmethod
    def of(cls, xs: jax.Array, time_major: bool) -> "Layout":
        axes = "[T, ..., D]" if time_major else "[..., T, D]"
        _checks.min_rank("xs", xs, 2, axes, "For one feature a step, pass xs[..., None].")
        batch, time = (slice(1, -1), 0) if time_major else (slice(0, -2), -2)
        return cls(xs.shape[batch], xs.shape[time], time_major, _spec(xs)[batch])

    @property
    def rows(self) -> int:
        return math.prod(self.batch)

    def flatten(self, array: jax.Array) -> jax.Array:
        if len(self.batch) == 1:
            return array
        mesh_axes = tuple(jax.tree.leaves(_spec(array)[: len(self.batch)]))
        return _reshape(array, (self.rows, *array.shape[len(self.batch) :]), (mesh_axes or None,))

    def unflatten(self, array: jax.Array) -> jax.Array:
        if len(self.batch) == 1:
            return array
        return _reshape(array, (*self.batch, *array.shape[1:]), self.batch_spec)

    def flatten_steps(self, array: jax.Array) -> jax.Array:
        return self.flatten(jnp.moveaxis(array, 0, len(self.batch)) if self.time_major else array)

    def unflatten_steps(self, array: jax.Array) -> jax.Array:
        array = self.unflatten(array)
        return jnp.moveaxis(array, len(self.batch), 0) if self.time_major else array

    @property
    def step_axes(self) -> Shape:
        """B and T in the caller's order."""
        return (self.steps, *self.batch) if self.time_major else (*self.batch, self.steps)

    def checked_steps(self, name: str, value: Any, meaning: str) -> jax.Array | None:
        """An optional argument with one boolean a step, as `[B, T]`."""
        if value is None:
            return None
        value, expected = _checks.array(name, value), self.step_axes
        fix = f"Pass {name}.T." if value.shape == expected[::-1] else ""
        _checks.shape(name, value, expected, f"xs has steps of shape {expected}", fix)
        return self.flatten_steps(_checks.booleans(name, value, meaning))


def _spec(array: jax.Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(array).sharding.spec)


def _reshape(array: jax.Array, shape: Shape, leading_spec: tuple[Any, ...]) -> jax.Array:
    """A reshape of an Explicitly sharded array has to say how its result is split."""
    if not any(_spec(array)):
        return array.reshape(shape)
    sharding = NamedSharding(jax.typeof(array).sharding.mesh, PartitionSpec(*leading_spec))
    return jax.lax.reshape(array, shape, out_sharding=sharding)
