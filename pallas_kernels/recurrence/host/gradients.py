"""From what the backward kernel wrote to the gradients of a layer's inputs."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.recurrence.host import large_products
from pallas_kernels.recurrence.host.ahead import Arrays, Named, stored_type
from pallas_kernels.recurrence.host.columns import entries_of
from pallas_kernels.recurrence.host.directions import Direction, Inputs
from pallas_kernels.recurrence.host.matrices import matrix_gradient
from pallas_kernels.recurrence.host.outer_sums import sum_over_steps
from pallas_kernels.recurrence.host.partial_sums import PartialSums, add_up
from pallas_kernels.recurrence.ir.program import Port, fresh_name, is_factor, operand_name
from pallas_kernels.recurrence.passes.residuals import Kernels


@dataclasses.dataclass(frozen=True)
class Gradients:
    """`saved` has the forward kernel's residuals, and `found` the backward kernel's outputs."""

    inputs: Inputs
    kernels: Kernels
    saved: Named
    found: Named

    def of_each_direction(self) -> list[Direction]:
        inputs, kernel = self.inputs, self.kernels.backward
        ports = [*(p for p in kernel.cotangents if not is_factor(p.primal)), *kernel.behind]
        summed = [port for port in ports if port.matrix or port in kernel.totals]
        totals = dict(zip(summed, add_up(list(map(self._partial_sums, summed))), strict=True))
        gradients: list[Named] = [{} for _ in inputs.directions]
        for port in ports:
            finish = self._of_product if port.matrix else self._of_input
            for name, parts in finish(port, totals.get(port)).items():
                for own, part in zip(gradients, parts, strict=False):
                    own[name] = own[name] + part if name in own else part
        names = inputs.carry_names
        fresh = [fresh_name(name) for name in names if inputs.directions[0].fresh]
        return [Direction(d, [*map(d.get, names)], [*map(d.get, fresh)]) for d in gradients]

    def _partial_sums(self, port: Port) -> PartialSums:
        """The gradient of a matrix or a constant, as parts that are yet to be added up."""
        inputs, kernel = self.inputs, self.kernels.backward
        name, parts, is_final = port.matrix or port.primal, self.found[port.name], not port.sums
        assert name
        columns = entries_of(port.maps, port.widths, kernel).ravel()
        real = np.array([True]), np.tile(columns, len(inputs.directions)) >= 0
        if port.matrix and inputs.is_projection(name):
            matmul, operand, _ = inputs.projection(port, kernel)
            if inputs.mask is not None:
                operand = jnp.where(inputs.mask[..., None], operand, 0)
            parts = large_products.projection_gradient(matmul, operand, parts)
            real = np.arange(parts.shape[1]) < operand.shape[-1], real[1]
        elif port.matrix:
            operand, heads = self.saved[operand_name(name)], len(inputs.directions) * kernel.heads
            parts = large_products.weight_gradient(inputs.matmuls[name], operand, parts, heads)
            is_final = inputs.blocks(name) == math.prod(inputs.of(name)[0].shape[:-2])
            rows, columns = self._matrix_entries(port)
            real = np.tile(rows, heads) >= 0, columns >= 0
        # If the gradient will be rounded to 16 bits anyway, doing that now saves XLA a launch.
        stored = stored_type(inputs.compiled, name) if is_final else None
        dtype = stored if stored in (jnp.float16, jnp.bfloat16) else parts.dtype
        return PartialSums(parts.reshape(len(parts), *map(len, real)), dtype, *real)

    def _matrix_entries(self, port: Port) -> list[np.ndarray]:
        """Which rows and columns of a recurrent matrix the first head's sums are of."""
        assert port.matrix
        [left] = [each for each in self.kernels.residuals if each.name == operand_name(port.matrix)]
        return [entries_of(x.maps, x.widths, self.kernels.backward)[0] for x in (left, port)]

    def _of_product(self, port: Port, total: Any) -> dict[str, Arrays]:
        """Each direction's gradient of a matrix, and that of a projection's operand."""
        inputs, kernel, name = self.inputs, self.kernels.backward, port.matrix
        assert name
        like = inputs.of(name)[0]
        total = total.astype(like.dtype)
        if inputs.is_projection(name):
            matmul, operand, weights = inputs.projection(port, kernel)
            d_result = self.found[port.name]
            d_operand = large_products.operand_gradient(matmul, operand, weights, d_result)
            return {
                name: inputs.split(total, port, kernel, like.shape[-1:]),
                operand_name(name): [d_operand.reshape(inputs.operand(name).shape)],
            }
        rows, columns = (entries[entries >= 0] for entries in self._matrix_entries(port))
        total = total.reshape(-1, len(rows), len(columns))
        parts, blocks = jnp.split(total, len(inputs.directions)), inputs.blocks(name)
        return {name: [matrix_gradient(x, rows, columns, blocks, like.shape) for x in parts]}

    def _of_input(self, port: Port, total: jax.Array | None) -> dict[str, Arrays]:
        """Each direction's gradient of any other input. Only a constant's has a `total`."""
        kernel, name = self.kernels.backward, port.primal
        assert name
        if port in kernel.behind:
            parts = self._sum_behind(port)
        else:
            array = self.found[port.name] if total is None else total[0].astype(port.dtype)
            parts = self.inputs.split(array, port, kernel, port.shape)
        leading = parts[0].shape[: parts[0].ndim - len(port.shape)]
        for shape, axes in port.sums:
            parts = [x.reshape(*leading, *shape) for x in parts]
            parts = [x.sum(tuple(len(leading) + axis for axis in axes)) for x in parts]
        return {name: [part.reshape(self.inputs.of(name)[0].shape) for part in parts]}

    def _sum_behind(self, port: Port) -> Arrays:
        """Each direction's gradient of a large constant, from the factors that the kernel wrote."""
        kernel, loop, sums = self.kernels.backward, self.inputs.compiled.loop, []
        factors = {
            each.primal: self.inputs.split(self.found[each.name], each, kernel, each.shape)
            for each in kernel.cotangents
            if is_factor(each.primal)
        }
        for index, direction in enumerate(self.inputs.directions):
            arrays: Any = {name: parts[index] for name, parts in factors.items()}
            for ports, rows in (loop.constants, 1), (loop.row_constants, self.inputs.batch):
                arrays |= {x.name: direction.inputs[x.name].reshape(rows, 1, -1) for x in ports}
            by_row = sum_over_steps(port.node, arrays, self.inputs.mask).reshape(-1, *port.shape)
            is_shared = any(each.name == port.primal for each in loop.constants)
            sums.append(by_row.sum(axis=0) if is_shared else by_row)
        return sums
