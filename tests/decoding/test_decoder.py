"""`CTCDecoder` with scorers, time stamps and chunks, against enumeration and against itself."""

import contextlib
import dataclasses
import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jrnn
from jrnn import CTCDecoder, ShapeError, scorers
from jrnn.decoding import _ranking
from tests.ctc import oracles
from tests.ctc.batches import random_batch, seeded, small_batches
from tests.ctc.test_align import spans
from tests.decoding import models
from tests.support import assert_close

TOKENS = ["a", "_", " "]
LETTERS, WORDS = models.random_model("a", 3), models.random_model(["a", "aaa"], 2)
PHRASES, HOT_WORDS = [[0, 2], [2, 2, 0]], ["aa", "a a"]
TABLE = np.float32([[0.5, np.nan, -1], [1, np.nan, 0], [-np.inf, np.nan, 2]])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Bigram(scorers.Scorer):
    table: jax.Array

    def initial_state(self):
        return {"last": 1, "count": 0}

    def scores(self, state):
        return self.table[state["last"]]

    def advance(self, state, label):
        return {"last": label, "count": jnp.float32(state["count"]) + 0.25}

    def final_score(self, state):
        return state["count"]


def added(labels):
    """What `every_scorer` and a bonus of 0.3 add."""
    tokens = [TOKENS[label] for label in labels]
    bigram = sum(TABLE[pair] + 0.25 for pair in zip((1, *labels), labels, strict=False))
    language = 0.5 * models.log_probability(LETTERS, tokens) + 0.2 * models.word_score(
        WORDS, tokens, -3
    )
    return (
        language
        + 1.5 * models.phrase_score(PHRASES, labels)
        + 0.4 * models.hot_word_score(HOT_WORDS, tokens)
        - 0.7 * np.where(bigram == -np.inf, np.inf, bigram)
        + 0.3 * len(labels)
    )


@pytest.fixture(scope="module")
def every_scorer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [
        (scorers.NGram.from_arpa(models.write(LETTERS, folder), TOKENS), 0.5),
        (scorers.WordNGram.from_arpa(models.write(WORDS, folder), TOKENS, unknown_score=-3), 0.2),
        (scorers.Phrases(PHRASES, 3), 1.5),
        (Bigram(TABLE), -0.7),
        (scorers.HotWords(HOT_WORDS, TOKENS), 0.4),
    ]


def entries(found, row):
    """A row's used entries as (labels, score, frames), once their padding has been checked."""
    rows = zip(
        found.labels[row], found.lengths[row], found.scores[row], found.frames[row], strict=True
    )
    for labels, length, score, frames in rows:
        assert_array_equal([labels[length:], frames[length:]], -1)
        if score > -np.inf:
            yield tuple(labels[:length].tolist()), score, frames[:length].tolist()
        else:
            assert (length, score) == (0, -np.inf)


@pytest.mark.slow
@seeded
@given(batch=small_batches())
def test_a_wide_beam_equals_enumeration(every_scorer, batch):
    decoder = CTCDecoder(3, beam_width=32, blank_id=1, scorers=every_scorer, label_bonus=0.3)
    found = jax.device_get(decoder(batch.logits, batch.logit_lengths))
    assert (found.scores[:, :-1] >= found.scores[:, 1:]).all()
    for row, (logits, _) in enumerate(batch.rows()):
        paths = oracles.all_paths(logits, blank_id=1)
        allowed = sorted(labels for labels in paths if added(labels) > -np.inf)
        assert sorted(labels for labels, *_ in entries(found, row)) == allowed
        for labels, score, frames in entries(found, row):
            scores = paths[labels]
            expected = np.logaddexp.reduce(list(scores.values())) + added(labels)
            assert_allclose(score, expected, rtol=1e-5, atol=2e-5)
            likeliest = [path for path in scores if scores[path] > max(scores.values()) - 1e-4]
            assert frames in [spans(path, blank_id=1)[0] for path in likeliest]


@pytest.fixture(scope="module")
def two_words(tmp_path_factory):
    """A 1-gram of the words a and b, with classes _, a, b, c and the separator."""
    model = {(word,): (-0.5, None) for word in ("<s>", "</s>", "<unk>", "a", "b")}
    path = models.write(model, tmp_path_factory.mktemp("words"))
    return scorers.WordNGram.from_arpa(path, "_abc ", unknown_score=-3)


def doubtful_words_then_an_unknown_one():
    """Four words that are a or, nearly as likely, b. Then "cb", whose c is at first the worse."""
    never = -np.inf
    doubtful = [[never, 0, -0.1, never, never], [never, never, never, never, 0]]
    unknown = [[never, -1, never, 0, never], [never, never, 0, never, never]]
    return np.float32([*doubtful * 4, *unknown])


