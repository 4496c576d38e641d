"""The step schedule: one launch for each stage of each step, with XLA's matmuls between launches.

When both the batch and the cell are large, passing h among the blocks that hold the weights costs
more than reading the weights anew. And weights that fit on no chip have no other way.
"""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.recurrence.codegen.launches import STEP, Launch, plan_launches, stage_ports
from pallas_kernels.recurrence.codegen.step_range import StepRange
from pallas_kernels.recurrence.codegen.thread_tile import find_position, find_thread_tiles
from pallas_kernels.recurrence.codegen.values import Memory
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.operations import FLOAT
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.kernel import Kernel, Stage
from pallas_kernels.recurrence.planning.problem import Problem, ceil_div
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
        weights = {name: lax.collapse(array, 0, 2) for name, array in call.weights.items()}
        for product in config.problem.products:  # TF32 is fastest along both operands' last axes
            if not product.transposed:
                weights[product.weights] = weights[product.weights].mT

        def run(planned: Launch, given: Arrays, kept: Arrays) -> tuple[Arrays, Arrays]:
            def body(gpu: Machine, inputs: Any, handed: Any, kept: Any) -> None:
                overwritable = {old: kept[new] for new, old in in_place.items()}
                tiles = find_thread_tiles(gpu, config, find_position(config, gpu.block))
                step_range = StepRange(tiles[0], call.descending, call.steps)
                planned.run(gpu, tiles, step_range, Memory(inputs | overwritable, handed | kept))

            handed = self._types(kernel, planned.hands_over, batch)
            handed[STEP] = jax.ShapeDtypeStruct((1,), jnp.int32)
            inputs = {**read, **given}
            handed, kept = launch(body, self.grid, inputs=inputs, outputs=handed, updated=kept)
            return _run_stage(kernel, planned.stage, handed, weights), kept

        first, *others = plan_launches(kernel)

        @jax.jit  # so that the unrolled launches are lowered once
        def take_step(_: jax.Array, state: Any) -> Any:
            for planned in others:
                state = run(planned, *state)
            return state

        return lax.fori_loop(0, call.steps, take_step, run(first, {}, kept), unroll=_UNROLL)[1]


def _run_stage(kernel: Kernel, stage: Stage, handed: Arrays, weights: Arrays) -> Arrays:
    """Replaces a stage's operands by its results."""
    arrays = dict(handed)
    for node, operands, results in stage_ports(kernel, stage):
        x = arrays.pop(operands.name)
        if node.operation == "product":
            arrays[results.name] = jnp.einsum(
                "rbi,roi->rbo",
                x,
                weights[node.parameter.weights],
                precision="highest" if node.parameter.exact else "default",
                preferred_element_type=results.dtype,
            )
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
