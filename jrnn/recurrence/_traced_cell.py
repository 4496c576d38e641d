"""A gated cell in the form that the kernels take, or the reason that it has none."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrnn.cells._gated import MATMUL_PARAMS, GatedCell, Weights, hidden_of
from jrnn.cells._key import LayerKey, cache_like_jit
from jrnn.cells._layer import State
from jrnn.cells._precision import is_float
from jrnn.recurrence._rows import RowInputs, step_shapes
from jrnn.recurrence._traced_gates import has_gated_step
from pallas_kernels import recurrence as kernels


@dataclasses.dataclass(frozen=True)
class StateLayout:
    """Turns a state into the kernels' list of parts, which has h first, and back.

    Attributes:
        tree: The structure of the state.
        order: For each part, its index among the state's leaves.
    """

    tree: Any
    order: tuple[int, ...]

    def to_parts(self, state: State) -> list[jax.Array]:
        leaves = self.tree.flatten_up_to(state)
        return [jnp.asarray(leaves[index]) for index in self.order]

    def from_parts(self, parts: Sequence[jax.Array]) -> State:
        return self.tree.unflatten(parts[index] for index in np.argsort(self.order))


@dataclasses.dataclass(frozen=True)
class TracedCell:
    """A cell, with its equations as they were when `run` was called.

    JAX builds the kernels later, when whatever `gates` reads from outside may have changed.
    """

    key: LayerKey[GatedCell]
    gates: kernels.Gates
    unit_names: tuple[str, ...]
    layout: StateLayout


@cache_like_jit(0, 1, 2)
def trace_cell(
    key: LayerKey[GatedCell],
    options: Any,
    reverse: tuple[bool, ...],
    all_params: tuple[Weights, ...],
    xs: jax.Array,
    inputs: tuple[RowInputs, ...],
) -> TracedCell | str:
    """Traces a cell on an engine's arguments, or says why the kernels can't run it.

    The cache's key holds all that scan is compiled for, so that the two implementations trace
    `gates` afresh on the same occasions.
    """
    cell, params, state = key.layer, all_params[0], inputs[0].state
    name = type(cell).__name__
    if inputs[0].extras is not None or inputs[0].context is not None:
        return f"{name} takes extras or a context, and the kernel runs only gates"
    if not has_gated_step(cell, options.dtype, step_shapes(params, xs, inputs[0])):
        return f"{name}'s step is more than two matmuls and its gates"
    for unit_name, value in params.items():
        if unit_name not in MATMUL_PARAMS and value.shape != (cell.hidden_size,):
            return f"params[{unit_name!r}] doesn't have one value a unit"
    leaves, tree = jax.tree.flatten(state)
    if any(leaf.shape[1:] != (cell.hidden_size,) or not is_float(leaf) for leaf in leaves):
        return f"{name}'s state has a part that isn't one float a unit"
    h = hidden_of(state)
    if not any(leaf is h for leaf in leaves):
        return f"{name}'s state computes h, which the kernel needs as one of its arrays"
    layout = StateLayout(tree, tuple(sorted(range(len(leaves)), key=lambda i: leaves[i] is not h)))
    unit_names = tuple(sorted(params.keys() - set(MATMUL_PARAMS)))
    try:
        gates = _trace_gates(cell, unit_names, layout, batch=max(len(h), 1))
    except kernels.NotElementwiseError as error:
        return f"{name}.gates {error}"
    except Exception as error:  # it may yet work on scan, which raises the error if it doesn't
        summary = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
        return f"{name}.gates fails when it is traced for the kernel ({summary})"
    return TracedCell(key, gates, unit_names, layout)


def _trace_gates(
    cell: GatedCell, unit_names: tuple[str, ...], layout: StateLayout, batch: int
) -> kernels.Gates:
    def function(operands: kernels.Operands) -> list[jax.Array]:
        unit_params = dict(zip(unit_names, operands.unit_params, strict=True))
        state = layout.from_parts(operands.state)
        products = tuple(operands.from_input), tuple(operands.from_hidden)
        return layout.to_parts(cell.gates(unit_params, state, *products))

    # A kernel runs on one device, whatever the caller's mesh.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return kernels.Gates(
            function,
            hidden=cell.hidden_size,
            count=cell.num_gates,
            states=len(layout.order),
            unit_params=len(unit_names),
            batch=batch,
        )