def test_prefixes_that_differ_only_in_forgotten_words_make_room_for_a_new_one(two_words):
    decoder = CTCDecoder(5, beam_width=4, scorers=[(two_words, 1.0)])
    best = decoder(doubtful_words_then_an_unknown_one()).labels[0]
    assert "".join("_abc "[label] for label in best.tolist()) == "a a a a cb"


def test_a_word_model_of_no_weight_leaves_the_search_alone(two_words):
    logits = doubtful_words_then_an_unknown_one()
    found = CTCDecoder(5, beam_width=4, scorers=[(two_words, 0.0)])(logits)
    assert_close(found.scores, CTCDecoder(5, beam_width=4)(logits).scores)


def in_chunks(decoder, batch, max_labels, size=4):
    """Each row advances by a random number of frames, 0 included, in chunks padded with NaN."""
    rng, (rows, _, classes) = np.random.default_rng(0), batch.logits.shape
    state, seen = decoder.initial_state((rows,), max_labels), np.zeros(rows, int)
    while (left := batch.logit_lengths - seen).any():
        lengths = np.minimum(rng.integers(0, size + 1, rows), left)
        chunk = np.full((rows, size, classes), np.nan, np.float32)
        for row, (start, length) in enumerate(zip(seen, lengths, strict=True)):
            chunk[row, :length] = batch.logits[row, start : start + length]
        before, state, seen = state, decoder.update(state, chunk, lengths), seen + lengths
        chex.assert_trees_all_equal_shapes_and_dtypes(before, state)
    return state


@pytest.mark.slow
@pytest.mark.parametrize("width", [None, 4])
def test_chunks_equal_the_whole(width, every_scorer):
    decoder = CTCDecoder(
        3, beam_width=width, blank_id=1, scorers=every_scorer[2:] if width else [], label_bonus=0.3
    )
    batch = random_batch(8, 30, scale=2)
    whole = jax.device_get(decoder(batch.logits, batch.logit_lengths))
    assert_close(decoder.result(in_chunks(decoder, batch, max_labels=30)), whole)

    room = int(np.median(whole.lengths))
    fits = whole.lengths <= room
    assert 0 < fits.mean() < 1
    assert width is None or (fits.any(axis=1) != fits.all(axis=1)).any()
    found = jax.device_get(decoder.result(in_chunks(decoder, batch, max_labels=room)))
    assert_array_equal(found.labels[fits], whole.labels[fits, :room])
    assert_array_equal(found.frames[fits], whole.frames[fits, :room])
    for leaf in jax.tree.leaves(found):
        assert_array_equal(leaf[~fits], -1 if leaf.dtype == np.int32 else np.nan)


