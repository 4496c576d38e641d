"""ONNX's LSTM, GRU and RNN nodes. Each weight has an axis of directions, and gates as rows."""

import collections
import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jrnn import _checks
from jrnn.cells import ElmanCell, GatedCell, GRUCell, LSTMCell
from jrnn.cells._gated import Weights
from jrnn.cells._layer import Layer, Params
from jrnn.interop import _onnx_graph
from jrnn.interop._onnx_activations import activations, is_symmetric
from jrnn.interop._onnx_arguments import are_callers_lengths, is_callers_state
from jrnn.interop._onnx_graph import Scope
from jrnn.interop._weights import cell_params, listed, peepholes, read, read_shaped
from jrnn.recurrence import Bidirectional
from jrnn.recurrence._reversed import Reversed

# What onnxruntime's quantize_dynamic puts in the place of an LSTM.
_QUANTISED_LSTM = "com.microsoft.DynamicQuantizeLSTM"
_KINDS = {"LSTM": "LSTM", "GRU": "GRU", "RNN": "RNN", _QUANTISED_LSTM: "LSTM"}
_GATE_ORDER = {"LSTM": "iofg", "GRU": "zrn", "RNN": "h"}
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_SHARED_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h")
_LSTM_INPUTS = (*_SHARED_INPUTS, "initial_c", "P")
_INPUTS = {
    "LSTM": _LSTM_INPUTS,
    "GRU": _SHARED_INPUTS,
    "RNN": _SHARED_INPUTS,
    _QUANTISED_LSTM: (*_LSTM_INPUTS, "W_scale", "W_zero_point", "R_scale", "R_zero_point"),
}
_IGNORABLE = ("initial_h", "initial_c", "sequence_lens", "activations", "clip")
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


def onnx_nodes(model: Any) -> list[str]:
    """Lists the `LSTM`, `GRU` and `RNN` nodes of an ONNX model, in the order of its graph.

    Args:
        model: An `onnx.ModelProto`, its bytes, or the path of its file.

    Returns:
        A name for each, which `from_onnx` takes as `node`: its own or, if that is empty or shared,
        one of its outputs'.

    Examples:
        >>> import jrnn, onnx
        >>> model = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["" : 14]>
        ...     tiny (float[T, B, 1] X) => (float[T, 1, B, 1] first, float[T, 1, B, 1] second)
        ...     <float[1, 1, 1] W = {0.5}>
        ...     { first = RNN <hidden_size = 1> (X, W, W)
        ...       second = RNN <hidden_size = 1> (X, W, W) }''')
        >>> jrnn.interop.onnx_nodes(model)
        ['first', 'second']
    """
    return list(_recurrent_nodes(model))


