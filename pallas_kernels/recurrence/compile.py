"""The compiler's phases, in order. docs/kernels.md follows an LSTM through them.

With `JRNN_DUMP_IR=1` in the environment, the program is printed after each.
"""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Collection
from typing import Any

import jax

from pallas_kernels.recurrence.frontend.differentiate import differentiate
from pallas_kernels.recurrence.frontend.hoist import differentiable_inputs, hoist
from pallas_kernels.recurrence.frontend.lower import lower
from pallas_kernels.recurrence.frontend.products import find_products, matmuls_by_name
from pallas_kernels.recurrence.frontend.trace import inline_custom_calls
from pallas_kernels.recurrence.frontend.unbatch import Batch, find_rows, unbatch
from pallas_kernels.recurrence.ir.operations import NotFusableError, is_float
from pallas_kernels.recurrence.ir.printer import print_program
from pallas_kernels.recurrence.ir.program import Program
from pallas_kernels.recurrence.ir.verifier import verify
from pallas_kernels.recurrence.passes.heads import separate_blocks, split_heads
from pallas_kernels.recurrence.passes.masks import add_masks
from pallas_kernels.recurrence.passes.numerics import choose_numerics
from pallas_kernels.recurrence.passes.residuals import Kernels, split_passes
from pallas_kernels.recurrence.passes.simplify import simplify
from pallas_kernels.recurrence.passes.sink import sink_sums
from pallas_kernels.recurrence.passes.slices import cut_into_slices

# The names of the results that have a cotangent, or None where no gradient is taken.
Cotangents = frozenset[str] | None


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledLoop:
    """A step that the kernels can run.

    Attributes:
        step: The program as it was traced.
        loop: What hoisting left of it, still at the caller's shapes, and with its rows found.
        differentiated: The names of the loop's inputs that get a gradient.
        cotangents: The names of all its results that can have one.
        kernels: From `(cotangents, masked, resets)` to the kernels for such a call.
    """

    step: Program
    loop: Program
    differentiated: Collection[str]
    cotangents: frozenset[str]
    kernels: Callable[[Cotangents, bool, bool], Kernels]


def compile_step(step: Program, batch: Batch | None = None) -> CompiledLoop:
    """Compiles what `trace_step` gave. Without a `batch`, the rows are wherever they are found.

    Raises:
        NotFusableError: If the kernels can't run the step or its derivative.
    """
    if not step.carries or any(0 in port.shape for port in step.carries):
        raise NotFusableError("has no state, or an empty one")
    try:
        return _run_phases(step, batch, hoist_everything=False)
    except NotFusableError:  # maybe over work that was left in the loop only for speed
        return _run_phases(step, batch, hoist_everything=True)


def _run_phases(step: Program, batch: Batch | None, hoist_everything: bool) -> CompiledLoop:
    """The first three run once. The others run for each kind of call, when one is made.

    Two more follow once `vmap` and sharding have fixed the batch (`host/layer.py`): the planner
    chooses a schedule for each kernel, and that emits it.
    """
    _check("trace", step)
    loop = _run(find_products, step)
    loop = _run(hoist, loop, everything=hoist_everything)
    loop = _run(find_rows, loop, batch)

    @functools.cache
    def sliced(cotangents: Cotangents) -> Program:
        program = loop
        if cotangents is not None:
            with jax.sharding.use_abstract_mesh(mesh):
                program = _run(differentiate, program, differentiated, cotangents)
        program = _run(inline_custom_calls, program)
        program = _run(unbatch, program)
        program = _run(sink_sums, program)
        program = _run(lower, program)
        program = _run(separate_blocks, program)
        program = _run(cut_into_slices, program)
        program = _run(split_heads, program)
        return _run(simplify, program)

    @functools.cache
    def kernels(cotangents: Cotangents, masked: bool, resets: bool) -> Kernels:
        passes = _run(split_passes, sliced(cotangents), matmuls, numerics)
        return _run(add_masks, passes, masked=masked, resets=resets)

    mesh, matmuls = jax.sharding.get_abstract_mesh(), matmuls_by_name(loop)
    differentiated = differentiable_inputs(step, loop)
    every_cotangent = frozenset(port.name for port in loop.results if is_float(port))
    value = sliced(None)
    try:
        numerics = choose_numerics([value, sliced(every_cotangent)], list(matmuls.values()))
    except NotFusableError as error:
        raise NotFusableError(f"has a derivative that {error}") from None
    return CompiledLoop(step, loop, differentiated, every_cotangent, kernels)


def _run(phase: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    result = phase(*arguments, **options)
    if isinstance(result, Kernels):
        _check(f"{phase.__name__}, forward", result.forward)
        _check(f"{phase.__name__}, backward", result.backward)
    else:
        _check(phase.__name__, result)
    return result


def _check(phase: str, program: Program) -> None:
    if os.environ.get("JRNN_DUMP_IR") and program.outputs:
        print(f"=== After {phase}\n{print_program(program)}\n", file=sys.stderr)
    verify(program, phase)
