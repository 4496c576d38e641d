"""Elementwise JAX functions as graphs of scalar operations, which one thread can run."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from pallas_kernels.simt import Machine, Value

_TYPES = (np.dtype("float32"), np.dtype("int32"), np.dtype("bool"))
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_UNCHANGED = {"broadcast_in_dim", "reshape", "squeeze", "copy", "stop_gradient", "name"}
_FUNCTIONS = {
    *("exp", "exp2", "expm1", "log", "log1p", "pow", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "atan", "sinh", "cosh", "asinh", "floor", "ceil"),
}
_ARITHMETIC: dict[str, Callable[..., Value]] = {
    "add": jnp.add,
    "add_any": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jax.lax.div,
    "neg": jnp.negative,
    "abs": jnp.abs,
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
    "max": jnp.maximum,
    "min": jnp.minimum,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: 1 - x * x,
    "polynomial": lambda x, *terms: functools.reduce(lambda rest, c: rest * x + c, terms[::-1]),
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "not": jnp.bitwise_not,
    "select_n": lambda which, no, yes: jnp.where(which, yes, no),
}
_CASTS = {"convert_element_type", "bitcast_convert_type"}
_KNOWN = {*_FUNCTIONS, *_ARITHMETIC, "tanh", "logistic", "integer_pow", *_CASTS}
# A sigmoid made from tanh is off by up to 1e-5 however small it is, which these would magnify.
_MAGNIFYING = {"log", "log1p", "div", "pow", "sqrt", "rsqrt", "integer_pow"}
# The value or the slope of these jumps. So does that of a cast from float to integer or bool.
_JUMPING = {
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "max",
    "min",
    "clamp",
    "abs",
    "sign",
    "floor",
    "ceil",
}


class NotElementwiseError(ValueError):
    """The function mixes units, or uses something that a thread can't do."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An `"input"`, a `"constant"`, or a JAX primitive applied to other nodes."""

    operation: str
    operands: tuple["Node", ...] = ()
    parameter: Any = None


def from_jaxpr(
    closed: Any, inputs: Sequence[Node], units: int, *, derived: bool = False
) -> list[Node]:
    """The outputs of a jaxpr on vectors of `units` entries, as functions of one entry's `inputs`.

    A `derived` jaxpr is the derivative of one that has passed; its sums only undo broadcasts.
    """
    jaxpr = getattr(closed, "jaxpr", closed)
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    nodes |= zip(jaxpr.constvars, map(_constant, getattr(closed, "consts", ())), strict=True)

    def read(variable: Any) -> Node:
        return _constant(variable.val) if isinstance(variable, Literal) else nodes[variable]

    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        operands = tuple(map(read, equation.invars))
        if name in _CALLS:
            callee = options.get("jaxpr", options.get("call_jaxpr"))
            results = from_jaxpr(callee, operands, units, derived=derived)
        elif name in _UNCHANGED or (derived and name == "reduce_sum"):
            results = [operands[0]]
        elif name in _KNOWN:
            results = [_apply(equation, operands)]
        else:
            raise NotElementwiseError(f"uses `{name}`, which mixes units or has no kernel rule")
        if any(math.prod(out.aval.shape) not in (1, units) for out in equation.outvars):
            raise NotElementwiseError(f"mixes units in `{name}`")
        nodes |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _constant(value: Any) -> Node:
    if isinstance(value, jax.core.Tracer):
        raise NotElementwiseError("closes over a traced array; make it a unit parameter")
    distinct = np.unique(np.asarray(value))
    if distinct.size != 1:
        raise NotElementwiseError("closes over an array; make it a unit parameter")
    return Node("constant", parameter=distinct.astype(_narrow(distinct.dtype))[0])


def _narrow(dtype: Any) -> np.dtype:
    """Python's scalars are 64 bits wide, and take the width of what they meet."""
    return np.dtype({"float64": "float32", "int64": "int32"}.get(dtype.name, dtype))


def _apply(equation: Any, operands: tuple[Node, ...]) -> Node:
    name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
    if dtype not in _TYPES:
        raise NotElementwiseError(f"computes in {dtype}, and the kernel's arithmetic is float32")
    if name == "select_n" and equation.invars[0].aval.dtype != bool:
        raise NotElementwiseError("selects by an integer")
    if name == "pow":
        operands = (operands[0], Node("convert_element_type", operands[1:], dtype))
    return Node(name, operands, equation.params.get("y", dtype))


def ancestors(outputs: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """The nodes that `outputs` need beyond the `known` ones, each after its operands."""
    seen, order = set(known), []

    def visit(node: Node) -> None:
        if node not in seen:
            seen.add(node)
            for operand in node.operands:
                visit(operand)
            order.append(node)

    for output in outputs:
        visit(output)
    return order


def evaluate(
    gpu: Machine, outputs: Sequence[Node], known: dict[Node, Value], *, precise_math: bool
) -> list[Value]:
    """Computes `outputs` from the `known` nodes; `precise_math` is as `needs_precise_math` says."""
    values = dict(known)
    for node in ancestors(outputs, known):
        values[node] = _compute(
            gpu, node, [values[operand] for operand in node.operands], precise_math
        )
    return [values[output] for output in outputs]


def needs_precise_math(outputs: Iterable[Node]) -> bool:
    """Whether the outputs may depend on the relative accuracy of a tiny sigmoid."""
    return any(node.operation in _MAGNIFYING for node in ancestors(outputs))


def branches(outputs: Iterable[Node]) -> bool:
    """Whether the least change of an input may make an output jump."""
    return any(
        node.operation in _JUMPING or (node.operation in _CASTS and node.parameter.kind != "f")
        for node in ancestors(outputs)
    )


def _compute(gpu: Machine, node: Node, operands: list[Value], precise_math: bool) -> Value:
    match node.operation, operands:
        case "constant", []:
            return jnp.asarray(node.parameter)
        case "tanh", [x]:
            return gpu.function("tanh", x) if precise_math else gpu.approximate("tanh", x)
        case "logistic", [x] if precise_math:
            return gpu.approximate(
                "reciprocal", 1 + gpu.approximate("exp2", x * -math.log2(math.e))
            )
        case "logistic", [x]:
            return 0.5 * gpu.approximate("tanh", 0.5 * x) + 0.5
        case "integer_pow", [x]:
            power = math.prod([x] * abs(node.parameter), start=jnp.ones_like(x))
            return power if node.parameter >= 0 else 1 / power
        case "convert_element_type", [x] if x.dtype == bool:
            return jnp.where(x, node.parameter.type(1), node.parameter.type(0))
        case "convert_element_type", [x]:
            return x != 0 if node.parameter.kind == "b" else x.astype(node.parameter)
        case "bitcast_convert_type", [x]:
            return jax.lax.bitcast_convert_type(x, node.parameter)
        case name, _ if name in _FUNCTIONS:
            return gpu.function(name, *operands)
    return _ARITHMETIC[node.operation](*operands)
