"""An elementwise equation and its derivative, as graphs that can be applied to any slices.

JAX supplies the derivative, so a `custom_jvp` or `custom_vjp` is followed. Its rule may be any
code, and so is proved elementwise here: every array in it gets a `Kind`, and an equation passes
only if each entry of its result belongs to one unit, and reads no other unit's.
"""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from pallas_kernels.recurrence.codegen.arithmetic import OPERATIONS
from pallas_kernels.recurrence.expression import (
    BOOL,
    CASTS,
    COMPARISONS,
    FLOAT,
    INTEGER,
    ROW,
    Node,
    NotFusableError,
    constant,
    make_input,
    make_node,
    substitute,
)
from pallas_kernels.recurrence.tracing.jaxprs import CALLS, CUSTOM_CALLS, called_jaxpr
from pallas_kernels.recurrence.tracing.moves import MOVES, move

PRIMITIVES = {*OPERATIONS, "stop_gradient"}
_REDUCTIONS = {"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}
_TAKE_BOOLS = {"and", "or", "xor", "not", "select_n", *CASTS}
_HALVES = {np.dtype(jnp.bfloat16), np.dtype(jnp.float16)}
_COTANGENT = make_input("cotangent", ROW)


def node_type(dtype: Any) -> np.dtype:
    """The type in which a thread holds this one.

    Raises:
        NotFusableError: If there is none.
    """
    if dtype in (FLOAT, INTEGER, BOOL) or dtype in _HALVES:
        return FLOAT if dtype in _HALVES else np.dtype(dtype)
    raise NotFusableError(f"computes in {dtype}, and the kernel's arithmetic is float32")


def cast_constant(node: Node, dtype: np.dtype) -> Node | None:
    """A constant in another type, unless that changes an integer. A literal may have 64 bits."""
    with np.errstate(all="ignore"):
        value = node.parameter.astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating) or value == node.parameter:
        return literal(value, dtype)
    return None


def literal(value: Any, dtype: np.dtype) -> Node:
    return constant(np.asarray(value, dtype), FLOAT if dtype in _HALVES else dtype)


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """A function of some `arguments`, as graphs.

    Attributes:
        value: The result.
        differentiated: The same under differentiation, where a custom derivative supplies it.
        gradients: Each argument's cotangent from the result's, or None if it has none.
    """

    arguments: Sequence[Node]
    value: Node
    differentiated: Node
    gradients: Sequence[Node | None]

    @classmethod
    def of(
        cls, function: Callable[..., Any], types: Sequence[Any], moving: Sequence[bool]
    ) -> "Elementwise":
        """Traces a function of arrays of these types, to differentiate by the `moving` ones.

        Raises:
            NotFusableError: If it isn't elementwise, or a thread can't compute it.
        """
        closed, result = jax.make_jaxpr(function, return_shape=True)(*types)
        size = result.size
        if any(each.size not in (1, size) for each in types):
            raise NotFusableError("mixes units")
        arguments = [make_input(i, ROW, node_type(each.dtype)) for i, each in enumerate(types)]
        kinds = [Kind.PER_UNIT if each.size == size else Kind.UNIFORM for each in types]
        inputs = list(map(Typed, arguments, kinds))
        [value] = _outputs(closed, inputs, [Kind.PER_UNIT], size)
        if not (any(moving) and jnp.issubdtype(result.dtype, jnp.floating)):
            return cls(arguments, value, value, [None] * len(types))

        def with_gradients(cotangent: jax.Array, *arrays: jax.Array) -> Any:
            def of_moving(moved: dict[int, jax.Array]) -> jax.Array:
                return function(*(moved.get(*each) for each in enumerate(arrays)))

            value, pull_back = jax.vjp(of_moving, {i: x for i, x in enumerate(arrays) if moving[i]})
            return value, pull_back(cotangent)

        wanted = [Kind.SUMMED if kind is Kind.UNIFORM else kind for kind in kinds]
        try:
            closed = jax.make_jaxpr(with_gradients)(result, *types)
            inputs = [Typed(_COTANGENT, Kind.PER_UNIT), *inputs]
            kinds = [Kind.PER_UNIT, *itertools.compress(wanted, moving)]
            differentiated, *found = _outputs(closed, inputs, kinds, size)
        except NotFusableError as error:
            raise NotFusableError(f"has a derivative that {error}") from None
        gradients = [found.pop(0) if each else None for each in moving]
        gradients = [None if each is constant(0) else each for each in gradients]
        return cls(arguments, value, differentiated, gradients)

    def apply(self, operands: Sequence[Node], *, differentiated: bool) -> Node:
        given = dict(zip(self.arguments, operands, strict=True))
        return substitute([self.differentiated if differentiated else self.value], given)[0]

    def pull_back(self, operands: Sequence[Node], cotangent: Node) -> list[Node | None]:
        given = dict(zip(self.arguments, operands, strict=True)) | {_COTANGENT: cotangent}
        return [each and substitute([each], given)[0] for each in self.gradients]


