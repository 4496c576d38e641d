"""A cell's gate function and its derivative, traced once for the kernels to run on each unit."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.expression import (
    Node,
    NotElementwiseError,
    ancestors,
    branches,
    evaluate,
    from_jaxpr,
    needs_precise_math,
)
from pallas_kernels.simt import Machine, Value


class Operands(NamedTuple):
    """What a gate function is given. `state[0]` is h."""

    unit_params: Sequence[Any]
    state: Sequence[Any]
    from_input: Sequence[Any]
    from_hidden: Sequence[Any]


class Gates:
    """An elementwise function from `Operands` to the new state.

    Most gates use only `from_input + from_hidden`. For those the kernels keep just the sum, in the
    place of `from_input`, and one gradient serves both. So in the methods' `Operands`,
    `from_hidden` holds only the gates listed in `separate`.

    Attributes:
        separate: The gates that use `from_hidden` on its own.
        needed_state: The parts of the state that the derivative reads.
        branches: Whether the function or its derivative jumps, as a comparison or `max` makes it.
            If so, `linearize` must be given exactly the operands that `apply` was.

    Raises:
        NotElementwiseError: If a kernel can't run the function.
    """

    def __init__(
        self,
        function: Callable[[Operands], Sequence[jax.Array]],
        *,
        hidden: int,
        count: int,
        states: int,
        unit_params: int,
    ) -> None:
        self.hidden, self.count, self.states, self.unit_params = hidden, count, states, unit_params
        vector = jax.ShapeDtypeStruct((hidden,), jnp.float32)
        whole = Operands(*([vector] * n for n in (unit_params, states, count, count)))
        self.separate = _separate_gates(jax.make_jaxpr(function)(whole).jaxpr, count)
        shapes = whole._replace(from_hidden=[vector] * len(self.separate))

        def step(operands: Operands) -> list[jax.Array]:
            given = dict(zip(self.separate, operands.from_hidden, strict=True))
            nothing = jnp.full(hidden, -0.0, jnp.float32)  # compilers drop x + -0.0, not x + 0.0
            from_hidden = [given.get(gate, nothing) for gate in range(count)]
            new = function(operands._replace(from_hidden=from_hidden))
            if any(part.size != hidden for part in new):
                raise NotElementwiseError("returns a state of another shape")
            return [part.reshape(hidden).astype(jnp.float32) for part in new]

        def pull_back(operands: Operands, d_new: list[jax.Array]) -> Operands:
            return jax.vjp(step, operands)[1](d_new)[0]

        self._inputs = jax.tree.map(lambda _: Node("input"), shapes)
        self._d_new = [Node("input") for _ in range(states)]
        inputs = jax.tree.leaves(self._inputs)
        self._new = from_jaxpr(jax.make_jaxpr(step)(shapes), inputs, hidden)
        derivative = jax.make_jaxpr(pull_back)(shapes, [vector] * states)
        self._gradients = from_jaxpr(derivative, inputs + self._d_new, hidden, derived=True)
        self._slopes = _last_independent(self._gradients, self._d_new)
        self._precise_math = needs_precise_math(self._new)
        self.branches = branches(self._new + self._gradients)
        read = set(ancestors(self._gradients))
        self.needed_state = tuple(i for i, node in enumerate(self._inputs.state) if node in read)

    def apply(self, gpu: Machine, operands: Operands) -> list[Value]:
        """One unit's new state."""
        return evaluate(gpu, self._new, self._bind(operands), precise_math=self._precise_math)

    def linearize(self, gpu: Machine, operands: Operands) -> list[Value]:
        """The part of `pull_back` that can be done before the cotangent is known."""
        return evaluate(gpu, self._slopes, self._bind(operands), precise_math=self._precise_math)

    def pull_back(self, gpu: Machine, slopes: Sequence[Value], d_new: Sequence[Value]) -> Operands:
        """The cotangents of one unit's operands, from `linearize`'s result."""
        known = dict(zip(self._slopes + self._d_new, [*slopes, *d_new], strict=True))
        gradients = evaluate(gpu, self._gradients, known, precise_math=self._precise_math)
        return jax.tree.unflatten(jax.tree.structure(self._inputs), gradients)

    def _bind(self, operands: Operands) -> dict[Node, Value]:
        values = (value for group in operands for value in group)
        return dict(zip(jax.tree.leaves(self._inputs), values, strict=True))


def _separate_gates(jaxpr: Any, count: int) -> tuple[int, ...]:
    def uses(variable: Any) -> list[Any]:
        found = [eqn for eqn in jaxpr.eqns if any(x is variable for x in eqn.invars)]
        return found + [None for x in jaxpr.outvars if x is variable]

    def only_summed(gate: int) -> bool:
        ours, theirs = uses(jaxpr.invars[gate - 2 * count]), uses(jaxpr.invars[gate - count])
        return len(ours) == len(theirs) and all(
            a is b and a is not None and a.primitive.name == "add"
            for a, b in zip(ours, theirs, strict=True)
        )

    return tuple(gate for gate in range(count) if not only_summed(gate))


def _last_independent(outputs: list[Node], inputs: list[Node]) -> list[Node]:
    """The nodes that don't depend on `inputs`, and are outputs or feed a node that does."""
    dependent, wanted = set(inputs), list(outputs)
    for node in ancestors(outputs, inputs):
        if dependent.intersection(node.operands):
            dependent.add(node)
            wanted += node.operands
    return [n for n in dict.fromkeys(wanted) if n not in dependent and n.operation != "constant"]
