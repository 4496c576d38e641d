"""A whole layer: the kernels, and XLA's work on either side of them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.recurrence.codegen.arithmetic import total
from pallas_kernels.recurrence.codegen.step_range import FEWEST_TO_SKIP, SPANS, row_spans
from pallas_kernels.recurrence.expression import FLOAT, INTEGER
from pallas_kernels.recurrence.hoisting import Arrays, Sources, hoist, with_stand_ins
from pallas_kernels.recurrence.host import large_products
from pallas_kernels.recurrence.host.columns import from_columns, places_of, side_by_side, to_columns
from pallas_kernels.recurrence.host.weight_sets import over_weight_sets
from pallas_kernels.recurrence.passes import (
    FLAGS,
    REAL,
    RESET,
    Passes,
    fresh_name,
    gradient_name,
    operand_name,
)
from pallas_kernels.recurrence.planner import choose_schedule
from pallas_kernels.recurrence.planning.problem import Problem
from pallas_kernels.recurrence.program import Program
from pallas_kernels.recurrence.schedules.base import Call
from pallas_kernels.recurrence.tracing.entries import Matmul
from pallas_kernels.recurrence.tracing.graph import Cut
from pallas_kernels.recurrence.tracing.jaxprs import Varies
from pallas_kernels.recurrence.tracing.step import Step
from pallas_kernels.target import Feature, current_target

Named = dict[str, jax.Array]


def size_reason(batch: int, steps: int) -> str | None:
    """Why the kernels can't count this many steps in 32 bits, or None if they can."""
    if batch * steps >= 2**30:
        return f"the kernel takes B · T below 2³⁰, not {batch} · {steps}"
    return None


def target_reason(step: Step) -> str | None:
    """Why the current GPU can't run a step, or None if it can."""
    types = {var.aval.dtype for var in [*step.jaxpr.inputs, *step.jaxpr.producers]}
    if np.dtype(jnp.bfloat16) in types and not current_target().has(Feature.BFLOAT16):
        return "this GPU takes float32 and float16, not bfloat16"
    return None


class Direction(NamedTuple):
    """One direction's arrays, or their cotangents. All but `weights` have the batch first.

    Attributes:
        weights, rows, state: As the step takes them.
        resets: `[B, T]` or None: True replaces the state just before that step is taken.
        reset_state: What replaces it, if there are resets.
    """

    weights: Sequence[Any]
    rows: Sequence[Any]
    state: Sequence[Any]
    resets: Any = None
    reset_state: Any = None


@functools.lru_cache(maxsize=256)
def _passes(step: Step, masked: bool, resets: bool) -> Passes:
    return Passes(step, masked, resets)


