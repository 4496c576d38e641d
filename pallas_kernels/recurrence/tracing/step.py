"""Traces a step, or says why the kernels can't run it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels.recurrence.expression import NotFusableError, ancestors
from pallas_kernels.recurrence.tracing.entries import Hoisted, Matmul
from pallas_kernels.recurrence.tracing.graph import Graph, build_graph
from pallas_kernels.recurrence.tracing.jaxprs import FlatJaxpr, Varies
from pallas_kernels.recurrence.tracing.reader import read_step
from pallas_kernels.recurrence.tracing.rows import check_rows
from pallas_kernels.recurrence.tracing.units import Slice, find_slices

# A kernel holds a copy of the step and its derivative for each unit that a thread owns.
MAX_OPERATIONS = 3000
_TOO_LONG = f"takes over {MAX_OPERATIONS} operations, the kernel's limit"
# Slices that are computed alike become one operation. With more than this, the graph isn't built.
_MOST_SLICES = 2 * MAX_OPERATIONS
# With more slices than this going in and out, shuffling may be the better way.
_MANY_SLICES = 192
# A block-diagonal matrix whose blocks aren't heads is filled with zeros.
MAX_BLOCKS = 16


class Arguments(NamedTuple):
    """What a step is given, as lists of arrays. All but `weights` have the batch first.

    Attributes:
        weights: What all rows and steps share.
        rows: What a row keeps for all its steps.
        steps: One step's inputs. For a whole layer, `[B, T, ...]`.
        state: The parts of the state.
    """

    weights: Sequence[Any]
    rows: Sequence[Any]
    steps: Sequence[Any]
    state: Sequence[Any]


StepFunction = Callable[[Arguments], tuple[Sequence[jax.Array], Sequence[jax.Array]]]
_VARIES = Varies.BY_WEIGHTS, Varies.BY_ROW, Varies.BY_STEP, Varies.BY_STATE  # of `Arguments`


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One row's step, in the form that the kernels take.

    Attributes:
        jaxpr: The step on a batch of one row. What is hoisted is computed from it.
        heads: Into how many recurrences, each with its own weights, the step falls apart.
        value: The graph for a forward pass alone.
        differentiated: The graph with its cotangents. Under differentiation JAX takes the value of
            a function with a custom derivative from that rule, so the two may differ.
    """

    jaxpr: FlatJaxpr
    heads: int
    value: Graph
    differentiated: Graph

    @property
    def matmuls(self) -> list[Matmul]:
        """The projections and the products."""
        cuts = self.value.inputs + self.value.operands
        return [cut.subject for cut in cuts if isinstance(cut.subject, Matmul)]

    @property
    def hoisted(self) -> list[Any]:
        """The variables that XLA computes."""
        sources = [cut.subject for cut in self.value.inputs]
        sources += [matmul.operand for matmul in self.matmuls]
        matrices = [matrix.var for matmul in self.matmuls for matrix in matmul.matrices]
        return list(dict.fromkeys([s.var for s in sources if isinstance(s, Hoisted)] + matrices))


def trace_step(function: StepFunction, types: Arguments) -> Step:
    """Traces a function from arguments of these types to the new state and some outputs.

    Raises:
        NotFusableError: If the kernels can't run it.
    """
    if not types.state or any(0 in each.shape for each in jax.tree.leaves(types)):
        raise NotFusableError("has no state, or is given an empty array")

    def trace(rows: int) -> Any:
        def resized(each: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *each.shape[1:]), each.dtype)

        arguments = Arguments(types.weights, *jax.tree.map(resized, types[1:]))
        with jax.softmax_custom_jvp(False):  # JAX 0.12's rule isn't elementwise
            return jax.make_jaxpr(function)(arguments)

    # A kernel runs on one device, whatever the caller's mesh.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        varies = [kind for kind, group in zip(_VARIES, types, strict=True) for _ in group]
        jaxpr = FlatJaxpr(trace(1), varies)
        if any(isinstance(value, jax.core.Tracer) for value in jaxpr.constants.values()):
            raise NotFusableError("closes over a traced array; make it a parameter")
        rows = max(2, types.state[0].shape[0])
        few = 3 - rows % 2
        check_rows(trace(rows), trace(few), (rows, few))
        slices = _slices(jaxpr)
    if len(slices) > _MOST_SLICES:
        raise NotFusableError(_TOO_LONG)
    graphs = [build_graph(slices, differentiated=each) for each in (False, True)]
    step = Step(jaxpr, len(slices[0].members), *graphs)
    _check_size(step)
    return step


def _slices(jaxpr: FlatJaxpr) -> list[Slice]:
    """A shift of the feature axis ties all units into one, with a slice for each entry."""

    def count(slices: list[Slice]) -> int:
        return sum(each.operation.places is not None for each in slices)

    plain = find_slices(read_step(jaxpr))
    if count(plain) <= _MANY_SLICES:
        return plain
    return min(plain, find_slices(read_step(jaxpr, shuffle=True)), key=count)


def _check_size(step: Step) -> None:
    graph = step.differentiated
    gradients = [node for cut in graph.inputs + graph.state for node in cut.cotangents]
    if len(ancestors(graph.written + gradients)) > MAX_OPERATIONS:
        raise NotFusableError(_TOO_LONG)
    blocks = max((matmul.shape[0] for matmul in step.matmuls), default=1)
    if blocks > max(MAX_BLOCKS, step.heads):
        raise NotFusableError(f"mixes the {blocks} blocks of a block-diagonal `dot_general`")
