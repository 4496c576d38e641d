"""examples/g2p.py, on a made-up language."""

import itertools
import re

import pytest

from examples import g2p


@pytest.mark.slow
def test_learns_a_regular_spelling(tmp_path, capsys):
    sounds = {"a": "AE1", "b": "B", "k": "K", "x": "K S"}
    words = ["".join(letters) for letters in itertools.permutations(sounds, 3)]
    lines = [
        f"{x + y} {' '.join(sounds[c] for c in x + y)}" for x in words for y in ("a", "ab", "ba")
    ]
    (tmp_path / "words").write_text("\n".join([";;; a comment", "ab(2) B AE0", *lines]))

    g2p.main(["--dictionary", str(tmp_path / "words"), "--steps", "60"])
    output = capsys.readouterr().out
    assert "ctc_loss on" in output
    assert float(re.fullmatch(r"phoneme error rate: (.*)%", output.splitlines()[-1])[1]) < 12


def test_reads_the_packaged_dictionary():
    entries = dict(g2p.read_dictionary(g2p.packaged_dictionary()))
    assert len(entries) > 100_000
    assert entries["speech"] == ["S", "P", "IY", "CH"]


@pytest.mark.parametrize("content", [None, b"", b"\xff\x00 not a dictionary"])
def test_a_bad_dictionary_is_named_in_one_line(tmp_path, content):
    path = tmp_path / "words"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"\A.*{re.escape(str(path))}.*\Z"):
        g2p.main(["--dictionary", str(path)])
