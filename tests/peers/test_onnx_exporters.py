"""from_onnx, on what other tools write: PyTorch's exporters, a quantiser and ONNX's own tests."""

import io

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx.backend.test.case import node as backend_cases
from onnxruntime import quantization

import jrnn
from jrnn.interop import from_onnx, from_torch, onnx_nodes
from tests.interop.arrays import BATCH, INPUTS, UNITS
from tests.peers.onnx_models import ROLES, X, make_model, run_onnx
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters warn freely

# The dynamo exporter takes seconds a model.
either_exporter = pytest.mark.parametrize(
    "dynamo", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["torchscript", "dynamo"]
)


def exported(module, *others, dynamo=False, **options):
    """The module as ONNX, with a free batch size, and a free length where the exporter can."""
    inputs, names = (torch.tensor(X), *others), ["X", *(f"other{i}" for i in range(len(others)))]
    if dynamo:
        shapes = [{1: "B"}] * len(inputs)
        options |= {"input_names": names, "dynamic_shapes": shapes, "verbose": False}
        return torch.onnx.export(module.eval(), inputs, dynamo=True, **options).model_proto
    file = io.BytesIO()
    options = {"input_names": names, "dynamic_axes": {"X": [0, 1]}} | options
    torch.onnx.export(module, inputs, file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def stacked(model, **options):
    converted = [from_onnx(model, node=name, **options) for name in onnx_nodes(model)]
    layers, params = zip(*converted, strict=True)
    return jrnn.Stack(layers), params


class Wrapped(torch.nn.Module):
    """A GRU of two layers and a learned state, called as `call(self, xs, *others)` says."""

    def __init__(self, call):
        super().__init__()
        self.call, self.gru = call, torch.nn.GRU(INPUTS, UNITS, num_layers=2)
        self.start = torch.nn.Parameter(torch.randn(2, 1, UNITS))

    def forward(self, xs, other=None):
        return self.call(self, xs, other)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(kind, {}) for kind in ("LSTM", "GRU", "RNN")],
        *[(kind, {"do_constant_folding": False}) for kind in ("LSTM", "GRU")],
        *[pytest.param(kind, {"dynamo": True}, marks=pytest.mark.slow) for kind in ("LSTM", "GRU")],
    ],
    ids=str,
)
def test_a_stack(kind, options):
    module = getattr(torch.nn, kind)(INPUTS, UNITS, num_layers=2, bidirectional=True)
    _, ys = jrnn.run(*stacked(exported(module, **options)), X, time_major=True)
    assert_close(ys, module(torch.tensor(X))[0].numpy(force=True))


@either_exporter
def test_a_learned_initial_state_is_not_dropped(dynamo):
    module = Wrapped(lambda m, xs, _: m.gru(xs, m.start.expand(2, xs.shape[1], UNITS))[0])
    model = exported(module, dynamo=dynamo)
    for name in onnx_nodes(model):
        with pytest.raises(ValueError, match="initial_h"):
            from_onnx(model, node=name)
    state = tuple(np.repeat(module.start.numpy(force=True), BATCH, axis=1))
    _, ys = jrnn.run(*stacked(model, ignore=["initial_h"]), X, state, time_major=True)
    assert_close(ys, run_onnx(model, {"X": X})[0])


@either_exporter
def test_a_state_that_is_an_input(dynamo):
    module = Wrapped(lambda m, xs, h: m.gru(xs, h)[0])
    model = exported(module, torch.ones(2, BATCH, UNITS), dynamo=dynamo)
    assert_close(stacked(model)[1], from_torch(module.gru.state_dict())[1])


def test_packed_sequences():
    def packed(module, xs, lengths):
        lengths = torch.tensor([3, 3]) if lengths is None else lengths
        ys, _ = module.gru(torch.nn.utils.rnn.pack_padded_sequence(xs, lengths, False, False))
        return torch.nn.utils.rnn.pad_packed_sequence(ys)[0]

    module = Wrapped(packed)
    model = exported(module, torch.tensor([3, 5]))
    assert_close(stacked(model)[1], from_torch(module.gru.state_dict())[1])
    with pytest.raises(ValueError, match="sequence_lens"):
        stacked(exported(module))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", ["QInt8", "QUInt8"])
def test_a_quantised_lstm(tmp_path, per_channel, weight_type):
    model, path = make_model("LSTM", direction="bidirectional", stored="WRBP"), tmp_path / "q.onnx"
    expected = from_onnx(model)
    weight_type = quantization.QuantType[weight_type]
    quantization.quantize_dynamic(model, path, per_channel=per_channel, weight_type=weight_type)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    layer, params = from_onnx(path)
    assert layer == expected[0]
    assert_close(params, expected[1], 0.02)
    # onnxruntime also rounds x and h to 8 bits.
    ys = np.concatenate(run_onnx(onnx.load(path), {"X": X})[0].swapaxes(0, 1), axis=-1)
    assert_close(jrnn.run(layer, params, X, time_major=True)[1], ys, 0.03)


@pytest.mark.slow
def test_onnxs_backend_cases():
    cases = [
        case
        for case in backend_cases.collect_testcases()
        if [node.op_type for node in case.model.graph.node] in (["LSTM"], ["GRU"], ["RNN"])
    ]
    assert len(cases) >= 12
    for case in cases:
        check_backend_case(case.model, *case.data_sets[0])


def check_backend_case(model, inputs, outputs):
    [node] = model.graph.node
    arrays = dict(zip(filter(None, node.input), inputs, strict=True))
    given = {role: arrays[name] for role, name in zip(ROLES, node.input, strict=False) if name}
    for role in given.keys() & set("WRBP"):  # the cases feed their weights as inputs
        name = node.input[ROLES.index(role)]
        model.graph.initializer.append(numpy_helper.from_array(given[role], name))
    layer, params = from_onnx(model)
    is_batch_major = any(each.name == "layout" and each.i for each in node.attribute)
    both_ways = isinstance(layer, jrnn.Bidirectional)

    state = None
    if "initial_h" in given:
        h, c = (given.get(role, given["initial_h"]) for role in ("initial_h", "initial_c"))
        h, c = (each.swapaxes(0, 1) if is_batch_major else each for each in (h, c))
        states = [jrnn.LSTMState(h=a, c=b) for a, b in zip(h, c, strict=True)]
        states = states if node.op_type == "LSTM" else h
        state = tuple(states) if both_ways else states[0]
    lengths = given.get("sequence_lens")
    state, ys = jrnn.run(
        layer, params, given["X"], state, lengths=lengths, time_major=not is_batch_major
    )

    states = state if both_ways else [state]
    results = [np.stack(np.split(ys, len(states), axis=-1), axis=1 + is_batch_major)]
    for part in "hc":
        results.append(
            np.stack([getattr(each, part, each) for each in states], int(is_batch_major))
        )
    assert_close([x for x, name in zip(results, node.output, strict=False) if name], list(outputs))
