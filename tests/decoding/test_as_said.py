"""Clearly spoken text comes out as said, with the default options of the word model."""

import random
import string

import jax
import numpy as np
import pytest

import jrnn
from jrnn.scorers import HotWords, Phrases, WordNGram
from tests.decoding import models

TOKENS = ["_", " ", *string.ascii_lowercase]
ROWS, FRAMES = 16, 96  # of every batch, so that few searches are compiled


def word_model(folder, words, unknown=-4, **options):
    model = {(word,): (-1.5, None) for word in ["<s>", "</s>", *words]}
    model |= {("<unk>",): (unknown, None)} if unknown else {}
    return WordNGram.from_arpa(models.write(model, folder), TOKENS, **options)


def said(texts, lead, seed=0):
    """A frame for each letter and a blank after it, with noise. One text fills all the rows."""
    texts = [texts] * ROWS if isinstance(texts, str) else texts
    logits = np.random.default_rng(seed).uniform(-0.3, 0.3, (ROWS, FRAMES, len(TOKENS)))
    for row, text in zip(logits, texts, strict=True):
        path = [TOKENS.index(token) for letter in text for token in (letter, "_")]
        row[range(len(path)), path] += lead
    return np.float32(logits), [2 * len(text) for text in texts]


def heard(scorers, logits, lengths, width=16):
    found = jrnn.CTCDecoder(len(TOKENS), beam_width=width, scorers=scorers)(logits, lengths)
    assert np.isfinite(found.scores[:, 0]).all()
    return texts_of(found)


def texts_of(found):
    best = jax.device_get(found.labels)[:, 0]
    return ["".join(TOKENS[label] for label in row if label > 0) for row in best]


def random_speech(seed):
    """Texts, the words that a model has, and hot words that begin as the texts do but go on."""
    rng = random.Random(seed)

    def word(shortest, longest):
        return "".join(rng.choices(TOKENS[2:], k=rng.randint(shortest, longest)))

    known = [word(4, 8) for _ in range(12)]
    others = [word(1, 11) for _ in range(12)] + [each + "s" for each in known[:4]]
    texts = [" ".join(rng.choices(known + others, k=4)) for _ in range(ROWS)]
    unsaid = [text[: rng.randint(1, len(text))] + word(14, 20) for text in texts]
    return texts, known, unsaid


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_whatever_the_model_lacks_and_whatever_hot_words_are_not_said(seed, tmp_path):
    texts, known, unsaid = random_speech(seed)
    words, hot_words = word_model(tmp_path, known, unknown=-5.5), HotWords(unsaid, TOKENS)
    for weight in 0.0, 0.5, 2.0:
        assert heard([(words, 0.5), (hot_words, weight)], *said(texts, 12, seed)) == texts


@pytest.mark.slow
@pytest.mark.parametrize(("text", "lead"), [("call okafor now", 15), ("call priya okafor now", 12)])
def test_names_that_the_model_lacks(text, lead, tmp_path):
    scorers = [(word_model(tmp_path, ["call", "and", "now", "me"]), 0.5)]
    for seed in range(8):
        assert set(heard(scorers, *said(text, lead, seed))) == {text}


@pytest.mark.slow
def test_a_short_word_is_not_left_out_for_a_second_separator(tmp_path):
    """Leaving out the faint a costs 1 in sound, and spares 1.7 in the model."""
    logits, lengths = said("call a cab", 12)
    logits[:, 10, 0] += 11
    scorers = [(word_model(tmp_path, ["call", "a", "cab"]), 0.5)]
    assert set(heard(scorers, logits, lengths, width=4)) == {"call a cab"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [HotWords, Phrases])
def test_credit_for_a_long_phrase_does_not_push_out_what_is_said(kind):
    phrase = "doctor konstantinopoulos"
    classes = [[TOKENS.index(letter) for letter in phrase]], len(TOKENS)
    scorer = kind([phrase], TOKENS) if kind is HotWords else kind(*classes)
    assert set(heard([(scorer, 5.0)], *said("call doctor lee", 8))) == {"call doctor lee"}


@pytest.mark.slow
def test_a_hot_word_that_the_model_lacks_is_found_at_either_end_too(tmp_path):
    texts = (["kate is here", "here is kate", "is kate here", "kate"] * ROWS)[:ROWS]
    logits, lengths = said(texts, 12)
    logits[..., TOKENS.index("c")] += 13.5 * (logits[..., TOKENS.index("k")] > 1)
    words = word_model(tmp_path, ["is", "here"], unknown=None), 0.5
    hot_words = HotWords(["kate"], TOKENS)
    assert heard([words, (hot_words, 1.0)], logits, lengths) == texts
    without = heard([words, (hot_words, 0.0)], logits, lengths)
    assert without == [text.replace("k", "c") for text in texts]


@pytest.mark.slow
def test_inside_a_long_word_a_closed_vocabulary_gives_the_finished_words(tmp_path):
    text = "turn on the refrigerator"
    rivals = [start + "xyzxyz" for letter in "abcdefghij" for start in (letter, "refrig" + letter)]
    words = word_model(tmp_path, text.split() + rivals, unknown_score=-np.inf)
    decoder = jrnn.CTCDecoder(len(TOKENS), beam_width=16, scorers=[(words, 0.5)])
    (logits, _), state = said(text, 10), decoder.initial_state((ROWS,), 30)
    for letters in range(1, len(text) + 1):
        state = decoder.update(state, logits[:, 2 * letters - 2 : 2 * letters])
        so_far = {each.strip() for each in texts_of(decoder.result(state))}
        if letters >= len("turn on the"):
            assert all(each.startswith("turn on the") for each in so_far)
        if text[:letters].endswith(("refrig", "refrige", "refriger")):
            assert so_far == {"turn on the"}
    assert so_far == {text}
