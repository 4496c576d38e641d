"""Three JAX primitives, one for each kind of call, and their rules.

`jax.custom_vjp` would refuse forward mode. Instead:

    forward    runs the kernel; its JVP is a tangent call
    tangent    runs the reference's JVP, unless it is first transposed into a backward call
    backward   runs the kernel; its JVP, like tangent's, is the reference's

So values and gradients come from the kernels, and all other derivatives from the reference.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jrnn import _dispatch, _platform
from jrnn._transforms._calls import (
    Arrays,
    Backward,
    Call,
    Derivative,
    Forward,
    Tangent,
    is_inexact,
    replace_where,
)
from jrnn._transforms._keys import without_keys
from jrnn._transforms._op import FlatOp, KernelOp
from jrnn._transforms._partitioning import (
    assigned_devices,
    lower_per_device,
    request_for_devices,
    spans_devices,
)
from jrnn._transforms._placement import Placement
from pallas_kernels.target import sharing_gpu

_PRIMITIVES: dict[type[Call], Primitive] = {
    kind: Primitive(f"jrnn_kernel_{kind.__name__.lower()}") for kind in (Forward, Tangent, Backward)
}


@functools.partial(jax.jit, static_argnums=0)
def apply_kernel(op: KernelOp, shared: Any, rows: Any) -> Any:
    """`op.reference(shared, rows)`, with its value and its gradient computed by `op`'s kernels."""
    shared, rows = without_keys((shared, rows))
    flat = FlatOp.of(op, shared, rows)
    return flat.as_output(_bind(Forward(op=flat), jax.tree.leaves((shared, rows))))


def _placement(call: Call, operands: Arrays) -> Placement:
    return Placement.of_types(call, [jax.typeof(operand) for operand in operands])


def _bind(call: Call, operands: Arrays) -> list[jax.Array]:
    placement = _placement(call, operands)
    return _PRIMITIVES[type(call)].bind(
        *placement.put(operands, call.shared_operands),
        call=call,
        devices=request_for_devices(placement.mesh),
    )


def _result_types(*operands: Any, call: Call, **_: Any) -> list[Any]:
    dtypes = [result.dtype for result in call.results]
    placement = Placement.of_types(call, operands)
    return list(map(placement.type, call.result_shapes(operands), dtypes, call.shared_results))


def _on_reference(call: Call, *operands: jax.Array) -> Arrays:
    placement = _placement(call, operands)

    def reference(*inputs: jax.Array) -> Arrays:
        outputs = call.reference(*inputs)
        return placement.put(outputs, (False,) * len(outputs))

    with call.op.settings():
        return call.on_reference(reference, *operands)


def _lower(context: Any, *operands: Any, call: Call, cuda: bool, **_: Any) -> Any:
    # Arrays committed to the CPU of a machine with a GPU get this far: types don't show that.
    has_kernel = (cuda or call.op.simulated) and not isinstance(call, Tangent)
    # Nor could the choice of implementation see the rest of what `_fallback` looks for.
    if has_kernel and (fallback := _fallback(call, context)):
        _dispatch.warn_of_fallback(*fallback)
        has_kernel = False
    if not has_kernel and call.op.reference_takes_all_rows:
        return mlir.lower_fun(functools.partial(_on_reference, call))(context, *operands)
    function = (
        call.on_kernel if has_kernel else functools.partial(call.on_reference, call.reference)
    )

    # Between devices there are collectives, which XLA runs beside the kernels.
    sharing = sharing_gpu if spans_devices(context) else contextlib.nullcontext

    def with_settings(*operands: jax.Array) -> Arrays:
        with call.op.settings(), sharing():  # XLA may ask for the function from another thread
            return function(*operands)

    with call.op.settings():
        return lower_per_device(with_settings, call, context, operands)


def _fallback(call: Call, context: Any) -> tuple[str, str] | None:
    """What kind of call must run on the reference after all, and why."""
    operands, of_op = context.avals_in, getattr(call.op.op, "unsupported_reason", lambda rows: None)
    symbolic = _dispatch.symbolic_reason(*(operand.shape for operand in operands))
    if reason := symbolic or of_op(math.prod(call.leading_shape(operands))):
        return "a call under vmap", reason
    # A kernel that meets a GPU which it wasn't built for aborts the process.
    if context.module_context.lowering_parameters.for_export:
        return "an exported call", "it may be loaded on any GPU, and a kernel runs on one kind"
    if reason := _platform.other_gpu_reason(assigned_devices(context)):
        return "a call on another GPU", reason
    return None


