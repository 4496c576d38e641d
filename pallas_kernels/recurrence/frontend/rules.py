"""The table of what the kernels can do with the carry: one rule for each JAX primitive.

A primitive that isn't here leaves the loop on `lax.scan`. To add one, give it an expansion into
those that are. If it has none, give it a lowering to the operations of `ir/operations.py`, and if
need be give `codegen/arithmetic.py` its instructions.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.frontend import lowerings
from pallas_kernels.recurrence.frontend.expansions import (
    choosing,
    control,
    indexing,
    linear_algebra,
    pairs,
    random_numbers,
)
from pallas_kernels.recurrence.frontend.trace import CUSTOM_CALLS, call, inline
from pallas_kernels.recurrence.ir.nodes import Node, is_zero
from pallas_kernels.recurrence.ir.operations import Equation, NotFusableError, is_float

# For each axis of the result along which an operation treats all entries alike and apart, the
# matching axis of each operand, or None where that operand is the same all along it.
ParallelAxes = dict[int, Sequence[int | None]]
Linearity = Callable[[Node, Collection[Node]], bool]
# From a node and its operands to all the results of its equation, or to None if it stays.
Expansion = Callable[[Node, Sequence[Node], control.Expander], list[Node] | None]


class NoRuleError(NotFusableError):
    """No other way of compiling the step can help."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """What the compiler knows of a primitive.

    Attributes:
        kind: Its line of the table in docs/kernels.md. Those of the kinds "elementwise", "move",
            "reduction" and "product" are lowered, and the others are expanded.
        parallel_axes: Where rows can pass through it. None if it keeps the order of all entries.
        lower: From its node in one row, and its lowered operands, to a flat array.
        is_linear: Whether a node is linear in those of its operands that are among some variables.
        finite: Whether it and its derivative are finite at all finite numbers, overflow aside.
        early, late: Its expansions: one that is tried before anything else is done, and one that
            waits for differentiation.
    """

    kind: str
    parallel_axes: Callable[[Node], ParallelAxes] | None = None
    lower: Callable[[Node, list[Node]], Node] | None = None
    is_linear: Linearity = lambda node, variables: False
    finite: bool = True
    early: Expansion | None = None
    late: Expansion | None = None


# How rows pass through


def _unchanged_axes(node: Node) -> ParallelAxes:
    """Those of an operation whose operands are scalars, or have the rank of its result."""
    return {
        axis: [axis if x.shape and x.shape[axis] == size else None for x in node.operands]
        for axis, size in enumerate(node.shape)
    }


def _all_but(changed: Callable[[Node, int], bool]) -> Callable[[Node], ParallelAxes]:
    return lambda node: {a: own for a, own in _unchanged_axes(node).items() if not changed(node, a)}


def _is_resized(node: Node, axis: int) -> bool:
    return node.shape[axis] != node.operands[0].shape[axis]


def _is_reversed(node: Node, axis: int) -> bool:
    return axis in node.parameter["dimensions"]


def _is_padded(node: Node, axis: int) -> bool:
    return any(node.parameter["padding_config"][axis])


def _broadcast_axes(node: Node) -> ParallelAxes:
    kept = node.parameter["broadcast_dimensions"]
    old = {new: axis for axis, new in enumerate(kept) if node.operands[0].shape[axis] != 1}
    return {axis: [old.get(axis)] for axis in range(len(node.shape))}


def _transposed_axes(node: Node) -> ParallelAxes:
    return {axis: [old] for axis, old in enumerate(node.parameter["permutation"])}


def _stacked_axes(node: Node) -> ParallelAxes:
    kept = [axis for axis in range(len(node.shape)) if axis != node.parameter["axis"]]
    return {axis: [old] * len(node.operands) for old, axis in enumerate(kept)}


def _remaining_axes(node: Node) -> ParallelAxes:
    gone = [node.parameter["axis"]] if node.operation == "unstack" else node.parameter["axes"]
    kept = [axis for axis in range(len(node.operands[0].shape)) if axis not in gone]
    return {axis: [old] for axis, old in enumerate(kept)}


def _own_operand_axes(node: Node) -> ParallelAxes:
    """Those of an operation whose results each copy one operand."""
    own = [index == node.parameter.index for index in range(len(node.operands))]
    return {axis: [axis if each else None for each in own] for axis in range(len(node.shape))}


def _free_axes(node: Node) -> ParallelAxes:
    multiplied = len(node.operands[1].shape) - 1
    return {axis: [axis, None] for axis in range(len(node.shape) - multiplied)}


def _taken_axes(node: Node) -> ParallelAxes:
    own, indices = node.parameter["axes"], len(node.operands) - 1
    return {
        axis: [own.index(axis) if axis in own else None, *[axis] * indices]
        for axis in range(len(node.shape))
    }


# Linearity


def _in_all(node: Node, variables: Collection[Node]) -> bool:
    """As a sum is: every operand must be a variable, or zero. A select's first one chooses."""
    operands = node.operands[1:] if node.operation == "select_n" else node.operands
    return is_float(node) and all(x in variables or _is_all_zeros(x) for x in operands)


