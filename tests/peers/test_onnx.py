"""from_onnx, against onnxruntime."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import jrnn
from jrnn.interop import from_onnx, onnx_nodes
from tests.interop.arrays import BATCH, INPUTS, LENGTHS, UNITS, XS, normal
from tests.peers.onnx_models import ROLES, X, assert_same, declared, make_model, run_onnx
from tests.support import assert_close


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
        ("LSTM", {"activations": ["HardSigmoid", "Relu", "Relu"], "stored": "WRBP"}),
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Tanh"], "input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Elu", "Elu", "Sigmoid", "Softsign", "Softsign"],
                "activation_alpha": [0.4, 0.7, 0.7],
                "activation_beta": [0.3],
                "direction": "bidirectional",
            },
        ),
        ("GRU", {"activations": ["HardSigmoid", "Relu"]}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "linear_before_reset": 1}),
        (
            "GRU",
            {"activations": ["Sigmoid", "Relu", "Softsign", "Tanh"], "direction": "bidirectional"},
        ),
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


def test_every_node_is_listed_under_a_name_that_picks_it():
    model = make_model("GRU")
    template = model.graph.node.pop()
    for index, name in enumerate([*"abcdefghij", "", "", "twin", "twin"]):
        model.graph.initializer.append(
            numpy_helper.from_array(normal(1, 12, index + 1), f"W{index}")
        )
        model.graph.node.append(
            helper.make_node(
                "GRU", ["X", f"W{index}", "R"], ["", f"h{index}"], name, hidden_size=UNITS
            )
        )
    names = onnx_nodes(model.SerializeToString())
    assert names == [*"abcdefghij", "h10", "h11", "h12", "h13"]
    sizes = [len(from_onnx(model, node=name)[1]["input_kernel"]) for name in names]
    assert sizes == list(range(1, 15))
    with pytest.raises(ValueError, match=r"8 more as node\. interop\.onnx_nodes"):
        from_onnx(model)

    del model.graph.node[:]
    assert onnx_nodes(model) == []
    branch = helper.make_graph([template], "branch", [], [declared("Y")])
    model.graph.node.append(
        helper.make_node("If", ["c"], ["Z"], then_branch=branch, else_branch=branch)
    )
    assert onnx_nodes(model) == ["rnn#0", "rnn#1"]
    assert_same(from_onnx(model, node="rnn#1"), from_onnx(make_model("GRU")))


def test_weights_behind_a_dequantize_node():
    model, integers = make_model("GRU"), np.int8(100 * normal(1, 12, INPUTS).clip(-1, 1))
    stored = {"integers": integers, "scale": np.float32(0.01), "zero": np.int8(3)}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in stored.items())
    model.graph.node[0].input[1] = "floats"
    model.graph.node.insert(0, helper.make_node("DequantizeLinear", list(stored), ["floats"]))
    _, ys = jrnn.run(*from_onnx(model), X, time_major=True)
    assert_close(ys, run_onnx(model, {"X": X})[0][:, 0])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"clip": 3.0}),
        ("LSTM", {"activations": ["Sigmoid", "Relu", "Tanh"]}),
        ("GRU", {"clip": 3.0}),
    ],
)
def test_a_refusal_says_how_to_get_the_weights(kind, options):
    model = make_model(kind, **options)
    with pytest.raises(ValueError, match=re.escape(f"ignore={list(options)}")):
        from_onnx(model)
    assert_same(from_onnx(model, ignore=list(options)), from_onnx(make_model(kind)))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("LSTM", {"clip": 3.0}, "clip=3.0"),
        ("GRU", {"clip": 3.0}, "clip=3.0"),
        ("LSTM", {"activations": ["Softsign", "Tanh", "Tanh"], "input_forget": 1}, "input_forget"),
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
    with pytest.raises(TypeError, match="ignore must be a list"):
        from_onnx(model, ignore="clip")
    with pytest.raises(ValueError, match="each name in ignore must be one of"):
        from_onnx(model, ignore=["W"])
    model.graph.node[0].input.append("c0")
    with pytest.raises(ValueError, match="inputs 'c0', beyond an ONNX RNN's"):
        from_onnx(model)
    with pytest.raises(TypeError, match="ModelProto"):
        from_onnx(model.graph)
    with pytest.raises(ValueError, match="not an ONNX file"):
        from_onnx(b"some text")
    model.graph.node[0].domain = "com.example"
    with pytest.raises(ValueError, match="no LSTM, GRU or RNN node"):
        from_onnx(model)


def test_a_row_of_length_zero_keeps_its_state_unlike_onnxruntimes():
    feeds = {"X": X, "sequence_lens": np.int32([0, 5]), "initial_h": normal(1, BATCH, UNITS)}
    model, [start] = make_model("GRU", feeds=feeds), feeds["initial_h"]
    state, _ = jrnn.run(*from_onnx(model), X, start, lengths=[0, 5], time_major=True)
    np.testing.assert_array_equal(state[0], start[0])
    assert not run_onnx(model, feeds)[1][0, 0].any()
