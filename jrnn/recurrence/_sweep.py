"""What an engine is given for one pass over time."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jrnn.cells._layer import State


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sweep:
    """One direction's inputs. Every array has the batch as its first axis.

    Attributes:
        state: The state to start from, in float32 or float64.
        resets: `[B, T]`, True where the state is replaced by the cell's initial state just before
            that step is processed, whichever way time runs, and whether or not the step is masked.
        keep: `[B, H]`, recurrent dropout's scaled mask.
    """

    state: State
    resets: jax.Array | None = None
    keep: jax.Array | None = None


def where_rows(condition: jax.Array, chosen: Any, other: Any) -> Any:
    """`jnp.where` over two pytrees, with a condition on the leading axes of their leaves."""

    def where(chosen: jax.Array, other: jax.Array) -> jax.Array:
        rows = jnp.expand_dims(condition, range(condition.ndim, chosen.ndim))
        return jnp.where(rows, chosen, other)

    return jax.tree.map(where, chosen, other)
