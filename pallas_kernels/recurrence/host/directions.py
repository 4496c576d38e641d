"""A layer's arrays, between each direction's own shapes and the kernels' columns."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.recurrence.compile import CompiledLoop
from pallas_kernels.recurrence.frontend.products import matmuls_by_name
from pallas_kernels.recurrence.host.ahead import Arrays, Named
from pallas_kernels.recurrence.host.columns import (
    entries_of,
    from_columns,
    joined_shape,
    side_by_side,
    take,
    to_columns,
)
from pallas_kernels.recurrence.host.matrices import arrange_matrix
from pallas_kernels.recurrence.host.rows import row_shape
from pallas_kernels.recurrence.ir.gather_indices import GatherIndices
from pallas_kernels.recurrence.ir.operations import INTEGER, Numbers, Product, Table, storage_type
from pallas_kernels.recurrence.ir.program import Port, fresh_name, operand_name
from pallas_kernels.recurrence.passes.masks import FLAGS, REAL, RESET
from pallas_kernels.recurrence.planning.kernel import Kernel


class Direction(NamedTuple):
    """The arrays of one pass over the steps, or their gradients, where zero is None or absent.

    Attributes:
        inputs: What `compute_ahead` gives. Only the first direction needs the operands of
            projections, which are the same for both.
        carries, fresh: `[B, ...]`, what the pass starts from, and what resets return to.
        resets: `[B, T]` or None: True replaces the carries just before that step is taken.
    """

    inputs: Named
    carries: Sequence[Any]
    fresh: Sequence[Any]
    resets: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Inputs:
    """All that a layer is given. Its directions lie side by side in the kernels' arrays.

    `mask` is `[B, T]` or None, and False at the steps that pass the carries on and give zeros.
    """

    compiled: CompiledLoop
    directions: Sequence[Direction]
    mask: jax.Array | None

    def arrange(self, port: Port, kernel: Kernel) -> jax.Array:
        """The array of a port that the kernel reads."""
        if port == FLAGS:
            flags = jnp.stack(list(map(self._flags, self.directions)), axis=-1)
            return jnp.repeat(flags, kernel.columns(port.widths) * kernel.heads, axis=-1)
        if isinstance(known := port.nodes[0].parameter, GatherIndices | Numbers):
            padded = np.pad(known.make(), (0, kernel.columns(port.widths) - port.node.size))
            return jnp.asarray(np.tile(padded, len(self.directions)), port.dtype)
        axes = 0 if port in kernel.constants else 2 if port in kernel.streams else 1
        return self.join(self.of(port.name), port, kernel, axes)

    def arrange_weights(self, product: Product, kernel: Kernel) -> jax.Array:
        """A product's matrix for each head of each direction."""
        assert product.layout
        matrices, blocks = self.of(product.layout.matrix), self.blocks(product.layout.matrix)
        return jnp.concatenate([arrange_matrix(x, blocks, product, kernel) for x in matrices])

    def arrange_table(self, table: Table) -> jax.Array:
        """Each direction's entries side by side."""
        source, leading = table.source, (self.batch,) if table.by_row else ()
        parts = (
            self.of(source) if isinstance(source, str) else [source.make()] * len(self.directions)
        )
        parts = [
            jnp.asarray(x).reshape(*leading, -1).astype(storage_type(table.dtype)) for x in parts
        ]
        return jnp.concatenate(
            [take(x, table.entries.make()) if table.entries else x for x in parts], -1
        )

    def _flags(self, direction: Direction) -> jax.Array:
        bits = [(self.mask, REAL), (direction.resets, RESET)]
        flags = [bit * given.astype(INTEGER) for given, bit in bits if given is not None]
        return functools.reduce(jnp.add, flags)

    def of(self, name: str) -> list[jax.Array]:
        """Each direction's array for a port."""
        names = [*self.carry_names, *map(fresh_name, self.carry_names)]
        if name in names:
            return [[*each.carries, *each.fresh][names.index(name)] for each in self.directions]
        return [each.inputs[name] for each in self.directions]

    @property
    def carry_names(self) -> list[str]:
        return [port.name for port in self.compiled.loop.carries]

    @property
    def batch(self) -> int:
        return len(self.directions[0].carries[0])

    def is_projection(self, matrix: str) -> bool:
        """Whether its operand needs no carry, so that XLA takes the product ahead of the loop."""
        return operand_name(matrix) in self.directions[0].inputs

    def operand(self, matrix: str) -> jax.Array:
        return self.directions[0].inputs[operand_name(matrix)]

    def shape(self, like: Port) -> tuple[int, ...]:
        return row_shape(like, self.compiled.loop.batch_shape)

    def join(self, parts: Arrays, port: Port, kernel: Kernel, axes: int) -> jax.Array:
        entries = entries_of(port.maps, port.widths, kernel)
        return jnp.concatenate([to_columns(x.astype(port.dtype), entries, axes) for x in parts], -1)

    def split(
        self, array: jax.Array, port: Port, kernel: Kernel, shape: Sequence[int]
    ) -> list[jax.Array]:
        """`join` undone. The array may have lost its padding."""
        entries, parts = entries_of(port.maps, port.widths, kernel), len(self.directions)
        entries = entries[entries >= 0] if array.shape[-1] < parts * entries.size else entries
        return [from_columns(part, entries, shape) for part in jnp.split(array, parts, axis=-1)]

    def joined_layout(self, port: Port, like: Port, kernel: Kernel) -> tuple[np.ndarray, Any]:
        entries = entries_of(port.maps, port.widths, kernel)
        shape, count = self.shape(like), len(self.directions)
        return side_by_side(entries, shape, count), joined_shape(shape, count)

    def blocks(self, matrix: str) -> int:
        """How many blocks one row's matmul has."""
        loop = self.compiled.loop
        [port] = [port for port in loop.matrices if port.name == matrix]
        [node] = [node for node in loop.nodes if port.node in node.operands]
        return node.size // port.shape[-1] // math.prod(loop.batch_shape)

    @functools.cached_property
    def matmuls(self) -> Any:
        return matmuls_by_name(self.compiled.loop)

    def projection(self, port: Port, kernel: Kernel) -> tuple[Any, jax.Array, jax.Array]:
        """Its matmul, its operand `[B, T, inner]`, and the weights for the port's columns."""
        assert port.matrix
        operand = self.operand(port.matrix)
        entries = entries_of(port.maps, port.widths, kernel).ravel()
        weights = jnp.concatenate([take(each, entries) for each in self.of(port.matrix)], -1)
        return self.matmuls[port.matrix], operand.reshape(*operand.shape[:2], -1), weights
