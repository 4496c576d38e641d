"""ONNX's LSTM, GRU and RNN nodes. Each weight has an axis of directions, and gates as rows."""

from typing import Any

import jax
import numpy as np

from jrnn import _checks
from jrnn.cells import ElmanCell, GatedCell, GRUCell, LSTMCell
from jrnn.cells._gated import Weights
from jrnn.cells._layer import Layer, Params
from jrnn.interop import _onnx_graph
from jrnn.interop._onnx_activations import activations
from jrnn.interop._weights import (
    cell_params,
    listed,
    peepholes,
    read,
    read_shaped,
    unsupported_activation,
)
from jrnn.recurrence import Bidirectional
from jrnn.recurrence._reversed import Reversed

_GATE_ORDER = {"LSTM": "iofg", "GRU": "zrn", "RNN": "h"}
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_DEFAULTS: dict[str, Any] = {
    "activation_alpha": (),
    "activation_beta": (),
    "activations": None,
    "clip": None,
    "direction": "forward",
    "hidden_size": None,
    "layout": 0,  # it orders the axes of inputs and outputs, and not those of weights
    "output_sequence": 0,  # before opset 7, it said whether Y was wanted
}
_OWN_DEFAULTS = {"LSTM": {"input_forget": 0}, "GRU": {"linear_before_reset": 0}, "RNN": {}}


def from_onnx(model: Any, *, node: str | None = None) -> tuple[Layer, Params]:
    """Converts an `LSTM`, `GRU` or `RNN` node of an ONNX model.

    The node's `X`, `sequence_lens`, `initial_h` and `initial_c` are arguments of `jrnn.run`, and
    `layout=0` is its `time_major=True`. The outputs of two directions are concatenated,
    `[B, T, 2H]`. `input_forget=1` becomes a forget gate whose weights are the negated input gate's.

    Args:
        model: An `onnx.ModelProto`, its bytes, or the path of its file.
        node: The node's name, or that of one of its outputs. Needed if the model has several.

    Returns:
        A layer and its parameters. The layer is a cell, a `Bidirectional`, or, for
        `direction="reverse"`, a wrapper with the cell's parameters and state that reads backwards.

    Raises:
        ValueError: For an LSTM or a GRU with `clip` or other `activations` than the defaults,
            weights that aren't stored in the model, and a stored initial state that isn't zero.

    Examples:
        >>> import jrnn, onnx
        >>> model = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["" : 14]>
        ...     tiny (float[T, B, 2] X) => (float[T, 1, B, 1] Y)
        ...     <float[1, 1, 2] W = {0.5, -0.5}, float[1, 1, 1] R = {0.9}>
        ...     { Y = RNN <hidden_size = 1> (X, W, R) }''')
        >>> cell, params = jrnn.interop.from_onnx(model)
        >>> cell, params["input_kernel"].shape
        (ElmanCell(hidden_size=1, use_bias=False), (2, 1))
    """
    proto, scope = _pick_node(_onnx_graph.load(model), node)
    kind, attributes = proto.op_type, _attributes(proto)
    inputs = {role: name for role, name in zip(_INPUTS, proto.input, strict=False) if name}
    _check_no_stored_arguments(inputs, scope)
    arrays = _read_weights(kind, attributes, inputs, scope)
    cells = _cells(kind, attributes, arrays)
    params = tuple(
        _params(kind, attributes, cell, {role: array[index] for role, array in arrays.items()})
        for index, cell in enumerate(cells)
    )
    if len(cells) == 2:
        return Bidirectional(cells[0], backward=None if cells[0] == cells[1] else cells[1]), params
    if attributes["direction"] == "reverse":
        return Reversed(cells[0]), params[0]
    return cells[0], params[0]


def _pick_node(model: Any, name: str | None) -> tuple[Any, _onnx_graph.Scope]:
    if not isinstance(name, str | None):
        raise TypeError(
            f"node must be a node's name, but is {type(name).__name__}. Pass node.name."
        )
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    found = list(_onnx_graph.Scope(model.graph, opsets).find(_GATE_ORDER))
    if not found:
        raise ValueError(
            "model has no LSTM, GRU or RNN node. It may be quantised, or exported as a plain loop."
        )
    picked = [each for each in found if name is None or name in (each[0].name, *each[0].output)]
    if len(picked) != 1:
        names = [proto.name or next(filter(None, proto.output), "") for proto, _ in found]
        raise ValueError(
            f"node={name!r} doesn't pick one recurrent node of the model. "
            f"Pass one of {listed(names)} as node."
        )
    return picked[0]


