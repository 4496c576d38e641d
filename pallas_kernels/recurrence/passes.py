"""Builds the forward and the backward program of a step, with masks and resets.

Those are ordinary inputs: a stream of flags, and for each part of the state a row that resets
return to. At a masked step anything may be NaN, so what leaves a step is selected and never
multiplied.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from pallas_kernels.recurrence.expression import (
    FLOAT,
    INTEGER,
    REDUCTIONS,
    ROW,
    Node,
    ancestors,
    apply,
    branch_points,
    constant,
    make_input,
    needs_precise_math,
    substitute,
    where,
)
from pallas_kernels.recurrence.merging import drop_centred_terms, merge_variances
from pallas_kernels.recurrence.program import Port, Program, nodes_of
from pallas_kernels.recurrence.residuals import choose_residuals
from pallas_kernels.recurrence.tracing.entries import Hoisted, Matmul
from pallas_kernels.recurrence.tracing.graph import Cut, Graph
from pallas_kernels.recurrence.tracing.jaxprs import Varies
from pallas_kernels.recurrence.tracing.step import Step

REAL, RESET = 1, 2  # the bits of a step's flags. A reset comes just before its step.
FLAGS = Port("flags", INTEGER, (ROW,), (make_input("flags", ROW, INTEGER),))


def gradient_name(name: str) -> str:
    return f"d {name}"


def fresh_name(name: str) -> str:
    """Of what a reset replaces a part of the state with."""
    return f"fresh {name}"


def operand_name(name: str) -> str:
    """Of what went into a product, which the gradient of its weights needs."""
    return f"operand {name}"


@dataclasses.dataclass(frozen=True)
class Passes:
    """The programs of a step, for calls with or without a mask and resets."""

    step: Step
    masked: bool
    resets: bool

    @cached_property
    def value(self) -> Program:
        """The forward pass, when no backward pass follows."""
        return self._forward(self.step.value, [])

    @cached_property
    def forward(self) -> Program:
        given = [self._input_port(cut) for cut in self._graph.inputs]
        saved = [port for port in self._residuals if port not in given]
        return self._forward(self._graph, saved)

    @property
    def saved(self) -> list[str]:
        """The names of the forward pass's streams and results that the backward pass needs."""
        return [port.name for port in self._residuals]

    @cached_property
    def alignment(self) -> int:
        return 16 // min((matmul.dtype.itemsize for matmul in self.step.matmuls), default=4)

    def storage_type(self, cut: Cut) -> np.dtype:
        """The type of an input or a product's result. Rounding could change a branch."""
        if isinstance(cut.subject, Matmul) and not self._branches:
            return cut.subject.dtype
        is_vector = isinstance(cut.subject, Hoisted) and self.varies(cut) < Varies.BY_ROW
        if is_vector and cut.nodes[0].dtype == FLOAT:
            return self.step.jaxpr.narrowest_type(cut.subject.var)
        return _word_type(cut.nodes)

    # The forward pass

    def _forward(self, graph: Graph, saved: Sequence[Port]) -> Program:
        real, reset = self._flags
        carries, fresh = self._state_ports(graph.state), []
        started = {node: node for node in nodes_of(carries)}
        for port in carries if reset else []:
            fresh.append(_inputs(fresh_name(port.name), port))
            pairs = zip(port.nodes, fresh[-1].nodes, strict=True)
            started |= {node: where(reset, other, node) for node, other in pairs}

        next_carries = [
            port.with_nodes(map(where, [real] * len(cut.nodes), cut.nodes, port.nodes))
            for port, cut in zip(carries, graph.new_state, strict=True)
        ]
        results = [
            self._masked(cut.name, self._output_type(cut), cut, cut.nodes) for cut in graph.outputs
        ]
        operands = {operand_name(cut.name) for cut in graph.operands}
        for port in saved:  # XLA sums the operands over all steps, masked or not
            results.append(
                port.with_nodes(self._select(port.nodes)) if port.name in operands else port
            )
        next_carries, results = _rewritten([next_carries, results], started)
        projections = {cut.name for cut in graph.inputs if isinstance(cut.subject, Matmul)}
        return Program(
            backward=False,
            vectors=self._input_ports(graph, Varies.NEVER, Varies.BY_WEIGHTS),
            rows=self._input_ports(graph, Varies.BY_ROW) + fresh,
            streams=[*self._input_ports(graph, Varies.BY_STEP), FLAGS],
            carries=carries,
            next_carries=next_carries,
            results=results,
            totals=[],
            overwritable=frozenset(projections.difference(self.saved if saved else ())),
            alignment=self.alignment,
            precise_math=self._precise_math,
            branches=self._branches,
        )

    # The backward pass

    @cached_property
    def backward(self) -> Program:
        graph, (real, reset) = self._graph, self._flags
        carries, next_carries = [], []

        def add_up_by_row(name: str, cut: Cut, terms: Iterable[Node]) -> None:
            carries.append(
                _inputs(gradient_name(name), _port(cut.name, FLOAT, cut, cut.cotangents))
            )
            sums = [apply("add", *pair) for pair in zip(carries[-1].nodes, terms, strict=True)]
            next_carries.append(carries[-1].with_nodes(sums))

        for before, after in zip(graph.state, graph.new_state, strict=True):
            if before.nodes[0].dtype == FLOAT:
                carries.append(_port(gradient_name(after.name), FLOAT, after, after.cotangents))
                both = zip(before.cotangents, after.cotangents, strict=True)
                d_started = [where(real, pulled, passed) for pulled, passed in both]
                kept = [where(reset, constant(0), each) if reset else each for each in d_started]
                next_carries.append(carries[-1].with_nodes(kept))
                if reset:
                    add_up_by_row(
                        fresh_name(before.name), before, (where(reset, d) for d in d_started)
                    )

        results, totals = [], []
        for cut in self.moving_inputs + self.moving_results:
            dtype = cut.subject.dtype if isinstance(cut.subject, Matmul) else FLOAT
            port = self._masked(gradient_name(cut.name), dtype, cut, cut.cotangents)
            if self.varies(cut) == Varies.BY_ROW:
                add_up_by_row(cut.name, cut, port.nodes)
            elif self.varies(cut) < Varies.BY_ROW:
                totals.append(port)
            elif self.holder_of_gradient(cut) == port.name:
                results.append(port)

        saved = [_inputs(port.name, port) for port in self._residuals]
        pairs = list(zip(nodes_of(self._residuals), nodes_of(saved), strict=True))
        read_back = {node: read for node, read in reversed(pairs) if node in self._saved_nodes}
        next_carries, results, totals = _rewritten([next_carries, results, totals], read_back)
        d_outputs = [
            _port(gradient_name(cut.name), self._output_type(cut), cut, cut.cotangents)
            for cut in graph.outputs
            if cut.nodes[0].dtype == FLOAT
        ]
        kept_by_xla = {operand_name(cut.name) for cut in graph.operands}
        kept_by_xla |= {cut.name for cut in graph.inputs if not isinstance(cut.subject, Matmul)}
        return dataclasses.replace(
            self.forward,
            backward=True,
            rows=self._input_ports(graph, Varies.BY_ROW),
            streams=[*d_outputs, *saved, FLAGS],
            carries=carries,
            next_carries=next_carries,
            results=results,
            totals=totals,
            overwritable=frozenset(self.saved) - kept_by_xla,
        )

    @cached_property
    def moving_inputs(self) -> list[Cut]:
        """The inputs that get a gradient."""
        return [cut for cut in self._graph.inputs if self._moves(cut)]

    @cached_property
    def moving_results(self) -> list[Cut]:
        """The results of the products whose weights get a gradient."""
        return [cut for cut in self._graph.results if self._moves(cut)]

    def holder_of_gradient(self, cut: Cut) -> str:
        """The backward pass's array for a cut's gradient. An LSTM's two products share one."""

        def described(cut: Cut) -> object:
            dtype = cut.subject.dtype if isinstance(cut.subject, Matmul) else FLOAT
            return cut.cotangents, cut.widths, dtype, min(self.varies(cut), Varies.BY_STEP)

        if self.varies(cut) < Varies.BY_STEP:
            return gradient_name(cut.name)
        cuts = self.moving_inputs + self.moving_results
        return next(gradient_name(each.name) for each in cuts if described(each) == described(cut))

    def varies(self, cut: Cut) -> Varies:
        is_product = isinstance(cut.subject, Matmul)
        return Varies.BY_STEP if is_product else self.step.jaxpr.varies(cut.subject.var)

    def _moves(self, cut: Cut) -> bool:
        subject = cut.subject
        sources = [subject.operand, *subject.matrices] if isinstance(subject, Matmul) else [subject]
        moving = self.step.jaxpr.differentiable
        return any(each and each.var in moving for each in sources) and any(
            node is not constant(0) for node in cut.cotangents
        )

    @cached_property
    def _gradients(self) -> list[Node]:
        cuts = self._graph.state + self.moving_inputs + self.moving_results
        return [node for cut in cuts for node in cut.cotangents]

    @cached_property
    def _saved_nodes(self) -> dict[Node, str]:
        graph, forward = self._graph, ancestors(self._graph.written)
        sources = {node: cut.name for cut in self._sources for node in cut.nodes}
        sources |= {node: str(node.dtype) for node in forward if node.operation in REDUCTIONS}
        state = {node for cut in graph.state for node in cut.nodes}
        return choose_residuals(self._gradients, forward, sources, state)

    @property
    def _sources(self) -> list[Cut]:
        streams = [cut for cut in self._graph.inputs if self.varies(cut) == Varies.BY_STEP]
        return streams + self._graph.results + self._graph.state

    @cached_property
    def _residuals(self) -> list[Port]:
        """What is saved, as the forward pass's nodes. An input saved as it is keeps its port."""
        moving = {cut.name for cut in self.moving_results}
        operands = [
            _port(operand_name(cut.name), cut.subject.dtype, cut, cut.nodes)
            for cut in self._graph.operands
            if cut.name in moving
        ]
        # An operand serves for the state that it holds, unless rounding that could change a branch.
        held = nodes_of(port for port in operands if port.dtype == FLOAT or not self._branches)
        saved = {
            n: name for n, name in self._saved_nodes.items() if n not in held or n.width == ROW
        }
        cuts, ports = {cut.name: cut for cut in self._sources}, []
        for name in dict.fromkeys(saved.values()):
            nodes, cut = tuple(node for node in saved if saved[node] == name), cuts.get(name)
            if cut in self._graph.inputs and set(nodes) <= set(cut.nodes):
                ports.append(self._input_port(cut))
                continue
            nodes = _in_order_of(cut.nodes, nodes) if cut else nodes
            dtype = self.storage_type(cut) if cut else _word_type(nodes)
            ports.append(Port(f"saved {name}", dtype, tuple(node.width for node in nodes), nodes))
        return ports + sorted(operands, key=lambda port: port.dtype != FLOAT)

    # What both share

    @property
    def _graph(self) -> Graph:
        return self.step.differentiated

    @cached_property
    def _branches(self) -> bool:
        return bool(branch_points(self.step.value.written + self._graph.written + self._gradients))

    @cached_property
    def _precise_math(self) -> bool:
        """Approximate functions are no worse than a rounded product, if the step has one."""
        values = self.step.value.written + self._graph.written
        rounds = any(not matmul.exact for matmul in self.step.matmuls)
        return not rounds or needs_precise_math(values, self._gradients)

    @property
    def _flags(self) -> tuple[Node | None, Node | None]:
        """Whether a step is real and whether it is reset, or None if it always or never is."""

        def has(bit: int) -> Node:
            bits = apply("and", FLAGS.nodes[0], constant(bit, INTEGER))
            return apply("ne", bits, constant(0, INTEGER))

        return has(REAL) if self.masked else None, has(RESET) if self.resets else None

    def _select(self, nodes: Iterable[Node]) -> list[Node]:
        return [where(self._flags[0], node) for node in nodes]

    def _masked(self, name: str, dtype: np.dtype, cut: Cut, nodes: Iterable[Node]) -> Port:
        return _port(name, dtype, cut, self._select(nodes))

    def _output_type(self, cut: Cut) -> np.dtype:
        outputs = self.step.jaxpr.outputs[len(self._graph.state) :]
        return outputs[cut.subject.index].aval.dtype if cut.nodes[0].dtype == FLOAT else INTEGER

    def _input_port(self, cut: Cut) -> Port:
        return _port(cut.name, self.storage_type(cut), cut, cut.nodes)

    def _input_ports(self, graph: Graph, *kinds: Varies) -> list[Port]:
        return [self._input_port(cut) for cut in graph.inputs if self.varies(cut) in kinds]

    def _state_ports(self, cuts: Sequence[Cut]) -> list[Port]:
        return [_port(cut.name, _word_type(cut.nodes), cut, cut.nodes) for cut in cuts]


