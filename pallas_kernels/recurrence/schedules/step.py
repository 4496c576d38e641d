"""The step schedule: one launch for each stage of each step, with XLA's matmuls between launches.

When both the batch and the cell are large, passing h among the blocks that hold the weights costs
more than reading the weights anew. And weights that fit on no chip have no other way.
"""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.recurrence.codegen.launches import STEP, Launch, plan_launches, stage_ports
from pallas_kernels.recurrence.codegen.step_range import StepRange
from pallas_kernels.recurrence.codegen.thread_tile import find_position, find_thread_tiles
from pallas_kernels.recurrence.codegen.values import Memory
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.operations import FLOAT, Product
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.kernel import Kernel, Stage
from pallas_kernels.recurrence.planning.problem import Problem, ceil_div, round_up
from pallas_kernels.recurrence.planning.xla_products import Sums, padded, stored
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.base import Arrays, Call, Schedule
from pallas_kernels.simt import WARPGROUP, Grid, Machine, launch

_UNROLL = 8  # enough launches in a row for XLA to replay them as a CUDA graph
_FOLD_OPERATION = 6  # nanoseconds, for a thread that takes all the terms by itself


class StepSchedule(Schedule):
    name = "step"

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[Self]:
        config = Config(problem, blocks=ceil_div(problem.width, 2 * WARPGROUP), rows=4)
        yield from filter(cls.fits, [cls(config)])

    @property
    def grid(self) -> Grid:
        return self._grid(shared_words=0)

    def nanoseconds(self) -> float:
        """Two launches a stage: XLA's matmul, and a kernel that memory's bandwidth bounds."""
        problem, target = self.config.problem, self.config.problem.target
        matrices = problem.weight_sets * problem.heads
        units = matrices * problem.batch * problem.width
        in_16_bits = any(each.dtype != FLOAT for each in problem.products)
        width = "in 16 bits" if in_16_bits else "in float32"
        launches: dict[str, float] = {
            f"launches {width}": len(problem.stages),
            "backward": problem.backward,
        }
        work = {f"word multiplied {width}": 0.0, "weight read": 0.0}
        for product in problem.products:
            words = matrices * sum(product.inner) * sum(product.outer) * product.dtype.itemsize // 2
            slower = target.mma_cycles / costs.FITTED_ON.mma_cycles
            slower = slower if problem.uses_tensor_cores(product) else costs.EXACT_SLOWDOWN
            work[f"word multiplied {width}"] += problem.batch * words * slower
            work["weight read"] += words
        work["word of a unit"] = units * (6 * len(problem.stages) + problem.input_words)
        fewer_sms = costs.FITTED_ON.sms / target.sms
        folded = self.config.rows * sum(fold.terms * fold.operations for fold in problem.folds)
        latency = costs.price(self.name, launches) + _FOLD_OPERATION * folded
        return latency + costs.price(self.name, work) * fewer_sms

    def launch(self, call: Call) -> Arrays:
        kernel, config, in_place = call.kernel, self.config, call.kernel.in_place
        batch, read = config.problem.batch, dict(call.arrays)
        kept = {new: read.pop(old) for new, old in in_place.items()}
        undefined = self._new_results(call) | self._types(kernel, kernel.carries, batch)
        kept |= {name: jnp.empty(each.shape, each.dtype) for name, each in undefined.items()}
        totals = self._types(kernel, kernel.totals, config.summed_rows)
        kept |= {name: jnp.zeros(each.shape, each.dtype) for name, each in totals.items()}
        wanted, weights = list(kept), {}
        matrices = config.problem.weight_sets * config.problem.heads
        for product in config.problem.products:
            own = _arrange(product, lax.collapse(call.weights[product.weights], 0, 2), batch)
            # The steps outside XLA's loop then share its copy. With no loop, XLA may need none.
            weights[product.weights] = stored(own) if call.steps > _UNROLL else own
            # Every step's operand is written into one array, whose padding stays zero.
            shape = matrices, batch, len(own) // matrices * own.shape[-1]
            kept[_operand_name(product)] = jnp.zeros(shape, product.dtype)

        def run(planned: Launch, given: Arrays, kept: Arrays) -> tuple[Arrays, Arrays]:
            operands = {
                port.name: _operand_name(node.parameter)
                for node, port, _ in stage_ports(kernel, planned.stage)
                if node.operation == "product"
            }

            def body(gpu: Machine, inputs: Any, handed: Any, kept: Any) -> None:
                overwritable = {old: kept[new] for new, old in in_place.items()}
                tiles = find_thread_tiles(gpu, config, find_position(config, gpu.block))
                step_range = StepRange(tiles[0], call.descending, call.steps)
                written = handed | kept | {port: kept[name] for port, name in operands.items()}
                planned.run(gpu, tiles, step_range, Memory(inputs | overwritable, written))

            ports = [port for port in planned.hands_over if port.name not in operands]
            handed = self._types(kernel, ports, batch)
            handed[STEP] = jax.ShapeDtypeStruct((1,), jnp.int32)
            inputs = {**read, **given}
            handed, kept = launch(body, self.grid, inputs=inputs, outputs=handed, updated=kept)
            handed |= {port: kept[name] for port, name in operands.items()}
            return _run_stage(kernel, planned.stage, handed, weights), kept

        first, *others = plan_launches(kernel)

        @jax.jit  # so that the unrolled launches are lowered once
        def take_step(_: jax.Array, state: Any) -> Any:
            for planned in others:
                state = run(planned, *state)
            return state

        _, kept = lax.fori_loop(0, call.steps, take_step, run(first, {}, kept), unroll=_UNROLL)
        return {name: kept[name] for name in wanted}


