"""Each kind of bad argument to `run` is refused by name, eagerly and while tracing."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrnn
from jrnn import ShapeError
from tests.recurrence.helpers import normal, random_params, random_state

CELL, GRU = jrnn.LSTMCell(4), jrnn.GRUCell(4)
PARAMS, XS, STATE = random_params(CELL, 3), normal(2, 5, 3), random_state(CELL, (2,))
STEPS = np.ones((2, 5), bool)
STACK = {"layer": jrnn.Stack([CELL, GRU]), "params": (PARAMS, random_params(GRU, 4))}


@dataclasses.dataclass(frozen=True)
class Unhashable(jrnn.ElmanCell):
    table: list = dataclasses.field(default_factory=list)


BAD_ARGUMENTS = [
    ({"layer": jrnn.LSTMCell}, TypeError, "layer must be a cell.*the class LSTMCell"),
    ({"layer": [CELL]}, TypeError, "layer must be a cell, a Stack"),
    ({"layer": Unhashable(4)}, TypeError, "layer must be hashable"),
    ({"params": None}, TypeError, "params must be a dict"),
    ({"params": {"params": PARAMS}}, ValueError, r"params lacks .* has extra \['params'\]"),
    ({"params": PARAMS | {"gain": XS}}, ValueError, r"params has extra \['gain'\]"),
    ({"params": PARAMS | {"bias": normal(4)}}, ShapeError, r"params\['bias'\] has shape \(4,\)"),
    ({"params": PARAMS | {"bias": np.ones(16, int)}}, TypeError, r"'bias'\] must be floating"),
    ({"params": PARAMS | {"bias": None}}, TypeError, r"params\['bias'\] must be an array"),
    (STACK | {"params": (PARAMS,)}, TypeError, "params must be a tuple of 2"),
    (STACK | {"params": (PARAMS, random_params(GRU, 3))}, ShapeError, r"params\[1\]\['input_"),
    ({"xs": XS[..., :2]}, ShapeError, r"has shape \(3, 16\), but LSTMCell on inputs of size 2"),
    ({"xs": XS[0, 0]}, ShapeError, r"xs has shape \(3,\), but must be \[..., T, D\]"),
    ({"xs": XS[..., :0]}, ShapeError, "the last axis of xs must be at least 1"),
    ({"xs": XS.astype(np.int32)}, TypeError, "xs must be floating point.*Embed"),
    ({"xs": XS.astype(np.complex64)}, TypeError, "xs must be floating point"),
    ({"xs": (XS, XS)}, TypeError, "xs must be one array, but is a tuple of 2.*extras"),
    ({"xs": [XS, XS[..., :2]]}, TypeError, "xs must be one array, but is a list of 2.*extras"),
    ({"xs": {"audio": XS}}, TypeError, "xs must be one array, but is a dict.*extras"),
    ({"xs": None}, TypeError, "xs must be an array, but is None"),
    ({"xs": [[[1.0]], [[1.0], [2.0]]]}, ShapeError, "xs has rows of different lengths"),
    ({"state": (STATE.h, STATE.c)}, TypeError, r"state must be LSTMState\(h=..., c=...\).*tuple"),
    ({"state": STATE.h}, TypeError, "state must be LSTMState"),
    ({"state": random_state(CELL, (3,))}, ShapeError, r"state.h has shape \(3, 4\)"),
    ({"state": random_state(CELL, ())}, ShapeError, r"state.h has shape \(4,\)"),
    ({"state": jax.tree.map(np.int32, STATE)}, TypeError, "state.h must be floating"),
    (STACK | {"state": STATE}, TypeError, "state must be a tuple of 2"),
    (STACK | {"state": (STATE, STATE)}, TypeError, r"state\[1\] must be an array"),
    ({"lengths": np.array([5])}, ShapeError, r"lengths has shape \(1,\), but xs has batch shape"),
    ({"lengths": 5}, ShapeError, r"lengths has shape \(\)"),
    ({"lengths": np.array([5.0, 2.0])}, TypeError, "lengths must be integers"),
    ({"lengths": STEPS[:, 0]}, TypeError, "lengths must be integers"),
    ({"mask": STEPS.T}, ShapeError, r"mask has shape \(5, 2\).*Pass mask.T"),
    ({"mask": STEPS[..., None]}, ShapeError, r"Pass mask\[:, :, 0\]"),
    ({"mask": STEPS, "time_major": True, "xs": XS.swapaxes(0, 1)}, ShapeError, "Pass mask.T"),
    ({"mask": STEPS.astype(np.float32)}, TypeError, r"mask must be boolean \(True = a real step"),
    ({"resets": STEPS[0]}, ShapeError, r"resets has shape \(5,\)"),
    ({"resets": STEPS.astype(np.int32)}, TypeError, "resets must be boolean"),
    ({"reverse": "yes"}, TypeError, "reverse must be True or False"),
    ({"time_major": None}, TypeError, "time_major must be True or False"),
    ({"dtype": jnp.int32}, TypeError, "dtype must be one of float16"),
    ({"dtype": "wide"}, TypeError, "dtype must be one of float16"),
    ({"dropout_key": 0}, TypeError, "dropout_key must be a PRNG key"),
    ({"checkpoint_every": 0}, ValueError, "checkpoint_every must be at least 1"),
    ({"checkpoint_every": 2.5}, TypeError, "checkpoint_every must be an integer"),
    ({"checkpoint_every": True}, TypeError, "checkpoint_every must be an integer"),
    ({"implementation": "cudnn"}, ValueError, "implementation must be .*'cudnn'"),
]


def call(**changes):
    return jrnn.run(**{"layer": CELL, "params": PARAMS, "xs": XS} | changes)


def call_abstractly(**changes):
    """Traces the call, with every argument that holds only arrays made abstract."""
    arrays = {
        name: value
        for name, value in ({"params": PARAMS, "xs": XS} | changes).items()
        if all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value))
    }
    return jax.eval_shape(lambda arrays: call(**changes | arrays), arrays)


@pytest.mark.parametrize(("changes", "error", "message"), BAD_ARGUMENTS)
def test_a_bad_argument_is_refused_by_name(changes, error, message):
    for attempt in (call, call_abstractly):
        with pytest.raises(error, match=message) as raised:
            attempt(**changes)
        assert len(str(raised.value)) < 250


@pytest.mark.parametrize("bad", [-1, 6, 2**32 + 1])
def test_concrete_lengths_out_of_range_are_refused_even_under_jit(bad):
    with pytest.raises(ValueError, match=f"lengths must be between 0 and 5.*holds {bad}"):
        jax.jit(lambda xs: call(xs=xs, lengths=[2, bad]))(XS)


@pytest.mark.parametrize("layer", [CELL, jrnn.AllStates(GRU), STACK["layer"]], ids=repr)
def test_a_step_refuses_two_inputs(layer):
    with pytest.raises(TypeError, match=r"x must be one array.*extras"):
        layer.step(random_params(layer, 3), layer.initial_state((2, 2)), (XS[:, 0], XS[:, 1]))


def test_nested_lists_of_numbers_are_one_array():
    assert jax.eval_shape(lambda xs: call(xs=xs), XS.tolist())[1].shape == (2, 5, 4)
    assert jax.eval_shape(lambda: call(xs=XS.tolist()))[1].shape == (2, 5, 4)


def test_a_traced_option_says_to_make_it_static():
    with pytest.raises(TypeError, match=r"reverse must be True or False.*make it static"):
        jax.jit(lambda reverse: call(reverse=reverse))(True)


def test_many_keys_are_refused():
    with pytest.raises(ShapeError, match=r"dropout_key has shape \(2,\)"):
        call(dropout_key=jax.random.split(jax.random.key(0)))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: jrnn.Stack([]), ValueError, "layers must hold at least one layer"),
        (lambda: jrnn.Stack(CELL), TypeError, "layers must be a list"),
        (lambda: jrnn.Stack([CELL, 4]), TypeError, r"layers\[1\] must be a cell"),
        (lambda: jrnn.Stack([CELL], dropout=1), ValueError, "dropout must be at least 0 and below"),
        (lambda: jrnn.Stack([CELL]).init(0, 3), TypeError, "key must be a PRNG key"),
        (lambda: jrnn.Bidirectional(4), TypeError, "cell must be a cell"),
        (lambda: jrnn.Bidirectional(CELL, backward=True), TypeError, "backward must be a cell"),
        (lambda: jrnn.Bidirectional(CELL, merge="ave"), ValueError, "merge must be one of"),
        (
            lambda: jrnn.Bidirectional(CELL, merge="sum", backward=jrnn.GRUCell(1)),
            ShapeError,
            "merge='sum' needs equal output sizes",
        ),
    ],
)
def test_a_bad_layer_is_refused_by_name(make, error, message):
    with pytest.raises(error, match=message):
        make()
