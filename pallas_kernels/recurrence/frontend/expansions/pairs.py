"""Complex numbers and keys, each of which the kernels hold as two numbers.

An operation takes its operands' parts, and joins those of its result. Taking the parts of what was
just joined then cancels, and leaves only real arithmetic.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.recurrence.frontend.expansions.random_numbers import unwrap, wrap
from pallas_kernels.recurrence.frontend.trace import call, rebind
from pallas_kernels.recurrence.ir.nodes import Node, constant
from pallas_kernels.recurrence.ir.operations import BOOL

Array = jax.Array


def is_complex(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.complexfloating)


def is_pair(array: Any) -> bool:
    return is_complex(array) or jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def to_parts(arrays: Iterable[Array]) -> list[Array]:
    """The arrays, with two of the same shape in place of each pair."""

    def parts(array: Array) -> Sequence[Array]:
        if is_complex(array):
            return lax.real(array), lax.imag(array)
        return jnp.unstack(unwrap(array), axis=-1) if is_pair(array) else [array]

    return [part for array in arrays for part in parts(array)]


def from_parts(parts: Iterable[Array], likes: Iterable[Any]) -> list[Array]:
    """`to_parts` undone, for arrays with the types of `likes`."""
    remaining = iter(parts)

    def joined(like: Any) -> Array:
        if not is_pair(like):
            return next(remaining)
        both = next(remaining), next(remaining)
        return lax.complex(*both) if is_complex(like) else wrap(jnp.stack(both, -1))

    return list(map(joined, likes))


def cancel(node: Node, operands: Sequence[Node], _: Any) -> list[Node] | None:
    """A part of a pair, where that is at hand."""
    [pair], is_imaginary = operands, node.operation == "imag"
    match pair.operation, pair.operands:
        case "complex" | "random_wrap", parts:
            part = parts[is_imaginary]  # `complex` broadcasts its operands
            is_whole = part.shape == node.shape
            return [part if is_whole else call(lambda x: jnp.broadcast_to(x, node.shape), part)]
        case "constant", _:
            return [
                constant(pair.parameter.imag if is_imaginary else pair.parameter.real, node.dtype)
            ]
        case "convert_element_type", [source] if not is_complex(source):
            return [
                call(
                    lambda x: (
                        jnp.zeros_like(x, node.dtype) if is_imaginary else x.astype(node.dtype)
                    ),
                    source,
                )
            ]
        case "broadcast_in_dim", [source] if is_complex(source):
            take = lax.imag if is_imaginary else lax.real
            return call(lambda z: rebind(pair.parameter.equation, take(z)), source)
    return None


def part_by_part(equation: Any, *arrays: Array) -> list[Array]:
    """A move, or another operation that is linear with real coefficients."""

    def on_part(index: int) -> Sequence[Array]:
        options = {}
        if (fill := equation.params.get("fill_value")) is not None:
            options["fill_value"] = float((np.real, np.imag)[index](fill))
        return rebind(
            equation, *(to_parts([x])[index if is_pair(x) else 0] for x in arrays), **options
        )

    results = (part for pair in zip(on_part(0), on_part(1), strict=True) for part in pair)
    return from_parts(results, (variable.aval for variable in equation.outvars))


def bilinear(equation: Any, left: Array, right: Array) -> Array:
    """A product, of entries or of matrices."""
    dtype = equation.outvars[0].aval.dtype
    types = {"preferred_element_type", "out_dtype"}.intersection(equation.params)
    (a, b), (c, d) = (to_parts([x.astype(dtype)]) for x in (left, right))

    def times(x: Array, y: Array) -> Array:
        return rebind(equation, x, y, **dict.fromkeys(types))[0]

    return lax.complex(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _convert(x: Array, *, new_dtype: Any) -> Array:
    if not jnp.issubdtype(new_dtype, jnp.complexfloating):
        return (x != 0 if new_dtype == BOOL else x.real).astype(new_dtype)
    real = jnp.finfo(new_dtype).dtype
    return lax.complex(x.real.astype(real), jnp.imag(x).astype(real))


def _divide(x: Array, y: Array) -> Array:
    """Scaled, so that no square overflows."""
    scale = lax.stop_gradient(jnp.maximum(jnp.abs(y.real), jnp.abs(y.imag)))
    c, d = y.real / scale, y.imag / scale
    divisor = c * y.real + d * y.imag
    return lax.complex((x.real * c + x.imag * d) / divisor, (x.imag * c - x.real * d) / divisor)


def _exp(z: Array) -> Array:
    size = jnp.exp(z.real)
    return lax.complex(size * jnp.cos(z.imag), size * jnp.sin(z.imag))


def _power(z: Array, *, y: int) -> Array:
    power = functools.reduce(jnp.multiply, [z] * abs(y)) if y else jnp.ones_like(z)
    return power if y >= 0 else 1 / power


COMPLEX: dict[str, Callable[..., Array]] = {
    "convert_element_type": _convert,
    "div": _divide,
    "exp": _exp,
    "integer_pow": _power,
    "square": lambda z: z * z,
    "conj": lambda z: lax.complex(z.real, -jnp.imag(z)),
    "abs": lambda z: jnp.hypot(z.real, z.imag),
    "log": lambda z: lax.complex(jnp.log(jnp.abs(z)), jnp.arctan2(z.imag, z.real)),
    "eq": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
    "ne": lambda x, y: (x.real != y.real) | (x.imag != y.imag),
}
