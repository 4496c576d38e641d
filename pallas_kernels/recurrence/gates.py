"""A cell's gate function and its derivative, traced for the kernels to run on each unit."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels.recurrence.elementwise import from_jaxpr
from pallas_kernels.recurrence.evaluation import evaluate
from pallas_kernels.recurrence.expression import (
    FLOAT,
    Node,
    NotElementwiseError,
    ancestors,
    branch_points,
    dependents,
    make_node,
    needs_precise_math,
    substitute,
)
from pallas_kernels.simt import Machine, Value

# A kernel holds a copy of the function and its derivative for each unit that a thread owns.
MAX_OPERATIONS = 3000


class Operands(NamedTuple):
    """What a gate function is given. `state[0]` is h."""

    unit_params: Sequence[Any]
    state: Sequence[Any]
    from_input: Sequence[Any]
    from_hidden: Sequence[Any]


GateFunction = Callable[[Operands], Sequence[jax.Array]]


class _Graph(NamedTuple):
    """All that is computed for one unit.

    Attributes:
        new: The new state.
        differentiated: The same under differentiation, where a custom derivative supplies it.
        gradients: The cotangents of the operands.
    """

    new: list[Node]
    differentiated: list[Node]
    gradients: Operands


class Gates:
    """An elementwise function from `Operands` to the new state.

    Most gates use only `from_input + from_hidden`. For those the kernels keep just the sum, in the
    place of `from_input`, and one gradient serves both. So in the methods' `Operands`,
    `from_hidden` holds only the gates listed in `separate`.

    Two `Gates` are equal if they compute the same things in the same way.

    Args:
        function: Takes and returns float32 arrays `[batch, hidden]`.
        hidden: The number of units.
        count: The number of gates.
        states: The number of parts of the state.
        unit_params: The number of parameters with one value a unit.
        batch: The number of rows to trace `function` on.

    Attributes:
        separate: The gates that use `from_hidden` on its own.
        needed_state: The parts of the state that the derivative reads.
        branches: Whether the function or its derivative jumps, as a comparison or `max` makes it.
            If so, `linearize` must be given exactly the operands that `apply` was, and then takes
            the same branches.

    Raises:
        NotElementwiseError: If a kernel can't run the function.
    """

    def __init__(
        self,
        function: GateFunction,
        *,
        hidden: int,
        count: int,
        states: int,
        unit_params: int,
        batch: int = 2,
    ) -> None:
        self.hidden, self.count, self.states, self.unit_params = hidden, count, states, unit_params
        unused = (make_node("input", FLOAT, parameter=index) for index in itertools.count())
        sizes = unit_params, states, count, count
        inputs = Operands(*([next(unused) for _ in range(size)] for size in sizes))
        self._d_new = [next(unused) for _ in range(states)]

        graph = _trace(function, inputs, self._d_new, (batch, hidden))
        # The kernels regroup rows, under vmap and across devices.
        if graph != _trace(function, inputs, self._d_new, (batch + 1, hidden)):
            raise NotElementwiseError("depends on the batch size")

        self.separate = _separate_gates(graph, inputs)
        self._inputs = inputs._replace(from_hidden=[inputs.from_hidden[i] for i in self.separate])
        self._graph = graph = _with_sums_given(graph, inputs, self.separate)

        gradients = jax.tree.leaves(graph.gradients)
        self._slopes = _last_independent(gradients, self._d_new)
        read = set(ancestors(gradients))
        self.needed_state = tuple(i for i, node in enumerate(inputs.state) if node in read)
        self._precise_math = needs_precise_math(graph.new + graph.differentiated, gradients)
        self._conditions = set(ancestors(branch_points(jax.tree.leaves(graph))))
        self.branches = bool(self._conditions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gates) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def differentiated(self) -> "Gates":
        """The gates for a forward pass that a backward pass follows.

        There, JAX takes the value of a function with a custom derivative from that rule.
        """
        gates = copy.copy(self)
        gates._graph = self._graph._replace(new=self._graph.differentiated)
        return gates

    def apply(self, gpu: Machine, operands: Operands) -> list[Value]:
        """One unit's new state."""
        return self._evaluate(gpu, self._graph.new, self._bind(operands))

    def linearize(self, gpu: Machine, operands: Operands) -> list[Value]:
        """The part of `pull_back` that can be done before the cotangent is known."""
        return self._evaluate(gpu, self._slopes, self._bind(operands))

    def pull_back(self, gpu: Machine, slopes: Sequence[Value], d_new: Sequence[Value]) -> Operands:
        """The cotangents of one unit's operands, from `linearize`'s result."""
        known = dict(zip(self._slopes + self._d_new, [*slopes, *d_new], strict=True))
        gradients, tree = jax.tree.flatten(self._graph.gradients)
        return jax.tree.unflatten(tree, self._evaluate(gpu, gradients, known))

    def _bind(self, operands: Operands) -> dict[Node, Value]:
        values = (value for group in operands for value in group)
        return dict(zip(jax.tree.leaves(self._inputs), values, strict=True))

    def _evaluate(self, gpu: Machine, outputs: list[Node], known: dict[Node, Value]) -> list[Value]:
        return evaluate(
            gpu, outputs, known, precise_math=self._precise_math, reproducible=self._conditions
        )

    def _key(self) -> tuple[Any, ...]:
        sizes = self.hidden, self.count, self.states, self.unit_params
        return sizes, self.separate, self._precise_math, *jax.tree.leaves(self._graph)


