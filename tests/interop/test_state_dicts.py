"""What from_torch and to_torch accept and refuse. tests/peers checks values against PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrnn
from jrnn.interop import from_torch, to_torch
from tests.interop.arrays import INPUTS, UNITS, normal, random_params


def state_dict(gates=4, suffixes=("_l0",), prefix=""):
    width = gates * UNITS
    shapes = {
        "weight_ih": (width, INPUTS),
        "weight_hh": (width, UNITS),
        "bias_ih": (width,),
        "bias_hh": (width,),
    }
    return {
        prefix + name + suffix: normal(*shape, seed=seed + len(suffix))
        for suffix in suffixes
        for seed, (name, shape) in enumerate(shapes.items())
    }


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def assert_same(converted, expected):
    assert converted[0] == expected[0]
    jax.tree.map(np.testing.assert_array_equal, converted[1], expected[1])


@pytest.mark.parametrize(
    ("source", "options", "layer"),
    [
        (state_dict(4), {}, jrnn.LSTMCell(UNITS)),
        (state_dict(3, [""]), {}, jrnn.GRUCell(UNITS)),
        (state_dict(1), {"nonlinearity": "tanh"}, jrnn.ElmanCell(UNITS)),
        (state_dict(3, ["_l0", "_l0_reverse"]), {}, jrnn.Bidirectional(jrnn.GRUCell(UNITS))),
    ],
)
def test_the_layer_is_read_from_keys_and_shapes(source, options, layer):
    stack, params = from_torch(source, **options)
    assert stack == jrnn.Stack([layer])
    assert jax.tree.map(np.shape, params) == jax.tree.map(np.shape, random_params(stack))


def test_layers_are_ordered_by_number_not_by_name():
    source = {
        f"weight_{side}_l{index}": np.full((1, 1), index, np.float32)
        for index in sorted(range(12), key=str)
        for side in ("ih", "hh")
    }
    _, params = from_torch(source, nonlinearity="tanh")
    assert [each["input_kernel"].item() for each in params] == list(range(12))


def test_a_gru_keeps_the_candidates_recurrent_bias_apart():
    source = state_dict(3)
    _, [params] = from_torch(source)
    gates, candidate = np.split(source["bias_hh_l0"], [2 * UNITS])
    np.testing.assert_array_equal(params["candidate_bias"], candidate)
    np.testing.assert_array_equal(params["bias"], source["bias_ih_l0"] + np.pad(gates, (0, UNITS)))
    np.testing.assert_array_equal(source["bias_hh_l0"], state_dict(3)["bias_hh_l0"])


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        ("encoder.rnn.", "encoder.rnn."),
        ("encoder.rnn.", "encoder.rnn"),
        ("module.", ""),
        ("module.", "module."),
        ("module._orig_mod.encoder.rnn.", "encoder.rnn."),
        ("rnn_", "rnn_"),
    ],
)
def test_a_module_is_found_inside_a_larger_model(stored, given):
    others = state_dict(3, prefix="encoder.rnn2.") | {"head.weight": normal(2), "steps": 7}
    converted = from_torch(state_dict(prefix=stored) | others, prefix=given)
    assert_same(converted, from_torch(state_dict()))


@pytest.mark.parametrize("keeps_a_copy", [True, False])
@pytest.mark.parametrize(
    ("stored", "raw", "given"),
    [
        ("module.", "", ""),
        ("rnns.0.module.", "rnns.0.", "rnns.0"),
        ("rnns.0.module.", "rnns.0.", "rnns.0.module."),
        ("rnns.0.module.", "rnns.0.module.", "rnns.0."),
        ("", "", ""),
    ],
)
def test_weight_dropout_gives_the_raw_matrix(stored, raw, given, keeps_a_copy):
    source = state_dict(prefix=stored)
    source[f"{raw}weight_hh_l0_raw"] = matrix = source.pop(f"{stored}weight_hh_l0")
    if keeps_a_copy:
        source[f"{stored}weight_hh_l0"] = 2 * matrix * (matrix > 0)
    if given:  # the next layer's is not this one's
        source["rnns.1.weight_hh_l0_raw"] = -matrix
    assert_same(from_torch(source, prefix=given), from_torch(state_dict()))


def test_traced_weights_are_converted():
    source = state_dict(3)
    converted = jax.jit(lambda source: from_torch(source)[1])(source)
    jax.tree.map(np.testing.assert_array_equal, converted, from_torch(source)[1])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_widened_before_biases_are_added(dtype):
    half = {key: value.astype(dtype) for key, value in state_dict().items()}
    widened = {key: value.astype(np.float32) for key, value in half.items()}
    converted = from_torch(half)
    assert_same(converted, from_torch(widened))
    assert converted[1][0]["bias"].dtype == np.float32


def test_double_precision_is_kept_where_jax_allows_it():
    with jax.enable_x64():
        _, params = from_torch({key: value.astype(float) for key, value in state_dict().items()})
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype(float)}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({}, {}, "no key like"),
        ({"model": state_dict(), "epoch": 3}, {}, "'model', 'epoch'.*whole checkpoint"),
        (state_dict(prefix="rnn."), {}, "Pass one of 'rnn.' as prefix"),
        (state_dict(), {"prefix": "rnn."}, "prefix='rnn.'"),
        (without(state_dict(), "bias_hh_l0"), {}, "lacks 'bias_hh_l0'"),
        (without(state_dict(), "weight_ih_l0"), {}, "lacks 'weight_ih_l0'"),
        (state_dict(1, ["_l0", "_l2"]), {}, "lacks.*'weight_ih_l1'"),
        (state_dict(1, ["_l0", "_l0_reverse", "_l1"]), {}, "lacks.*'weight_hh_l1_reverse'"),
        (state_dict() | {"weight_hh_l0_mask": normal(2)}, {}, "surplus 'weight_hh_l0_mask'"),
        (state_dict(prefix="module.") | {"weight_hh_l0_g": 1}, {}, "surplus 'weight_hh_l0_g'"),
        (state_dict(prefix="a.") | {"weight_hh_l0_raw": 1}, {"prefix": "a"}, "surplus '.*_raw'"),
        ({"_all_weight_values.0.param": None}, {}, r"quantised.*get_weight\(\)"),
        (state_dict() | {"head.weight": normal(2)}, {}, "surplus 'head.weight'"),
        (state_dict(4, ["_l0", ""]), {}, "surplus 'weight_ih'"),
        (state_dict(4, ["_l0", "_l1"]), {}, r"weight_ih_l1 has shape \(16, 3\).*\(16, 4\)"),
        (state_dict(2), {}, r"weight_hh_l0 has shape \(8, 4\).*weight_hr"),
        (state_dict() | {"bias_ih_l0": normal(1)}, {}, r"bias_ih_l0 has shape \(1,\)"),
        (state_dict() | {"weight_hh_l0": np.ones((16, 4), np.int8)}, {}, "weight_hh_l0.*int8"),
        (state_dict(1), {}, "Pass nonlinearity="),
        (state_dict(1), {"nonlinearity": "gelu"}, "nonlinearity must be"),
        (state_dict(4), {"nonlinearity": "relu"}, "nonlinearity='relu' is for"),
    ],
)
def test_from_torch_refuses(source, options, message):
    with pytest.raises(ValueError, match=message):
        from_torch(source, **options)


def test_from_torch_refuses_wrong_types():
    with pytest.raises(TypeError, match=r"module.state_dict\(\)"):
        from_torch(object())
    with pytest.raises(TypeError, match="prefix must be a string"):
        from_torch(state_dict(), prefix=None)


class Subclass(jrnn.LSTMCell):
    pass


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (jrnn.LSTMCell(4, peephole=True), "peephole=True"),
        (jrnn.LSTMCell(4, cell_clip=3.0), "cell_clip=3.0"),
        (jrnn.LSTMCell(4, layer_norm=True), "layer_norm=True"),
        (jrnn.LSTMCell(4, use_bias=False, forget_bias=1.0), "forget_bias=1.0"),
        (jrnn.GRUCell(4, reset_after=False), "reset_after=False"),
        (jrnn.LSTMCell(4, state_activation=jax.nn.relu), "state_activation=relu"),
        (jrnn.GRUCell(4, gate_activation=jax.nn.hard_sigmoid), "gate_activation=hard_sigmoid"),
        (jrnn.ElmanCell(4, activation=jnp.sin), "activation"),
        (jrnn.LMUCell(4, order=2, theta=3.0), "LMUCell"),
        (Subclass(4), "Subclass"),
        (jrnn.Bidirectional(jrnn.GRUCell(4), merge="sum"), "merge='sum'"),
        (jrnn.Bidirectional(jrnn.GRUCell(4), backward=jrnn.LSTMCell(4)), "same cell"),
        (jrnn.Bidirectional(jrnn.Stack([jrnn.GRUCell(4)])), "Stack"),
        (jrnn.Stack([jrnn.GRUCell(4), jrnn.GRUCell(5)]), "same cell"),
        (jrnn.Stack([jrnn.GRUCell(4), jrnn.Bidirectional(jrnn.GRUCell(4))]), "same cell"),
        (jrnn.GRUCell(4), "params lacks"),
    ],
)
def test_to_torch_refuses(layer, message):
    with pytest.raises(ValueError, match=message):
        to_torch(layer, {})