@dataclasses.dataclass(frozen=True)
class Layer:
    """One or two directions of a step, over the same inputs.

    Attributes:
        reverse: For each direction, whether time runs backward.
        steps: The step's inputs, each `[B, T, ...]`.
        mask: `[B, T]` or None, False at the steps that pass the state on and give zeros.
    """

    step: Step
    reverse: tuple[bool, ...]
    directions: Sequence[Direction]
    steps: Arrays
    mask: jax.Array | None

    def forward(self, *, save: bool) -> tuple[list[Arrays], Arrays, Named]:
        """Each direction's last state, the outputs, and with `save` what `backward` needs.

        An output is `[B, T, ...]`, with the directions joined on its last axis.
        """
        passes, graph, arrays = self._passes, self.step.value, hoist(self._passes, self._sources)
        for cut in graph.inputs:
            if isinstance(cut.subject, Matmul):
                operands = arrays.pop(operand_name(cut.name)), arrays[cut.name]
                dtype = passes.storage_type(cut)
                arrays[cut.name] = large_products.project(cut.subject, *operands, dtype)
        for index, cut in enumerate(graph.state):
            arrays[cut.name] = self._join(cut, [each.state[index] for each in self.directions])
            if passes.resets:
                parts = [each.reset_state[index] for each in self.directions]
                arrays[fresh_name(cut.name)] = self._join(cut, parts)

        arrays |= self._launch(passes.forward if save else passes.value, arrays)
        states = self._states(arrays, [cut.name for cut in graph.state])
        outputs = [
            from_columns(arrays[cut.name], *self._output_layout(cut)).astype(self._type(cut).dtype)
            for cut in graph.outputs
        ]
        return states, outputs, {name: arrays[name] for name in passes.saved if save}

    def backward(
        self, saved: Named, d_states: Sequence[Arrays], d_outputs: Arrays
    ) -> tuple[list[Direction], Arrays]:
        """The cotangents of each direction's arrays, and of `steps`. Those of integers are None."""
        passes, graph = self._passes, self.step.value
        arrays = hoist(passes, self._sources)
        given = arrays | saved
        for cut, d_output in zip(graph.outputs, d_outputs, strict=True):
            if d_output is not None:
                places, _ = self._output_layout(cut)
                given[gradient_name(cut.name)] = to_columns(d_output, places, axes=2)
        for cut, parts in zip(graph.state, zip(*d_states, strict=True), strict=True):
            if parts[0] is not None:
                given[gradient_name(cut.name)] = self._join(cut, parts)

        found = self._launch(passes.backward, given) if passes.backward.outputs else {}
        d_arrays = self._hoisted_gradients(arrays, saved, found)

        def moving_arrays(sources: Sources) -> Named:
            if self.mask is not None:
                sources = with_stand_ins(self.step, sources, self.mask)
            return {
                name: array for name, array in hoist(passes, sources).items() if name in d_arrays
            }

        [d] = jax.vjp(moving_arrays, self._sources)[1](d_arrays)
        d = jax.tree.map(lambda each: None if each.dtype == jax.dtypes.float0 else each, d)
        d_initial, d_fresh = (
            self._states(found, [gradient_name(name(cut.name)) for cut in graph.state])
            for name in (str, fresh_name)
        )
        per_direction = zip(d.weights, d.rows, d_initial, d_fresh, strict=True)
        return [Direction(*each[:3], None, each[3]) for each in per_direction], d.steps

    def _hoisted_gradients(self, arrays: Named, saved: Named, found: Named) -> Named:
        """The cotangents of what `hoist` gives, from what the backward kernel `found`."""
        passes, gradients = self._passes, {}
        for cut in passes.moving_inputs:
            cotangent, matmul = found[passes.holder_of_gradient(cut)], cut.subject
            if isinstance(matmul, Matmul):
                operand, weights = arrays[operand_name(cut.name)], arrays[cut.name]
                d_operand = large_products.operand_gradient(matmul, operand, weights, cotangent)
                gradients[operand_name(cut.name)] = d_operand
                real = operand if self.mask is None else jnp.where(self.mask[..., None], operand, 0)
                cotangent = large_products.projection_gradient(matmul, real, cotangent)
            elif passes.varies(cut) < Varies.BY_ROW:
                cotangent = cotangent.sum(axis=0)
            gradients[cut.name] = cotangent.astype(arrays[cut.name].dtype)
        for cut in passes.moving_results:
            operands = saved[operand_name(cut.name)], found[passes.holder_of_gradient(cut)]
            gradients[cut.name] = large_products.weight_gradient(
                cut.subject, *operands, self._sides
            )
        return gradients

    def _launch(self, program: Program, arrays: Named) -> Named:
        """Runs a pass on those of `arrays` that it reads."""
        (batch, steps), heads, target = self.steps[0].shape[:2], self._sides, current_target()
        descending = [reverse != program.backward for reverse in self.reverse]
        names = {slot.port.name for slot in program.inputs.values()}
        names |= {port.name for port in program.carries} | set(program.in_place.values())
        if FLAGS.name in names:
            arrays = arrays | {FLAGS.name: self._flags()}
        if self.mask is not None and steps >= FEWEST_TO_SKIP:
            resets = [each.resets for each in self.directions if each.resets is not None]
            arrays = arrays | {SPANS: row_spans(total([self.mask, *resets], jnp.logical_or))}
            names.add(SPANS)
        products = [node.parameter for stage in program.stages for node in stage.products]
        weights = {each.weights: arrays[each.weights].astype(each.dtype) for each in products}

        def launch(read: Named, weights: Named, _: jax.Array) -> Any:
            sets = len(_)
            if reason := size_reason(sets * batch, steps):  # vmap can enlarge a checked batch
                raise ValueError(reason)
            schedule = choose_schedule(Problem.of(program, sets, batch, heads, target))
            return schedule.launch(Call(program, read, weights, steps, descending))

        read = {name: array for name, array in arrays.items() if name in names}
        return over_weight_sets(launch, read, weights, jnp.zeros(()))

    def _flags(self) -> jax.Array:
        def flags(direction: Direction) -> jax.Array:
            bits = [(self.mask, REAL), (direction.resets, RESET)]
            return total([bit * given.astype(INTEGER) for given, bit in bits if given is not None])

        joined = jnp.stack(list(map(flags, self.directions)), axis=-1)
        return jnp.repeat(joined, 2 * self.step.heads, axis=-1)

    @property
    def _passes(self) -> Passes:
        return _passes(self.step, self.mask is not None, self.directions[0].resets is not None)

    @property
    def _sources(self) -> Sources:
        weights, rows, *_ = zip(*self.directions, strict=True)
        return Sources(weights, rows, self.steps)

    @property
    def _sides(self) -> int:
        return len(self.reverse) * self.step.heads

    # States and outputs, between their own shapes and the kernels' columns

    def _type(self, cut: Cut) -> Any:
        """That of a part of the state or of an output, for one row."""
        graph = self.step.value
        names = [each.name for each in graph.new_state + graph.outputs]
        return self.step.jaxpr.outputs[names.index(cut.name)].aval

    def _output_layout(self, cut: Cut) -> tuple[np.ndarray, tuple[int, ...]]:
        places = places_of(cut, self._passes.alignment)
        return side_by_side(places, self._type(cut).shape[1:], len(self.reverse))

    def _join(self, cut: Cut, parts: Sequence[jax.Array]) -> jax.Array:
        places = places_of(cut, self._passes.alignment)
        dtype = FLOAT if cut.nodes[0].dtype == FLOAT else INTEGER
        return jnp.concatenate([to_columns(part.astype(dtype), places, 1) for part in parts], -1)

    def _states(self, arrays: Named, names: Sequence[str]) -> list[Any]:
        """Each direction's parts of a state, with None for those that `arrays` lacks."""

        def split(cut: Cut, name: str) -> list[jax.Array | None]:
            if name not in arrays:
                return [None] * len(self.reverse)
            places, aval = places_of(cut, self._passes.alignment), self._type(cut)
            parts = jnp.split(arrays[name], len(self.reverse), axis=-1)
            return [from_columns(part, places, aval.shape[1:]).astype(aval.dtype) for part in parts]

        return list(zip(*map(split, self.step.value.state, names), strict=True))
