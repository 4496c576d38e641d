"""The simple recurrent network (Elman, 1990)."""

import dataclasses

import jax
import jax.numpy as jnp

from jrnn import _checks
from jrnn.cells._gated import Activation, GatedCell, Gates, Weights


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ElmanCell(GatedCell):
    """A plain recurrent cell. It also takes the options of `GatedCell`.

    ```text
    h' = activation(x·W + b + h·R)
    ```

    The state is h, `[..., H]`. The parameters are `input_kernel [D, H]`,
    `recurrent_kernel [H, H]` and `bias [H]`.

    Attributes:
        activation: An elementwise function.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> cell = jrnn.ElmanCell(8, activation=jax.nn.relu)
        >>> state, ys = jrnn.run(cell, cell.init(jax.random.key(0), 3), jnp.ones((2, 5, 3)))
        >>> bool((ys >= 0).all())
        True
    """

    num_gates = 1

    activation: Activation = jnp.tanh

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_field("activation", _checks.function, example="jax.nn.relu")

    def gates(
        self, unit_params: Weights, state: jax.Array, from_input: Gates, from_hidden: Gates
    ) -> jax.Array:
        """The equation above. See `GatedCell.gates`."""
        return self.activation(from_input[0] + from_hidden[0])
