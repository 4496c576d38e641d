"""The Legendre memory unit (Voelker, Kajić and Eliasmith, 2019)."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn._checks import Shape
from jrnn.cells._cell import Cell, step_arguments
from jrnn.cells._gated import Weights, add_bias, zero_state
from jrnn.cells._precision import cast_floats, matmul
from jrnn.cells._state import NamedState, storable_state


@storable_state
class LMUState(NamedState):
    """The state of an `LMUCell`.

    Attributes:
        h: The output, `[..., H]`.
        memory: The Legendre coefficients, `[..., memory_size·order]`, one signal after another.

    Examples:
        >>> import jrnn
        >>> jrnn.LMUCell(8, order=6, theta=20.0).initial_state((2,)).memory.shape
        (2, 6)
    """

    h: jax.Array
    memory: jax.Array


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LMUCell(Cell):
    """A Legendre memory unit: a fixed linear memory of the recent past, and a layer that reads it.

    ```text
    u  = x·E_x + h·E_h + m·E_m
    m' = A m + B u
    h' = tanh(x·W + h·R + m'·W_m + b)
    ```

    m holds the last `theta` steps of u as Legendre coefficients. A and B come from the paper's
    continuous system by zero-order hold, and are not trained. With M signals of order N, the
    parameters are `input_encoder [D, M]`, `hidden_encoder [H, M]`, `memory_encoder [M·N, M]`,
    `input_kernel [D, H]`, `recurrent_kernel [H, H]`, `memory_kernel [M·N, H]` and `bias [H]`.

    Attributes:
        hidden_size: The number of units, H.
        order: The number of coefficients a signal, N.
        theta: The length of the window, in steps.
        memory_size: The number of signals, M.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> cell = jrnn.LMUCell(8, order=6, theta=20.0)
        >>> state, ys = jrnn.run(cell, cell.init(jax.random.key(0), 3), jnp.ones((2, 5, 3)))
        >>> state.memory.shape, ys.shape
        ((2, 6), (2, 5, 8))
    """

    hidden_size: int
    _: dataclasses.KW_ONLY
    order: int
    theta: float
    memory_size: int = 1

    def __post_init__(self) -> None:
        for name in ("hidden_size", "order", "memory_size"):
            self._check_field(name, _checks.size)
        self._check_field("theta", _checks.number, positive=True)

    @property
    def output_size(self) -> int:
        """The size of h."""
        return self.hidden_size

    def init(self, key: jax.Array, input_size: int, *, dtype: DTypeLike = jnp.float32) -> Weights:
        """Draws the parameters for inputs `[..., input_size]` in float32, and casts to `dtype`."""
        inputs, units = _checks.size("input_size", input_size), self.hidden_size
        signals, coefficients = self.memory_size, self.memory_size * self.order
        encoder, kernel = initializers.lecun_uniform(), initializers.glorot_normal()
        recipes = {
            "input_encoder": (encoder, (inputs, signals)),
            "hidden_encoder": (encoder, (units, signals)),
            "memory_encoder": (initializers.zeros, (coefficients, signals)),
            "input_kernel": (kernel, (inputs, units)),
            "recurrent_kernel": (kernel, (units, units)),
            "memory_kernel": (kernel, (coefficients, units)),
            "bias": (initializers.zeros, (units,)),
        }
        keys = jax.random.split(_checks.random_key("key", key), len(recipes))
        params = {
            name: draw(own_key, shape, jnp.float32)
            for own_key, (name, (draw, shape)) in zip(keys, recipes.items(), strict=True)
        }
        return cast_floats(params, _checks.float_type("dtype", dtype))

    def initial_state(self, batch_shape: Shape, *, dtype: DTypeLike = jnp.float32) -> LMUState:
        """Zeros: h is `[*batch_shape, H]` and memory is `[*batch_shape, memory_size·order]`."""
        return LMUState(
            h=zero_state(batch_shape, self.hidden_size, dtype),
            memory=zero_state(batch_shape, self.memory_size * self.order, dtype),
        )

    def step(
        self, params: Weights, state: LMUState, x: ArrayLike, *, dtype: DTypeLike | None = None
    ) -> tuple[LMUState, jax.Array]:
        """Takes one step on `x [..., D]`, and returns the new state and its h. See `Cell.step`."""
        params, state, x, dtype = step_arguments(self, LMUCell, params, state, x, dtype)
        u = (
            matmul(x, params["input_encoder"], dtype)
            + matmul(state.h, params["hidden_encoder"], dtype)
            + matmul(state.memory, params["memory_encoder"], dtype)
        )
        memory = self._remember(state.memory, u)
        drive = (
            matmul(x, params["input_kernel"], dtype)
            + matmul(state.h, params["recurrent_kernel"], dtype)
            + matmul(memory, params["memory_kernel"], dtype)
        )
        h = jnp.tanh(add_bias(params, drive))
        return LMUState(h=h, memory=memory), h.astype(dtype)

    def _remember(self, memory: jax.Array, u: jax.Array) -> jax.Array:
        """`A m + B u` for each signal, at full precision: rounding here builds up over a window."""
        transition = jnp.asarray(_zero_order_hold(self.order, self.theta), memory.dtype)
        m_and_u = jnp.concatenate([memory.reshape(*u.shape, self.order), u[..., None]], axis=-1)
        return jnp.dot(m_and_u, transition.T, precision="highest").reshape(memory.shape)


@functools.lru_cache(maxsize=16)
def _zero_order_hold(order: int, theta: float) -> np.ndarray:
    """`[A B]`, `[order, order + 1]`: one step of `theta dm/dt = a m + b u` with u held still."""
    from scipy.linalg import expm  # slow to import, but works in float64

    i, j = np.ogrid[:order, :order]
    a = (2 * i + 1) * np.where(i < j, -1.0, (-1.0) ** (i - j + 1))
    b = (2 * i + 1) * (-1.0) ** i
    return expm(np.block([[a, b], [np.zeros((1, order + 1))]]) / theta)[:order]
