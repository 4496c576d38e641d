"""A layer that always reads backwards, which some weight formats can describe."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn._checks import Shape
from jrnn.cells._layer import Layer, Params, State, build, checked_layer


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Reversed(Layer):
    """`cell`, run with `reverse` turned round. Its parameters and state are the cell's own."""

    cell: Layer

    def __post_init__(self) -> None:
        self._check_field("cell", checked_layer)

    @property
    def output_size(self) -> int:
        return self.cell.output_size

    def _takes(self, keyword: str) -> bool:
        return self.cell._takes(keyword)

    def init(self, key: jax.Array, input_size: int, *, dtype: DTypeLike = jnp.float32) -> Params:
        return build(self.cell.init, key, input_size, dtype=dtype)

    def initial_state(self, batch_shape: Shape, *, dtype: DTypeLike = jnp.float32) -> State:
        return build(self.cell.initial_state, batch_shape, dtype=dtype)
