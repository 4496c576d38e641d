"""The gated recurrent unit (Cho and others, 2014)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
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
)
from jrnn.cells._layer_norm import init_scales, normalize
from jrnn.cells._precision import matmul


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GRUCell(GatedCell):
    """A gated recurrent unit. It also takes the options of `GatedCell`.

    ```text
    r  = sigmoid(x·W_r + b_r + h·R_r)
    z  = sigmoid(x·W_z + b_z + h·R_z)
    n  = tanh(x·W_n + b_n + r * (h·R_n + candidate_bias))
    h' = (1 - z) * n + z * h
    ```

    The state is h, `[..., H]`. The parameters are `input_kernel [D, 3H]`,
    `recurrent_kernel [H, 3H]`, `bias [3H]` and `candidate_bias [H]`.

    Attributes:
        state_activation: An elementwise function in place of the tanh.
        gate_activation: An elementwise function in place of both sigmoids.
        reset_after: Whether r is applied after the recurrent matmul, as above and in PyTorch and
            cuDNN. If False, `n = tanh(x·W_n + b_n + (r * h)·R_n)` as in the paper, and there is
            no `candidate_bias`.
        layer_norm: Whether to normalise both matmuls, r and z together and n apart, with
            `input_scale` and `recurrent_scale` `[3H]`.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> cell = jrnn.GRUCell(8)
        >>> state, ys = jrnn.run(cell, cell.init(jax.random.key(0), 3), jnp.ones((2, 5, 3)))
        >>> state.shape, ys.shape
        ((2, 8), (2, 5, 8))
    """

    num_gates = 3

    reset_after: bool = True
    layer_norm: bool = False
    state_activation: Activation = jnp.tanh
    gate_activation: Activation = jax.nn.sigmoid

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_field("reset_after", _checks.flag)
        self._check_field("layer_norm", _checks.flag)
        self._check_field("state_activation", _checks.function, example="jax.nn.relu")
        self._check_field("gate_activation", _checks.function, example="jax.nn.hard_sigmoid")

    def step(
        self,
        params: Weights,
        state: jax.Array,
        x: ArrayLike,
        *,
        dtype: DTypeLike | None = None,
        dropout_mask: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Takes one step on `x [..., D]`. See `GatedCell.step`."""
        params, state, x, dtype = step_arguments(self, GRUCell, params, state, x, dtype)
        h = entering(state, dropout_mask)
        from_input = matmul(x, params["input_kernel"], dtype)
        from_input = add_bias(params, self._normalized(params, "input_scale", from_input))
        if self.reset_after:
            from_hidden = matmul(h, params["recurrent_kernel"], dtype)
            from_hidden = self._normalized(params, "recurrent_scale", from_hidden)
        else:

            def recall(h: jax.Array, columns: slice) -> jax.Array:
                product = matmul(h, params["recurrent_kernel"][:, columns], dtype)
                if self.layer_norm:
                    return normalize(product, params["recurrent_scale"][columns])
                return product

            size = self.hidden_size
            for_r, for_z = jnp.split(recall(h, slice(None, 2 * size)), 2, axis=-1)
            r = self.gate_activation(jnp.split(from_input, 3, axis=-1)[0] + for_r)
            for_n = recall(r * h, slice(2 * size, None))
            from_hidden = jnp.concatenate([for_r, for_z, for_n], axis=-1)
        new_state = apply_gates(self, params, state, from_input, from_hidden)
        return step_result(self, GRUCell, new_state, state, dtype)

    def gates(
        self, unit_params: Weights, state: jax.Array, from_input: Gates, from_hidden: Gates
    ) -> jax.Array:
        """The equations above. See `GatedCell.gates`."""
        r = self.gate_activation(from_input[0] + from_hidden[0])
        z = self.gate_activation(from_input[1] + from_hidden[1])
        recalled = from_hidden[2]
        if self.reset_after:
            recalled = r * (recalled + unit_params["candidate_bias"] if self.use_bias else recalled)
        n = self.state_activation(from_input[2] + recalled)
        return (1 - z) * n + z * state

    def init_unit_params(self, key: jax.Array, dtype: DTypeLike) -> Weights:
        """The bias inside the reset product."""
        if self.reset_after and self.use_bias:
            return {
                "candidate_bias": self._draw("bias_init", key, (self.hidden_size,)).astype(dtype)
            }
        return {}

    def _normalized(self, params: Weights, scale: str, product: jax.Array) -> jax.Array:
        """A product `[..., 3H]` after any layer norm, which takes r and z together and n apart."""
        if not self.layer_norm:
            return product
        cut = [2 * self.hidden_size]
        parts = map(normalize, jnp.split(product, cut, axis=-1), jnp.split(params[scale], cut))
        return jnp.concatenate(list(parts), axis=-1)

    def _init_mixing_params(self, key: jax.Array) -> Weights:
        return init_scales(3 * self.hidden_size) if self.layer_norm else {}
