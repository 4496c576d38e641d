"""A cell that shows its whole state at every step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn._checks import Shape
from jrnn.cells._cell import Cell
from jrnn.cells._keywords import check_taken, keywords_for
from jrnn.cells._layer import Params, State, build, checked_layer, state_template


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AllStates(Cell):
    """A cell with the parameters and the state of another, whose output is that whole state.

    The outputs keep the state's types, whatever the type of the matmuls, and are zero at masked
    steps. The inner cell still gets its `extras`, its `context` and its `recurrent_dropout`.

    Attributes:
        cell: Any cell.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> cell = jrnn.LSTMCell(8)
        >>> params = cell.init(jax.random.key(0), 3)
        >>> state, ys = jrnn.run(jrnn.AllStates(cell), params, jnp.ones((2, 5, 3)))
        >>> ys.c.shape, bool((ys.c[:, -1] == state.c).all())
        ((2, 5, 8), True)
    """

    cell: Cell

    def __post_init__(self) -> None:
        if not isinstance(checked_layer("cell", self.cell), Cell):
            raise TypeError(
                f"cell must be a jrnn.Cell, but is {_checks.describe(self.cell)}. "
                "Put AllStates inside the other layer, as in Bidirectional(AllStates(cell))."
            )

    @property
    def output_size(self) -> int:
        """The size of a state that is one array of features, and otherwise the inner cell's."""
        state = state_template(self.cell, (1,))
        is_features = isinstance(state, jax.ShapeDtypeStruct) and state.ndim == 2
        return state.shape[1] if is_features else self.cell.output_size

    def init(self, key: jax.Array, input_size: int, *, dtype: DTypeLike = jnp.float32) -> Params:
        """The inner cell's parameters."""
        return build(self.cell.init, key, input_size, dtype=dtype)

    def initial_state(self, batch_shape: Shape, *, dtype: DTypeLike = jnp.float32) -> State:
        """The inner cell's initial state."""
        return build(self.cell.initial_state, batch_shape, dtype=dtype)

    def step(
        self,
        params: Params,
        state: State,
        x: ArrayLike,
        *,
        dtype: DTypeLike | None = None,
        extras: Any = None,
        context: Any = None,
        dropout_mask: jax.Array | None = None,
    ) -> tuple[State, State]:
        """Takes the inner cell's step, and returns the new state twice. See `Cell.step`."""
        inputs = {"extras": extras, "context": context, "dropout_mask": dropout_mask}
        check_taken(self.cell, **inputs)
        state, _ = self.cell.step(params, state, x, **keywords_for(self.cell, dtype, **inputs))
        return state, state

    def _takes(self, keyword: str) -> bool:
        return self.cell._takes(keyword)


def unwrapped(cell: Cell) -> Cell:
    """The cell whose equations these are."""
    return unwrapped(cell.cell) if isinstance(cell, AllStates) else cell