def _batch(axis: Any, operands: Arrays, dims: Sequence[int | None], *, call: Call, **_: Any) -> Any:
    if all(dim is None for dim in dims):
        return _bind(call, operands), [None] * len(call.results)
    weights_differ = any(dim is not None for dim in compress(dims, call.shared_operands))
    loop = weights_differ or any(call.shared_results)  # per-example gradients mustn't be summed
    position = 0 if loop else call.looped

    def moved(operand: jax.Array, dim: int | None, shared: bool) -> jax.Array:
        if shared and not loop:
            return operand
        if dim is None:
            operand, dim = jax.lax.broadcast(operand, (axis.size,)), 0
        return jnp.moveaxis(operand, dim, position)

    mapped = dataclasses.replace(call, looped=call.looped + loop, folded=call.folded + (not loop))
    results = _bind(mapped, list(map(moved, operands, dims, call.shared_operands)))
    return results, [position] * len(results)


def _is_perturbed(primal: jax.Array, tangent: Any) -> bool:
    return is_inexact(primal) and not isinstance(tangent, ad.Zero)


def _zero_tangents(primals: Arrays) -> list[Any]:
    return [ad.Zero(jax.typeof(primal).to_tangent_aval()) for primal in primals]


def _forward_jvp(inputs: Arrays, tangents: Sequence[Any], *, call: Forward, **_: Any) -> Any:
    results = _bind(dataclasses.replace(call, save=True), inputs)
    count = len(call.op.outputs)
    outputs, residuals = results[:count], results[count:]
    perturbed = tuple(map(_is_perturbed, inputs, tangents))
    tangent = Tangent(**call.arrangement, perturbed=perturbed, wanted=call.differentiable_outputs)
    moved = _bind(tangent, [*inputs, *residuals, *compress(tangents, perturbed)])
    d_outputs = replace_where(call.differentiable_outputs, moved, _zero_tangents(outputs))
    if not call.save:
        return outputs, d_outputs
    # Whatever reads the residuals is differentiated through the inputs, which it has too.
    return results, d_outputs + _zero_tangents(residuals)


def _derivative_jvp(
    operands: Arrays, tangents: Sequence[Any], *, call: Derivative, **_: Any
) -> Any:
    perturbed = tuple(map(_is_perturbed, operands, tangents))
    moved = _reference_jvp(call, perturbed, operands, list(compress(tangents, perturbed)))
    return _bind(call, operands), moved


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reference_jvp(call: Call, perturbed: Any, operands: Arrays, tangents: Arrays) -> Arrays:
    def function(*moving: jax.Array) -> Arrays:
        return _on_reference(call, *replace_where(perturbed, moving, operands))

    with call.op.settings():
        return jax.jvp(function, list(compress(operands, perturbed)), tangents)[1]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Derivative, **_: Any) -> list[Any]:
    inputs, residuals, vector = call.split(operands)
    point = [*inputs, *residuals]
    present = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    if not any(present):
        return [None] * len(operands)
    if isinstance(call, Tangent):  # an output that the loss ignores must have no say in a gradient
        wanted = replace_where(call.wanted, present, call.wanted)
        call = dataclasses.replace(call, wanted=tuple(wanted))
        cotangents = list(compress(cotangents, present))
    with call.op.settings():
        results = _bind(call.transposed(), [*point, *map(ad.instantiate_zeros, cotangents)])
    return [None] * len(point) + [
        result if ad.is_undefined_primal(operand) else None
        for operand, result in zip(vector, results, strict=True)
    ]


def _transpose_forward(cotangents: Sequence[Any], *operands: Any, call: Forward, **_: Any) -> Any:
    """A linear loop, as in the rule of a `custom_jvp`, is its own derivative at any point."""
    linear = list(map(ad.is_undefined_primal, operands))

    def function(*arrays: jax.Array) -> Arrays:
        return _bind(call, replace_where(linear, arrays, operands))

    zeros = [ad.instantiate_zeros(ad.Zero(each.aval)) for each in compress(operands, linear)]
    found = jax.vjp(function, *zeros)[1](list(map(ad.instantiate_zeros, cotangents)))
    return replace_where(linear, found, [None] * len(operands))


def _drop_unused_residuals(used: list[bool], *rest: Any) -> Any:
    """Lets the first pass under `jax.checkpoint` run the kernel that saves nothing."""
    equation = rest[-1]
    call = equation.params["call"]
    count = len(call.op.outputs)
    if not any(used):
        return [False] * len(equation.invars), None
    if not any(used[count:]):
        params = {**equation.params, "call": dataclasses.replace(call, save=False)}
        equation = equation.replace(params=params, outvars=equation.outvars[:count])
    return [True] * len(equation.invars), equation


for _kind, _primitive in _PRIMITIVES.items():
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    _primitive.def_abstract_eval(_result_types)
    mlir.register_lowering(_primitive, functools.partial(_lower, cuda=False))
    mlir.register_lowering(_primitive, functools.partial(_lower, cuda=True), platform="cuda")
    batching.fancy_primitive_batchers[_primitive] = _batch
    if _kind is Forward:
        ad.primitive_jvps[_primitive] = _forward_jvp
        ad.primitive_transposes[_primitive] = _transpose_forward
        partial_eval.dce_rules[_primitive] = _drop_unused_residuals
    else:
        ad.primitive_jvps[_primitive] = _derivative_jvp
        ad.primitive_transposes[_primitive] = _transpose
