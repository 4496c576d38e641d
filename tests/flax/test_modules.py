"""The NNX and Linen modules are `jrnn.run` with parameters attached, and nothing more."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import jrnn
from tests.interop.arrays import (
    BATCH,
    INPUTS,
    LENGTHS,
    UNITS,
    XS,
    normal,
    random_params,
    randomized,
)
from tests.recurrence.helpers import Adder
from tests.support import assert_close

KEY = jax.random.key(0)
LAYER = jrnn.Stack([jrnn.Bidirectional(jrnn.ElmanCell(UNITS))])
PARAMS = random_params(LAYER)


def nnx_rnn(layer, params, **options):
    rnn = nnx.eval_shape(lambda: jrnn.nnx.RNN(layer, INPUTS, rngs=nnx.Rngs(0), **options))
    rnn.weights = jax.tree.map(nnx.Param, params)
    return rnn


def linen_rnn(layer, params, **options):
    return jrnn.linen.RNN(layer, **options).bind({"params": serialization.to_state_dict(params)})


either_api = pytest.mark.parametrize("wrap", [nnx_rnn, linen_rnn])


@either_api
def test_every_argument_reaches_run(wrap):
    options = {"dtype": jnp.bfloat16, "time_major": True, "implementation": "scan"}
    arguments = XS.swapaxes(0, 1), randomized(LAYER.initial_state((BATCH,)))
    keywords = {
        "lengths": LENGTHS,
        "mask": np.array([[1, 0, 1, 1, 1], [0, 1, 1, 1, 0]], bool).T,
        "resets": np.array([[0, 0, 1, 0, 0], [0, 0, 0, 1, 0]], bool).T,
        "reset_state": jax.tree.map(np.negative, arguments[1]),
        "reverse": True,
    }
    results = wrap(LAYER, PARAMS, **options)(*arguments, **keywords)
    assert_close(results, jrnn.run(LAYER, PARAMS, *arguments, **keywords, **options), 0)
    assert results[1].dtype == jnp.bfloat16


@either_api
@pytest.mark.parametrize("option", [{"checkpoint_every": 0}, {"implementation": "fast"}], ids=str)
def test_options_that_change_no_result_reach_run(wrap, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        wrap(LAYER, PARAMS, **option)(XS)


@either_api
def test_explain_sees_through_a_module(wrap, implementation):
    rnn = wrap(LAYER, PARAMS, implementation=implementation)
    [decision] = jrnn.explain(lambda xs: rnn(xs), XS)
    assert decision.implementation == implementation


@either_api
def test_inputs_of_the_wrong_width_are_a_shape_error(wrap):
    with pytest.raises(jrnn.ShapeError, match="inputs of size 7"):
        wrap(LAYER, PARAMS)(normal(BATCH, 5, 7))


@either_api
@pytest.mark.parametrize("time_major", [False, True])
def test_extras_and_context_reach_a_call_and_a_step(wrap, time_major):
    rnn, x = wrap(Adder(), {}, time_major=time_major, implementation="scan"), XS[:, 0]
    xs = np.expand_dims(x, 0 if time_major else 1)
    assert_close(rnn(xs, extras=2 * xs, context=4 * x)[1], 7 * xs)
    assert_close(rnn.step((), x, extras=2 * x, context=4 * x)[1], 7 * x)


@either_api
def test_steps_from_the_initial_state_equal_a_call(wrap):
    layer = jrnn.Stack([jrnn.ElmanCell(UNITS)])
    rnn = wrap(layer, random_params(layer))
    state, first = rnn.step(rnn.initial_state((BATCH,)), XS[:, 0])
    state, second = rnn.step(state, XS[:, 1])
    assert_close((state, np.stack([first, second], axis=1)), rnn(XS[:, :2]))


@either_api
def test_a_step_of_a_bidirectional_module_is_refused(wrap):
    rnn = wrap(LAYER, PARAMS)
    with pytest.raises(ValueError, match="needs one-way layers"):
        rnn.step(rnn.initial_state((BATCH,)), XS[:, 0])


def abstract_nnx(name, **options):
    module = nnx.eval_shape(
        lambda: getattr(jrnn.nnx, name)(INPUTS, UNITS, rngs=nnx.Rngs(0), **options)
    )
    return module, nnx.state(module, nnx.Param)


def abstract_linen(name, **options):
    module = getattr(jrnn.linen, name)(UNITS, **options)
    return module, jax.eval_shape(module.init, KEY, XS)


@pytest.mark.parametrize("make", [abstract_nnx, abstract_linen])
class TestShortForms:
    @pytest.mark.parametrize(("name", "cell"), [("LSTM", jrnn.LSTMCell), ("GRU", jrnn.GRUCell)])
    def test_they_are_always_a_stack(self, make, name, cell):
        assert make(name)[0].layer == jrnn.Stack([cell(UNITS)])
        module, _ = make(name, num_layers=2, bidirectional=True, dropout=0.5)
        assert module.layer == jrnn.Stack([jrnn.Bidirectional(cell(UNITS))] * 2, dropout=0.5)

    @pytest.mark.bfloat16
    def test_the_initial_state_is_float32_under_16_bit_matmuls(self, make):
        module, _ = make("GRU", num_layers=2, dtype=jnp.bfloat16)
        states = module.initial_state((2,))
        assert [(h.shape, h.dtype) for h in states] == [((2, UNITS), jnp.float32)] * 2

    @pytest.mark.bfloat16
    def test_they_take_the_options_of_rnn(self, make):
        module, params = make("GRU", param_dtype=jnp.bfloat16, checkpoint_every=2)
        assert module.checkpoint_every == 2
        assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {jnp.dtype(jnp.bfloat16)}

    @pytest.mark.parametrize(
        ("option", "error"),
        [
            ({"num_layers": 0}, ValueError),
            ({"num_layers": 2.0}, TypeError),
            ({"bidirectional": "no"}, TypeError),
            ({"dropout": 1.0}, ValueError),
            ({"param_dtype": jnp.int32}, TypeError),
            ({"batch_first": True}, TypeError),
        ],
        ids=str,
    )
    def test_they_refuse(self, make, option, error):
        with pytest.raises(error, match=next(iter(option))):
            make("LSTM", **option)


def test_constructors_refuse_what_is_not_theirs():
    with pytest.raises(TypeError, match="layer must be"):
        jrnn.linen.RNN(nn.GRUCell(UNITS))
    with pytest.raises(TypeError, match="layer must be"):
        jrnn.nnx.RNN(jrnn.GRUCell, INPUTS, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"rngs=nnx\.Rngs\(0\)"):
        jrnn.nnx.RNN(LAYER, INPUTS, rngs=KEY)
    with pytest.raises(jrnn.ShapeError, match="in_features"):
        jrnn.nnx.RNN(LAYER, 0, rngs=nnx.Rngs(0))


def loss_of(results):
    return jnp.square(results[1]).sum()


@pytest.fixture(scope="module")
def stepped():
    """The parameters after one step of gradient descent, without any module."""
    gradients = jax.jit(jax.grad(lambda params: loss_of(jrnn.run(LAYER, params, XS))))(PARAMS)
    return jax.tree.map(lambda value, slope: value - 0.1 * np.asarray(slope), PARAMS, gradients)


def test_an_nnx_optimizer_trains_every_parameter(stepped):
    @nnx.jit
    def train(rnn, optimizer):
        optimizer.update(rnn, nnx.grad(lambda rnn: loss_of(rnn(XS)))(rnn))

    rnn = nnx_rnn(LAYER, PARAMS)
    train(rnn, nnx.Optimizer(rnn, optax.sgd(0.1), wrt=nnx.Param))
    assert_close(jax.tree.leaves(rnn.weights), jax.tree.leaves(stepped))


def test_linen_gradients_have_the_stored_form(stepped):
    stored, rnn = serialization.to_state_dict(PARAMS), nn.remat(jrnn.linen.RNN)(LAYER)
    gradients = jax.jit(jax.grad(lambda params: loss_of(rnn.apply({"params": params}, XS))))(stored)
    updated = jax.tree.map(lambda value, slope: value - 0.1 * np.asarray(slope), stored, gradients)
    assert_close(updated, serialization.to_state_dict(stepped))


def test_linen_modules_draw_their_own_parameters_once():
    cell = jrnn.ElmanCell(INPUTS, recurrent_kernel_init=nn.initializers.normal())

    class Model(nn.Module):
        @nn.compact
        def __call__(self, xs):
            shared, other = jrnn.linen.RNN(cell), jrnn.linen.RNN(cell)
            return shared(xs)[1], shared(xs)[1], other(xs)[1]

    (first, second, third), variables = jax.jit(Model().init_with_output)(KEY, XS)
    assert set(variables["params"]) == {"RNN_0", "RNN_1"}
    np.testing.assert_array_equal(first, second)
    assert not np.allclose(first, third)
    (again, *_), _ = Model().apply(variables, XS, mutable=True)
    assert_close(again, first)


def test_an_nnx_module_crosses_the_bridge_to_linen():
    """Linen would refuse an attribute called params."""
    module = nnx.bridge.to_linen(jrnn.nnx.GRU, INPUTS, UNITS)
    _, ys = jax.eval_shape(module.apply, jax.eval_shape(module.init, KEY, XS), XS)
    assert ys.shape == (*XS.shape[:2], UNITS)


def test_linen_keeps_more_than_ten_layers_in_order():
    stack = jrnn.Stack([jrnn.ElmanCell(UNITS)] * 12)
    params = random_params(stack)
    variables = jax.tree.map(np.asarray, {"params": serialization.to_state_dict(params)})
    assert_close(jrnn.linen.RNN(stack).apply(variables, XS), jrnn.run(stack, params, XS), 0)
