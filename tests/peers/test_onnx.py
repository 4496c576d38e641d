"""from_onnx, against onnxruntime."""

import io

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import jrnn
from jrnn.interop import from_onnx
from tests.interop.arrays import BATCH, INPUTS, LENGTHS, UNITS, XS, normal
from tests.support import assert_close

ROLES = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
X = XS.swapaxes(0, 1)


def declared(name, dtype=np.float32):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None
    )


def make_model(kind, *, stored="WRB", feeds=None, constants=None, **attributes):
    """A model of one node, with random `stored` weights, inputs `feeds` and further `constants`."""
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    width = GATES[kind] * UNITS
    shapes = {"W": (width, INPUTS), "R": (width, UNITS), "B": (2 * width,), "P": (3 * UNITS,)}
    arrays = {role: normal(count, *shapes[role], seed=ord(role)) for role in stored}
    arrays |= constants or {}
    feeds = feeds or {"X": X}
    inputs = [
        role if role in arrays | feeds else "" for role in ROLES[: 8 if kind == "LSTM" else 6]
    ]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if kind == "LSTM" else 2]
    graph = helper.make_graph(
        [helper.make_node(kind, inputs, outputs, "rnn", **{"hidden_size": UNITS} | attributes)],
        "one node",
        [declared(name, value.dtype) for name, value in feeds.items()],
        [declared(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in arrays.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)])


def run_onnx(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def assert_same(converted, expected):
    assert converted[0] == expected[0]
    jax.tree.map(np.testing.assert_array_equal, converted[1], expected[1])


def check(kind, **options):
    """Compares outputs and final states, with ragged lengths and a state that isn't zero."""
    count = 2 if options.get("direction") == "bidirectional" else 1
    parts = [normal(count, BATCH, UNITS, seed=seed) for seed in range(2 if kind == "LSTM" else 1)]
    feeds = {"X": X, "sequence_lens": LENGTHS} | dict(zip(ROLES[5:], parts, strict=False))
    model = make_model(kind, feeds=feeds, **options)
    ys, *final_parts = run_onnx(model, feeds)

    def as_state(parts):
        states = (
            [jrnn.LSTMState(h=h, c=c) for h, c in zip(*parts, strict=True)]
            if parts[1:]
            else parts[0]
        )
        return tuple(states) if count == 2 else states[0]

    results = jrnn.run(*from_onnx(model), X, as_state(parts), lengths=LENGTHS, time_major=True)
    assert_close(results, (as_state(final_parts), np.concatenate(ys.swapaxes(0, 1), axis=-1)))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"stored": "WRBP"}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("RNN", {}),
    ],
    ids=str,
)
def test_directions(kind, options, direction):
    check(kind, direction=direction, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"stored": "WR"}),
        ("LSTM", {"stored": "WRP"}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"input_forget": 1, "stored": "WRBP", "direction": "bidirectional"}),
        ("LSTM", {"activations": ["Sigmoid", "Tanh", "Tanh"]}),
        ("GRU", {"stored": "WR", "linear_before_reset": 1}),
        ("RNN", {"stored": "WR"}),
        ("RNN", {"clip": 0.5}),
        ("RNN", {"activations": ["Tanh", "Tanh"]}),
        ("RNN", {"activations": ["Relu", "Sigmoid"], "direction": "bidirectional"}),
        ("RNN", {"activations": ["Softsign", "Softplus"], "direction": "bidirectional"}),
        *[
            ("RNN", {"activations": [name], "activation_alpha": [0.3], "activation_beta": [0.6]})
            for name in (
                "Affine",
                "Elu",
                "HardSigmoid",
                "LeakyRelu",
                "ScaledTanh",
                "ThresholdedRelu",
            )
        ],
    ],
    ids=str,
)
def test_options(kind, options):
    check(kind, **options)


def test_alphas_are_consumed_in_order_and_then_defaulted():
    def slopes(**attributes):
        layer, _ = from_onnx(make_model("RNN", direction="bidirectional", **attributes))
        return [-cell.activation(np.float32(-1)) for cell in (layer.cell, layer.backward)]

    assert_close(slopes(activations=["Relu", "LeakyRelu"], activation_alpha=[0.5]), [0, 0.5])
    assert_close(slopes(activations=["LeakyRelu"] * 2, activation_alpha=[0.5]), [0.5, 0.01])


def test_layout_one_is_batch_major():
    model = make_model("LSTM", layout=1)
    ys, *_ = ReferenceEvaluator(model).run(None, {"X": XS})  # onnxruntime refuses this layout
    assert_close(jrnn.run(*from_onnx(model), XS)[1], ys[:, :, 0])


