"""from_flax, against Flax's own cells."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jrnn
from jrnn.interop import from_flax
from tests.interop.arrays import BATCH, INPUTS, UNITS, XS, normal, randomized
from tests.support import assert_close

OTHER_FUNCTIONS = {"gate_fn": nn.hard_sigmoid, "activation_fn": nn.relu}

every_cell = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTMCell", {}),
        ("OptimizedLSTMCell", {}),
        ("GRUCell", {}),
        ("LSTMCell", OTHER_FUNCTIONS),
        ("GRUCell", OTHER_FUNCTIONS),
        ("SimpleCell", {}),
        ("SimpleCell", {"residual": True, "activation_fn": jax.nn.silu}),
    ],
)


def linen_cell(name, **options):
    cell = getattr(nn, name)(UNITS, **options)
    return cell, randomized(jax.eval_shape(cell.init, jax.random.key(0), carry_of(name), XS[:, 0]))


def nnx_cell(name, **options):
    cell = nnx.eval_shape(lambda: getattr(nnx, name)(INPUTS, UNITS, rngs=nnx.Rngs(0), **options))
    nnx.update(cell, randomized(nnx.state(cell, nnx.Param)))
    return cell


def carry_of(name):
    h = normal(BATCH, UNITS)
    return (normal(BATCH, UNITS, seed=1), h) if "LSTM" in name else h


def assert_same_results(name, flax_step, cell, params):
    def ours(carry):
        return jrnn.LSTMState(c=carry[0], h=carry[1]) if "LSTM" in name else carry

    carry, ys = jax.lax.scan(flax_step, carry_of(name), XS.swapaxes(0, 1))
    results = jrnn.run(cell, params, XS, ours(carry_of(name)))
    assert_close(results, (ours(carry), ys.swapaxes(0, 1)))


@every_cell
def test_linen(name, options):
    cell, variables = linen_cell(name, **options)
    converted = from_flax(cell, variables["params"])
    assert_same_results(name, functools.partial(cell.apply, variables), *converted)


@every_cell
def test_nnx(name, options):
    cell = nnx_cell(name, **options)
    assert_same_results(name, lambda carry, x: cell(carry, x), *from_flax(cell))


@pytest.mark.parametrize("options", [{}, {"reset_gate": False} | OTHER_FUNCTIONS])
def test_the_minimal_gated_unit(options, implementation):
    cell, variables = linen_cell("MGUCell", **options)
    h, ys = jax.lax.scan(functools.partial(cell.apply, variables), carry_of(""), XS.swapaxes(0, 1))
    converted = from_flax(cell, variables["params"])
    results = jrnn.run(*converted, XS, carry_of(""), implementation=implementation)
    assert_close(results, (h, ys.swapaxes(0, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("LSTMCell", {}), ("GRUCell", {}), ("SimpleCell", {"residual": True})]
)
def test_an_ensemble_is_converted_under_jit_vmap_and_grad(name, options):
    cell, variables = linen_cell(name, **options)
    ensemble = jax.tree.map(lambda leaf: np.stack([leaf, -leaf]), variables["params"])

    def ours(params):
        return jrnn.run(*from_flax(cell, params), XS)[1].sum()

    def theirs(params):
        return nn.RNN(cell).apply({"params": {"cell": params}}, XS).sum()

    assert_close(*(jax.jit(jax.vmap(jax.grad(loss)))(ensemble) for loss in (ours, theirs)))


def test_an_nnx_cell_is_converted_under_jit():
    cell = nnx_cell("GRUCell")
    assert_close(nnx.jit(lambda cell: from_flax(cell)[1])(cell), from_flax(cell)[1], 0)


def test_a_subclass_may_change_defaults():
    class LinenRelu(nn.GRUCell):
        activation_fn: Callable = nn.relu

    class NNXRelu(nnx.GRUCell):
        def __init__(self, rngs):
            super().__init__(INPUTS, UNITS, activation_fn=nn.relu, rngs=rngs)

    expected = jrnn.GRUCell(UNITS, state_activation=nn.relu)
    assert from_flax(LinenRelu(UNITS), linen_cell("GRUCell")[1]["params"])[0] == expected
    assert from_flax(NNXRelu(nnx.Rngs(0)))[0] == expected


class Doubled(nn.GRUCell):
    def __call__(self, carry, inputs):
        return super().__call__(carry, 2 * inputs)


class StartsAtOne(nn.GRUCell):
    def initialize_carry(self, rng, input_shape):
        return super().initialize_carry(rng, input_shape) + 1


def test_refuses_an_nnx_cell_with_parts_of_its_own():
    with pytest.raises(ValueError, match="activation has the parameters 'activation_fn/negative"):
        from_flax(nnx.SimpleCell(INPUTS, UNITS, activation_fn=nnx.PReLU(), rngs=nnx.Rngs(0)))
    cell = nnx_cell("SimpleCell")
    cell.dense_h = nnx.Sequential(cell.dense_h, nnx.relu)
    with pytest.raises(ValueError, match=r"dense_h is not an nnx\.Linear"):
        from_flax(cell)


def test_bound_frozen_and_partitioned_parameters():
    cell, variables = linen_cell("GRUCell")
    params = variables["params"]
    boxed = jax.tree.map(lambda leaf: nn.Partitioned(leaf, (None,) * leaf.ndim), params)
    for arguments in [(cell.bind(variables),), (cell, nn.FrozenDict(params)), (cell, boxed)]:
        jax.tree.map(
            np.testing.assert_array_equal, from_flax(*arguments)[1], from_flax(cell, params)[1]
        )


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (nn.GRUCell(UNITS, carry_init=nn.initializers.ones), "carry_init"),
        (nn.GRUCell(UNITS + 1), r"ir/kernel has shape \(3, 4\).*5 features"),
        (nn.LSTMCell(UNITS), "lacks 'ii/kernel'.*surplus"),
        (nn.ConvLSTMCell(UNITS, (3,)), "ConvLSTMCell"),
        (nn.RNN(nn.GRUCell(UNITS)), r"rnn\.cell"),
        (Doubled(UNITS), "Doubled overrides '__call__'"),
        (StartsAtOne(UNITS), "overrides 'initialize_carry'"),
    ],
)
def test_refuses_cells(cell, message):
    with pytest.raises(ValueError, match=message):
        from_flax(cell, linen_cell("GRUCell")[1]["params"])


def test_refuses_misplaced_params():
    cell, variables = linen_cell("SimpleCell")
    with pytest.raises(ValueError, match=r"variables\['params'\]"):
        from_flax(cell)
    with pytest.raises(ValueError, match="surplus 'params/h/kernel'"):
        from_flax(cell, variables)
    with pytest.raises(ValueError, match="NNX cell holds its own"):
        from_flax(nnx_cell("SimpleCell"), variables["params"])
