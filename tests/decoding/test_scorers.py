"""Each scorer's total, through its public methods, against a plain count."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose

from jrnn import ShapeError
from jrnn.scorers import NGram, Phrases, WordNGram, _arcs
from tests.decoding import models

WORDS = ["a", "ab", "abc", "ba", "cab", "é"]
LETTERS = ["_", "a", "b", "c", "é", " "]
PIECES = ["<blank>", "▁", "▁a", "▁ba", "a", "b", "ab", "bc", "▁c", "b", " "]


@jax.jit
def totals(scorer, sequences):
    """The total for each prefix of each sequence, the empty one first."""

    def step(carry, label):
        state, total = carry
        later = scorer.advance(state, label), total + scorer.scores(state)[label]
        return later, total + scorer.final_score(state)

    start = scorer.initial_state(), jnp.float32(0)
    return jax.vmap(lambda labels: jax.lax.scan(step, start, labels)[1])(sequences)


def check(scorer, tokens, expected):
    sequences = np.random.default_rng(0).integers(1, len(tokens), (150, 9), np.int32)
    wanted = [[expected([tokens[n] for n in row[:end]]) for end in range(9)] for row in sequences]
    assert_allclose(totals(scorer, sequences), wanted, rtol=1e-5, atol=1e-5)
    return np.array(wanted)


@pytest.mark.parametrize(("order", "unknown"), [(1, True), (2, False), (5, True)])
def test_ngram_equals_the_recursion(order, unknown, tmp_path):
    model = models.random_model("abc", order, unknown=unknown)
    tokens = ["", "b", "x", "a", "c"]
    scorer = NGram.from_arpa(models.write(model, tmp_path), tokens)
    check(scorer, tokens, lambda tokens: models.log_probability(model, tokens))


@pytest.mark.parametrize(
    ("tokens", "unknown", "unknown_score"),
    [(LETTERS, True, -7.0), (LETTERS, True, -np.inf), (PIECES, False, 2.0)],
)
def test_word_ngram_scores_the_words_spelled(tokens, unknown, unknown_score, tmp_path):
    model = models.random_model(WORDS, 3, unknown=unknown)
    scorer = WordNGram.from_arpa(models.write(model, tmp_path), tokens, unknown_score=unknown_score)
    wanted = check(scorer, tokens, lambda tokens: models.word_score(model, tokens, unknown_score))
    assert np.isfinite(wanted[:, 4]).any()


def test_a_word_is_charged_its_likeliest_ending_at_once(tmp_path):
    model = {(word,): (-1, None) for word in ("<s>", "</s>", "<unk>")}
    model |= {("ab",): (-3, None), ("abc",): (-2, None), ("ba",): (-4, None)}
    scorer = WordNGram.from_arpa(models.write(model, tmp_path), LETTERS, separator=None)
    scores = jax.jit(lambda scorer: scorer.scores(scorer.initial_state()))(scorer)
    assert_allclose(scores[1:4], models.LN10 * np.array([-2, -4, -1]) - [0, 0, 20], rtol=1e-6)


@pytest.mark.parametrize(
    "phrases",
    [[], [[1, 2, 1], [2, 1], [1], [1, 2, 1, 3, 3], [2, 1], [3, 3, 3], [2, 1, 3, 1], []]],
    ids=["none", "overlapping"],
)
def test_phrases_count_every_occurrence(phrases):
    check(Phrases(phrases, 4), range(4), lambda labels: models.phrase_score(phrases, labels))


def test_a_begun_phrase_has_credit():
    scorer = Phrases([np.array([1, 2, 3])], 4)
    assert scorer.scores(scorer.advance(scorer.initial_state(), 1)).tolist() == [-1, 0, 1, -1]


@pytest.mark.parametrize(
    ("phrases", "error", "message"),
    [
        (["ab"], TypeError, r"phrases\[0\].*Tokenize"),
        ([[1], [1, 4]], ValueError, r"phrases\[1\].*between 0 and 3.*4"),
        ([[1, -1]], ValueError, "without padding"),
        ([[1.0]], TypeError, "integers"),
        ([1, 2], ShapeError, "list of phrases"),
    ],
)
def test_bad_phrases_are_refused(phrases, error, message):
    with pytest.raises(error, match=message):
        Phrases(phrases, 4)


@pytest.mark.parametrize(
    ("kind", "words", "tokens", "error", "message"),
    [
        (NGram, "ABCDE|'", "_abcde|'", ValueError, "letter case"),
        (WordNGram, ["YES", "NO", "1"], "_yesno1 ", ValueError, "letter case"),
        (NGram, ["yes", "no"], "_yesno", ValueError, "share almost nothing.*WordNGram"),
        (WordNGram, ["да", "нет"], "_yesno ", ValueError, "share almost nothing"),
        (WordNGram, ["yes", "no"], "_yesno|", ValueError, "separator is ' '"),
        (NGram, "ab", {"_": 0, "a": 1}, TypeError, r"sorted\(vocabulary"),
        (NGram, "ab", [None, "a"], TypeError, r"vocabulary\[0\]"),
    ],
)
def test_a_vocabulary_that_does_not_fit_is_refused(kind, words, tokens, error, message, tmp_path):
    with pytest.raises(error, match=message):
        kind.from_arpa(models.write(models.random_model(words, 1), tmp_path), tokens)


@pytest.mark.parametrize("tokens", ["_abcABCDEFG", ["_", "a", "b", *map(str, range(99))]])
def test_a_vocabulary_may_be_much_larger_than_the_model(tokens, tmp_path):
    scorer = NGram.from_arpa(models.write(models.random_model("abc", 1), tmp_path), tokens)
    assert scorer.words.shape == (len(tokens),)


@pytest.mark.parametrize("kind", [NGram, WordNGram])
def test_orbax_restores_a_scorer_without_its_file(kind, tmp_path):
    scorer = kind.from_arpa(models.write(models.random_model(WORDS, 1), tmp_path), LETTERS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", scorer)
        checkpointer.wait_until_finished()
        copies = (
            checkpointer.restore(tmp_path / "saved", scorer),
            kind(**checkpointer.restore(tmp_path / "saved")),
        )
    for copy in copies:
        assert jax.tree.all(jax.tree.map(np.array_equal, copy, scorer))


@pytest.mark.parametrize("slots_per_arc", [_arcs._SLOTS_PER_ARC, 0.9], ids=["usual", "crowded"])
def test_the_hash_table_finds_every_arc_and_no_other(slots_per_arc, monkeypatch):
    monkeypatch.setattr(_arcs, "_SLOTS_PER_ARC", slots_per_arc)
    pairs = np.int32(list(itertools.product(range(40), range(30))))
    held = np.random.default_rng(0).permutation(len(pairs))[:600]
    expected = np.zeros(len(pairs))
    expected[held] = np.arange(1, 601)
    found = jax.jit(_arcs.find_arcs)(_arcs.build_arcs(*pairs[held].T, 30), *pairs.T)
    assert found.tolist() == expected.tolist()


def test_a_small_hash_table_tells_all_labels_apart():
    arcs = _arcs.build_arcs(np.int32([7, 7]), np.int32([2, 998]), 1000)
    found = jax.jit(_arcs.find_arcs)(arcs, np.int32(7), np.arange(1000, dtype=np.int32))
    assert np.flatnonzero(found).tolist() == [2, 998]
