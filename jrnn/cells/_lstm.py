"""Long short-term memory (Hochreiter and Schmidhuber, 1997; Gers and others, 2000)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn._checks import Shape
from jrnn.cells._cell import step_arguments
from jrnn.cells._gated import (
    Activation,
    GatedCell,
    Gates,
    Weights,
    add_bias,
    apply_gates,
    entering,
    step_result,
    zero_state,
)
from jrnn.cells._layer_norm import init_scales, normalize
from jrnn.cells._precision import matmul
from jrnn.cells._state import NamedState, storable_state


@storable_state
class LSTMState(NamedState):
    """The state of an `LSTMCell`.

    It is built by keyword and can't be unpacked, since libraries disagree on the order of the two.

    Attributes:
        h: The output, `[..., H]`, or `[..., projection_size]`.
        c: The memory cell, `[..., H]`.

    Examples:
        >>> import jax.numpy as jnp, jrnn
        >>> jrnn.LSTMState(h=jnp.zeros((2, 8)), c=jnp.ones((2, 8))).c.shape
        (2, 8)
    """

    h: jax.Array
    c: jax.Array


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LSTMCell(GatedCell):
    """A long short-term memory cell. It also takes the options of `GatedCell`.

    ```text
    i, f, g, o = x·W + b + h·R
    c' = sigmoid(f + forget_bias) * c + sigmoid(i) * tanh(g)
    h' = sigmoid(o) * tanh(c')
    ```

    The parameters are `input_kernel [D, 4H]`, `recurrent_kernel [H, 4H]` and `bias [4H]`.

    Attributes:
        state_activation: An elementwise function in place of both tanhs.
        gate_activation: An elementwise function in place of the three sigmoids.
        forget_bias: A constant added to f at each step.
        cell_clip: If given, c' is clipped to this magnitude.
        peephole: Whether i and f see c, and o sees c', through `input_peephole`,
            `forget_peephole` and `output_peephole`, each `[H]`.
        projection_size: If given, h' is multiplied by `projection_kernel [H, P]`, so that h is
            `[..., P]` and `recurrent_kernel` is `[P, 4H]`.
        layer_norm: Whether to normalise x·W, h·R and the c' inside the tanh, with `input_scale`
            and `recurrent_scale` `[4H]`, and `cell_scale` and `cell_offset` `[H]`.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> cell = jrnn.LSTMCell(8)
        >>> params = cell.init(jax.random.key(0), 3)
        >>> state, y = cell.step(params, cell.initial_state((2,)), jnp.ones((2, 3)))
        >>> state.c.shape, y.shape
        ((2, 8), (2, 8))
    """

    num_gates = 4

    forget_bias: float = 0.0
    cell_clip: float | None = None
    peephole: bool = False
    projection_size: int | None = None
    layer_norm: bool = False
    state_activation: Activation = jnp.tanh
    gate_activation: Activation = jax.nn.sigmoid

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_field("forget_bias", _checks.number)
        self._check_field("peephole", _checks.flag)
        self._check_field("layer_norm", _checks.flag)
        self._check_field("state_activation", _checks.function, example="jax.nn.relu")
        self._check_field("gate_activation", _checks.function, example="jax.nn.hard_sigmoid")
        if self.cell_clip is not None:
            self._check_field("cell_clip", _checks.number, positive=True)
        if self.projection_size is not None:
            self._check_field("projection_size", _checks.size)

    def step(
        self,
        params: Weights,
        state: LSTMState,
        x: ArrayLike,
        *,
        dtype: DTypeLike | None = None,
        dropout_mask: jax.Array | None = None,
    ) -> tuple[LSTMState, jax.Array]:
        """Takes one step on `x [..., D]`. See `GatedCell.step`."""
        params, state, x, dtype = step_arguments(self, LSTMCell, params, state, x, dtype)
        h = entering(state, dropout_mask)
        from_input = matmul(x, params["input_kernel"], dtype)
        if self.layer_norm:
            from_input = normalize(from_input, params["input_scale"])
        from_input = add_bias(params, from_input)
        from_hidden = matmul(h, params["recurrent_kernel"], dtype)
        if self.layer_norm:
            from_hidden = normalize(from_hidden, params["recurrent_scale"])
        new_state = apply_gates(self, params, state, from_input, from_hidden)
        if self.projection_size:
            h = matmul(new_state.h, params["projection_kernel"], dtype)
            new_state = dataclasses.replace(new_state, h=h)
        return step_result(self, LSTMCell, new_state, state, dtype)

    def gates(
        self, unit_params: Weights, state: LSTMState, from_input: Gates, from_hidden: Gates
    ) -> LSTMState:
        """The equations above. See `GatedCell.gates`."""
        gate, activation = self.gate_activation, self.state_activation
        i, f, g, o = (x + h for x, h in zip(from_input, from_hidden, strict=True))
        if self.peephole:
            i += unit_params["input_peephole"] * state.c
            f += unit_params["forget_peephole"] * state.c
        if self.forget_bias:
            f += self.forget_bias
        c = gate(f) * state.c + gate(i) * activation(g)
        if self.cell_clip is not None:
            c = jnp.clip(c, -self.cell_clip, self.cell_clip)
        if self.peephole:
            o += unit_params["output_peephole"] * c
        shown = c
        if self.layer_norm:
            shown = normalize(c, unit_params["cell_scale"]) + unit_params["cell_offset"]
        return LSTMState(h=gate(o) * activation(shown), c=c)

    def init_unit_params(self, key: jax.Array, dtype: DTypeLike) -> Weights:
        """The peepholes, which start at zero, and the scale and offset of the normalised c."""
        fills: dict[str, int] = {}
        if self.peephole:
            fills |= {"input_peephole": 0, "forget_peephole": 0, "output_peephole": 0}
        if self.layer_norm:
            fills |= {"cell_scale": 1, "cell_offset": 0}
        return {name: jnp.full(self.hidden_size, fill, dtype) for name, fill in fills.items()}

    @property
    def output_size(self) -> int:
        """The size of h: `projection_size` if given, or else `hidden_size`."""
        return self.projection_size or self.hidden_size

    def initial_state(self, batch_shape: Shape, *, dtype: DTypeLike = jnp.float32) -> LSTMState:
        """Zeros: h is `[*batch_shape, output_size]` and c is `[*batch_shape, H]`."""
        return LSTMState(
            h=zero_state(batch_shape, self.output_size, dtype),
            c=zero_state(batch_shape, self.hidden_size, dtype),
        )

    def _init_mixing_params(self, key: jax.Array) -> Weights:
        params = init_scales(4 * self.hidden_size) if self.layer_norm else {}
        if self.projection_size:
            shape = (self.hidden_size, self.projection_size)
            params["projection_kernel"] = self._draw("kernel_init", key, shape)
        return params
