"""Whether a cell's step is just two matmuls and its `gates`, and those gates, traced once."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.typing import DTypeLike

from jrnn.cells._gated import MATMUL_PARAMS, GatedCell, Gates, Weights, hidden_of, unit_params_like
from jrnn.cells._key import attributes
from jrnn.cells._layer import State, checked_result
from jrnn.cells._precision import is_float
from jrnn.cells._step import take_step


def has_gated_step(cell: GatedCell, dtype: DTypeLike, arguments: Sequence[Any]) -> bool:
    """Whether the cell's step on these arguments of `take_step` is `gates(state, x·W + b, h·R)`.

    That is so if it traces to the same program as `GatedCell`'s own methods. Both are traced on a
    copy of the cell whose gates are one opaque operation, so only what surrounds them is compared.
    """
    plain = {"step": GatedCell.step, "_step_equations": GatedCell._step_equations}
    if all(getattr(type(cell), name) is method for name, method in plain.items()):
        return True
    copy = object.__new__(type(cell))
    for name, value in attributes(cell):
        object.__setattr__(copy, name, value)
    vars(copy)["gates"] = lambda *arguments: jax.lax.optimization_barrier(arguments)[1]

    def program() -> tuple[str, Any]:
        step = functools.partial(take_step, copy, dtype)
        jaxpr, result = jax.make_jaxpr(step, return_shape=True)(*arguments)
        return str(jaxpr), jax.tree.structure(result)

    try:
        own = program()
        vars(copy).update({name: method.__get__(copy) for name, method in plain.items()})
        return own == program()
    except Exception:  # the cell's parameters or state don't fit GatedCell.step
        return False


@dataclasses.dataclass(frozen=True, eq=False)
class TracedGates:
    """`gates` as a jaxpr. JAX calls a derivative's rule late, when a closure may have changed.

    Attributes:
        jaxpr: Takes the leaves of `(from_input, from_hidden, unit_params, state)`.
        summed: For each gate, whether its two inputs are used only in `from_input + from_hidden`.
        residuals: How many arrays like one gate's input JAX keeps of each step to differentiate
            it. None if the gates can't be differentiated inside a custom rule.
    """

    jaxpr: ClosedJaxpr
    summed: tuple[bool, ...]
    residuals: float | None

    @classmethod
    def of(cls, cell: GatedCell, params: Weights, state: State) -> "TracedGates":
        """Traces a cell for which `has_gated_step` holds."""

        def gates(from_input: Gates, from_hidden: Gates, params: Weights, state: State) -> State:
            params = unit_params_like(from_input[0], params)
            new_state = cell.gates(params, state, from_input, from_hidden)
            return checked_result(f"{type(cell).__name__}.gates()", new_state, state)

        h, count = hidden_of(state), cell.num_gates
        inputs = (jnp.zeros_like(h, shape=(h.shape[0], cell.hidden_size)),) * count
        arguments = (inputs, inputs, unit_params_of(params), state)
        traced = jax.make_jaxpr(gates)(*arguments)
        variables = traced.jaxpr.invars
        pairs = zip(variables[:count], variables[count : 2 * count], strict=True)
        summed = tuple(_only_added(traced, pair) for pair in pairs)
        residuals = _count_residuals(traced, arguments) if _is_plain(traced, arguments) else None
        return cls(traced, summed, residuals)

    def __call__(
        self, from_input: Gates, from_hidden: Gates, unit_params: Weights, state: State
    ) -> State:
        return _evaluate(self.jaxpr, from_input, from_hidden, unit_params, state)


def unit_params_of(params: Weights) -> Weights:
    """The parameters that no matmul takes."""
    return {name: value for name, value in params.items() if name not in MATMUL_PARAMS}


def _evaluate(traced: ClosedJaxpr, *arguments: Any) -> State:
    leaves = jaxpr_as_fun(traced)(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(arguments[-1]), leaves)


def _only_added(traced: ClosedJaxpr, pair: Sequence[Any]) -> bool:
    """Whether every use of either variable adds it to the other."""

    def count_in(variables: Sequence[Any]) -> int:
        return sum(any(variable is member for variable in variables) for member in pair)

    uses = [equation for equation in traced.jaxpr.eqns if count_in(equation.invars)]
    return not count_in(traced.jaxpr.outvars) and all(
        use.primitive is jax.lax.add_p and count_in(use.invars) == 2 for use in uses
    )


def _is_plain(traced: ClosedJaxpr, arguments: Any) -> bool:
    """Whether the gates are a pure function of floats alone, and the state holds h itself."""
    state = arguments[-1]
    return (
        not traced.effects
        and not any(isinstance(value, jax.core.Tracer) for value in traced.consts)
        and all(map(is_float, jax.tree.leaves(arguments)))
        and any(leaf is hidden_of(state) for leaf in jax.tree.leaves(state))
    )


def _count_residuals(traced: ClosedJaxpr, arguments: Any) -> float | None:
    def linearize_a_step(inputs: Gates, _: Gates, unit_params: Weights, state: State) -> Any:
        def over_time(*arguments: Any) -> State:
            return jax.vmap(lambda *step: _evaluate(traced, *step), (0, 0, None, 0))(*arguments)

        inputs, state = _with_new_axis((inputs, state))
        primals = (inputs, inputs, unit_params, state)
        _, linear = jax.linearize(over_time, *primals)
        jax.vmap(linear)(*_with_new_axis(primals))  # as vmap does to a rule; custom_vjp refuses
        return linear

    try:
        kept = jax.tree.leaves(jax.eval_shape(linearize_a_step, *arguments))
    except Exception:  # JAX's own derivative may yet work, or may never be asked for
        return None
    gate = arguments[0][0]
    return sum(leaf.dtype.itemsize for leaf in kept if leaf.ndim > gate.ndim) / gate.dtype.itemsize


def _with_new_axis(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], tree)
