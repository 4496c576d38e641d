"""A cell's `gates`, traced once, and which of its gates need only the sum of their two inputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jrnn.cells._gated import MATMUL_PARAMS, GatedCell, Gates, Weights, hidden_of
from jrnn.cells._layer import State
from jrnn.recurrence._steps import checked_new_state


@dataclasses.dataclass(frozen=True, eq=False)
class TracedGates:
    """`gates` as a jaxpr. JAX calls a derivative's rule late, when a closure may have changed.

    Attributes:
        jaxpr: Takes the leaves of `(from_input, from_hidden, unit_params, state)`.
        summed: For each gate, whether its two inputs are used only in `from_input + from_hidden`.
    """

    jaxpr: ClosedJaxpr
    summed: tuple[bool, ...]

    @classmethod
    def of(cls, cell: GatedCell, params: Weights, state: State) -> "TracedGates":
        """Traces a cell whose options mix no units."""

        def gates(from_input: Gates, from_hidden: Gates, params: Weights, state: State) -> State:
            params = cell._unit_params(params, from_input[0])
            new_state = cell.gates(params, state, from_input, from_hidden)
            return checked_new_state(cell, state, new_state)

        count = cell.num_gates
        inputs = (jnp.zeros_like(hidden_of(state)),) * count
        traced = jax.make_jaxpr(gates)(inputs, inputs, unit_params_of(params), state)
        variables = traced.jaxpr.invars
        pairs = zip(variables[:count], variables[count : 2 * count], strict=True)
        return cls(traced, tuple(_only_added(traced, pair) for pair in pairs))

    @property
    def closes_over_tracers(self) -> bool:
        """Whether `gates` reads a traced value that isn't among its arguments."""
        return any(isinstance(value, jax.core.Tracer) for value in self.jaxpr.consts)

    def residuals(self, params: Weights, state: State) -> float:
        """What JAX keeps of each step to differentiate the gates, in multiples of the size of h."""

        def linearized(states: State) -> Any:
            inputs = (hidden_of(states),) * len(self.summed)
            over_time = jax.vmap(self, (0, 0, None, 0))
            return jax.linearize(over_time, inputs, inputs, unit_params_of(params), states)[1]

        h, states = hidden_of(state), jax.tree.map(lambda leaf: leaf[None], state)
        kept = jax.tree.leaves(jax.eval_shape(linearized, states))
        return sum(leaf.dtype.itemsize for leaf in kept if leaf.ndim > h.ndim) / h.dtype.itemsize

    def __call__(
        self, from_input: Gates, from_hidden: Gates, unit_params: Weights, state: State
    ) -> State:
        leaves = jax.tree.leaves((from_input, from_hidden, unit_params, state))
        return jax.tree.unflatten(jax.tree.structure(state), jaxpr_as_fun(self.jaxpr)(*leaves))


def unit_params_of(params: Weights) -> Weights:
    """The parameters that no matmul takes."""
    return {name: value for name, value in params.items() if name not in MATMUL_PARAMS}


def _only_added(traced: ClosedJaxpr, pair: Sequence[Any]) -> bool:
    """Whether every use of either variable adds it to the other."""

    def count_in(variables: Sequence[Any]) -> int:
        return sum(any(variable is member for variable in variables) for member in pair)

    uses = [equation for equation in traced.jaxpr.eqns if count_in(equation.invars)]
    return not count_in(traced.jaxpr.outvars) and all(
        use.primitive is jax.lax.add_p and count_in(use.invars) == 2 for use in uses
    )