@contextlib.contextmanager
def compilations():
    """Gathers the names of the programs that are compiled."""
    names = []

    def listen(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("width", [None, pytest.param(3, marks=pytest.mark.slow)])
def test_outside_jit_a_new_length_reuses_the_search_and_gives_the_same(width):
    decoder, batch = CTCDecoder(3, beam_width=width), random_batch(5, 150, scale=2)
    with compilations() as first:
        decoder(batch.logits[:, :7])
    with compilations() as later:
        found = decoder(batch.logits, batch.logit_lengths)
        decoder.update(decoder.initial_state((5,), 9), batch.logits[:, :40])
    assert {"jit(_advance)", "jit(_finish)"} <= set(first) - set(later)
    assert_close(found, jax.jit(decoder)(batch.logits, batch.logit_lengths))


def test_greedy_stamps_the_first_frame_of_each_run():
    logits = 30 * np.eye(3, dtype=np.float32)[[1, 1, 0, 1, 2, 2]]
    found = CTCDecoder(3, label_bonus=2.0)(logits)
    assert found.frames.tolist() == [[0, 3, 4, -1, -1, -1]]
    assert_allclose(found.scores, [6.0])
    with pytest.raises(TypeError):
        _, *_ = found


def test_a_spoiled_stream_stays_spoiled_and_alone():
    decoder, logits = CTCDecoder(3, beam_width=2), random_batch(3).logits
    poisoned = logits.copy()
    poisoned[0, 2, 1] = np.nan
    update = jax.jit(CTCDecoder.update)
    state = update(decoder, decoder.initial_state((3,), 10), poisoned, np.int32([5, 6, 5]))
    found = decoder.result(update(decoder, state, logits, np.int32([5, 5, 5])))
    assert np.isnan(found.scores).tolist() == [[True] * 2, [True] * 2, [False] * 2]
    assert (found.labels[:2] == -1).all()


def test_a_long_stream_keeps_its_digits():
    decoder, frame = CTCDecoder(2), np.log(np.float32([[1 - 1e-4, 1e-4]]))
    start = decoder.update(decoder.initial_state((), 1), np.zeros((10_000, 2), np.float32))
    state = jax.lax.fori_loop(0, 10_000, lambda _, state: decoder.update(state, frame), start)
    before, after = (decoder.result(each).scores[0] for each in (start, state))
    assert_allclose(after - before, -1, atol=0.01)


def test_any_class_can_be_promoted_and_weight_0_forbids_nothing():
    table = np.zeros((300, 300), np.float32)
    table[1, 7], table[1, 8] = 50, -np.inf
    logits = np.zeros((1, 300), np.float32)
    logits[0, 7], logits[0, 8] = -20, 5

    def best(weight):
        return CTCDecoder(300, beam_width=2, scorers=[(Bigram(table), weight)])(logits).labels[0]

    assert jax.vmap(best)(np.float32([1, 0])).tolist() == [[7], [8]]


@pytest.mark.slow
def test_a_narrow_beam_tries_the_32_likeliest_labels_with_an_ngram(tmp_path):
    tokens = list(map(str, range(50)))
    model = {(token,): (-30, None) for token in ["<s>", "</s>", *tokens]}
    model |= {("32",): (-10, None), ("33",): (-1, None)}
    ngram = scorers.NGram.from_arpa(models.write(model, tmp_path), tokens)
    logits = -np.float32([[99, *range(1, 50)]]) / 10
    logits[0, 0] = -np.inf
    for width, expected in (2, 32), (40, 33):
        found = CTCDecoder(50, beam_width=width, scorers=[(ngram, 1.0)])(logits)
        assert found.labels[0].tolist() == [expected]


def test_tables_and_weights_are_arguments_of_a_jit(every_scorer):
    decoder = CTCDecoder(3, beam_width=2, scorers=every_scorer[:1])
    other = dataclasses.replace(
        decoder, scorers=[(every_scorer[0][0], 2)], label_bonus=np.float32(1)
    )
    logits, traces = np.zeros((2, 3), np.float32), []
    decode = jax.jit(lambda decoder: traces.append(1) or decoder(logits))
    assert not any(np.size(each) > 6 for each in decode.trace(decoder).jaxpr.consts)
    decode.trace(other)
    assert len(traces) == 1


def test_the_scores_of_a_wide_beam_have_the_losss_gradient():
    logits = random_batch().logits[0, :3]

    def best(logits):
        found = CTCDecoder(3, beam_width=12)(logits)
        return found.scores[0], found

    gradient, found = jax.jit(jax.grad(best, has_aux=True))(logits)
    labels = found.labels[0, : found.lengths[0]].tolist()
    assert_close(gradient, -oracles.brute_force_loss(logits, labels)[1])


@pytest.mark.slow
def test_scorers_make_no_nan(every_scorer):
    lexicon = dataclasses.replace(every_scorer[1][0], unknown_score=jnp.float32(-np.inf))
    pairs = [*every_scorer[:3], (lexicon, 1.0), (lexicon, 0.0)]

    def total(logits, weights):
        weighted = [(scorer, weight) for (scorer, _), weight in zip(pairs, weights, strict=True)]
        return CTCDecoder(3, beam_width=6, blank_id=1, scorers=weighted)(logits, 4).scores[0]

    checked = checkify.checkify(jax.grad(total, (0, 1)), checkify.float_checks)
    error, gradients = jax.jit(checked)(random_batch().logits[0], [each for _, each in pairs])
    assert error.get() is None
    chex.assert_tree_all_finite(gradients)


@pytest.mark.parametrize(
    "how", [pytest.param("batch", marks=pytest.mark.slow), "vmap", "shard_map"]
)
def test_streams_with_scorers_can_be_sharded(how, every_scorer):
    decoder = CTCDecoder(3, beam_width=2, blank_id=1, scorers=[every_scorer[0], every_scorer[3]])

    def decode(decoder, logits):
        return decoder.result(decoder.update(decoder.initial_state(logits.shape[:-2], 5), logits))

    function = {
        "batch": decode,
        "vmap": jax.vmap(decode, (None, 0)),
        "shard_map": jax.shard_map(decode, in_specs=(P(), P("data")), out_specs=P("data")),
    }[how]
    logits, devices = random_batch().logits, jax.devices()[:2]
    with jax.set_mesh(jax.make_mesh((len(devices),), ("data",), devices=devices)):
        arguments = jax.device_put(decoder, P()), jax.device_put(logits, P("data"))
        assert jax.eval_shape(function, *arguments).labels.sharding.spec[0] == "data"
        if how != "batch":
            return
        compiled = jax.jit(function).lower(*arguments).compile()
        found = compiled(*arguments)
    assert not re.search("all-gather|all-reduce|all-to-all", compiled.as_text())
    assert_close(found, decoder(logits))


@pytest.mark.parametrize(
    ("rank", "size"),
    [(_ranking.best, 82), (_ranking.best, 528), (_ranking.shortlist, 1030)],
    ids=["one round", "heats", "shortlist"],
)
def test_a_gpu_ranks_as_a_stable_sort_does(rank, size, monkeypatch):
    monkeypatch.setattr(_ranking, "on_gpu", lambda: True)
    rng = np.random.default_rng(0)
    scores = rng.integers(0, 99, (3, size)).astype(np.float32)
    scores[0, 5], scores[1, rng.permutation(size)[9:]] = np.nan, -np.inf
    scores[2, -20:] = 99  # all the best in one heat or group
    best = functools.partial(rank, count=17, items=jnp.arange(size))
    expected = np.argsort(-np.where(np.isnan(scores), np.inf, scores), stable=True)[:, :17]
    assert_array_equal(jax.jit(jax.vmap(best))(scores), expected)


@pytest.mark.slow
def test_a_gpus_way_to_search_finds_the_same(every_scorer, monkeypatch):
    decoder = CTCDecoder(3, beam_width=5, blank_id=1, scorers=every_scorer)
    batch = random_batch(8, 12, scale=2)
    expected = decoder(batch.logits, batch.logit_lengths)
    monkeypatch.setattr(_ranking, "on_gpu", lambda: True)
    assert_close(jax.jit(decoder)(batch.logits, batch.logit_lengths), expected)


class NoPytree(Bigram):
    pass


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Growing(Bigram):
    def advance(self, state, label):
        return state | {"count": jnp.zeros(2)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_classes": 0}, ShapeError, "num_classes"),
        ({"beam_width": 0}, ValueError, "beam_width"),
        ({"blank_id": 3}, ValueError, "blank_id"),
        ({"label_bonus": np.nan}, ValueError, "label_bonus must be finite"),
        ({"label_bonus": np.zeros(2)}, ShapeError, "label_bonus.*vmap"),
        ({"scorers": Bigram(TABLE)}, TypeError, "list of pairs"),
        ({"scorers": [Bigram(TABLE)]}, TypeError, "list of pairs"),
        ({"scorers": [(0.5, Bigram(TABLE))]}, TypeError, "Scorer"),
        ({"scorers": [(Bigram(TABLE), "high")]}, TypeError, "weight"),
        ({"scorers": [(NoPytree(TABLE), 1)]}, TypeError, "register_dataclass"),
        ({"scorers": [(Growing(TABLE), 1)]}, ShapeError, "keep the state's shapes"),
        ({"scorers": [(Bigram(TABLE[:, :2]), 1)]}, ShapeError, "num_classes is 3"),
        ({"scorers": [(Bigram(TABLE), 1)], "beam_width": None}, ValueError, "need a beam"),
    ],
)
def test_a_bad_option_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        CTCDecoder(**{"num_classes": 3, "beam_width": 2} | changes)


