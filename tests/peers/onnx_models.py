"""Small ONNX models with random weights, and onnxruntime to run them."""

import jax
import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from tests.interop.arrays import INPUTS, UNITS, XS, normal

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
    options = onnxruntime.SessionOptions()
    # Otherwise its 8-bit products overflow on an x86 processor without VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(converted, expected):
    assert converted[0] == expected[0]
    jax.tree.map(np.testing.assert_array_equal, converted[1], expected[1])