def _in_one(node: Node, variables: Collection[Node]) -> bool:
    """As a product is."""
    return sum(operand in variables for operand in node.operands) == 1


def _in_first(node: Node, variables: Collection[Node]) -> bool:
    return node.operands[1] not in variables


def _is_all_zeros(node: Node) -> bool:
    while len(node.operands) == 1 and node.operation in RULES:
        if RULES[node.operation].is_linear is not _in_all:
            break
        [node] = node.operands
    return is_zero(node)


def _elementwise(names: str, lower: Callable = lowerings.elementwise, **traits: object) -> dict:
    rule = Rule("elementwise", _unchanged_axes, lower, **traits)  # type: ignore[arg-type]
    return dict.fromkeys(names.split(), rule)


def _move(names: str, parallel_axes: Callable | None, lower: Callable) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule("move", parallel_axes, lower, _in_all))


def _in_jax(function: Callable[..., Any]) -> Expansion:
    """A function of arrays as an expansion. It gets those parameters that it has keywords for."""
    keywords = inspect.signature(function).parameters

    def expansion(node: Node, operands: Sequence[Node], _: Any) -> list[Node]:
        equation = node.parameter.equation
        options = {name: value for name, value in equation.params.items() if name in keywords}
        leading = [equation] if "equation" in keywords else []
        return jax.tree.leaves(call(partial(function, *leading, **options), *operands))

    return expansion


def _late(kind: str, functions: dict[str, Callable], early: Any = None) -> dict[str, Rule]:
    return {k: Rule(kind, finite=False, early=early, late=_in_jax(f)) for k, f in functions.items()}


def _early(kind: str, expansions: dict[str, Expansion]) -> dict[str, Rule]:
    return {k: Rule(kind, finite=False, early=each) for k, each in expansions.items()}


def _scatter(*reduction: Any) -> Callable[..., jax.Array]:
    return partial(indexing.scatter, indexing.reducing(*reduction))


RULES: dict[str, Rule] = {
    **_elementwise("add add_any sub neg select_n", is_linear=_in_all),
    **_elementwise("mul", is_linear=_in_one),
    **_elementwise("div", is_linear=_in_first, finite=False),
    **_elementwise("square one_minus_square polynomial abs sign max min clamp"),
    **_elementwise("floor ceil round eq ne lt le gt ge is_finite and or xor not"),
    **_elementwise("tanh logistic sin cos atan asinh erf erfc"),
    **_elementwise("exp exp2 expm1 log log1p pow integer_pow sqrt rsqrt", finite=False),
    **_elementwise("tan sinh cosh asin acos atan2 acosh atanh cbrt rem", finite=False),
    **_elementwise("shift_left shift_right_logical shift_right_arithmetic population_count"),
    **_elementwise("convert_element_type", lowerings.convert, is_linear=_in_all),
    **_elementwise("bitcast_convert_type", lowerings.bitcast, finite=False),
    **_move("reshape squeeze copy name stop_gradient", None, lowerings.identity),
    # These only say where an array lies. A sum over devices is taken after the loop.
    **_move("sharding_constraint reshard pvary psum_invariant", None, lowerings.identity),
    **_move("optimization_barrier", _own_operand_axes, lowerings.identity),
    **_move("broadcast_in_dim", _broadcast_axes, lowerings.broadcast),
    **_move("transpose", _transposed_axes, lowerings.transpose),
    **_move("rev", _all_but(_is_reversed), lowerings.reverse),
    **_move("tile", _all_but(_is_resized), lowerings.tile),
    **_move("slice", _all_but(_is_resized), lowerings.slice_),
    **_move("split", _all_but(_is_resized), lowerings.split),
    **_move("unstack", _remaining_axes, lowerings.unstack),
    **_move("concatenate", _all_but(_is_resized), lowerings.concatenate),
    **_move("stack", _stacked_axes, lowerings.concatenate),
    **_move("pad", _all_but(_is_padded), lowerings.pad),
    "reduce_sum": Rule("reduction", _remaining_axes, lowerings.reduce, _in_all),
    "reduce_prod": Rule("reduction", _remaining_axes, lowerings.reduce),
    "reduce_max": Rule("reduction", _remaining_axes, lowerings.reduce),
    "reduce_min": Rule("reduction", _remaining_axes, lowerings.reduce),
    "argmax": Rule(
        "reduction",
        _remaining_axes,
        lowerings.argmax,
        late=_in_jax(partial(choosing.arg_extreme, True)),
    ),
    "matmul": Rule("product", _free_axes, lowerings.matmul, _in_first),
    "take": Rule("indexing", _taken_axes, lowerings.take, _in_first),
    **_late(
        "indexing",
        {
            "gather": indexing.gather,
            "scatter-add": _scatter(jnp.add, jnp.sum, 0),
            "scatter-sub": _scatter(jnp.subtract, jnp.sum, 0),
            "scatter-mul": _scatter(jnp.multiply, jnp.prod, 1),
            "scatter-max": _scatter(jnp.maximum, jnp.max, -math.inf),
            "scatter-min": _scatter(jnp.minimum, jnp.min, math.inf),
        },
        early=indexing.batch_counted_axes,
    ),
    **_late(
        "indexing",
        {"scatter": partial(indexing.scatter, indexing.overwrite)},
        early=indexing.overwrite_early,
    ),
    **_late(
        "indexing",
        {
            "dynamic_slice": indexing.dynamic_slice,
            "dynamic_update_slice": indexing.dynamic_update_slice,
            "iota": indexing.iota,
        },
    ),
    **_late(
        "choosing",
        {
            "argmin": partial(choosing.arg_extreme, False),
            "sort": choosing.sort,
            "top_k": choosing.top_k,
            "lt_to": partial(choosing.compare_in_total_order, jnp.less),
            "le_to": partial(choosing.compare_in_total_order, jnp.less_equal),
            "eq_to": partial(choosing.compare_in_total_order, jnp.equal),
            "nextafter": choosing.next_after,
            "reduce_and": partial(choosing.reduce_logical, jnp.min),
            "reduce_or": partial(choosing.reduce_logical, jnp.max),
            "cumsum": partial(choosing.accumulate, jnp.add),
            "cumprod": partial(choosing.accumulate, jnp.multiply),
            "cummax": partial(choosing.accumulate, jnp.maximum),
            "cummin": partial(choosing.accumulate, jnp.minimum),
            "cumlogsumexp": partial(choosing.accumulate, jnp.logaddexp),
        },
    ),
    **_late(
        "linear algebra",
        {
            "dot_general": linear_algebra.dot_general,
            "cholesky": linear_algebra.cholesky,
            "lu": linear_algebra.lu,
            "triangular_solve": linear_algebra.triangular_solve,
            "custom_linear_solve": linear_algebra.custom_linear_solve,
        },
    ),
    **_early("linear algebra", {"conv_general_dilated": _in_jax(linear_algebra.stencil)}),
    **_early(
        "random",
        {
            "random_seed": _in_jax(random_numbers.seed),
            "random_split": _in_jax(random_numbers.split),
            "random_fold_in": _in_jax(random_numbers.fold_in),
            "random_bits": _in_jax(random_numbers.bits),
            "random_unwrap": pairs.cancel,
        },
    ),
    **_late(
        "random", {"threefry2x32": random_numbers.threefry2x32, "erf_inv": random_numbers.erf_inv}
    ),
    **_early("control", {"cond": control.cond, "scan": _in_jax(control.scan)}),
    **_early("complex", {"real": pairs.cancel, "imag": pairs.cancel}),
}
# On complex numbers and keys, these are linear with real coefficients.
_PART_BY_PART = {
    *("add", "add_any", "sub", "neg", "select_n", "reduce_sum", "cumsum", "gather", "scatter"),
    *("scatter-add", "dynamic_slice", "dynamic_update_slice"),
    *(name for name, rule in RULES.items() if rule.kind == "move"),
}
_ON_PAIRS = {
    **dict.fromkeys(_PART_BY_PART, _in_jax(pairs.part_by_part)),
    **dict.fromkeys(["mul", "dot_general"], _in_jax(pairs.bilinear)),
    **{name: _in_jax(function) for name, function in pairs.COMPLEX.items()},
}


