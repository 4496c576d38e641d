"""Chooses where one scan runs, and gives the equation that takes its place."""

import functools
import math
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import primitives

from jrnn._dispatch import (
    NoFallback,
    decide,
    default_implementation,
    explaining,
    find_obstacle,
    may_choose_by_speed,
    symbolic_reason,
)
from jrnn._varying import varying_axes, varying_over
from jrnn.cells._key import cache_like_jit
from jrnn.loops._chunks import largest_bytes_ahead, run_in_bounded_memory
from jrnn.loops._compiled import Arrays, CompiledScan
from jrnn.loops._loop import Loop, StepName, equations_in, is_jrnns_own
from jrnn.recurrence._kernel_loop import failure_reason
from pallas_kernels import recurrence as compiler

# A call of the kernels takes about as many launches as a few steps of a scan.
FEWEST_STEPS = 8
# A step with an array this large is bound by memory or arithmetic, and not by its launches.
LARGE_BYTES = 32_000_000
_LONGEST_INNER_LOOP = 32  # that `fuse` writes out
_INSIDE_GRAD = "it is a backward pass; call jrnn.fuse inside jax.grad"


class _Fused(NamedTuple):
    """A compiled scan, and the equation of a `jit` that runs it."""

    scan: CompiledScan
    equation: Any


def replacement(equation: Any, implementation: str | None) -> Any:
    """An equation with a scan's own variables: the same one, or a call of the kernels."""
    loop = Loop.of(equation)

    def schedules() -> str:
        scan = _fused(equation).scan
        return compiler.describe_schedules(scan.kernels, scan.rows, loop.length)

    decision = decide(
        "scan",
        layer=StepName.of(equation),
        shape=loop.shape,
        requested=implementation,
        reason=functools.partial(_reason, equation, implementation),
        schedules=schedules,
    )
    if decision.implementation == "scan":
        return equation
    if explaining():  # it stays a scan, but a loop around it must take it for one of jrnn's
        return equation.replace(source_info=source_info_util.current())
    own = {name: getattr(equation, name) for name in ("invars", "outvars", "ctx", "source_info")}
    return _fused(equation).equation.replace(**own)


def takes_in_its_inner_loops(equation: Any, implementation: str | None) -> bool:
    """Whether a scan has only short ones, such as a solver's, and can be fused with them."""
    loop = Loop.of(equation)
    lengths = [x.params["length"] for x in equations_in(loop.body) if x.primitive.name == "scan"]
    if not lengths or symbolic_reason((loop.length, *lengths)):
        return False
    is_wanted = (implementation or default_implementation()) != "scan"
    are_short = max(lengths) <= min(_LONGEST_INNER_LOOP, loop.length)
    return is_wanted and are_short and not find_obstacle(lambda: _reason(equation, implementation))


def _fused(equation: Any) -> Any:
    types = [[atom.aval for atom in atoms] for atoms in (equation.invars, equation.outvars)]
    with equation.ctx.manager:
        return _compile(Loop.of(equation), *map(tuple, types))


def _reason(equation: Any, implementation: str | None) -> str | None:
    """Why a scan stays one, or None."""
    loop, by_speed = Loop.of(equation), may_choose_by_speed(implementation)
    if obstacle := _reason_before_compiling(loop, by_speed):
        return obstacle
    if isinstance(found := _fused(equation), _Fused):
        obstacle = _reason_after_compiling(loop, found.scan, by_speed)
    elif isinstance(obstacle := found, NoFallback):
        return obstacle
    is_backward = "transpose(" in str(equation.source_info.name_stack)
    return _INSIDE_GRAD if obstacle and is_backward else obstacle


def _reason_before_compiling(loop: Loop, by_speed: bool) -> str | None:
    if any(map(_runs_in_jrnn, equations_in(loop.body))):
        return NoFallback("its step holds another loop, which jrnn runs")
    shapes = [getattr(aval, "shape", ()) for aval in [*loop.body.in_avals, *loop.body.out_avals]]
    if reason := symbolic_reason((loop.length,), *shapes):
        return reason
    if not loop.length or not any(map(math.prod, loop.split(shapes)[1])):
        return NoFallback("it has no steps, or carries nothing")
    if by_speed and loop.length < FEWEST_STEPS:
        return NoFallback(f"scan is faster for fewer than {FEWEST_STEPS} steps")
    return None


def _runs_in_jrnn(equation: Any) -> bool:
    name = equation.primitive.name
    return name.startswith("jrnn_kernel") or (name == "scan" and is_jrnns_own(equation))


def _reason_after_compiling(loop: Loop, scan: CompiledScan, by_speed: bool) -> str | None:
    if reason := compiler.size_reason(scan.rows, loop.length):
        return reason
    if reason := compiler.target_reason(scan.kernels):
        return reason
    if not by_speed:
        return None
    is_large = largest_bytes_ahead(scan) > LARGE_BYTES
    if is_large or not compiler.beats_scan(scan.kernels, scan.rows, loop.length):
        return NoFallback("scan is as fast for a step of this size")
    return None


@cache_like_jit(0, 1, 2)
def _compile(loop: Loop, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> _Fused | str:
    """The scan on the kernels, or why it can't run there."""
    try:
        if (scan := CompiledScan.of(loop)) is None:
            return NoFallback("it carries nothing but counters")

        def fused_scan(*operands: jax.Array) -> Arrays:
            return _with_types(loop, operands, run_in_bounded_memory(loop, scan, operands), outputs)

        [equation] = jax.make_jaxpr(jax.jit(fused_scan))(*inputs).eqns
    except Exception as error:  # `lax.scan` has accepted the step, so it must run
        return f"the step {failure_reason(error)}"
    return _Fused(scan, equation)


def _with_types(loop: Loop, operands: Arrays, results: Arrays, types: Any) -> Arrays:
    """The results, with the types that `lax.scan` gives them."""

    @functools.cache
    def on_scan() -> Arrays:
        return primitives.scan_p.bind(*operands, **loop.parameters)

    def typed(index: int, array: jax.Array, wanted: Any) -> jax.Array:
        axes = wanted.manual_axis_type.varying
        if not axes.issuperset(varying_axes(array)):
            # Inside `shard_map`, no cast can say that all devices have one value. JAX drops all
            # that this result doesn't need from the scan that computes it.
            return on_scan()[index]
        array = varying_over(axes, array)
        if jax.typeof(array).sharding.spec != wanted.sharding.spec:
            array = jax.sharding.reshard(array, wanted.sharding)
        if jax.typeof(array).weak_type == wanted.weak_type:
            return array
        options = {"new_dtype": wanted.dtype, "weak_type": wanted.weak_type, "sharding": None}
        return jax.lax.convert_element_type_p.bind(array, **options)

    return list(map(typed, range(len(results)), results, types))
