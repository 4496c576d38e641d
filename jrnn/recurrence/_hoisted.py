"""A loop on scan, differentiated so that products such as `h·R` are its only matmuls.

JAX's own derivative of a scan adds each step's share to the weights' gradients, which takes two
thin matmuls and a pass over all the weights at every step. Here, what needs no state is hoisted, as
for the kernels. And in the tangent of a product's *total*, such as `a + h·R` with a hoisted a,

    d(a + h·R) = (da + h·dR) + dh·R,

only the last term must wait for the step before. The rule here runs the loop and keeps its states,
computes the bracket for all steps at once, and runs a second loop for the tangents. JAX transposes
that into backpropagation through time, with the weights' gradients as large products after it. The
rule is plain JAX, so it has derivatives of its own, in both modes.

The states, the totals and the other streams are all that is kept: the second loop computes the
rest again.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jrnn import _checks
from jrnn.cells._layer import Output, State
from jrnn.recurrence._gates import find_totals, join_gates, split_by_gate
from jrnn.recurrence._loops import Operands
from jrnn.recurrence._products import known_total, project, weight_tangent
from jrnn.recurrence._rows import constants_of
from jrnn.recurrence._timeline import Timeline, recomputed
from pallas_kernels.recurrence import NotFusableError, TracedStep
from pallas_kernels.recurrence.frontend.hoist import differentiable, has_custom_vjp, hoist
from pallas_kernels.recurrence.frontend.rules import is_linear
from pallas_kernels.recurrence.frontend.trace import (
    aval_of,
    call,
    evaluate,
    evaluate_at_each_step,
    make_argument,
)
from pallas_kernels.recurrence.ir.graph import ancestors, dependents, frontier
from pallas_kernels.recurrence.ir.nodes import Node, with_operands
from pallas_kernels.recurrence.ir.program import Program, nodes_of

# How much more than JAX's own derivative the rule may keep, and by gate.
MAX_MEMORY_GROWTH = {False: 1.2, True: 2.0}

Arrays = list[Any]
Known = dict[Node, Any]


class _Inputs(NamedTuple):
    """The arrays of the hoisted loop's ports, in their order. Streams have time first."""

    constants: Arrays  # the matrices, and then the others
    streams: Arrays
    carries: Arrays
    timeline: Timeline


