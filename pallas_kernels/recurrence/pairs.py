"""Arithmetic on a thread's two neighbouring units.

Memory is read and written a pair at a time, and a gate function takes one unit at a time.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from pallas_kernels.simt import Value

Pair = list[Value]


def by_unit(slices: Sequence[Pair]) -> list[list[Value]]:
    """Turns slices of pairs into each unit's values."""
    return [[pair[unit] for pair in slices] for unit in (0, 1)]


def by_slice(units: Sequence[Sequence[Value]]) -> list[Pair]:
    """Turns each unit's values into slices of pairs."""
    return [list(pair) for pair in zip(*units, strict=True)]


def select(condition: Value, chosen: Sequence[Value], others: Sequence[Any]) -> list[Value]:
    return [jnp.where(condition, a, b) for a, b in zip(chosen, others, strict=True)]


def add(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    return [a + b for a, b in zip(left, right, strict=True)]


def drop_out(pair: Pair, factors: Sequence[Pair]) -> Pair:
    """`pair` times recurrent dropout's mask, if there is one."""
    return [a * b for a, b in zip(pair, factors[0], strict=True)] if factors else pair


def total(terms: Sequence[Value]) -> Value:
    """A sum as a tree, whose additions don't wait for one another."""
    half = len(terms) // 2
    return terms[0] if len(terms) == 1 else total(terms[:half]) + total(terms[half:])
