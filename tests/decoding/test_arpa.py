"""ARPA files as people have them read like clean ones, and broken ones say what is wrong."""

import gzip
import io
import random
import re
import sys

import jax
import numpy as np
import pytest

from jrnn.scorers import NGram, _arpa, _fields
from tests.decoding import models
from tests.decoding.test_scorers import check

TOKENS = [
    "_",
    "a",
    "é",
    "b\N{NO-BREAK SPACE}c",
    "\\d",
    "-1",
    "\fg",
    "a long word".replace(" ", "\v") * 2,
]
MODEL = models.random_model(TOKENS[1:], 3, share=0.2)
TEXT = models.arpa_text(MODEL)
UNKNOWN_LINE = re.search(r"\n\S+\t<unk>[\t\n]", TEXT)[0]
SMALL = models.arpa_text(
    {("<s>",): (-99, -1), ("</s>",): (-1, None), ("a",): (-2, -3), ("<s>", "a"): (-4, None)}
)


def read(content, folder):
    (path := folder / "file").write_bytes(content.encode() if isinstance(content, str) else content)
    return NGram.from_arpa(str(path), TOKENS)


FORMS = {
    "gzipped": gzip.compress(TEXT.encode()),
    "spaces": TEXT.replace("\t", "  ").replace("\n", " \n"),
    "windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "carriage returns": TEXT.replace("\n", "\r"),
    "preamble": b"Made on a whim. \\data\\ marks the start.\nngram 1=nr\n"
    + b"\xe9\n\n"
    + TEXT.encode(),
    "irstlm": "\n" + re.sub(r"ngram (\d)=", r"ngram  \1=     ", TEXT),
    "no blank lines": TEXT.replace("\n\n", "\n").strip(),
    "exponents": re.sub(r"(?m)^-[\d.]+", lambda number: f"{float(number[0]):.6E}", TEXT),
    "repeated markers": TEXT.replace("ngram 1=10", "ngram 1=13")
    .replace(UNKNOWN_LINE, "\n-9\t<unk>" + UNKNOWN_LINE)
    .replace("\n\n\\2-grams", "\n-9\t</s>\n-9\t<s>\t-9\n\n\\2-grams"),
    "capital unk": TEXT.replace("<unk>", "<UNK>"),
    "zero back-offs": re.sub(r"(?m)^(-[^\t]*\t[^\t\n]*)$", r"\1\t0", TEXT),
    "empty order": TEXT.replace("\n\n\\1-", "\nngram 4=0\n\n\\1-").replace(
        "\\end", "\\4-grams:\n\\end"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_clean_file(form, tmp_path):
    assert FORMS[form] != TEXT
    same = jax.tree.map(np.array_equal, read(FORMS[form], tmp_path), read(TEXT, tmp_path))
    assert jax.tree.all(same)


def test_where_the_blocks_end_changes_nothing(tmp_path, monkeypatch):
    expected = read(TEXT, tmp_path)
    for size in 1, 7, 100:
        monkeypatch.setattr(_arpa, "_BLOCK_BYTES", size)
        assert jax.tree.all(jax.tree.map(np.array_equal, read(TEXT, tmp_path), expected))
        with pytest.raises(ValueError, match="line 11: expected"):
            read(SMALL.replace("-4", "x"), tmp_path)


def fields_of(texts):
    return _fields.Fields.split(" ".join(texts).encode() + b"\n")[0]


def test_numbers_are_read_or_refused_as_python_does():
    rng = random.Random(0)
    texts = ["".join(rng.choices("0123456789.-e+", k=rng.randint(1, 5))) for _ in range(2000)]
    texts += [f"{rng.uniform(-99, 9):.{digits}f}" for digits in range(40)] + ["-inf", "9" * 300]
    numbers = {}
    for text in texts:
        try:
            numbers[text] = float(text)
        except ValueError:
            with pytest.raises(ValueError, match="convert"):
                fields_of(["1", text]).floats()
    np.testing.assert_allclose(fields_of(numbers).floats(), list(numbers.values()), rtol=1e-14)


def test_words_that_share_a_slot_or_a_long_beginning_keep_their_own_numbers():
    rng, numbers, expected = random.Random(0), _fields.WordNumbers(expected_words=1), {}
    for _ in range(20):
        words = ["a" * rng.randrange(20) + rng.choice("ab\0") for _ in range(50)]
        wanted = [expected.setdefault(word, len(expected) + 1) for word in words]
        assert numbers.of(fields_of(words)).tolist() == wanted


@pytest.mark.parametrize("seed", range(3))
def test_lines_and_sections_may_come_in_any_order(seed, tmp_path):
    shuffled = dict(random.Random(seed).sample(list(MODEL.items()), len(MODEL)))
    scorer = read(models.arpa_text(shuffled), tmp_path)
    check(scorer, TOKENS, lambda tokens: models.log_probability(MODEL, tokens))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", r"no line \\data\\"),
        (SMALL.encode("utf-16"), "UTF-8"),
        (SMALL.replace("\ta", "\té").replace(" a", " é").encode("latin-1"), "line 8: .*not UTF-8"),
        (b"mmap lm http://kheafield.com/code format version 5\n\0\1", "KenLM binary"),
        ("iARPA\n\n" + SMALL, "IRSTLM.*compile-lm"),
        (gzip.compress(TEXT.encode())[:-4], "cut off or damaged"),
        (SMALL.replace("ngram 2=1", "ngram 2=2"), "line 3: .*2-grams is 2, but the file has 1"),
        (SMALL.replace("ngram 1=3", "ngram 1=2"), "line 2: .*1-grams is 2, but the file has 3"),
        (SMALL.replace("ngram 2=1", "ngram 2=999999999"), r"line 3: .*at most 2\*\*29"),
        (SMALL.replace("ngram 2=1", "ngram two"), "line 3: expected a count"),
        (SMALL.replace("ngram 2=1\n", ""), r"line 9: '\\2-grams:'"),
        (SMALL.replace("-2\t", "-2,5\t"), "line 8: expected a log-probability, 1 word and"),
        (SMALL.replace("-4\t<s> a", "-4\ta"), "line 11: expected .* 2 words"),
        (SMALL.replace("-4\t<s> a", "-4\t<s> a a a"), "line 11: expected .* 2 words"),
        (SMALL.replace("-3", "nan"), "line 8: .*NaN"),
        (SMALL.replace("<s> a", "<s> b"), "line 11: 'b' is not among the 1-grams"),
        (
            SMALL.replace("2=1", "2=2").replace("-4", "-5 <s> a\n-4"),
            "line 12: .*on line 11 already",
        ),
        (SMALL.replace("1=3", "1=4").replace("-2", "-5 a\n-2"), "line 9: .*on line 8 already"),
        (SMALL.replace("</s>", "b"), "no 1-gram </s>"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_broken_file_is_refused_with_its_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=f"^{re.escape(str(tmp_path))}.*{message}"):
        read(content, tmp_path)


def test_a_file_that_is_cut_anywhere_says_so(tmp_path):
    for end in range(len("\\data\\\n"), len(SMALL) - 1):
        with pytest.raises(ValueError, match="is cut off"):
            read(SMALL[:end], tmp_path)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_on_a_terminal_alone(is_terminal, tmp_path, monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", screen := Screen())
    read(TEXT, tmp_path)
    assert ("%" in screen.getvalue()) == is_terminal
