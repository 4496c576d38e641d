"""The scalar LSTM of the xLSTM paper (Beck and others, 2024)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn._checks import Shape
from jrnn._errors import ShapeError
from jrnn.cells._cell import Cell, step_arguments
from jrnn.cells._gated import Weights, add_bias, lecun_normal, orthogonal, zero_state
from jrnn.cells._precision import cast_floats, matmul
from jrnn.cells._state import NamedState, storable_state

# The most by which the log of the forget gate may exceed that of the input gate in an empty memory.
_EMPTY_LEAD = 10.0


@storable_state
class SLSTMState(NamedState):
    """The state of an `SLSTMCell`. Each part is `[..., H]`.

    Attributes:
        h: The output.
        c: The memory cell, divided by exp(m).
        n: The normaliser, divided by exp(m). It is 0 until the first step.
        m: The stabiliser.

    Examples:
        >>> import jrnn
        >>> jrnn.SLSTMCell(8).initial_state((2,)).n.shape
        (2, 8)
    """

    h: jax.Array
    c: jax.Array
    n: jax.Array
    m: jax.Array


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SLSTMCell(Cell):
    """An LSTM with an exponential input gate, a normaliser, and heads that don't hear each other.

    ```text
    i, f, g, o = x·W + b + h·R
    m' = max(log sigmoid(f) + m, i)
    c' = exp(log sigmoid(f) + m - m') * c + exp(i - m') * tanh(g)
    n' = exp(log sigmoid(f) + m - m') * n + exp(i - m')
    h' = sigmoid(o) * c' / n'
    ```

    m keeps the exponentials finite, and cancels in h. Where n is 0, as at the first step, m' is at
    most i + 10, so that n' can't underflow.

    The parameters are `input_kernel [D, 4H]`, `bias [4H]` and `recurrent_kernel [heads, K, 4K]`,
    the diagonal blocks of R for heads of K = H / heads units. Each last axis holds i, f, g and o.

    Attributes:
        hidden_size: The number of units, H.
        num_heads: The number of heads, which must divide H.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> cell = jrnn.SLSTMCell(8, num_heads=2)
        >>> params = cell.init(jax.random.key(0), 3)
        >>> state, ys = jrnn.run(cell, params, jnp.ones((2, 5, 3)))
        >>> params["recurrent_kernel"].shape, ys.shape
        ((2, 4, 16), (2, 5, 8))
    """

    hidden_size: int
    num_heads: int = 1

    def __post_init__(self) -> None:
        self._check_field("hidden_size", _checks.size)
        self._check_field("num_heads", _checks.size)
        if self.hidden_size % self.num_heads:
            raise ShapeError(
                f"num_heads must divide hidden_size, {self.hidden_size}, but is {self.num_heads}."
            )

    @property
    def output_size(self) -> int:
        """The size of h."""
        return self.hidden_size

    def init(self, key: jax.Array, input_size: int, *, dtype: DTypeLike = jnp.float32) -> Weights:
        """Draws the parameters for inputs `[..., input_size]` in float32, and casts to `dtype`."""
        input_key, recurrent_key = jax.random.split(_checks.random_key("key", key))
        inputs, width = _checks.size("input_size", input_size), 4 * self.hidden_size
        head_size = self.hidden_size // self.num_heads
        draw_gate = jax.vmap(lambda key: orthogonal(key, (head_size, head_size)))
        gates = [draw_gate(keys) for keys in jax.random.split(recurrent_key, (4, self.num_heads))]
        params = {
            "input_kernel": lecun_normal(input_key, (inputs, width)),
            "recurrent_kernel": jnp.concatenate(gates, axis=-1),
            "bias": jnp.zeros(width, jnp.float32),
        }
        return cast_floats(params, _checks.float_type("dtype", dtype))

    def initial_state(self, batch_shape: Shape, *, dtype: DTypeLike = jnp.float32) -> SLSTMState:
        """Zeros, each `[*batch_shape, H]`."""
        h, c, n, m = (zero_state(batch_shape, self.hidden_size, dtype) for _ in range(4))
        return SLSTMState(h=h, c=c, n=n, m=m)

    def step(
        self, params: Weights, state: SLSTMState, x: ArrayLike, *, dtype: DTypeLike | None = None
    ) -> tuple[SLSTMState, jax.Array]:
        """Takes one step on `x [..., D]`, and returns the new state and its h. See `Cell.step`."""
        params, state, x, dtype = step_arguments(self, SLSTMCell, params, state, x, dtype)
        from_input = add_bias(params, matmul(x, params["input_kernel"], dtype))
        heads = state.h.reshape(*x.shape[:-1], self.num_heads, self.hidden_size // self.num_heads)
        from_heads = jnp.einsum(
            "...nk,nkg->...ng",
            heads.astype(dtype),
            params["recurrent_kernel"].astype(dtype),
            preferred_element_type=state.h.dtype,
        )
        from_hidden = (gate.reshape(state.h.shape) for gate in jnp.split(from_heads, 4, axis=-1))
        i, f, g, o = map(jnp.add, jnp.split(from_input, 4, axis=-1), from_hidden)
        kept = jax.nn.log_sigmoid(f) + state.m
        kept = jnp.where(state.n == 0, jnp.minimum(kept, i + _EMPTY_LEAD), kept)
        m = jnp.maximum(kept, i)
        forget, write = jnp.exp(kept - m), jnp.exp(i - m)
        c = forget * state.c + write * jnp.tanh(g)
        n = forget * state.n + write
        h = jax.nn.sigmoid(o) * c / n
        return SLSTMState(h=h, c=c, n=n, m=m), h.astype(dtype)