@dataclasses.dataclass(frozen=True, eq=False)
class HoistedLoop:
    """The loop of one step.

    Attributes:
        loop: What hoisting left of the `traced` step.
        totals: For each of its products, the total.
        plain: The same loop with nothing hoisted.
        by_gate: Whether each gate has products of its own.
    """

    traced: TracedStep
    loop: Program
    totals: Mapping[Node, Node]
    plain: Callable[[Operands], tuple[State, Output]]
    by_gate: bool

    @classmethod
    def of(cls, traced: TracedStep, plain: Any, *, by_gate: bool) -> "HoistedLoop | None":
        """None if the rule doesn't cover the step, or would need much more memory than JAX's."""
        if any(map(has_custom_vjp, traced.program.nodes)):  # it has no forward mode
            return None
        gated = split_by_gate(traced.program)
        try:
            loop = hoist(gated if by_gate else join_gates(gated), everything=True)
        except NotFusableError:
            return None
        products = [node for node in loop.nodes if node.operation == "matmul"]
        totals = find_totals(loop, products, set(nodes_of(loop.streams)))
        hoisted = cls(traced, loop, dict(zip(products, totals, strict=True)), plain, by_gate)
        return hoisted if hoisted._keeps_little() else None

    def __call__(self, operands: Operands) -> tuple[State, Output]:
        """The last state, and the outputs `[T, B, ...]`."""
        # jax.grad of a checkified custom_jvp fails unless each kind of check that it holds has come
        # up before it. A division has both kinds of float check, and XLA drops this one.
        jax.lax.div(1.0, 1.0)
        loop = jax.custom_jvp(self._value)
        loop.defjvp(self._value_and_tangent, symbolic_zeros=True)
        # With no gradient to keep anything for, x·W for all steps would be most of the memory.
        takes_plain = not (self.by_gate or self.traced.closed_over)
        carries, results = loop(self._inputs(operands), operands if takes_plain else None)
        state = jax.tree.unflatten(jax.tree.structure(operands.state), carries)
        return state, self.traced.outputs.unflatten(results)

    def _keeps_little(self) -> bool:
        """JAX keeps one or two arrays for each operation that isn't linear."""

        def entries(nodes: Iterable[Node]) -> float:
            """A symbolic batch counts as one row."""
            return sum(
                math.prod(n for n in x.shape if not _checks.is_symbolic((n,))) for x in nodes
            )

        step, loop = self.traced.program, self.loop
        varying = dependents(nodes_of([*step.carries, *step.streams]), step.nodes)
        kept = [node for node in varying if node.operands and not is_linear(node, varying)]
        by_jax = 1.5 * entries(kept) + entries(nodes_of(step.results))
        # Each total and each other stream is kept, and has a cotangent.
        others = frontier(
            loop.outputs + [x.operands[0] for x in self.totals],
            [*self.totals.values(), *nodes_of(loop.streams)],
        )
        ours = 2 * entries(others)
        ours += entries(nodes_of([*loop.carries, *loop.results]))
        return ours <= MAX_MEMORY_GROWTH[self.by_gate] * by_jax

    def _inputs(self, operands: Operands) -> _Inputs:
        """Computes what was hoisted. JAX differentiates that itself."""
        step, loop, timeline = self.traced.program, self.loop, operands.timeline
        given = constants_of(operands.params, operands.context, operands.dropout_mask)
        constants = dict(
            zip(nodes_of(step.constants), given + self.traced.closed_over, strict=True)
        )
        given = jax.tree.leaves((operands.xs, operands.extras))
        streams = dict(zip(nodes_of(step.streams), given, strict=True))
        wanted = [loop.ahead[port.name] for port in loop.streams]
        for node in (node for node in ancestors(wanted) if node.operation == "matmul"):
            [operand] = evaluate_at_each_step(node.operands[:1], constants, streams, axis=0)
            [matrix] = evaluate(node.operands[1:], constants)
            streams[node] = project(node.parameter, self.by_gate, operand, matrix)

        fresh, stand_in = map(jax.tree.leaves, (timeline.reset_state, timeline.stand_in))
        return _Inputs(
            evaluate([loop.ahead[p.name] for p in [*loop.matrices, *loop.constants]], constants),
            evaluate_at_each_step(wanted, constants, streams, axis=0),
            jax.tree.leaves(operands.state),
            dataclasses.replace(timeline, reset_state=fresh, stand_in=stand_in or None),
        )

    def _value(self, inputs: _Inputs, plain: Operands | None) -> tuple[Arrays, Arrays]:
        if plain is None:
            return self._forward(inputs, evaluate)[:2]
        state, ys = self.plain(plain)
        return jax.tree.leaves(state), jax.tree.leaves(ys)

    def _forward(self, inputs: _Inputs, compute: Callable[..., Arrays]) -> Any:
        """The last carries, the results, and for each step what it read and its totals."""
        loop, count = self.loop, len(inputs.carries)
        constants, read = self._constants(inputs), nodes_of([*loop.carries, *loop.streams])

        def step(carries: Arrays, at_step: Arrays) -> tuple[Arrays, Arrays, Any]:
            known = constants | dict(zip(read, carries + at_step, strict=True))
            values = compute([*loop.outputs, *self.totals.values()], known)
            # XLA fills loop buffers of one shape together. Unless these are flat, it allocates
            # that of their gradient at the same time, a whole pass too early.
            totals = [total.ravel() for total in values[len(loop.outputs) :]]
            return values[:count], values[count : len(loop.outputs)], (carries, totals)

        carries, results, (firsts, flat) = inputs.timeline.scan(
            step, inputs.carries, inputs.streams
        )
        kept = dict(zip(read, firsts + inputs.streams, strict=True))
        for total, array in zip(self.totals.values(), flat, strict=True):
            kept[total] = array.reshape(array.shape[0], *total.shape)
        return carries, results, kept

    def _value_and_tangent(self, primals: Any, tangents: Any) -> Any:
        (inputs, _), (d, _), loop = primals, tangents, self.loop
        given = self._constants(d) | dict(zip(nodes_of(loop.streams), d.streams, strict=True))
        given = {node: tangent for node, tangent in given.items() if not _is_zero(tangent)}
        perturbed = self._perturbed(given, d)

        def compute(outputs: Sequence[Node], known: Known) -> Arrays:
            """Under differentiation, a `custom_jvp` gives its value too."""
            if all(node.operation != "custom_jvp_call" for node in loop.nodes):
                return evaluate(outputs, known)
            return _jvp(outputs, known, {node: known[node] for node in known if node in perturbed})[
                0
            ]

        carries, results, kept = self._forward(inputs, compute)
        given |= self._brackets(self._constants(inputs), kept, given, compute)
        d_outputs = self._tangent_loop(inputs, d, kept, given, perturbed)
        for index, array in enumerate(carries + results):
            d_outputs.setdefault(index, zero_from_primal(array, symbolic_zeros=True))
        in_order = [d_outputs[index] for index in range(len(d_outputs))]
        return (carries, results), (in_order[: len(carries)], in_order[len(carries) :])

    def _perturbed(self, given: Iterable[Node], d: _Inputs) -> set[Node]:
        """The nodes that have a tangent. For others, zero times an infinite slope would be NaN."""
        loop = self.loop
        starts = zip(
            nodes_of(loop.carries), d.carries, d.timeline.reset_state or d.carries, strict=True
        )
        inputs = {*given, *(node for node, *both in starts if not all(map(_is_zero, both)))}
        while True:
            found = differentiable(inputs, loop.nodes)
            carried = zip(nodes_of(loop.carries), nodes_of(loop.next_carries), strict=True)
            if not (new := {old for old, new in carried if new in found} - inputs):
                return found
            inputs |= new

    def _brackets(
        self, constants: Known, kept: Known, given: Known, compute: Callable[..., Arrays]
    ) -> Known:
        """`da + h·dR` at every step, for each total where that isn't known to be zero."""
        brackets = {}
        for product, total in self.totals.items():
            operand, matrix = product.operands
            terms = [given[x] for x in total.operands if total is not product and x in given]
            if matrix in given:
                [hs] = evaluate_at_each_step([operand], constants, kept, axis=0, compute=compute)
                terms.append(weight_tangent(product.parameter, self.by_gate, hs, given[matrix]))
            if terms:
                brackets[total] = functools.reduce(operator.add, terms)
        return brackets

    def _tangent_loop(
        self, inputs: _Inputs, d: _Inputs, kept: Known, given: Known, perturbed: set[Node]
    ) -> dict[int, jax.Array]:
        """The tangents of the loop's perturbed outputs, by their indices."""
        loop, constants, timeline = self.loop, self._constants(inputs), inputs.timeline
        carried = {i: port.node for i, port in enumerate(loop.carries) if port.node in perturbed}
        results = enumerate(nodes_of(loop.results), start=len(loop.carries))
        indices = [*carried, *(index for index, node in results if node in perturbed)]
        outputs, saved = self._from_totals([loop.outputs[index] for index in indices])
        kept, given = (
            {saved.get(node, node): x for node, x in each.items()} for each in (kept, given)
        )
        read = frontier(outputs, [*kept, *nodes_of(loop.constants)])
        streams = [node for node in read if node in kept]
        moved = [node for node in streams if node in given]
        d_constants = {node: given[node] for node in read if node in constants and node in given}

        @recomputed
        def step(d_carries: Arrays, at_step: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays, None]:
            known = constants | dict(zip(streams, at_step[0], strict=True))
            d_now = dict(zip([*carried.values(), *moved], d_carries + at_step[1], strict=True))
            d_outputs = _jvp(outputs, known, d_constants | d_now)[1]
            return d_outputs[: len(carried)], d_outputs[len(carried) :], None

        def started(arrays: Arrays | None, tangents: Arrays | None) -> Any:
            pairs = [(arrays[i], tangents[i]) for i in carried] if arrays and tangents else []
            return [jnp.zeros_like(array) if _is_zero(t) else t for array, t in pairs]

        fresh = started(timeline.reset_state, d.timeline.reset_state)
        stand_in = started(timeline.stand_in, d.timeline.stand_in) or None
        timeline = dataclasses.replace(timeline, reset_state=fresh, stand_in=stand_in)
        at_steps = [kept[node] for node in streams], [given[node] for node in moved]
        d_carries, d_results, _ = timeline.scan(step, started(inputs.carries, d.carries), at_steps)
        return dict(zip(indices, d_carries + d_results, strict=True))

    def _from_totals(self, outputs: Sequence[Node]) -> tuple[list[Node], dict[Node, Node]]:
        """Some outputs, computed from the kept totals. And the input that stands for each total."""
        products = {total: product for product, total in self.totals.items()}
        saved = {total: make_argument(aval_of(total)) for total in products}
        new: dict[Node, Node] = {}
        for node in ancestors(outputs):
            if product := products.get(node):
                function = functools.partial(known_total, product.parameter, self.by_gate)
                new[node] = call(function, saved[node], *(new[x] for x in product.operands))
            else:
                new[node] = with_operands(node, (new[operand] for operand in node.operands))
        return [new[node] for node in outputs], saved

    def _constants(self, inputs: _Inputs) -> Known:
        nodes = nodes_of([*self.loop.matrices, *self.loop.constants])
        return dict(zip(nodes, inputs.constants, strict=True))


def _jvp(outputs: Sequence[Node], known: Known, tangents: Known) -> tuple[Arrays, Arrays]:
    """Some nodes' values and tangents. A tangent of an input that they don't read is ignored."""
    moved = [node for node in tangents if node in known]

    def function(*arrays: jax.Array) -> Arrays:
        return evaluate(outputs, known | dict(zip(moved, arrays, strict=True)))

    return jax.jvp(function, [known[node] for node in moved], [tangents[node] for node in moved])


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0
