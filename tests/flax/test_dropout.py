"""Dropout in the modules follows the habits of each API's own `Dropout`."""

import flax
import jax
import numpy as np
import pytest
from flax import nnx, serialization

import jrnn
from tests.interop.arrays import INPUTS, UNITS, XS, random_params

KEY = jax.random.key(0)
PLAIN = jrnn.ElmanCell(UNITS, recurrent_kernel_init=jax.nn.initializers.normal(1.0))
BETWEEN = jrnn.Stack([PLAIN, PLAIN], dropout=0.5)
INSIDE = jrnn.Stack(
    [jrnn.Bidirectional(PLAIN, backward=jrnn.ElmanCell(UNITS, recurrent_dropout=0.5))]
)


def same(first, second):
    return np.allclose(first[1], second[1], atol=1e-3)


class TestNNX:
    @pytest.fixture
    def rnn(self):
        return jrnn.nnx.RNN(BETWEEN, INPUTS, rngs=nnx.Rngs(0))

    def test_train_and_eval(self, rnn):
        assert not same(rnn(XS), rnn(XS))
        off = rnn(XS, deterministic=True)
        rnn.eval()
        assert same(rnn(XS), off)
        assert not same(rnn(XS, deterministic=False), off)
        rnn.train()
        assert not same(rnn(XS), off)

    def test_a_view_leaves_the_module_as_it_was(self, rnn):
        view = nnx.view(rnn, deterministic=True)
        assert same(view(XS), view(XS))
        assert not same(rnn(XS), rnn(XS))

    def test_the_stream_moves_on_under_jit(self, rnn):
        call = nnx.jit(lambda rnn: rnn(XS))
        assert not same(call(rnn), call(rnn))

    def test_a_call_takes_a_stream_or_a_key(self, rnn):
        expected = rnn(XS, rngs=nnx.Rngs(dropout=1))
        assert same(rnn(XS, rngs=nnx.Rngs(dropout=1).dropout), expected)
        assert same(rnn(XS, rngs=nnx.Rngs(dropout=1).dropout()), expected)
        with pytest.raises(TypeError, match="rngs must be a PRNG key"):
            rnn(XS, rngs=1)

    def test_the_dropout_stream_decides_the_masks(self, rnn):
        first, second, third = (rnn(XS, rngs=nnx.Rngs(dropout=seed)) for seed in (1, 1, 2))
        assert same(first, second)
        assert not same(first, third)
        nnx.reseed(rnn, default=3)
        first = rnn(XS)
        nnx.reseed(rnn, default=3)
        assert same(first, rnn(XS))

    @pytest.mark.parametrize(
        ("layer", "draws"),
        [(INSIDE, True), (PLAIN, False), (jrnn.Stack([PLAIN], dropout=0.5), False)],
    )
    def test_only_a_layer_with_dropout_keeps_a_stream(self, layer, draws):
        rnn = nnx.eval_shape(lambda: jrnn.nnx.RNN(layer, INPUTS, rngs=nnx.Rngs(0)))
        assert bool(jax.tree.leaves(nnx.state(rnn, nnx.RngState))) == draws


class TestLinen:
    @staticmethod
    def apply(layer, seed=None, constructor=None, **keywords):
        variables = {"params": serialization.to_state_dict(random_params(layer))}
        rngs = None if seed is None else {"dropout": jax.random.key(seed)}
        rnn = jrnn.linen.RNN(layer, deterministic=constructor)
        return rnn.apply(variables, XS, rngs=rngs, **keywords)

    @pytest.mark.parametrize("layer", [BETWEEN, INSIDE])
    def test_the_dropout_stream_decides_the_masks(self, layer):
        first = self.apply(layer, 1, deterministic=False)
        assert same(first, self.apply(layer, 1, constructor=False))
        assert not same(first, self.apply(layer, 2, deterministic=False))

    def test_deterministic_needs_no_stream(self):
        off = jrnn.run(BETWEEN, random_params(BETWEEN), XS)
        assert same(self.apply(BETWEEN, deterministic=True), off)
        assert same(self.apply(BETWEEN, 1, constructor=True), off)

    def test_dropout_is_never_on_or_off_by_accident(self):
        with pytest.raises(ValueError, match="deterministic"):
            self.apply(BETWEEN, 1)
        with pytest.raises(ValueError, match="deterministic"):
            self.apply(BETWEEN, 1, constructor=True, deterministic=False)
        with pytest.raises(flax.errors.InvalidRngError, match="dropout"):
            self.apply(BETWEEN, deterministic=False)

    def test_init_and_layers_without_dropout_need_not_be_told(self):
        assert set(jax.eval_shape(jrnn.linen.RNN(BETWEEN).init, KEY, XS)) == {"params"}
        assert same(self.apply(PLAIN), self.apply(PLAIN, deterministic=False))


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: jrnn.nnx.LSTM(INPUTS, UNITS, rngs=nnx.Rngs(0), **options),
        lambda **options: jrnn.linen.GRU(UNITS, **options),
    ],
    ids=["nnx", "linen"],
)
def test_dropout_with_one_layer_warns(make):
    with pytest.warns(UserWarning, match="dropout=0.5 does nothing with num_layers=1"):
        make(dropout=0.5, bidirectional=True)
    make(dropout=0.5, num_layers=2)  # any warning is an error here


def test_a_step_drops_what_a_call_with_one_step_drops():
    layer = jrnn.AllStates(jrnn.ElmanCell(UNITS, recurrent_dropout=0.5))
    state, x = np.ones((len(XS), UNITS), "f4"), XS[:, 0]
    rnn = jrnn.nnx.RNN(layer, INPUTS, rngs=nnx.Rngs(0))
    dropped = rnn.step(state, x, rngs=KEY)
    assert np.array_equal(dropped[1], rnn(x[:, None], state, rngs=KEY)[1][:, 0])
    assert not same(dropped, rnn.step(state, x, deterministic=True))

    module, variables = jrnn.linen.RNN(layer), {"params": random_params(layer)}
    options = {"deterministic": False, "rngs": {"dropout": KEY}}
    dropped = module.apply(variables, state, x, method="step", **options)
    assert np.array_equal(
        dropped[1], module.apply(variables, x[:, None], state, **options)[1][:, 0]
    )
    assert not same(dropped, module.apply(variables, state, x, method="step", deterministic=True))
