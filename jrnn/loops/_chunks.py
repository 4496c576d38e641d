"""Bounds a fused scan's memory, by taking its steps a chunk at a time.

`lax.scan` holds one step's values, and for a gradient some of each step's. The kernels' inputs are
computed for all steps at once, and may be far larger.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jrnn.loops._compiled import Arrays, CompiledScan
from jrnn.loops._loop import Loop
from pallas_kernels.recurrence import copied_ports
from pallas_kernels.recurrence.frontend.hoist import differentiable
from pallas_kernels.recurrence.frontend.rules import is_linear
from pallas_kernels.recurrence.ir.graph import ancestors, dependents
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.operations import word_count
from pallas_kernels.recurrence.ir.program import INPUTS, nodes_of

SPARE_BYTES = 200_000_000  # what a call may take beyond twice what `lax.scan` does


def run_in_bounded_memory(loop: Loop, scan: CompiledScan, operands: Arrays) -> Arrays:
    """The last carries, and then the outputs."""
    needed = bytes_per_step(scan)
    chunk = max(1, SPARE_BYTES // needed)
    whole = functools.partial(_run_whole, loop, scan)
    if chunk >= loop.length:
        return whole(*operands)
    in_chunks = functools.partial(_run_in_chunks, loop, scan, chunk)

    def with_tangent(primals: Arrays, tangents: Sequence[Any]) -> Any:
        moved = [index for index, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        kept = _bytes_kept_by_jax(loop, scan, moved)
        run = whole if loop.length * (needed - 2 * kept) <= SPARE_BYTES else in_chunks

        def function(*arrays: jax.Array) -> Arrays:
            return run(*(dict(enumerate(primals)) | dict(zip(moved, arrays, strict=True))).values())

        return jax.jvp(function, [primals[i] for i in moved], [tangents[i] for i in moved])

    function = jax.custom_jvp(in_chunks)
    function.defjvp(with_tangent, symbolic_zeros=True)
    return function(*operands)


def bytes_per_step(scan: CompiledScan) -> int:
    """About how much each step adds to the temporary memory of a forward pass."""
    loop = scan.kernels.loop
    # The kernels have their own copy of most arrays, in which entries may be repeated or padded.
    kernel = scan.kernels.kernels(None, False, False, 1).forward
    ports = copied_ports(scan.kernels, kernel)
    words = sum(kernel.columns(port.widths) * word_count(port.dtype) for port in ports)
    copies = scan.rows * kernel.heads * words
    copies += sum(port.node.size for port in loop.streams if port.matrix)
    operands = {port.node for port in loop.streams if port.matrix}
    projections = [node for node in loop.nodes if not operands.isdisjoint(node.operands)]
    passed_on = set(nodes_of(scan.kernels.step.results)) - set(nodes_of(scan.step.results))
    return 4 * copies + _bytes([*projections, *passed_on]) + 2 * largest_bytes_ahead(scan) + 1


def largest_bytes_ahead(scan: CompiledScan) -> int:
    """The size of the largest value of a step that XLA computes outside the loop."""
    step, loop = scan.kernels.step, scan.kernels.loop
    nodes = ancestors(loop.ahead[port.name] for port in loop.streams)
    nodes += ancestors(nodes_of(scan.step.results), nodes_of(step.results))
    of_step = dependents(nodes_of([*step.streams, *step.results]), nodes).intersection(nodes)
    return max((_bytes([node]) for node in of_step if node.operands), default=0)


def _bytes_kept_by_jax(loop: Loop, scan: CompiledScan, moved: Sequence[int]) -> int:
    """About what `lax.scan` keeps of each step, for the gradients of some operands."""
    step = scan.step
    carries = nodes_of(step.carries)
    if any(each.primitive.name in ("checkpoint", "remat2") for each in loop.body.eqns):
        return _bytes(carries)
    inputs = nodes_of([*step.constants, *step.carries, *step.streams])
    perturbed = differentiable([*carries, *(inputs[index] for index in moved)], step.nodes)
    varying = dependents([*carries, *nodes_of(step.streams)], step.nodes)
    computed = perturbed & varying - set(nodes_of(step.ports(INPUTS)))
    return _bytes(node for node in computed if not is_linear(node, perturbed))


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(node.size * node.dtype.itemsize for node in nodes)


def _run_whole(loop: Loop, scan: CompiledScan, *operands: jax.Array) -> Arrays:
    return scan.run(loop.length, *loop.split(operands))


def _run_in_chunks(loop: Loop, scan: CompiledScan, chunk: int, *operands: jax.Array) -> Arrays:
    """Each chunk writes into the whole outputs, so that no second copy of them is made."""
    constants, carries, streams = loop.split(operands)
    count = (loop.length - 1) // chunk
    first = loop.length - count * chunk

    def run(steps: int, carries: Arrays, taken: Any) -> tuple[Arrays, Arrays, Any]:
        start = loop.length - steps - taken if loop.reverse else taken
        own = [jax.lax.dynamic_slice_in_dim(x, start, steps) for x in streams]
        found = jax.checkpoint(functools.partial(scan.run, steps))(constants, carries, own)
        return found[: loop.carries], found[loop.carries :], start

    def take_chunk(state: tuple[Arrays, Arrays], taken: jax.Array) -> Any:
        carries, parts, start = run(chunk, state[0], taken)
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return (carries, list(map(write, state[1], parts))), None

    # The first chunk takes the steps that are left over, and gives the others' loop its types.
    begun, parts, start = run(first, carries, 0)
    padding = start, loop.length - first - start
    outputs = [jnp.pad(x, [padding] + [(0, 0)] * (x.ndim - 1)) for x in parts]
    starts = first + chunk * jnp.arange(count, dtype=jnp.int32)
    (ends, outputs), _ = jax.lax.scan(take_chunk, (list(begun), outputs), starts)
    return [*ends, *outputs]