def _port(name: str, dtype: np.dtype, cut: Cut, nodes: Iterable[Node]) -> Port:
    return Port(name, dtype, cut.widths, tuple(nodes))


def _inputs(name: str, like: Port) -> Port:
    """A port of new inputs."""
    described = enumerate(zip(like.widths, like.nodes, strict=True))
    nodes = tuple(make_input((name, i), width, node.dtype) for i, (width, node) in described)
    return Port(name, like.dtype, like.widths, nodes)


def _word_type(nodes: Sequence[Node]) -> np.dtype:
    return FLOAT if nodes[0].dtype == FLOAT else INTEGER


def _in_order_of(sources: Sequence[Node], sums: Sequence[Node]) -> tuple[Node, ...]:
    """Each sum in the place of its source, so that it can be written over that."""

    def place(node: Node) -> int:
        terms = [node]
        while terms[0] not in sources:
            first, *terms = terms
            terms += first.operands if first.operation in ("add", "sub") else ()
        return sources.index(terms[0])

    return tuple(sorted(sums, key=place))


def _rewritten(groups: Sequence[Sequence[Port]], given: dict[Node, Node]) -> list[list[Port]]:
    """The ports, with some of the nodes that they need replaced, and with reductions merged."""
    nodes = nodes_of(port for group in groups for port in group)
    new = iter(merge_variances(substitute(drop_centred_terms(nodes, kept=given), given)))
    return [[port.with_nodes(next(new) for _ in port.nodes) for port in group] for group in groups]
