"""Which initial states and lengths from_onnx leaves to the caller, and which it refuses to lose."""

import re

import onnx
import pytest

from jrnn.interop import from_onnx
from tests.peers.onnx_models import assert_same

MODEL = """
    <ir_version: 8, opset_import: ["" : 18]>
    tiny (float[{steps}, B, 1] X, float[1, B, 1] given, int32[B] counts, bool flag) => (float[] Y)
    <float[1, 1, 1] W = {{0.5}}, float[1, 1, 1] learned = {{0.3}}, float[1, 1, 1] zero = {{0}},
     int64[1] i0 = {{0}}, int64[1] i1 = {{1}}, int64[1] i2 = {{2}}, int32[2] threes = {{3, 3}}>
    {{  shape = Shape(X)
        steps = Slice(shape, i0, i1)
        batch = Gather(shape, i1)
        size = Concat <axis = 0> (i1, batch, i1)
        zeros = Expand(zero, size)
        start = Expand(learned, size)
        {nodes}
        Y = RNN <hidden_size = 1> (X, W, W, "", {arguments}) }}"""


def model(nodes, arguments, steps="T"):
    return onnx.parser.parse_model(MODEL.format(nodes=nodes, arguments=arguments, steps=steps))


def choice(first, second):
    branch = "{0} () => (float[] {0}) {{ {0} = Identity({1}) }}"
    branches = branch.format("first", first), branch.format("second", second)
    return "h = If(flag) <then_branch = {}, else_branch = {}>".format(*branches)


PLAIN = model("", '""')


def assert_refused(model, role):
    with pytest.raises(ValueError, match=f"{role} .*" + re.escape(f"ignore=['{role}']")):
        from_onnx(model, node="Y")
    assert_same(from_onnx(model, node="Y", ignore=[role]), from_onnx(PLAIN))


@pytest.mark.parametrize(
    "nodes",
    [
        "h = Identity(given)",
        "h = ConstantOfShape(size)",
        "h = Slice(zeros, i0, i1)",
        "h = Sub(learned, learned)",
        "h = Mul(given, zero)",
        "both = Concat <axis = 0> (given, zeros)  h, other = Split <num_outputs = 2> (both)",
        "total = ReduceSum(zeros, i2)  h = Add(total, zeros)",
        "h = Where(flag, zeros, given)",
        "encoded, h = RNN <hidden_size = 1> (X, W, W)",
        choice("given", "zeros"),
    ],
)
def test_a_state_of_zeros_and_inputs_is_the_callers(nodes):
    assert_same(from_onnx(model(nodes, '"", h'), node="Y"), from_onnx(PLAIN))


@pytest.mark.parametrize(
    "nodes",
    [
        "h = Identity(start)",
        "h = Tile(learned, size)",
        "h = Slice(start, i0, i1)",
        "h = Tanh(start)",
        "h = Sigmoid(zeros)",
        "h = Add(zeros, learned)",
        "h = Add(given, learned)",
        "h = MatMul(given, learned)",
        "h = ConstantOfShape <value = float[1] {1}> (size)",
        "h = RandomNormalLike(zeros)",
        "both = Concat <axis = 0> (given, start)  h = Gather(both, i1)",
        "h = Where(flag, start, given)",
        "h = unknown.Identity(zeros)",
        choice("given", "start"),
    ],
)
def test_any_other_state_is_refused(nodes):
    assert_refused(model(nodes, '"", h'), "initial_h")


def test_a_state_that_a_loop_carries_is_judged_by_its_start():
    loop = """
        last = Loop(i2, flag, {})
            <body = body (int64 i, bool go, float[] h) => (bool go, float[] new)
            {{ ys, new = RNN <hidden_size = 1> (X, W, W, "", "", h) }}>"""
    assert_same(from_onnx(model(loop.format("zeros"), '""'), node="new"), from_onnx(PLAIN))
    with pytest.raises(ValueError, match="initial_h"):
        from_onnx(model(loop.format("start"), '""'), node="new")


@pytest.mark.parametrize(
    ("nodes", "steps"),
    [
        ("n = Identity(counts)", "T"),
        ("n = Div(counts, threes)", "T"),
        ("each = Expand(steps, batch)  n = Cast <to = 6> (each)", "T"),
        ("t = Shape <end = 1> (X)  each = Tile(t, batch)  n = Cast <to = 6> (each)", "?"),
        ("n = Identity(threes)", 3),
        ("n = ConstantOfShape <value = int32[1] {3}> (batch)", 3),
    ],
)
def test_lengths_from_the_inputs_or_of_all_the_steps_are_the_callers(nodes, steps):
    assert_same(from_onnx(model(nodes, "n", steps)), from_onnx(PLAIN))


@pytest.mark.parametrize(
    ("nodes", "steps"),
    [
        ("n = Identity(threes)", "T"),
        ("n = Identity(threes)", 5),
        ("n = ConstantOfShape <value = int32[1] {3}> (batch)", "T"),
        ("each = Expand(i2, batch)  n = Cast <to = 6> (each)", "T"),
        ("each = Expand(batch, batch)  n = Cast <to = 6> (each)", "T"),
        ("t = Sub(steps, i1)  each = Expand(t, batch)  n = Cast <to = 6> (each)", "T"),
        ("n = Where(flag, counts, threes)", "T"),
    ],
)
def test_any_other_lengths_are_refused(nodes, steps):
    assert_refused(model(nodes, "n", steps), "sequence_lens")


@pytest.mark.parametrize(
    "nodes",
    ["drawn = RandomNormalLike(W)", "on = Greater(i1, i0)  drawn = Dropout(W, learned, on)"],
)
def test_random_weights_are_refused(nodes):
    source = model(nodes, '""')
    source.graph.node[-1].input[2] = "drawn"
    with pytest.raises(ValueError, match=r"R \('drawn'\) is not stored"):
        from_onnx(source)
