"""Computes the large gradients that `passes/sink.py` took out of the backward kernel."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.recurrence.host.columns import read_through
from pallas_kernels.recurrence.ir.graph import ancestors
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.operations import FLOAT


def sum_over_steps(
    term: Node, arrays: Mapping[str, jax.Array], mask: jax.Array | None
) -> jax.Array:
    """A flat node of some arrays `[B or 1, T or 1, size]`, summed over T. XLA stores no term."""
    values: dict[Node, jax.Array] = {}
    for node in ancestors([term]):
        if node.operation == "input":
            values[node] = arrays[node.parameter].astype(node.dtype)
        else:
            values[node] = _compute(node, [values[operand] for operand in node.operands])
    terms = values[term] if mask is None else jnp.where(mask[..., None], values[term], 0)
    return terms.sum(axis=1)


def _compute(node: Node, operands: list[jax.Array]) -> jax.Array:
    own = node.parameter
    match node.operation, operands:
        case "constant" | "array", _:
            return jnp.asarray(own.make() if node.shape else own).reshape(1, 1, -1)
        case "view", [x]:
            return read_through(x, own)
        case "place", _:
            leading = jnp.broadcast_shapes(*(x.shape[:2] for x in operands))
            whole = jnp.zeros((*leading, node.size), node.dtype)
            for region, x in reversed(list(zip(own, operands, strict=True))):
                whole = whole.at[..., region.positions()].set(x) if region else whole + x
            return whole
        case "fold", [x]:
            terms = jnp.broadcast_to(x, (*x.shape[:2], own.terms * node.size))
            return terms.reshape(*x.shape[:2], own.terms, -1).sum(axis=2)
    special: dict[str, Callable[..., Any]] = {
        "convert_element_type": lambda x: x.astype(node.dtype),
        "round_to": lambda x: x.astype(own).astype(FLOAT),
        "integer_pow": lambda x: x**own,
        "one_minus_square": lambda x: 1 - x * x,
        "and": jnp.bitwise_and,
    }
    function = special.get(node.operation) or getattr(lax, node.operation)
    return function(*jnp.broadcast_arrays(*operands))
