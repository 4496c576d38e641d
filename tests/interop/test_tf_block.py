"""from_tf_block, against the op's documented equations and values that the op itself gave."""

import jax
import numpy as np
import pytest
from scipy.special import expit

import jrnn
from jrnn.interop import from_tf_block
from tests.interop.arrays import BATCH, INPUTS, UNITS, XS, normal
from tests.support import assert_close

W, B = normal(INPUTS + UNITS, 4 * UNITS), normal(4 * UNITS)
PEEPHOLES = [normal(UNITS, seed=seed) for seed in range(3)]


def block_lstm(forget_bias=1.0, cell_clip=None, use_peephole=False):
    wci, wcf, wco = PEEPHOLES if use_peephole else (0, 0, 0)
    h = cs = np.zeros((BATCH, UNITS))
    outputs = []
    for x in XS.swapaxes(0, 1):
        i, ci, f, o = np.split(np.concatenate([x, h], axis=1) @ W + B, 4, axis=1)
        cs = np.tanh(ci) * expit(cs * wci + i) + cs * expit(cs * wcf + f + forget_bias)
        if cell_clip is not None and cell_clip > 0:
            cs = cs.clip(-cell_clip, cell_clip)
        h = np.tanh(cs) * expit(cs * wco + o)
        outputs.append(h)
    return jrnn.LSTMState(h=h, c=cs), np.stack(outputs, axis=1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cell_clip": -1},
        {"cell_clip": 0},
        {"forget_bias": -0.5, "cell_clip": 0.4, "use_peephole": True},
    ],
    ids=str,
)
def test_follows_the_equations(options):
    assert_close(jrnn.run(*from_tf_block(W, B, *PEEPHOLES, **options), XS), block_lstm(**options))


def test_gives_what_tensorflow_gives():
    """The values are tf.raw_ops.LSTMBlockCell's, in TensorFlow 2.22. They settle the gate order."""
    shapes = [(1, 3), (1, 2), (1, 2), (5, 8), (8,), (2,), (2,), (2,)]
    x, c, h, *weights = (
        np.sin(phase + np.arange(np.prod(shape))).reshape(shape).astype(np.float32)
        for phase, shape in enumerate(shapes)
    )
    cell, params = from_tf_block(*weights, cell_clip=-1, use_peephole=True)
    state, _ = jax.jit(cell.step)(params, jrnn.LSTMState(h=h, c=c), x)
    h, c = np.array([[0.27818552, 0.42604312]]), np.array([[0.68768317, 0.93094420]])
    assert_close(state, jrnn.LSTMState(h=h, c=c))


def test_shapes_that_abort_tensorflow_are_refused():
    w, b, *peepholes = (np.ones(shape, np.float16) for shape in [(16, 0), (0,), 5, 16, 13])
    with pytest.raises(jrnn.ShapeError, match=r"w has shape \(16, 0\)"):
        from_tf_block(w, b, *peepholes, forget_bias=112.67, cell_clip=67.12)


def test_extreme_options_in_half_precision_stay_finite():
    weights = (array.astype(np.float16) for array in (W, B, *PEEPHOLES))
    cell, params = from_tf_block(*weights, forget_bias=112.67, cell_clip=67.12, use_peephole=True)
    results = jrnn.run(cell, params, XS.astype(np.float16), dtype=np.float16)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w": W[:, :-1]}, jrnn.ShapeError, r"w has shape \(7, 15\)"),
        ({"w": W[:UNITS]}, jrnn.ShapeError, r"\[D \+ H, 4H\]"),
        ({"w": W[0]}, jrnn.ShapeError, "w has shape"),
        ({"w": W.astype(np.int8)}, ValueError, "w must be floating point"),
        ({"b": B[:-4]}, jrnn.ShapeError, r"b has shape \(12,\)"),
        ({"b": None}, TypeError, "b must be an array"),
        ({"wcf": normal(5)}, jrnn.ShapeError, r"wcf has shape \(5,\)"),
        ({"wci": PEEPHOLES[0], "use_peephole": True}, ValueError, "wcf, wco"),
        ({"cell_clip": float("nan")}, ValueError, "cell_clip"),
    ],
)
def test_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        from_tf_block(**{"w": W, "b": B} | changes)
