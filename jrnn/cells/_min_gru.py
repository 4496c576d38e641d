"""The minimal GRU (Feng and others, 2024)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn._checks import Shape
from jrnn.cells._cell import Cell, step_arguments
from jrnn.cells._gated import Weights, add_bias, lecun_normal, zero_state
from jrnn.cells._precision import cast_floats, matmul


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MinGRUCell(Cell):
    """A GRU whose gate and candidate read only the input, so that it has no recurrent matrix.

    ```text
    z, n = x·W + b
    h' = (1 - sigmoid(z)) * h + sigmoid(z) * n
    ```

    The state is h, `[..., H]`. The parameters are `input_kernel [D, 2H]` and `bias [2H]`.

    Attributes:
        hidden_size: The number of units, H.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> cell = jrnn.MinGRUCell(8)
        >>> state, ys = jrnn.run(cell, cell.init(jax.random.key(0), 3), jnp.ones((2, 5, 3)))
        >>> state.shape, ys.shape
        ((2, 8), (2, 5, 8))
    """

    hidden_size: int

    def __post_init__(self) -> None:
        self._check_field("hidden_size", _checks.size)

    @property
    def output_size(self) -> int:
        """The size of h."""
        return self.hidden_size

    def init(self, key: jax.Array, input_size: int, *, dtype: DTypeLike = jnp.float32) -> Weights:
        """Draws the parameters for inputs `[..., input_size]` in float32, and casts to `dtype`."""
        shape = (_checks.size("input_size", input_size), 2 * self.hidden_size)
        params = {
            "input_kernel": lecun_normal(_checks.random_key("key", key), shape),
            "bias": jnp.zeros(shape[1], jnp.float32),
        }
        return cast_floats(params, _checks.float_type("dtype", dtype))

    def initial_state(self, batch_shape: Shape, *, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Zeros, `[*batch_shape, H]`."""
        return zero_state(batch_shape, self.hidden_size, dtype)

    def step(
        self, params: Weights, state: jax.Array, x: ArrayLike, *, dtype: DTypeLike | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Takes one step on `x [..., D]`, and returns the new h twice. See `Cell.step`."""
        params, state, x, dtype = step_arguments(self, MinGRUCell, params, state, x, dtype)
        z, n = jnp.split(add_bias(params, matmul(x, params["input_kernel"], dtype)), 2, axis=-1)
        z = jax.nn.sigmoid(z)
        h = (1 - z) * state + z * n
        return h, h.astype(dtype)
