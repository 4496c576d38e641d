"""The gated recurrent unit (Cho and others, 2014)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn.cells._gated import Activation, GatedCell, Gates, Weights, add_bias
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
            cuDNN. If False, `n = tanh(x·W_n + b_n + (r * h)·R_n)` as in the paper, there is no
            `candidate_bias`, and the cell runs on scan.
        layer_norm: Whether to normalise both matmuls, r and z together and n apart, with
            `input_scale` and `recurrent_scale` `[3H]`. Runs on scan.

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

    def _from_input(self, params: Weights, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        if not self.layer_norm:
            return super()._from_input(params, x, dtype)
        products = [self._product(params, "input", x, part, dtype) for part in self._parts()]
        return add_bias(params, jnp.concatenate(products, axis=-1))

    def _advance(
        self,
        params: Weights,
        state: jax.Array,
        from_input: jax.Array,
        h: jax.Array,
        dtype: DTypeLike,
    ) -> jax.Array:
        if not self._mixing_option():
            return super()._advance(params, state, from_input, h, dtype)
        gate_part, candidate_part = self._parts()
        for_gates = self._product(params, "recurrent", h, gate_part, dtype)
        if not self.reset_after:
            for_reset = (from_input[..., gate_part] + for_gates)[..., : self.hidden_size]
            h = self.gate_activation(for_reset) * h
        for_candidate = self._product(params, "recurrent", h, candidate_part, dtype)
        from_hidden = jnp.concatenate([for_gates, for_candidate], axis=-1)
        return self.gates(*self._gate_arguments(params, state, from_input, from_hidden))

    def _parts(self) -> tuple[slice, slice]:
        """The columns of r and z, and those of n."""
        return slice(None, 2 * self.hidden_size), slice(2 * self.hidden_size, None)

    def _product(
        self, params: Weights, side: str, x: jax.Array, columns: slice, dtype: DTypeLike
    ) -> jax.Array:
        product = matmul(x, params[f"{side}_kernel"][:, columns], dtype)
        return normalize(product, params[f"{side}_scale"][columns]) if self.layer_norm else product

    def _init_mixing_params(self, key: jax.Array) -> Weights:
        return init_scales(3 * self.hidden_size) if self.layer_norm else {}

    def _mixing_option(self) -> str | None:
        if self.layer_norm:
            return "layer_norm"
        return None if self.reset_after else "reset_after=False"
