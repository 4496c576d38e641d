"""from_flax, against Flax's own cells."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jrnn
from jrnn.interop import from_flax
from tests.interop.arrays import BATCH, INPUTS, UNITS, XS, normal, randomized
from tests.support import assert_close

every_cell = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTMCell", {}),
        ("OptimizedLSTMCell", {}),
        ("GRUCell", {}),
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
        (nn.GRUCell(UNITS, gate_fn=nn.hard_sigmoid), "gate_fn is hard_sigmoid"),
        (nn.GRUCell(UNITS, activation_fn=nn.relu), "activation_fn is relu"),
        (nn.GRUCell(UNITS, carry_init=nn.initializers.ones), "carry_init"),
        (nn.GRUCell(UNITS + 1), r"ir/kernel has shape \(3, 4\).*5 features"),
        (nn.LSTMCell(UNITS), "lacks 'ii/kernel'.*surplus"),
        (nn.MGUCell(UNITS), "MGUCell"),
        (nn.ConvLSTMCell(UNITS, (3,)), "ConvLSTMCell"),
        (nn.RNN(nn.GRUCell(UNITS)), r"rnn\.cell"),
        (type("GRUCell", (nn.GRUCell,), {})(UNITS), "Flax's own"),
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
    with pytest.raises(ValueError, match="activation_fn is sin"):
        from_flax(nnx_cell("GRUCell", activation_fn=jnp.sin))
