"""Runs a call on each device's own rows. Left alone, XLA gathers them all for an opaque kernel."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.interpreters import mlir

from jrnn._transforms._calls import Arrays, Call, Function, Mask
from jrnn._transforms._placement import Placement, devices_along


def lower_per_device(function: Function, call: Call, context: Any, operands: Sequence[Any]) -> Any:
    """A lowering rule that runs `function` once a device."""
    # A kernel's outputs vary over no mesh axis, so neither may the inputs that they meet.
    invariant = jax.sharding.ManualAxisType()
    types = [each.update(manual_axis_type=invariant, weak_type=False) for each in context.avals_in]
    placement = Placement.of_types(call, types)
    mesh, module = placement.mesh, context.module_context
    devices = module.axis_context
    # Inside `auto_axes`, XLA would call back under the program's own mesh, which is Explicit.
    outermost = getattr(devices, "abstract_mesh", None) or mesh

    if mesh.explicit_axes or (mesh.auto_axes and (mesh.manual_axes or outermost.explicit_axes)):
        function = functools.partial(_by_types, function, placement)
    elif len(assigned_devices(context)) > 1:
        function = functools.partial(_by_compiler, function, call)
        if devices.abstract_mesh is None and not mesh.empty:  # it came from jax.set_mesh alone
            module = module.replace(axis_context=dataclasses.replace(devices, abstract_mesh=mesh))
    context = context.replace(avals_in=types, module_context=module)
    return mlir.lower_fun(function)(context, *operands)


def spans_devices(context: Any) -> bool:
    """Whether the program that is being lowered runs on more than one device."""
    devices = context.module_context.axis_context
    is_manual = isinstance(devices, mlir.SPMDAxisContext)
    return (devices.mesh.size if is_manual else devices.num_devices) > 1


def assigned_devices(context: Any) -> Sequence[Any]:
    """The devices that it runs on. They are known only after a `request_for_devices`."""
    return getattr(context.module_context.axis_context, "device_assignment", None) or ()


def request_for_devices(mesh: Any) -> Any:
    """What a primitive must hold among its parameters for Auto shardings to be followed.

    `custom_partitioning` needs the list of devices, and JAX hands that to the lowering only if it
    finds a `custom_partitioning` in the jaxpr beforehand. Types can't say whether one will be
    needed, since `jit(in_shardings=...)` leaves no mark on them.
    """
    if jax.device_count() == 1 or mesh.explicit_axes or mesh.manual_axes:
        return None
    return _jaxpr_with_custom_partitioning()


@functools.cache
def _jaxpr_with_custom_partitioning() -> Any:
    nothing = custom_partitioning(lambda: ())
    nothing.def_partition(None, sharding_rule="->")
    return jax.make_jaxpr(nothing)()


def _on_one_device(function: Function, placement: Placement, *operands: jax.Array) -> Arrays:
    results = zip(function(*operands), placement.call.shared_results, strict=True)
    return [
        jax.lax.psum(result, placement.row_axes) if shared else result for result, shared in results
    ]


def _by_types(function: Function, placement: Placement, *operands: jax.Array) -> Arrays:
    """For meshes with Explicit or Manual axes, where the compiler can't be asked.

    Any Auto axes beside them are taken to split the batch, if they divide it.
    """
    call, mesh = placement.call, placement.mesh
    *outer, batch = placement.leading
    wider = (*batch, *mesh.auto_axes)
    if call.leading_shape(operands)[-1] % devices_along(mesh, wider) == 0:
        placement = dataclasses.replace(placement, leading=(*outer, wider))
    return jax.shard_map(
        functools.partial(_on_one_device, function, placement),
        mesh=mesh,
        axis_names={*mesh.explicit_axes, *mesh.auto_axes},
        in_specs=tuple(map(placement.spec, call.shared_operands)),
        out_specs=list(map(placement.spec, call.shared_results)),
        check_vma=False,
    )(*operands)


def _by_compiler(function: Function, call: Call, *operands: jax.Array) -> Arrays:
    """For Auto axes: XLA calls back once it has chosen the operands' shardings."""

    def partition(mesh: Any, operands: Any, _: Any) -> Any:
        placement = Placement.of(call, mesh, operands)
        return (
            mesh,
            functools.partial(_on_one_device, function, placement),
            list(map(placement.sharding, call.shared_results)),
            tuple(map(placement.sharding, call.shared_operands)),
        )

    def factors(prefix: str, shapes: list[tuple[int, ...]], shared: Mask) -> tuple[Any, ...]:
        """Axes of the same name are split alike: the leading ones, and no others."""
        return tuple(
            ArrayMapping(
                *(
                    f"leading{axis}" if axis < leading else f"{prefix}{index}_{axis}"
                    for axis in range(len(shapes[index]))
                )
            )
            for index, leading in enumerate(map(call.leading_axes, shared))
        )

    rule = SdyShardingRule(
        factors("operand", [operand.shape for operand in operands], call.shared_operands),
        factors("result", call.result_shapes(operands), call.shared_results),
    )
    whole = custom_partitioning(lambda *operands: jax.jit(function)(*operands))
    whole.def_partition(partition, sharding_rule=rule)
    return whole(*operands)
