"""A scan on the kernels: what is taken out of its loop, and the way of its arrays in and out."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jrnn._transforms import apply_kernel
from jrnn.loops._loop import Loop
from jrnn.recurrence._kernel_loop import KernelLoop
from jrnn.recurrence._rows import RowInputs
from pallas_kernels import recurrence as compiler
from pallas_kernels.recurrence.frontend.trace import (
    evaluate,
    evaluate_at_each_step,
    named,
    read_step,
)
from pallas_kernels.recurrence.host.rows import from_rows, to_rows
from pallas_kernels.recurrence.ir.graph import ancestors, dependents, frontier
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.program import Port, Program, nodes_of
from pallas_kernels.recurrence.passes.tabulate import tabulate

Arrays = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledScan:
    """A scan's step, divided between XLA and the kernels.

    Attributes:
        step: The step as it was written.
        counters: The integer carries that grow alike at every step, and by how much. They are
            known for all steps at once, so the kernels take them as their last streams.
        keys: The loop of the carried keys that need no other carry, if there are any. It runs
            first, and gives the kernels each step's keys, so XLA can draw the noise ahead.
        kernels: The other carries' loop, with the outputs that depend on them, or with what those
            are computed from afterwards.
        undifferentiated: A faster form of that, if there is one, for calls that take no derivative.
    """

    step: Program
    reverse: bool
    counters: dict[Node, Node]
    keys: compiler.CompiledLoop | None
    kernels: compiler.CompiledLoop
    undifferentiated: compiler.CompiledLoop | None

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
        keys = _find_keys(carried)
        if len(keys) == len(carried):  # no other loop needs them, so theirs is the only one
            keys = {}
        others = {old: new for old, new in carried.items() if old not in keys}

        def part(own: dict[Node, Node], given: Iterable[Node], results: Iterable[Node]) -> Program:
            return step.replace(
                carries=named("carry", own),
                next_carries=named("carry", own.values()),
                streams=named("stream", [*nodes_of(step.streams), *counters, *given]),
                results=named("output", results),
            )

        rest, faster = part(others, keys, nodes_of(step.results)), None
        kernels = _compile_first(_ways_to_give_outputs(rest))
        if tabulated := tabulate(kernels.step):
            with contextlib.suppress(compiler.NotFusableError):
                faster = compiler.compile_step(tabulated)
        first = compiler.compile_step(part(keys, (), keys)) if keys else None
        return cls(step, loop.reverse, counters, first, kernels, faster)

    @property
    def rows(self) -> int:
        return math.prod(self.kernels.loop.batch_shape)

    def run(self, steps: int, constants: Arrays, carries: Arrays, streams: Arrays) -> Arrays:
        """The last carries, and then the outputs."""
        step = self.step
        known = dict(zip(nodes_of(step.constants), constants, strict=True))
        first = dict(zip(nodes_of(step.carries), carries, strict=True))
        given, last = dict(zip(nodes_of(step.streams), streams, strict=True)), {}
        for counter, growth in self.counters.items():
            [each_step] = evaluate([growth], known)
            counts = _counts(first[counter], each_step, steps + 1)
            given[counter], last[counter] = counts[:-1][:: -1 if self.reverse else 1], counts[-1]

        for part in filter(None, [self.keys, self.kernels]):
            carried, read = nodes_of(part.step.carries), nodes_of(part.step.streams)
            arrays = [first[node] for node in carried], [given[node] for node in read]
            run = functools.partial(self._run_kernels, part, steps)
            if part is self.kernels and self.undifferentiated:
                faster = functools.partial(self._run_kernels, self.undifferentiated, steps)
                run = _differentiated_as(run, faster)
            ends, results = run(list(constants), *arrays)
            last |= zip(carried, ends, strict=True)
            given |= zip(nodes_of(part.step.results), results, strict=True)
        outputs = evaluate_at_each_step(nodes_of(step.results), known, given, axis=0, steps=steps)
        return [last[node] for node in nodes_of(step.carries)] + outputs

    def _run_kernels(
        self,
        part: compiler.CompiledLoop,
        steps: int,
        constants: Arrays,
        carries: Arrays,
        streams: Arrays,
    ) -> tuple[Arrays, Arrays]:
        loop, batch_shape = part.loop, part.loop.batch_shape
        shared, by_row, by_step = compiler.compute_ahead(part, constants, streams, 0)
        parts = zip(compiler.to_parts(carries), loop.carries, strict=True)
        start = [to_rows(x, port, batch_shape) for x, port in parts]
        rows = RowInputs(start, reset_state=[], extras=by_step, context=by_row)
        op = KernelLoop(part, (self.reverse,), steps)
        [ends], results = apply_kernel(op, [shared], [rows])

        def stacked(array: jax.Array, port: Port) -> jax.Array:
            return jax.vmap(lambda x: from_rows(x, port, batch_shape), in_axes=1)(array)

        ends = [from_rows(x, p, batch_shape) for x, p in zip(ends, loop.carries, strict=True)]
        results, step = map(stacked, results, loop.results), part.step
        return compiler.from_parts(ends, step.carries), compiler.from_parts(results, step.results)


def _ways_to_give_outputs(loop: Program) -> list[Program]:
    """The loop with all the outputs' work on the carry, and then with just what the next needs.

    In the second, XLA does the rest afterwards. So a likelihood that is only reported may use
    `lgamma`, an FFT or anything else.
    """
    carries, outputs = nodes_of(loop.carries), nodes_of(loop.results)
    choices = (
        tuple(frontier(outputs, dependents(carries, work)))
        for work in (loop.nodes, ancestors(nodes_of(loop.next_carries)))
    )
    return [loop.replace(results=named("output", each)) for each in dict.fromkeys(choices)]


def _compile_first(programs: Sequence[Program]) -> compiler.CompiledLoop:
    """The first of them that the kernels can run."""
    for program in programs[:-1]:
        with contextlib.suppress(compiler.NotFusableError):
            return compiler.compile_step(program)
    return compiler.compile_step(programs[-1])


def _differentiated_as(function: Callable[..., Any], faster: Callable[..., Any]) -> Any:
    """`faster`, with the derivatives of an equal function."""
    both = jax.custom_jvp(lambda *arrays: faster(*arrays))
    both.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return both


def _find_counters(step: Program) -> dict[Node, Node]:
    varying = dependents(nodes_of([*step.carries, *step.streams]), step.nodes)
    counters = {}
    for old, new in zip(nodes_of(step.carries), nodes_of(step.next_carries), strict=True):
        others = [operand for operand in new.operands if operand is not old]
        is_sum = new.operation == "add" and jnp.issubdtype(new.dtype, jnp.integer)
        if is_sum and len(others) == 1 and others[0] not in varying:
            counters[old] = others[0]
    return counters


def _find_keys(carried: dict[Node, Node]) -> dict[Node, Node]:
    """The carries that are made from themselves alone, by splitting or by folding something in."""

    def is_a_key(old: Node) -> bool:
        nodes = ancestors([carried[old]])
        is_drawn = any(node.operation in ("random_split", "random_fold_in") for node in nodes)
        has_bits = old.dtype == jnp.uint32 or jnp.issubdtype(old.dtype, jax.dtypes.prng_key)
        return is_drawn and has_bits and carried.keys() & nodes == {old}

    return {old: new for old, new in carried.items() if is_a_key(old)}


def _counts(first: jax.Array, growth: jax.Array, length: int) -> jax.Array:
    return jax.vmap(lambda taken: first + taken * growth)(jax.lax.iota(first.dtype, length))