def _attributes(proto: Any) -> dict[str, Any]:
    from onnx import helper

    defaults = _DEFAULTS | _OWN_DEFAULTS[proto.op_type]
    given = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
    if unknown := [name for name in given if name not in defaults]:
        raise ValueError(f"The node has {listed(unknown)}, unknown for an ONNX {proto.op_type}.")
    attributes = defaults | jax.tree.map(
        lambda value: value.decode() if isinstance(value, bytes) else value, given
    )
    _checks.option("direction", attributes["direction"], _DIRECTIONS)
    if attributes["layout"] not in (0, 1):
        raise ValueError(f"layout must be 0 or 1, but is {attributes['layout']}.")
    return attributes


def _check_no_stored_arguments(inputs: dict[str, str], scope: _onnx_graph.Scope) -> None:
    """Refuses a model that holds values for `run`'s arguments, since a layer can't carry them."""
    for role in ("initial_h", "initial_c", "sequence_lens"):
        value = scope.constant_source(inputs.get(role, ""))
        if value is None or not value.size:
            continue
        # Exporters store zero states, and one length for all rows, where the user gave none.
        is_lengths = role == "sequence_lens"
        if (value != (value.max() if is_lengths else 0)).any():
            raise ValueError(
                f"The model stores values for {role}, which a layer can't hold. Clear that input "
                f"of the node, and pass them to jrnn.run as {'lengths' if is_lengths else 'state'}."
            )


def _read_weights(
    kind: str, attributes: dict[str, Any], inputs: dict[str, str], scope: _onnx_graph.Scope
) -> dict[str, np.ndarray]:
    roles = ["W", "R", *(role for role in ("B", "P") if role in inputs)]
    values = {role: scope.constant(inputs.get(role, "")) for role in roles}
    for role, value in values.items():
        if value is None:
            raise ValueError(
                f"The node's {role} ({inputs.get(role)!r}) is not stored in the model. "
                "Export it with its weights as initializers."
            )
    units = attributes["hidden_size"] or read("R", values["R"], rank=3).shape[2]
    count, width = _DIRECTIONS[attributes["direction"]], len(_GATE_ORDER[kind]) * units
    shapes = {
        "W": (count, width, read("W", values["W"], rank=3).shape[2]),
        "R": (count, width, units),
        "B": (count, 2 * width),
        "P": (count, 3 * units),
    }
    because = f"the {kind} has direction={attributes['direction']!r} and hidden_size={units}"
    return {role: read_shaped(role, value, shapes[role], because) for role, value in values.items()}


def _cells(kind: str, attributes: dict[str, Any], arrays: dict[str, np.ndarray]) -> list[GatedCell]:
    """One cell a direction."""
    count, _, units = arrays["R"].shape
    defaults, use_bias, clip = _ACTIVATIONS[kind] * count, "B" in arrays, attributes["clip"]
    names = attributes["activations"] or defaults
    if kind == "RNN" and len(names) == 2:  # the schema's default names two, even for one direction
        names = names[:count]
    if len(names) != len(defaults):
        raise ValueError(f"activations is {names}, but this node needs {len(defaults)} of them.")
    if kind == "RNN":
        alphas, betas = attributes["activation_alpha"], attributes["activation_beta"]
        functions = activations(names, alphas, betas, clip)
        return [ElmanCell(units, use_bias=use_bias, activation=each) for each in functions]

    if [name.capitalize() for name in names] != defaults:
        raise unsupported_activation("activations", names, str(defaults))
    if clip is not None:
        raise ValueError(
            f"clip={clip} bounds the input of every gate, which jrnn's {kind} doesn't do "
            "(cell_clip bounds the cell state). Write these equations as a jrnn.GatedCell."
        )
    if kind == "LSTM":
        return [LSTMCell(units, use_bias=use_bias, peephole="P" in arrays)] * count
    reset_after = bool(attributes["linear_before_reset"])
    return [GRUCell(units, use_bias=use_bias, reset_after=reset_after)] * count


def _params(
    kind: str, attributes: dict[str, Any], cell: GatedCell, arrays: dict[str, np.ndarray]
) -> Weights:
    """One direction's parameters."""
    gated = [arrays["W"].T, arrays["R"].T, *(np.split(arrays["B"], 2) if "B" in arrays else ())]
    peephole = arrays.get("P")
    if attributes.get("input_forget"):
        gated = [_couple_forget_gate(array, cell.hidden_size) for array in gated]
        peephole = None if peephole is None else _couple_forget_gate(peephole, cell.hidden_size)
    others = {}
    if peephole is not None:
        i, o, f = np.split(peephole, 3)
        others = peepholes(i, f, o)
    return cell_params(cell, *gated, order=_GATE_ORDER[kind], **others)


def _couple_forget_gate(array: np.ndarray, units: int) -> np.ndarray:
    """Makes f = 1 - i, which is the sigmoid of i's negated input. The gates begin i, o, f."""
    coupled = array.copy()
    coupled[..., 2 * units : 3 * units] = -array[..., :units]
    return coupled
