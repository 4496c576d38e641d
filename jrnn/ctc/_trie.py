"""Gives each label sequence one number, exactly, at a cost that doesn't grow with its length."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

_LARGEST_RADIX = 32
_ABSENT = 2**31 - 1

ROOT = 0  # the empty sequence


class Trie(NamedTuple):
    """Every sequence seen so far, as a tree of numbered nodes.

    A table of children with a column for each class would be as large as the logits times the beam
    width. So a label is spelled in a few digits, and each digit steps through a narrow table.
    """

    tables: tuple[Array, ...]  # one a digit, each [nodes, radix]

    @classmethod
    def empty(cls, nodes: int, classes: int, zero: Array) -> Self:
        """Room for `nodes` nodes, mapped and sharded like the int32 `zero`."""
        digits = 1
        while _LARGEST_RADIX**digits < classes:
            digits += 1
        radix = next(radix for radix in range(1, _LARGEST_RADIX + 1) if radix**digits >= classes)
        return cls((jnp.full((nodes, radix), zero + _ABSENT),) * digits)

    def extend(
        self, nodes: Array, labels: Array, unused: Array, wanted: Array
    ) -> tuple["Trie", Array]:
        """Appends a label to each node's sequence where `wanted`, and returns the resulting nodes.

        A sequence not seen before is given its entry of `unused`. Those must exceed all numbers
        given in earlier calls: keeping the minimum then keeps what a table already holds.
        """
        offered = jnp.where(wanted, unused, _ABSENT)
        tables, reached = [], nodes
        for place, table in enumerate(self.tables):
            radix = table.shape[1]
            entry = (reached, jnp.where(wanted, labels, 0) // radix**place % radix)
            tables.append(table.at[entry].min(offered, mode="promise_in_bounds"))
            reached = jnp.where(wanted, tables[-1].at[entry].get(mode="promise_in_bounds"), nodes)
        return Trie(tuple(tables)), reached
