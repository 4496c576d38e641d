"""The minimal gated unit (Zhou and others, 2016), in the form that Flax's `MGUCell` has."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn.cells._gated import Activation, GatedCell, Gates, Weights


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MGUCell(GatedCell):
    """A GRU whose two gates are one. `interop.from_flax` makes it.

    ```text
    f  = sigmoid(x·W_f + b_f + h·R_f)
    n  = tanh(x·W_n + b_n + f * (h·R_n + candidate_bias))
    h' = (1 - f) * n + f * h
    ```

    Attributes:
        reset_gate: If False, `n = tanh(x·W_n + b_n + h·R_n)` and there is no `candidate_bias`.
        state_activation: An elementwise function in place of the tanh.
        gate_activation: An elementwise function in place of the sigmoid.
    """

    num_gates = 2

    reset_gate: bool = True
    state_activation: Activation = jnp.tanh
    gate_activation: Activation = jax.nn.sigmoid

    def gates(
        self, unit_params: Weights, state: jax.Array, from_input: Gates, from_hidden: Gates
    ) -> jax.Array:
        """The equations above. See `GatedCell.gates`."""
        f = self.gate_activation(from_input[0] + from_hidden[0])
        recalled = from_hidden[1]
        if self.reset_gate:
            recalled = f * (recalled + unit_params["candidate_bias"] if self.use_bias else recalled)
        n = self.state_activation(from_input[1] + recalled)
        return (1 - f) * n + f * state

    def init_unit_params(self, key: jax.Array, dtype: DTypeLike) -> Weights:
        """The bias inside the reset product."""
        if not (self.reset_gate and self.use_bias):
            return {}
        return {"candidate_bias": self._draw("bias_init", key, (self.hidden_size,)).astype(dtype)}