def test_a_call_that_does_not_fit_is_refused():
    decoder, logits = CTCDecoder(3, beam_width=2), np.zeros((2, 4, 3), np.float32)
    state = decoder.initial_state((2,), 4)
    with pytest.raises(ShapeError, match="num_classes is 3"):
        decoder(logits[..., :2])
    with pytest.raises(ShapeError, match=r"state has batch shape \(2,\)"):
        decoder.update(state, logits[:1])
    with pytest.raises(TypeError, match="state must come from initial_state"):
        decoder.update(logits, logits)
    with pytest.raises(ShapeError, match="this decoder"):
        CTCDecoder(3, beam_width=3).result(state)
    with pytest.raises(ValueError, match="max_labels"):
        decoder.initial_state((2,), -1)


def test_a_search_that_cannot_fit_is_refused_before_it_takes_memory():
    with pytest.raises(ValueError, match=r"beam_width=1000000 with T = 1000 .* GB"):
        jrnn.ctc_beam_search(np.zeros((1000, 1000, 2), np.float32), beam_width=10**6)
    with pytest.raises(ValueError, match=r"beam_width=200000000 with T = 1 .*2\*\*31"):
        jrnn.ctc_beam_search(np.zeros((1, 30), np.float32), beam_width=2 * 10**8)
