"""examples/g2p.py, on a made-up language."""

import itertools
import re

import pytest

import jrnn
from examples import g2p, g2p_attention


def write_regular_words(path):
    sounds = {"a": "AE1", "b": "B", "k": "K", "x": "K S"}
    words = ["".join(letters) for letters in itertools.permutations(sounds, 3)]
    lines = [
        f"{x + y} {' '.join(sounds[c] for c in x + y)}" for x in words for y in ("a", "ab", "bax")
    ]
    path.write_text("\n".join([";;; a comment", "ab(2) B AE0", *lines]))
    return str(path)


@pytest.mark.slow
def test_the_attention_decoder_learns_it_too_in_loops_that_are_fused(tmp_path, capsys):
    arguments = ["--dictionary", write_regular_words(tmp_path / "words"), "--steps", "150"]
    with jrnn.assume_gpu("H100"):
        g2p_attention.main(arguments)
    output = capsys.readouterr().out
    assert len(re.findall(r"^scan of .*: pallas ", output, re.MULTILINE)) == 2
    assert float(re.fullmatch(r"phoneme error rate: (.*)%", output.splitlines()[-1])[1]) < 25


@pytest.mark.slow
def test_learns_a_regular_spelling(tmp_path, capsys):
    g2p.main(["--dictionary", write_regular_words(tmp_path / "words"), "--steps", "60"])
    output = capsys.readouterr().out
    assert "ctc_loss on" in output
    assert float(re.fullmatch(r"phoneme error rate: (.*)%", output.splitlines()[-1])[1]) < 12


def test_reads_the_packaged_dictionary():
    entries = dict(g2p.read_dictionary(g2p.packaged_dictionary()))
    assert len(entries) > 100_000
    assert entries["speech"] == ["S", "P", "IY", "CH"]


WORDS = ["".join(letters) for letters in itertools.permutations("abcd")]
LINES = [f"{word} {' '.join(word.upper())}1" for word in WORDS]
ENTRIES = [(word, list(word.upper())) for word in WORDS]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + "\r\n".join(LINES),
        "\n\n".join(f" {line}\t" for line in LINES),
        "\n".join([";;; Å comment", *(f"{line} # Ångström\u2028…" for line in LINES)]),
    ],
    ids=["saved on Windows", "spaces", "comments"],
)
def test_a_dictionary_as_people_save_it(tmp_path, capsys, content):
    (tmp_path / "words").write_bytes(content.encode())
    assert g2p.read_dictionary(tmp_path / "words") == ENTRIES
    assert capsys.readouterr().out == ""


def test_skipped_lines_are_counted(tmp_path, capsys):
    others = ["café K AE F EY", "abcd(2) A", "ABCD B", "silent", "x-ray EH K S R EY"]
    (tmp_path / "words").write_bytes("\n".join(LINES + others).encode())
    assert g2p.read_dictionary(tmp_path / "words") == ENTRIES
    output = capsys.readouterr().out
    assert re.search("skipped 3 .*not a word.*line 25: 'caf", output)
    assert re.search("skipped 2 .*other pronunciations.*line 26", output)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_another_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "words").write_text("\n".join([*LINES, "café K AE F EY"]), encoding=encoding)
    with pytest.raises(SystemExit, match="not in the UTF-8 encoding"):
        g2p.read_dictionary(tmp_path / "words")


@pytest.mark.parametrize("content", [None, b"", b"\xff\x00 not a dictionary"])
def test_a_bad_dictionary_is_named_in_one_line(tmp_path, content):
    path = tmp_path / "words"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"\A.*{re.escape(str(path))}.*\Z"):
        g2p.main(["--dictionary", str(path)])
