"""Each scorer's total, through its public methods, against a plain count."""

import itertools
import random
import unicodedata

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose

from jrnn import ShapeError
from jrnn.scorers import HotWords, NGram, Phrases, WordNGram, _arcs
from tests.decoding import models

WORDS = ["a", "ab", "abc", "ba", "cab", "é"]
LETTERS = ["_", "a", "b", "c", "é", " "]
PIECES = ["<blank>", "▁", "▁a", "▁ba", "a", "b", "ab", "bc", "▁c", "b", " "]
ALPHABET, CODES = "_ abcdefghijklmnopqrstuvwxyz", [chr(100 + label) for label in range(1, 28)]
BYTE_PIECES = [piece.replace("▁", "Ġ") for piece in PIECES]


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
    [
        (LETTERS, True, -7.0),
        (LETTERS, True, -np.inf),
        (PIECES, False, 2.0),
        (BYTE_PIECES, True, -1.0),
    ],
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
    assert_allclose(scores[1:4], models.LN10 * np.array([-2, -4, -1]) - [0, 0, 8], rtol=1e-6)


@pytest.mark.parametrize(
    "phrases",
    [[], [[1, 2, 1], [2, 1], [1], [1, 2, 1, 3, 3], [2, 1], [3, 3, 3], [2, 1, 3, 1], []]],
    ids=["none", "overlapping"],
)
def test_phrases_count_every_occurrence(phrases):
    check(Phrases(phrases, 4), range(4), lambda labels: models.phrase_score(phrases, labels))


@pytest.mark.parametrize("tokens", [LETTERS, PIECES, BYTE_PIECES], ids=["letters", "▁", "Ġ"])
def test_hot_words_count_every_occurrence_as_whole_words(tokens):
    phrases = ["a", "ab", " a  b\n", "a b", "b a b", "a a", "ba", "b ab c", "abbc", ""]
    wanted = check(
        HotWords(phrases, tokens), tokens, lambda tokens: models.hot_word_score(phrases, tokens)
    )
    assert len(np.unique(wanted)) > 4


def total(scorer, tokens, said):
    return totals(scorer, np.int32([[*map(tokens.index, said), 0]]))[0, -1]


@pytest.mark.slow
def test_ten_thousand_hot_words():
    rng, tokens = random.Random(0), ["_", "|", *"abcdefgh", "ab", "cde"]
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(2, 9))) for _ in range(6000)]
    phrases = [" ".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(10_000)]
    text = " ".join(rng.choices(phrases, k=20))
    scorer = HotWords(phrases, tokens, separator="|")
    assert total(scorer, tokens, text.replace(" ", "|")) == models.hot_word_score(phrases, text)


@pytest.mark.parametrize(
    ("phrases", "tokens", "error", "message"),
    [
        (["ab", "Ab"], LETTERS, ValueError, "can't spell the phrase 'Ab'"),
        (["cb", "ac"], PIECES, ValueError, "can't spell the phrase 'ac'"),
        (["b a", "a b"], ["_", "▁a", "b"], ValueError, "can't spell the phrase 'a b'"),
        (["a"], ["_", "a", "|"], ValueError, "separator is ' '"),
        ("ab", LETTERS, TypeError, r"Pass \['ab'\]"),
        ([[1, 2]], LETTERS, TypeError, r"phrases\[0\].*use Phrases"),
    ],
)
def test_bad_hot_words_are_refused(phrases, tokens, error, message):
    with pytest.raises(error, match=message):
        HotWords(phrases, tokens)


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("accented", [["é"], ["e\u0301"], ["e", "\u0301"]], ids=ascii)
def test_accents_match_in_either_normal_form(form, accented, tmp_path):
    tokens, letter = ["_", " ", "a", *accented], unicodedata.normalize(form, "é")
    said = ["a", *accented]
    assert total(HotWords(["a" + letter], tokens), tokens, said) == 2
    words, letters = models.random_model(["a" + letter], 1), models.random_model(["a", letter], 1)
    scorer = WordNGram.from_arpa(models.write(words, tmp_path), tokens)
    assert_allclose(
        total(scorer, tokens, said), models.log_probability(words, ["a" + letter]), 1e-6
    )
    if len(accented) == 1:
        scorer = NGram.from_arpa(models.write(letters, tmp_path), tokens)
        expected = models.log_probability(letters, ["a", letter])
        assert_allclose(total(scorer, tokens, said), expected, 1e-6)


def test_byte_level_tokens_spell_in_utf_8(tmp_path):
    visible = [
        *range(ord("!"), ord("~") + 1),
        *range(ord("¡"), ord("¬") + 1),
        *range(ord("®"), 324),
    ]
    tokens, said = ["<pad>", *map(chr, visible), "Ġjos", "Ã©"], ["Ġjos", "Ã©", "Ġ", "Ã", "ł"]
    assert total(HotWords(["josé à"], tokens), tokens, said) == 6
    model = models.random_model(["josé", "à"], 1)
    scorer = WordNGram.from_arpa(models.write(model, tmp_path), tokens)
    assert_allclose(total(scorer, tokens, said), models.log_probability(model, ["josé", "à"]), 1e-6)


def test_a_class_that_is_named_like_a_marker_is_unknown(tmp_path):
    model, tokens = models.random_model("ab", 2), ["_", "a", "b", "<s>", "</s>"]
    scorer = NGram.from_arpa(models.write(model, tmp_path), tokens)
    check(scorer, "_ab??", lambda tokens: models.log_probability(model, tokens))


def test_a_missing_unk_is_as_likely_as_the_rarest_word_that_can_occur(tmp_path):
    log_probs = {"<s>": -99, "</s>": -7, "a": -1, "b": -3, "ab": -99, "ba": "-inf"}
    path = models.write({(word,): (value, None) for word, value in log_probs.items()}, tmp_path)
    scorer = WordNGram.from_arpa(path, LETTERS, unknown_score=0)
    assert_allclose(total(scorer, LETTERS, "cc"), models.LN10 * (-3 - 7), 1e-6)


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
        (NGram, "ab'|", "_ab ", ValueError, r"token ' '.*calls it '\|'"),
        (NGram, "ab_", "_ab ", ValueError, "token ' '.*calls it '_'"),
        (NGram, ["a", "b", "<space>"], "_ab|", ValueError, r"token '\|'.*calls it '<space>'"),
        (NGram, "aé", "_ae\u0301", ValueError, "normal form: 'é'"),
        (NGram, "ae\u0301", "_aé", ValueError, "normal form: 'é'"),
        (NGram, CODES, ALPHABET, ValueError, r"vocabulary \[chr\(100 \+ i\) for i in range\(28"),
        (WordNGram, CODES, ALPHABET, ValueError, r"chr\(100 \+ i\)"),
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


@pytest.mark.parametrize("kind", [NGram, WordNGram, HotWords, Phrases])
def test_orbax_restores_a_scorer_without_its_source(kind, tmp_path):
    if kind in (NGram, WordNGram):
        scorer = kind.from_arpa(models.write(models.random_model(WORDS, 1), tmp_path), LETTERS)
    else:
        scorer = HotWords(WORDS, LETTERS) if kind is HotWords else Phrases([[1, 2]], 3)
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