def test_files_bytes_and_external_data(tmp_path):
    expected = from_onnx(make_model("GRU"))
    path = tmp_path / "model.onnx"
    onnx.save(make_model("GRU"), path, save_as_external_data=True, size_threshold=0)
    for source in (path, str(path), make_model("GRU").SerializeToString()):
        assert_same(from_onnx(source), expected)


def test_a_node_inside_a_branch_reads_weights_from_outside_it():
    model = make_model("RNN")
    expected = from_onnx(model)
    taken = helper.make_graph([model.graph.node.pop()], "taken", [], [declared("Y")])
    other = helper.make_graph(
        [helper.make_node("Identity", ["X"], ["Z"])], "other", [], [declared("Z")]
    )
    model.graph.node.append(
        helper.make_node("If", ["condition"], ["out"], then_branch=taken, else_branch=other)
    )
    assert_same(from_onnx(model), expected)


def test_a_node_inside_a_local_function():
    model = make_model("RNN")
    expected, names = from_onnx(model), ["X", "W", "R", "B"]
    body = [model.graph.node.pop()]
    model.functions.append(
        helper.make_function("own", "Block", names, ["Y", "Y_h"], body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    model.graph.node.append(helper.make_node("Block", names, ["Y", "Y_h"], domain="own"))
    assert_same(from_onnx(model), expected)


def exported(module, **options):
    file = io.BytesIO()
    axes = {"input_names": ["X"], "dynamic_axes": {"X": [0, 1]}}
    torch.onnx.export(module, (torch.tensor(X),), file, dynamo=False, **axes, **options)
    return onnx.load_from_string(file.getvalue())


exporter_warnings = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


@exporter_warnings
@pytest.mark.parametrize("folded", [True, False])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_stack_exported_by_pytorch(kind, folded):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(INPUTS, UNITS, num_layers=2, bidirectional=True)
    model = exported(module, do_constant_folding=folded)
    names = [node.name for node in model.graph.node if node.op_type == kind]
    layers, params = zip(*(from_onnx(model, node=name) for name in names), strict=True)
    _, ys = jrnn.run(jrnn.Stack(layers), params, X, time_major=True)
    assert_close(ys, run_onnx(model, {"X": X})[0])
    with pytest.raises(ValueError, match=f"Pass one of '{names[0]}', '{names[1]}' as node"):
        from_onnx(model)


@exporter_warnings
def test_a_learned_initial_state_is_not_dropped():
    class Learned(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = torch.nn.GRU(INPUTS, UNITS)
            self.start = torch.nn.Parameter(torch.ones(1, 1, UNITS))

        def forward(self, xs):
            return self.gru(xs, self.start.expand(1, xs.shape[1], UNITS))

    with pytest.raises(ValueError, match="initial_h"):
        from_onnx(exported(Learned()))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("LSTM", {"clip": 3.0}, "clip=3.0"),
        ("GRU", {"clip": 3.0}, "clip=3.0"),
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Tanh"]}, "activations is.*HardSigmoid"),
        ("GRU", {"activations": ["Sigmoid"]}, "activations is.*needs 2"),
        ("RNN", {"activations": ["Swish"]}, "activations holds 'Swish'"),
        ("RNN", {"activations": ["ScaledTanh"]}, "activation_alpha"),
        ("RNN", {"direction": "sideways"}, "direction"),
        ("RNN", {"layout": 2}, "layout"),
        ("GRU", {"input_forget": 1}, "input_forget"),
        ("GRU", {"hidden_size": UNITS + 1}, "W has shape.*hidden_size=5"),
        ("GRU", {"stored": "R", "feeds": {"X": X, "W": X}}, r"W \('W'\) is not stored"),
        ("LSTM", {"constants": {"B": normal(1, 4 * UNITS)}}, "B has shape"),
        ("LSTM", {"constants": {"initial_c": normal(1, BATCH, UNITS)}}, "initial_c"),
        ("LSTM", {"constants": {"sequence_lens": LENGTHS}}, "sequence_lens"),
    ],
)
def test_refuses_nodes(kind, options, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(make_model(kind, **options))


def test_refuses_models():
    model = make_model("RNN")
    with pytest.raises(ValueError, match=r"node='other'.*'rnn'"):
        from_onnx(model, node="other")
    with pytest.raises(TypeError, match=r"node\.name"):
        from_onnx(model, node=model.graph.node[0])
    with pytest.raises(TypeError, match="ModelProto"):
        from_onnx(model.graph)
    with pytest.raises(ValueError, match="not an ONNX file"):
        from_onnx(b"some text")
    model.graph.node[0].domain = "com.example"
    with pytest.raises(ValueError, match="no LSTM, GRU or RNN node"):
        from_onnx(model)