@functools.lru_cache(maxsize=1024)
def of_primitive(
    primitive: Any, options: tuple[Any, ...], dtypes: tuple[Any, ...], moving: tuple[bool, ...]
) -> Elementwise:
    """One of `PRIMITIVES`, with the items of its parameters."""
    types = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    return Elementwise.of(functools.partial(primitive.bind, **dict(options)), types, moving)


def cast(before: np.dtype, after: np.dtype) -> Elementwise:
    return Elementwise.of(lambda x: x.astype(after), [jax.ShapeDtypeStruct((), before)], [False])


def product(dtypes: Sequence[np.dtype]) -> Elementwise:
    types, moving = (
        [jax.ShapeDtypeStruct((), each) for each in dtypes],
        [d == FLOAT for d in dtypes],
    )
    return Elementwise.of(lambda x, y: x.astype(FLOAT) * y.astype(FLOAT), types, moving)


class Kind(enum.Enum):
    """How an array's entries belong to the units."""

    UNIFORM = enum.auto()  # of any shape, with the same value throughout
    PER_UNIT = enum.auto()  # one entry for each unit, in the units' order
    SUMMED = enum.auto()  # one entry, the sum over the units, as a scalar's gradient is


class Typed(NamedTuple):
    """An array of a jaxpr: how each unit's entry or term is computed, and its kind."""

    node: Node
    kind: Kind


# An array that no rule covers is an error only if an output needs it. So it is kept as the reason.
Result = Typed | str


def _outputs(closed: Any, inputs: Sequence[Typed], kinds: Sequence[Kind], size: int) -> list[Node]:
    outputs = []
    for result, kind in zip(_read_jaxpr(closed, inputs, size), kinds, strict=True):
        if isinstance(result, str):
            raise NotFusableError(result)
        serves = result.kind is Kind.UNIFORM and (
            kind is Kind.PER_UNIT or result.node is constant(0)
        )
        if result.kind is not kind and not serves:
            raise NotFusableError("mixes units")
        outputs.append(result.node)
    return outputs


def _read_jaxpr(closed: Any, inputs: Sequence[Result], size: int) -> list[Result]:
    jaxpr = getattr(closed, "jaxpr", closed)
    arrays = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        arrays[variable] = _constant(value, variable.aval)

    def read(variable: Any) -> Result:
        if isinstance(variable, Literal):
            return _constant(variable.val, variable.aval)
        return arrays[variable]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name in CALLS | CUSTOM_CALLS:
            results = _read_jaxpr(called_jaxpr(equation), operands, size)
        elif equation.effects:
            raise NotFusableError(f"has a side effect in `{name}`")
        else:
            results = [_read_equation(equation, operands, size)] * len(equation.outvars)
        arrays |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _constant(value: Any, aval: Any) -> Result:
    if isinstance(value, jax.core.Tracer):
        return "closes over a traced array; make it a parameter"
    entries = np.asarray(value, aval.dtype).ravel()
    if not entries.size or entries.tobytes() != entries[0].tobytes() * entries.size:
        return "closes over an array; make it an argument"
    return Typed(literal(entries[0], entries.dtype), Kind.UNIFORM)


