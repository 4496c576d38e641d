"""A scan on the kernels: what is taken out of its loop, and the way of its arrays in and out."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jrnn._transforms import apply_kernel
from jrnn.loops._loop import Loop
from jrnn.recurrence._kernel_loop import KernelLoop
from jrnn.recurrence._rows import RowInputs
from pallas_kernels import recurrence as compiler
from pallas_kernels.recurrence.frontend.trace import evaluate, named, read_step
from pallas_kernels.recurrence.host.rows import from_rows, to_rows
from pallas_kernels.recurrence.ir.graph import dependents
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.program import Port, Program, nodes_of

Arrays = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledScan:
    """A scan's step, divided between XLA and the kernels.

    Attributes:
        step: The step as it was written.
        counters: The integer carries that grow alike at every step, and by how much. They are
            known for all steps at once, so the kernels take them as their last streams.
        kernels: The other carries' loop, with each distinct output that depends on them.
    """

    step: Program
    reverse: bool
    counters: dict[Node, Node]
    kernels: compiler.CompiledLoop

    @classmethod
    def of(cls, loop: Loop) -> "CompiledScan | None":
        """None if no step needs the one before it.

        Raises:
            NotFusableError: If the kernels can't run the step.
        """
        step, _ = read_step(loop.body, loop.constants, loop.carries)
        counters = _find_counters(step)
        pairs = zip(nodes_of(step.carries), nodes_of(step.next_carries), strict=True)
        carried = {old: new for old, new in pairs if old not in counters}
        if not carried:
            return None
        of_carry = dependents(carried, step.nodes)
        results = dict.fromkeys(node for node in nodes_of(step.results) if node in of_carry)
        rest = step.replace(
            carries=named("carry", carried),
            next_carries=named("carry", carried.values()),
            streams=named("stream", [*nodes_of(step.streams), *counters]),
            results=named("output", results),
        )
        return cls(step, loop.reverse, counters, compiler.compile_step(rest))

    @property
    def rows(self) -> int:
        return math.prod(self.kernels.loop.batch_shape)

    def run(self, steps: int, constants: Arrays, carries: Arrays, streams: Arrays) -> Arrays:
        """The last carries, and then the outputs."""
        step, rest = self.step, self.kernels.step
        known = dict(zip(nodes_of(step.constants), constants, strict=True))
        first = dict(zip(nodes_of(step.carries), carries, strict=True))
        given, last = dict(zip(nodes_of(step.streams), streams, strict=True)), {}
        for counter, growth in self.counters.items():
            [each_step] = evaluate([growth], known)
            counts = _counts(first[counter], each_step, steps + 1)
            given[counter], last[counter] = counts[:-1][:: -1 if self.reverse else 1], counts[-1]

        carried, written = nodes_of(rest.carries), nodes_of(rest.results)
        read = [given[node] for node in nodes_of(rest.streams)]
        ends, results = self._run_kernels(steps, constants, [first[x] for x in carried], read)
        last |= zip(carried, ends, strict=True)
        others = [node for node in nodes_of(step.results) if node not in written]
        at_step = functools.partial(_evaluate_step, others, known, list(given))
        arrays = jax.vmap(at_step, axis_size=steps)(list(given.values()))
        outputs = dict(zip(others, arrays, strict=True))
        outputs |= zip(written, results, strict=True)
        return [last[x] for x in nodes_of(step.carries)] + [
            outputs[x] for x in nodes_of(step.results)
        ]

    def _run_kernels(
        self, steps: int, constants: Arrays, carries: Arrays, streams: Arrays
    ) -> tuple[Arrays, Arrays]:
        loop, batch_shape = self.kernels.loop, self.kernels.loop.batch_shape
        shared, by_row, by_step = compiler.compute_ahead(self.kernels, constants, streams, 0)
        parts = zip(compiler.to_parts(carries), loop.carries, strict=True)
        start = [to_rows(x, port, batch_shape) for x, port in parts]
        rows = RowInputs(start, reset_state=[], extras=by_step, context=by_row)
        op = KernelLoop(self.kernels, (self.reverse,), steps)
        [ends], results = apply_kernel(op, [shared], [rows])

        def stacked(array: jax.Array, port: Port) -> jax.Array:
            return jax.vmap(lambda x: from_rows(x, port, batch_shape), in_axes=1)(array)

        ends = [from_rows(x, p, batch_shape) for x, p in zip(ends, loop.carries, strict=True)]
        results, step = map(stacked, results, loop.results), self.kernels.step
        return compiler.from_parts(ends, step.carries), compiler.from_parts(results, step.results)


def _evaluate_step(
    outputs: Sequence[Node], known: dict[Node, jax.Array], streams: Sequence[Node], arrays: Arrays
) -> Arrays:
    return evaluate(outputs, known | dict(zip(streams, arrays, strict=True)))


def _find_counters(step: Program) -> dict[Node, Node]:
    varying = dependents(nodes_of([*step.carries, *step.streams]), step.nodes)
    counters = {}
    for old, new in zip(nodes_of(step.carries), nodes_of(step.next_carries), strict=True):
        others = [operand for operand in new.operands if operand is not old]
        is_sum = new.operation == "add" and jnp.issubdtype(new.dtype, jnp.integer)
        if is_sum and len(others) == 1 and others[0] not in varying:
            counters[old] = others[0]
    return counters


def _counts(first: jax.Array, growth: jax.Array, length: int) -> jax.Array:
    return jax.vmap(lambda taken: first + taken * growth)(jax.lax.iota(first.dtype, length))