def _operand_name(product: Product) -> str:
    return f"factor beside {product.weights}"


def _arrange(product: Product, weights: jax.Array, batch: int) -> jax.Array:
    """The weights as `[matrices · pieces, outer, terms]`, so that no step has to copy them.

    TF32 is fastest along both factors' last axes. The terms are padded as far as XLA would to cut
    them into pieces. For several matrices they are cut here, or XLA would transpose them too.
    """
    weights = weights if product.transposed else weights.mT
    matrices, outer, inner = weights.shape
    pieces = Sums(matrices, batch, outer).xla_pieces(inner)
    if pieces > 1:
        weights = padded(weights, 2, round_up(inner, pieces * 16 // product.dtype.itemsize))
    cut = weights.reshape(matrices, outer, pieces if matrices > 1 else 1, -1)
    return lax.collapse(cut.swapaxes(1, 2), 0, 2)


def _multiply(product: Product, x: jax.Array, weights: jax.Array, dtype: np.dtype) -> jax.Array:
    """`[matrices, B, inner]` times the arranged weights."""
    pieces = len(weights) // len(x)
    sums = jnp.einsum(
        "rbpi,rpoi->rpbo",
        x.reshape(*x.shape[:2], pieces, -1),
        weights.reshape(len(x), pieces, *weights.shape[1:]),
        precision="highest" if product.exact else "default",
        preferred_element_type=FLOAT if pieces > 1 else dtype,
    )
    return sums.sum(axis=1).astype(dtype)


def _run_stage(kernel: Kernel, stage: Stage, handed: Arrays, weights: Arrays) -> Arrays:
    """Replaces a stage's operands by its results."""
    arrays = dict(handed)
    for node, operands, results in stage_ports(kernel, stage):
        x = arrays.pop(operands.name)
        if node.operation == "product":
            product = node.parameter
            arrays[results.name] = _multiply(product, x, weights[product.weights], results.dtype)
        elif node.operation == "fold":
            arrays[results.name] = x
        elif node.operation == "gather":
            indices, sources = jnp.split(x, [kernel.columns(node.shape)], axis=-1)
            sources = _without_padding(kernel, node.parameter, sources)
            arrays[results.name] = jnp.take_along_axis(sources, indices, -1, mode="clip")
        else:
            reduced = _reduce(node, _without_padding(kernel, operands.widths, x))
            arrays[results.name] = jnp.repeat(reduced[..., None], 2, axis=-1)
    return arrays


def _without_padding(kernel: Kernel, widths: tuple[int, ...], x: jax.Array) -> jax.Array:
    starts = kernel.first_columns(widths)
    return jnp.concatenate([x[..., a : a + n] for a, n in zip(starts, widths, strict=True)], -1)


def _reduce(node: Node, x: jax.Array) -> jax.Array:
    if node.operation == "reduce_deviations":
        return jnp.square(x - x.mean(axis=-1, keepdims=True)).sum(axis=-1)
    if node.operands[0].dtype != node.dtype:  # an argmax, whose low words are all negative
        low, high = jnp.split(x, 2, axis=-1)
        is_largest = high == high.max(axis=-1, keepdims=True)
        return low.max(axis=-1, where=is_largest, initial=jnp.iinfo(low.dtype).min)
    return getattr(x, node.operation.removeprefix("reduce_"))(axis=-1).astype(x.dtype)