def _read_equation(equation: Any, results: list[Result], size: int) -> Result:
    name, operands = equation.primitive.name, []
    for result in results:
        if isinstance(result, str):
            return result
        operands.append(result)
    try:
        if name in OPERATIONS:
            nodes = [operand.node for operand in operands]
            return Typed(_apply(equation, nodes), _common_kind(equation, operands, size))
        if name in (*MOVES, *_REDUCTIONS, "stop_gradient") and len(operands) == 1:
            return Typed(operands[0].node, _moved_kind(equation, operands[0].kind))
    except NotFusableError as error:
        return str(error)
    return f"uses `{name}`, which mixes units or has no kernel rule"


def _mixing(equation: Any) -> NotFusableError:
    return NotFusableError(f"mixes units in `{equation.primitive.name}`")


def _common_kind(equation: Any, operands: list[Typed], size: int) -> Kind:
    """The kind of an elementwise primitive's result. A sum may go on only through linear ones."""
    name, kinds = equation.primitive.name, [operand.kind for operand in operands]
    entries = math.prod(equation.outvars[0].aval.shape)
    if Kind.SUMMED in kinds:
        scaled = [Kind.SUMMED, Kind.UNIFORM]
        if entries == 1 and (
            (name in ("neg", "add", "add_any", "sub") and set(kinds) == {Kind.SUMMED})
            or (name in ("mul", "div") and kinds == scaled)
            or (name == "mul" and kinds == scaled[::-1])
        ):
            return Kind.SUMMED
    elif Kind.PER_UNIT not in kinds:
        return Kind.UNIFORM
    elif entries == size:
        return Kind.PER_UNIT
    raise _mixing(equation)


def _moved_kind(equation: Any, kind: Kind) -> Kind:
    """The kind of an array after it is moved or reduced."""
    name, shape = equation.primitive.name, equation.invars[0].aval.shape
    numbers = np.arange(math.prod(shape))
    if name in MOVES:
        moved = move(equation, [numbers.reshape(shape)])[0]
        if kind is Kind.UNIFORM or np.array_equal(moved.ravel(), numbers):
            return kind
    elif (entries := math.prod(equation.outvars[0].aval.shape)) == numbers.size:
        return kind
    elif name == "reduce_sum" and kind is Kind.PER_UNIT and entries == 1:
        return Kind.SUMMED
    raise _mixing(equation)


def _apply(equation: Any, operands: list[Node]) -> Node:
    """The node for an elementwise primitive."""
    name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
    if name == "convert_element_type":
        return _convert(operands[0], dtype)
    if name == "bitcast_convert_type" and {dtype, equation.invars[0].aval.dtype} & _HALVES:
        raise NotFusableError("reads the bits of a 16-bit number")
    dtype = node_type(dtype)
    parameter = int(equation.params.get("y", equation.params.get("rounding_method", 0)))
    if name not in _TAKE_BOOLS and operands[0].dtype == BOOL:
        operands = [_convert(operand, INTEGER) for operand in operands]
        result_type = BOOL if name in COMPARISONS else INTEGER
        return _convert(_checked_node(name, result_type, operands, parameter), dtype)
    if name in ("pow", "mul"):  # their operands may have other types than their results
        operands = [_convert(operand, dtype) for operand in operands]
    return _checked_node(name, dtype, operands, parameter)


def _convert(node: Node, dtype: np.dtype) -> Node:
    """A cast. One to 16 bits rounds, and arithmetic on its result is float32 all the same."""
    if node.dtype == dtype:
        return node
    if node.operation == "constant" and (folded := cast_constant(node, dtype)):
        return folded
    if dtype in _HALVES:
        return _checked_node("round_to", FLOAT, [_convert(node, FLOAT)], dtype)
    return _checked_node("convert_element_type", dtype, [node])


def _checked_node(name: str, dtype: np.dtype, operands: list[Node], parameter: Any = 0) -> Node:
    for used in (dtype, *(operand.dtype for operand in operands)):
        node_type(used)
    return make_node(name, dtype, operands, parameter)
