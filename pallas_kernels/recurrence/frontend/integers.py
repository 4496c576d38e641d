"""Integers of every width up to 32 bits, in registers that hold an int32.

A narrow integer is kept at its own value. A uint32 is kept as its bits, so that only its order, its
quotients and its casts need other instructions than an int32's.
"""

from collections.abc import Sequence

import numpy as np

from pallas_kernels.recurrence.ir.nodes import Node, apply, constant, convert, elementwise
from pallas_kernels.recurrence.ir.operations import COMPARISONS, FLOAT, INTEGER

UNSIGNED = np.dtype("uint32")
_MAY_OVERFLOW = {"add", "sub", "mul", "div", "neg", "abs", "not", "square", "integer_pow"}


def arithmetic(name: str, dtype: np.dtype, operands: Sequence[Node], parameter: object) -> Node:
    """An elementwise operation on operands of this type."""
    if name in COMPARISONS:
        return apply(name, *(in_signed_order(x, dtype) for x in operands))
    if name in ("max", "min", "clamp"):
        return in_signed_order(apply(name, *(in_signed_order(x, dtype) for x in operands)), dtype)
    if name in ("div", "rem") and dtype == UNSIGNED:
        return apply(f"unsigned_{name}", *operands)
    if name == "sign" and dtype == UNSIGNED:
        return convert(apply("ne", *operands, constant(0, INTEGER)), INTEGER)
    if name.startswith("shift_") or name == "population_count":
        kind = "i" if name == "shift_right_arithmetic" else "u"
        bits = wrapped(operands[0], np.dtype(f"{kind}{dtype.itemsize}"))
        return wrapped(apply(name, bits, *operands[1:]), dtype)
    result = elementwise(name, INTEGER, operands, parameter)
    return wrapped(result, dtype) if name in _MAY_OVERFLOW else result


def in_signed_order(node: Node, dtype: np.dtype) -> Node:
    """Flipping the highest bit gives a uint32 the order of an int32, and gives it back."""
    return apply("xor", node, constant(-(2**31), INTEGER)) if dtype == UNSIGNED else node


def wrapped(node: Node, dtype: np.dtype) -> Node:
    """The number that a narrow integer's bits stand for."""
    if dtype.itemsize >= 4:
        return node
    spare = constant(32 - 8 * dtype.itemsize, INTEGER)
    back = "shift_right_arithmetic" if dtype.kind == "i" else "shift_right_logical"
    return apply(back, apply("shift_left", node, spare), spare)


def from_float(node: Node, dtype: np.dtype) -> Node:
    """It saturates, as XLA's cast does."""
    if dtype == UNSIGNED:
        return elementwise("float_to_unsigned", INTEGER, [node])
    if dtype == INTEGER:
        return convert(node, INTEGER)
    low, high = (constant(x, INTEGER) for x in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return apply("clamp", low, convert(node, INTEGER), high)


def to_float(node: Node, dtype: np.dtype) -> Node:
    if dtype == UNSIGNED:
        return elementwise("unsigned_to_float", FLOAT, [node])
    return convert(node, FLOAT)