def _trace(
    function: GateFunction, inputs: Operands, d_new: list[Node], shape: tuple[int, int]
) -> _Graph:
    def step(operands: Operands) -> list[jax.Array]:
        return [part.astype(FLOAT) for part in function(operands)]

    def step_and_pull_back(operands: Operands, d_new: list[jax.Array]) -> Any:
        new, pull_back = jax.vjp(step, operands)
        return new, pull_back(d_new)[0]

    def to_nodes(traced: Callable[..., Any], *arguments: Any) -> Any:
        arrays = jax.tree.map(lambda _: jax.ShapeDtypeStruct(shape, FLOAT), arguments)
        jaxpr, results = jax.make_jaxpr(traced, return_shape=True)(*arrays)
        outputs = from_jaxpr(jaxpr, jax.tree.leaves(arguments), shape)
        if len(ancestors(outputs)) > MAX_OPERATIONS:
            raise NotElementwiseError(f"takes over {MAX_OPERATIONS} operations, the kernel's limit")
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    new = to_nodes(step, inputs)
    try:
        return _Graph(new, *to_nodes(step_and_pull_back, inputs, d_new))
    except NotElementwiseError as error:
        raise NotElementwiseError(f"has a derivative that {error}") from None


def _sums(inputs: Operands, gate: int) -> list[Node]:
    """The two ways to write a gate's `from_input + from_hidden`."""
    terms = inputs.from_input[gate], inputs.from_hidden[gate]
    return [make_node("add", FLOAT, terms), make_node("add", FLOAT, terms[::-1])]


def _separate_gates(graph: _Graph, inputs: Operands) -> tuple[int, ...]:
    """The gates whose two terms are read other than through their sum, or differ in gradient."""
    gates, d = range(len(inputs.from_input)), graph.gradients
    sums = [node for gate in gates for node in _sums(inputs, gate)]
    read = set(ancestors(jax.tree.leaves(graph), known=sums))
    return tuple(
        gate
        for gate in gates
        if inputs.from_input[gate] in read
        or inputs.from_hidden[gate] in read
        or d.from_input[gate] is not d.from_hidden[gate]
    )


def _with_sums_given(graph: _Graph, inputs: Operands, separate: tuple[int, ...]) -> _Graph:
    """The graph in which `from_input` is the sum already, for every gate that isn't separate."""
    given = {
        node: from_input
        for gate, from_input in enumerate(inputs.from_input)
        if gate not in separate
        for node in _sums(inputs, gate)
    }
    d_from_hidden = [graph.gradients.from_hidden[gate] for gate in separate]
    gradients = graph.gradients._replace(from_hidden=d_from_hidden)
    outputs, tree = jax.tree.flatten(graph._replace(gradients=gradients))
    return jax.tree.unflatten(tree, substitute(outputs, given))


def _last_independent(outputs: list[Node], inputs: list[Node]) -> list[Node]:
    """The nodes that don't depend on `inputs`, and are outputs or feed a node that does."""
    nodes = ancestors(outputs)
    dependent = dependents(inputs, nodes)
    wanted = outputs + [operand for node in nodes if node in dependent for operand in node.operands]
    return [n for n in dict.fromkeys(wanted) if n not in dependent and n.operation != "constant"]
