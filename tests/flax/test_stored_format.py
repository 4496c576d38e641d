"""What ends up in users' checkpoints. A change here breaks them: add entries, but alter none."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from scipy.special import expit

import jrnn
from jrnn.cells._mgu import MGUCell
from tests.interop.arrays import XS, normal, random_params, randomized
from tests.support import assert_close

KEY = jax.random.key(0)


def shapes(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf.shape
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def under(prefix, entries):
    return {f"{prefix}/{path}".rstrip("/"): shape for path, shape in entries.items()}


# All with 3 inputs, 4 units and a batch of 2.
LSTM = {"input_kernel": (3, 16), "recurrent_kernel": (4, 16), "bias": (16,)}
EARLY_GRU = {"input_kernel": (3, 12), "recurrent_kernel": (4, 12), "bias": (12,)}
GRU = EARLY_GRU | {"candidate_bias": (4,)}
ELMAN = {"input_kernel": (3, 4), "recurrent_kernel": (4, 4), "bias": (4,)}
H, H_AND_C = {"": (2, 4)}, {"h": (2, 4), "c": (2, 4)}

LAYERS = [
    (jrnn.LSTMCell(4, forget_bias=1.0, cell_clip=3.0, recurrent_dropout=0.1), LSTM, H_AND_C),
    (
        jrnn.LSTMCell(4, peephole=True),
        LSTM | {"input_peephole": (4,), "forget_peephole": (4,), "output_peephole": (4,)},
        H_AND_C,
    ),
    (
        jrnn.LSTMCell(4, projection_size=1),
        LSTM | {"recurrent_kernel": (1, 16), "projection_kernel": (4, 1)},
        {"h": (2, 1), "c": (2, 4)},
    ),
    (
        jrnn.LSTMCell(4, layer_norm=True),
        LSTM
        | {"input_scale": (16,), "recurrent_scale": (16,), "cell_scale": (4,), "cell_offset": (4,)},
        H_AND_C,
    ),
    (jrnn.GRUCell(4), GRU, H),
    (jrnn.GRUCell(4, reset_after=False), EARLY_GRU, H),
    (jrnn.GRUCell(4, use_bias=False), {"input_kernel": (3, 12), "recurrent_kernel": (4, 12)}, H),
    (jrnn.GRUCell(4, layer_norm=True), GRU | {"input_scale": (12,), "recurrent_scale": (12,)}, H),
    (jrnn.ElmanCell(4), ELMAN, H),
    (
        MGUCell(4),
        {"input_kernel": (3, 8), "recurrent_kernel": (4, 8), "bias": (8,), "candidate_bias": (4,)},
        H,
    ),
    (
        jrnn.LMUCell(4, order=5, theta=9.0, memory_size=2),
        ELMAN
        | {"input_encoder": (3, 2), "hidden_encoder": (4, 2), "memory_encoder": (10, 2)}
        | {"memory_kernel": (10, 4)},
        {"h": (2, 4), "memory": (2, 10)},
    ),
    (
        jrnn.SLSTMCell(4, num_heads=2),
        LSTM | {"recurrent_kernel": (2, 2, 8)},
        H_AND_C | {"n": (2, 4), "m": (2, 4)},
    ),
    (jrnn.MinGRUCell(4), {"input_kernel": (3, 8), "bias": (8,)}, H),
    (jrnn.AllStates(jrnn.LSTMCell(4)), LSTM, H_AND_C),
    (
        jrnn.Bidirectional(jrnn.LSTMCell(4), backward=jrnn.GRUCell(4)),
        under("0", LSTM) | under("1", GRU),
        under("0", H_AND_C) | under("1", H),
    ),
    (
        jrnn.Stack([jrnn.GRUCell(4), jrnn.ElmanCell(4)]),
        under("0", GRU) | under("1", ELMAN | {"input_kernel": (4, 4)}),
        under("0", H) | under("1", H),
    ),
]


@pytest.mark.parametrize(("layer", "params", "state"), LAYERS, ids=[str(row[0]) for row in LAYERS])
def test_layers(layer, params, state):
    assert shapes(random_params(layer)) == params
    assert shapes(jax.eval_shape(lambda: layer.initial_state((2,)))) == state


def test_gate_order():
    """With zero kernels, each gate is a function of its own part of the bias."""

    def step(cell, state, **params):
        zeros = jax.tree.map(np.zeros_like, random_params(cell))
        return jax.jit(cell.step)(zeros | params, state, XS[0, 0])[0]

    h, c, extra = (normal(4, seed=seed) for seed in range(3))
    i, f, g, o = bias = normal(4, 4)
    new_c = expit(f) * c + expit(i) * np.tanh(g)
    state = step(jrnn.LSTMCell(4), jrnn.LSTMState(h=h, c=c), bias=bias.ravel())
    assert_close(state, jrnn.LSTMState(h=expit(o) * np.tanh(new_c), c=new_c))

    r, z, n = bias = normal(3, 4)
    state = step(jrnn.GRUCell(4), h, bias=bias.ravel(), candidate_bias=extra)
    assert_close(state, (1 - expit(z)) * np.tanh(n + expit(r) * extra) + expit(z) * h)


DEEP = {"num_layers": 2, "bidirectional": True}
UPPER = GRU | {"input_kernel": (8, 12)}
DEEP_GRU = under("0/0", GRU) | under("0/1", GRU) | under("1/0", UPPER) | under("1/1", UPPER)


@pytest.mark.parametrize(
    ("name", "first", "options", "params"),
    [
        ("LSTM", 4, {}, under("0", LSTM)),
        ("GRU", 4, {}, under("0", GRU)),
        ("GRU", 4, DEEP, DEEP_GRU),
        ("RNN", jrnn.LSTMCell(4), {}, LSTM),
        ("Cell", jrnn.LSTMCell(4), {}, LSTM),
    ],
)
def test_modules(name, first, options, params):
    sizes = (3, first) if first == 4 else (first, 3)
    module = nnx.eval_shape(lambda: getattr(jrnn.nnx, name)(*sizes, **options, rngs=nnx.Rngs(0)))
    assert shapes(nnx.to_pure_dict(nnx.state(module))) == under("weights", params)

    module = getattr(jrnn.linen, name)(first, **options)
    inputs = (first.initial_state((2,)), XS[:, 0]) if name == "Cell" else (XS,)
    variables = jax.eval_shape(module.init, KEY, *inputs)
    assert shapes(variables) == under("params", params)
    assert variables == serialization.to_state_dict(variables)  # plain dicts all the way down


def test_an_nnx_module_with_dropout_also_stores_its_stream():
    module = nnx.eval_shape(lambda: jrnn.nnx.GRU(3, 4, **DEEP, dropout=0.1, rngs=nnx.Rngs(0)))
    stream = {"rngs/count": (), "rngs/key": ()}
    assert shapes(nnx.to_pure_dict(nnx.state(module))) == under("weights", DEEP_GRU) | stream


def test_an_orbax_round_trip(tmp_path):
    layer = jrnn.Stack([jrnn.Bidirectional(jrnn.LSTMCell(4)), jrnn.LMUCell(4, order=2, theta=3.0)])
    params = random_params(layer)
    module = nnx.eval_shape(lambda: jrnn.nnx.RNN(layer, 3, rngs=nnx.Rngs(0)))
    saved = {
        "params": params,
        "state": randomized(layer.initial_state((2,))),
        "linen": {"params": serialization.to_state_dict(params)},
    }
    saved["nnx"] = jax.tree.unflatten(
        jax.tree.structure(nnx.state(module)), jax.tree.leaves(params)
    )
    saved = jax.tree.map(jnp.asarray, saved)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(
            tmp_path / "checkpoint", jax.tree.map(jnp.zeros_like, saved)
        )
    assert_close(restored, saved, 0)

    expected = jrnn.run(layer, params, XS, saved["state"])
    nnx.update(module, restored["nnx"])
    assert_close(module(XS, restored["state"]), expected, 0)
    assert_close(jrnn.linen.RNN(layer).apply(restored["linen"], XS, restored["state"]), expected, 0)
