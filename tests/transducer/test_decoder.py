"""`RNNTDecoder`, against a plain loop over one row at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jrnn
from tests.transducer.oracles import log_softmax
from tests.transforms.table import mesh_of

B, T, V, MOST, BLANK = 4, 6, 4, 2, 3
ROOM = T * MOST


def predict(table, state, labels):
    """Has no matmul, whose rounding on a GPU could change a choice."""
    h = jnp.sin(state["h"] + table[labels])
    return {"h": h}, 2 * h


DECODER = jrnn.RNNTDecoder(
    predict, lambda table, e, p: e + p, V, blank_id=-1, max_labels_per_frame=MOST
)


def case(seed=0):
    """The predictor's table, its first state, `encoded` with NaN as padding, and the lengths."""
    rng = np.random.default_rng(seed)
    table, h, encoded = (rng.standard_normal(s, np.float32) for s in [(V, V), (B, V), (B, T, V)])
    lengths = np.int32([T, *rng.integers(0, T + 1, B - 1)])
    encoded[..., BLANK] += 1
    encoded[np.arange(T) >= lengths[:, None]] = np.nan
    return table, {"h": h}, encoded, lengths


def decode(table, first, encoded, lengths, room=ROOM):
    state = DECODER.initial_state(table, first, room)
    return DECODER.result(DECODER.update(table, state, encoded, lengths))


def plain_loop(table, h, encoded):
    h, labels, frames, score = np.sin(h + table[BLANK]), [], [], 0.0
    for frame, e in enumerate(encoded):
        while frames.count(frame) < MOST and (label := np.argmax(e + 2 * h)) != BLANK:
            score += log_softmax(e + 2 * h)[label]
            h, labels, frames = np.sin(h + table[label]), [*labels, label], [*frames, frame]
        score += log_softmax(e + 2 * h)[BLANK]
    return labels, frames, score


def assert_same(found, expected):
    jax.tree.map(assert_array_equal, found, expected)


def test_equals_a_plain_loop():
    for seed in range(20):
        table, first, encoded, lengths = arguments = case(seed)
        found = jax.device_get(decode(*arguments))
        for row, length in enumerate(lengths):
            labels, frames, score = plain_loop(table, first["h"][row], encoded[row, :length])
            padding = [-1] * (ROOM - len(labels))
            assert found.labels[row].tolist() == [labels + padding]
            assert found.frames[row].tolist() == [frames + padding]
            assert found.lengths[row].tolist() == [len(labels)]
            assert_allclose(found.scores[row], [score], rtol=1e-4)


def test_chunks_equal_the_whole():
    table, first, encoded, lengths = case()
    rng, done = np.random.default_rng(0), np.zeros(B, np.int32)
    state = DECODER.initial_state(table, first, ROOM)
    while (done < lengths).any():
        new = np.minimum(rng.integers(0, 3, B, np.int32), lengths - done)
        chunk = np.stack([np.roll(row, -n, 0) for row, n in zip(encoded, done, strict=True)])
        state, done = DECODER.update(table, state, chunk, new), done + new
    assert_same(DECODER.result(state), decode(table, first, encoded, lengths))


@pytest.mark.slow
def test_an_empty_chunk_changes_nothing():
    table, first, encoded, _ = case()
    state = DECODER.initial_state(table, first, ROOM)
    assert_same(DECODER.update(table, state, encoded[:, :0]), state)


def assert_only_first_row_spoiled(found, clean):
    for leaf, clean_leaf in zip(jax.tree.leaves(found), jax.tree.leaves(clean), strict=True):
        assert_array_equal(leaf[0], -1 if leaf.dtype == np.int32 else np.nan)
        assert_array_equal(leaf[1:], clean_leaf[1:])


def test_a_nan_spoils_its_row():
    table, first, encoded, lengths = case()
    encoded[0, 1, 2] = np.nan
    assert_only_first_row_spoiled(decode(table, first, encoded, lengths), decode(*case()))


@pytest.mark.slow
def test_a_bad_traced_length_or_too_many_labels_spoil_a_row():
    traced = jax.jit(lambda *arguments: decode(*arguments, room=MOST))
    table, first, encoded, lengths = case()
    encoded[..., BLANK], lengths = -9, lengths.clip(max=1)
    clean = traced(table, first, encoded, lengths)
    assert clean.lengths[0, 0] == MOST
    for lengths[0] in 2, -1, T + 1:
        assert_only_first_row_spoiled(traced(table, first, encoded, lengths), clean)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["explicit", "shard_map", "vmap"])
def test_transforms(mode):
    table, *rows = case()
    mesh = mesh_of(AxisType.Explicit)
    function = decode
    if mode == "shard_map":
        specs = P(), *[P("data")] * 3
        function = jax.shard_map(decode, mesh=mesh, in_specs=specs, out_specs=P("data"))
    if mode == "vmap":
        rows = jax.tree.map(lambda leaf: leaf[:, None], rows)
        function = jax.vmap(decode, (None, 0, 0, 0))
    with jax.set_mesh(mesh):
        found = jax.jit(function)(table, *jax.device_put(rows, P("data")))
    found, expected = jax.device_get((found, decode(*case())))
    jax.tree.map(lambda x, y: assert_allclose(x.reshape(y.shape), y, rtol=1e-5), found, expected)


def attempt(predict=predict, num_classes=V, first=None, encoded=None, state=None, **options):
    table, good_first, good_encoded, _ = case()
    decoder = jrnn.RNNTDecoder(predict, DECODER.join, num_classes, **options)
    state = state or decoder.initial_state(table, good_first if first is None else first, 1)
    return decoder.update(table, state, good_encoded if encoded is None else encoded)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"predict": None}, TypeError, "predict must be a function"),
        ({"predict": lambda _, state, labels: state["h"]}, TypeError, "must return the pair"),
        ({"predict": lambda _, state, labels: ({}, state["h"])}, jrnn.ShapeError, "turned a state"),
        ({"predict": lambda _, s, labels: (s, s["h"][:1])}, jrnn.ShapeError, "predicted has shape"),
        ({"num_classes": V + 1}, jrnn.ShapeError, "result of join has shape"),
        ({"blank_id": V}, ValueError, "blank_id must be between"),
        ({"max_labels_per_frame": 0}, ValueError, "max_labels_per_frame must be at least 1"),
        ({"first": ()}, jrnn.ShapeError, "predictor_state must hold arrays"),
        ({"encoded": np.ones((B + 1, T, V))}, jrnn.ShapeError, "state has B = 4"),
        ({"state": "state"}, TypeError, "state must come from initial_state"),
    ],
)
def test_bad_input_is_refused_by_name(change, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: attempt(**change))