def from_onnx(
    model: Any, *, node: str | None = None, ignore: Collection[str] = ()
) -> tuple[Layer, Params]:
    """Converts an `LSTM`, `GRU` or `RNN` node of an ONNX model.

    The node's `X`, `sequence_lens`, `initial_h` and `initial_c` are arguments of `jrnn.run`, and
    `layout=0` is its `time_major=True`. The outputs of two directions are concatenated,
    `[B, T, 2H]`. `input_forget=1` becomes a forget gate whose weights are the negated input gate's.
    Quantised weights are dequantised.

    Args:
        model: An `onnx.ModelProto`, its bytes, or the path of its file.
        node: The node's name, or that of one of its outputs. Needed if the model has several,
            which `onnx_nodes` lists.
        ignore: Parts of the node to leave out, where they would be refused: any of `"initial_h"`,
            `"initial_c"`, `"sequence_lens"`, `"activations"` and `"clip"`.

    Returns:
        A layer and its parameters. The layer is a cell, a `Bidirectional`, or, for
        `direction="reverse"`, a wrapper with the cell's parameters and state that reads backwards.

    Raises:
        ValueError: If the layer would lose part of the node: an initial state that isn't shown to
            be zero or an input, stored lengths, `clip` in an LSTM or a GRU, or two different
            functions for an LSTM's tanhs. Also if the weights aren't stored in the model.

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
    if not isinstance(ignore, list | tuple | set | frozenset):
        raise TypeError(f"ignore must be a list of names, but is {_checks.describe(ignore)}.")
    for name in ignore:
        _checks.option("each name in ignore", name, _IGNORABLE)
    proto, scope = _pick_node(_recurrent_nodes(model), node)
    kind = _KINDS[_onnx_graph.operator(proto)]
    attributes = _attributes(proto, kind, ignore)
    inputs = _inputs(proto, ignore)
    _check_no_stored_arguments(inputs, attributes["layout"], scope)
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


def _recurrent_nodes(model: Any) -> dict[str, tuple[Any, Scope]]:
    """Each recurrent node and its scope, under a name that no other has."""
    scope = Scope(_onnx_graph.load(model))
    found = list(scope.find(lambda node: _onnx_graph.operator(node) in _KINDS))
    uses = collections.Counter(name for proto, _ in found for name in set(_names(proto)))

    def own_name(index: int, proto: Any) -> str:
        unique = (name for name in _names(proto) if uses[name] == 1)
        return next(unique, f"{proto.name or proto.op_type}#{index}")  # two branches may share all

    return {own_name(index, each[0]): each for index, each in enumerate(found)}


def _names(proto: Any) -> list[str]:
    return [name for name in (proto.name, *proto.output) if name]


def _pick_node(found: dict[str, tuple[Any, Scope]], name: str | None) -> tuple[Any, Scope]:
    if not isinstance(name, str | None):
        raise TypeError(
            f"node must be a node's name, but is {type(name).__name__}. Pass node.name."
        )
    if not found:
        raise ValueError(
            "model has no LSTM, GRU or RNN node. An exporter may have written the layer as a Loop "
            "or step by step: convert the original, with from_keras or from_torch."
        )
    picked = [each for own, each in found.items() if name in (None, own, *_names(each[0]))]
    if len(picked) != 1:
        raise ValueError(
            f"node={name!r} doesn't pick one recurrent node of the model. "
            f"Pass one of {listed(found)} as node. interop.onnx_nodes(model) lists them all."
        )
    return picked[0]


def _attributes(proto: Any, kind: str, ignore: Collection[str]) -> dict[str, Any]:
    defaults = _DEFAULTS | _OWN_DEFAULTS[kind]
    given = {name: x for name, x in _onnx_graph.attributes(proto).items() if name not in ignore}
    if unknown := [name for name in given if name not in defaults]:
        raise ValueError(f"The node has {listed(unknown)}, unknown for an ONNX {proto.op_type}.")
    attributes = defaults | jax.tree.map(
        lambda value: value.decode() if isinstance(value, bytes) else value, given
    )
    _checks.option("direction", attributes["direction"], _DIRECTIONS)
    if attributes["layout"] not in (0, 1):
        raise ValueError(f"layout must be 0 or 1, but is {attributes['layout']}.")
    return attributes


def _inputs(proto: Any, ignore: Collection[str]) -> dict[str, str]:
    """The name of the value in each role that the node fills."""
    roles = _INPUTS[_onnx_graph.operator(proto)]
    if surplus := [name for name in proto.input[len(roles) :] if name]:
        raise ValueError(
            f"The node has the inputs {listed(surplus)}, beyond an ONNX {proto.op_type}'s."
        )
    named = zip(roles, proto.input, strict=False)
    return {role: name for role, name in named if name and role not in ignore}


def _check_no_stored_arguments(inputs: dict[str, str], time_axis: int, scope: Scope) -> None:
    """Refuses a model that holds values for `run`'s arguments, since a layer can't carry them."""
    faults: dict[str, str] = {
        role: f"{role} ({inputs[role]!r}) is neither zero nor an input of the model"
        for role in ("initial_h", "initial_c")
        if role in inputs and not is_callers_state(scope, inputs[role], _KINDS)
    }
    lengths = inputs.get("sequence_lens")
    if lengths and not are_callers_lengths(scope, lengths, inputs["X"], time_axis):
        faults["sequence_lens"] = (
            f"sequence_lens ({lengths!r}) is set by the model, and may not be the whole length of X"
        )
    if faults:
        raise ValueError(
            f"The node's {', and its '.join(faults.values())}. A layer holds no state or lengths. "
            f"To get the weights all the same, pass ignore={list(faults)}, and give those values "
            "to jrnn.run as its state or lengths."
        )


def _read_weights(
    kind: str, attributes: dict[str, Any], inputs: dict[str, str], scope: Scope
) -> dict[str, Any]:
    def stored(role: str) -> np.ndarray:
        if (value := scope.constant(inputs.get(role, ""))) is None:
            raise ValueError(
                f"The node's {role} ({inputs.get(role)!r}) is not stored in the model. "
                "Export it for inference, with its weights as initializers."
            )
        return value

    values = {role: stored(role) for role in ("W", "R", "B", "P") if role in ("W", "R", *inputs)}
    for role in ("W", "R"):
        if f"{role}_scale" in inputs:
            scale, zero_point = stored(f"{role}_scale"), stored(f"{role}_zero_point")
            values[role] = _dequantise(values[role], scale, zero_point)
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


def _dequantise(weight: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    """`[directions, 4H, D]` from integers `[directions, D, 4H]`.

    There is one scale and one zero point for each direction, or for each of its columns.
    """
    scale, zero_point = (each.reshape(len(weight), 1, -1) for each in (scale, zero_point))
    return ((weight.astype(np.float32) - zero_point) * scale).swapaxes(1, 2)


def _cells(kind: str, attributes: dict[str, Any], arrays: dict[str, np.ndarray]) -> list[GatedCell]:
    """One cell a direction."""
    count, _, units = arrays["R"].shape
    defaults, use_bias, clip = _ACTIVATIONS[kind] * count, "B" in arrays, attributes["clip"]
    names = attributes["activations"] or defaults
    if kind == "RNN" and len(names) == 2:  # the schema's default names two, even for one direction
        names = names[:count]
    if len(names) != len(defaults):
        raise ValueError(f"activations is {names}, but this node needs {len(defaults)} of them.")
    if clip is not None and kind != "RNN":
        raise ValueError(
            f"clip={clip} bounds the input of every gate, which jrnn's {kind} doesn't do "
            "(cell_clip bounds the cell state). Pass ignore=['clip'] to get the weights all the "
            "same, and write these equations as a jrnn.GatedCell."
        )
    functions = activations(
        names, attributes["activation_alpha"], attributes["activation_beta"], clip
    )
    if kind == "RNN":
        return [ElmanCell(units, use_bias=use_bias, activation=each) for each in functions]

    step = len(_ACTIVATIONS[kind])
    gates, states = functions[0::step], functions[1::step]
    make: Any = functools.partial(GRUCell, reset_after=bool(attributes.get("linear_before_reset")))
    if kind == "LSTM":
        _check_lstm_activations(names, functions, attributes["input_forget"])
        make = functools.partial(LSTMCell, peephole="P" in arrays)
    return [
        make(units, use_bias=use_bias, gate_activation=gate, state_activation=state)
        for gate, state in zip(gates, states, strict=True)
    ]


def _check_lstm_activations(names: list[str], functions: list[Any], input_forget: int) -> None:
    """Each direction names three functions: for the gates, for g, and for c on its way to h."""
    if functions[1::3] != functions[2::3]:
        fault = "jrnn's LSTM applies one function in both places that have a tanh by default"
    elif input_forget and not all(map(is_symmetric, functions[0::3])):
        fault = "input_forget=1 is kept only for a gate function with f(-x) = 1 - f(x)"
    else:
        return
    raise ValueError(
        f"activations is {names}, but {fault}. Pass ignore=['activations'] to get the weights all "
        "the same, and write these equations as a jrnn.GatedCell."
    )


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
    """Makes f = 1 - i, which is the gate function of i's negated input. The gates begin i, o, f."""
    coupled = array.copy()
    coupled[..., 2 * units : 3 * units] = -array[..., :units]
    return coupled