def expansion_of(node: Node, *, early: bool) -> Expansion | None:
    if node.operation in CUSTOM_CALLS:
        return None if early else lambda node, xs, _: inline(node.parameter["call_jaxpr"], xs)
    if node.operation in _ON_PAIRS and any(map(pairs.is_pair, (node, *node.operands))):
        return _ON_PAIRS[node.operation]
    rule = RULES.get(node.operation, Rule("none"))
    first, second = rule.early, None if early else rule.late
    if first and second:
        return lambda *given: first(*given) or second(*given)
    return first or second


def kind_of(node: Node) -> str | None:
    return RULES[node.operation].kind if node.operation in RULES else None


def rule_of(node: Node) -> Rule:
    """The rule for a node that has been expanded.

    Raises:
        NotFusableError: If there is none.
    """
    rule = RULES.get(node.operation)
    pair = next((f" on {x.dtype}" for x in node.operands if pairs.is_pair(x)), "")
    if pair or not (rule and rule.lower):
        raise NoRuleError(f"uses {describe(node)}{pair}, which has no kernel rule")
    return rule


def is_linear(node: Node, variables: Collection[Node]) -> bool:
    """Whether a node is linear in those of its operands that are among `variables`."""
    if node.operation == "dot_general":
        return _in_one(node, variables)
    return node.operation in RULES and RULES[node.operation].is_linear(node, variables)


def is_always_finite(node: Node) -> bool:
    """Whether a node and its derivative are known to be finite at all finite operands."""
    if node.operation == "constant":
        return bool(abs(node.parameter) < math.inf)
    is_given = node.operation in ("input", "array")
    return is_given or (node.operation in RULES and RULES[node.operation].finite)


def describe(node: Node) -> str:
    """Its operation and its line, for a message."""
    if isinstance(node.parameter, Equation):
        return f"`{node.operation}` ({node.parameter.line})"
    return "`dot_general`" if node.operation == "matmul" else f"`{node.operation}`"
