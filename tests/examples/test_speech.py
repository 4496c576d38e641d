"""The two speech examples, on a corpus of tones in AN4's layout."""

import re
import shutil

import jax
import numpy as np
import pytest
import soundfile
import speech_corpus
import speech_training
from flax import nnx

from examples import speech, speech_transducer
from tests.decoding import models


@pytest.fixture
def corpus(tmp_path):
    """Each letter is a tone of its own pitch."""
    folder = tmp_path / "an4"
    (folder / "etc").mkdir(parents=True)
    (folder / "wav").mkdir()
    texts = {"one.wav": "AB", "two.flac": "B A", "three.ogg": "BAB"}
    for file, text in texts.items():
        pitches = np.repeat([{" ": 0, "A": 500, "B": 2000}[letter] for letter in text], 2000)
        tones = np.sin(2 * np.pi * np.cumsum(pitches) / 16_000) / 2
        soundfile.write(folder / "wav" / file, tones, 16_000)
    for part in ("train", "test"):
        (folder / f"etc/an4_{part}.fileids").write_text("one\ntwo\nthree\n")
        lines = (f"<s> {text} </s> ({file})\n" for file, text in texts.items())
        (folder / f"etc/an4_{part}.transcription").write_text("".join(lines))
    return folder


@pytest.mark.slow
def test_trains_and_resumes_where_it_was_cut_off(corpus, tmp_path, capsys, monkeypatch):
    training = speech_training.make_training(
        speech.Recognizer(None, nnx.Rngs(0)), 40
    )  # compiled once
    monkeypatch.setattr(speech_training, "make_training", lambda model, steps: training)
    reported, report = [], speech.report

    def watched_report(model, *arguments):
        reported.append(jax.device_get(nnx.to_pure_dict(nnx.state(model))))
        report(model, *arguments)

    monkeypatch.setattr(speech, "report", watched_report)
    command = [str(corpus), "--output", str(tmp_path), "--steps", "40", "--save-every", "20"]

    speech.main(command)
    output = capsys.readouterr().out
    assert "resuming" not in output
    assert "beam: character error rate 0.0%, word error rate 0.0%" in output
    assert (tmp_path / "alignment.png").read_bytes().startswith(b"\x89PNG")

    # What a kill leaves while the last checkpoint is being written.
    last = tmp_path / "checkpoints" / "40"
    last.rename(last.with_name("40.orbax-checkpoint-tmp"))
    words = models.write(models.random_model(["A", "B", "AB", "BAB"], 1), tmp_path)
    speech.main([*command, "--lm", str(words)])
    output = capsys.readouterr().out
    assert "resuming from step 20" in output
    assert "beam + lm: character error rate 0.0%, word error rate 0.0%" in output
    assert re.search(r"heard: B A\n.* s .*%  B\n.* s .*%  A\n", output)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), *reported)


@pytest.mark.slow
def test_the_transducer_learns_to_transcribe(corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(speech_transducer, "LAYERS", 1)  # which compiles sooner
    decoders = {name: speech_transducer.DECODERS[name] for name in ("greedy", "beam of 4")}
    monkeypatch.setattr(speech_transducer, "DECODERS", decoders)
    words = models.write(models.random_model(["A", "B", "AB", "BAB"], 1), tmp_path)
    command = [str(corpus), "--output", str(tmp_path), "--steps", "200", "--lm", str(words)]
    speech_transducer.main(command)
    output = capsys.readouterr().out
    assert "rnnt_joint_loss on" in output
    assert "said:  BAB\nheard: BAB" in output
    for decoder in *decoders, "beam of 4 + lm":
        assert f"{decoder}: character error rate 0.0%, word error rate 0.0%" in output


@pytest.mark.parametrize("example", [speech, speech_transducer])
@pytest.mark.parametrize("steps", ["0", "many"])
def test_a_bad_number_of_steps_is_refused(corpus, capsys, example, steps):
    with pytest.raises(SystemExit):
        example.main([str(corpus), "--steps", steps])
    assert "--steps: must be a whole number, 1 or more" in capsys.readouterr().err


def test_words_have_their_times_and_confidences():
    path = [speech.ALPHABET.index(letter) for letter in "_AAB __C"]
    likelihoods = np.float32([1, 0.9, 0.9, 0.4, 1, 1, 1, 0.8])[:, None]
    is_path = np.eye(len(speech.ALPHABET), dtype=bool)[path]
    logits = np.log(np.where(is_path, likelihoods, (1 - likelihoods) / 27 + 1e-9))
    words, *numbers = zip(*speech.timed_words(logits, np.int32([2, 3, 1, 4])), strict=True)
    assert words == ("AB", "C")
    np.testing.assert_allclose(numbers, [[0.04, 0.28], [0.16, 0.32], [0.6, 0.8]], rtol=1e-5)


def test_a_bad_language_model_is_named_before_training(corpus, tmp_path):
    lower_case = models.write(models.random_model(["a", "b"], 1), tmp_path)
    for path, cause in (lower_case, "letter case"), (tmp_path / "missing", "No such file"):
        with pytest.raises(SystemExit, match=cause) as caught:
            speech.main([str(corpus), "--output", str(tmp_path), "--lm", str(path)])
        assert str(path) in str(caught.value)
    assert not (tmp_path / "checkpoints").exists()


def test_error_rates():
    guesses, truths = ["A BC", "D"], ["A BD", "D E"]
    assert speech_training.error_rate(guesses, truths) == 3 / 7
    assert speech_training.error_rate(map(str.split, guesses), map(str.split, truths)) == 2 / 4


@pytest.mark.parametrize(
    "content",
    [
        "<s> B A </s> (two)\n<s> AB </s> (one)\n",
        "<s> AB </s> (one)\n<s> B(2) A(3) </s> (two)",
        "\ufeffab (a/ONE.wav)\r\n\r\n  <s>B\tA</s>(two) \r\n",
        "AB\nB A(2)\n",
    ],
    ids=["another order", "second pronunciations", "as typed on Windows", "no ids"],
)
def test_transcripts_reach_their_recordings(tmp_path, capsys, content):
    (tmp_path / "texts").write_bytes(content.encode())
    assert speech_corpus.read_transcripts(tmp_path / "texts", ["a/one", "b/two"]) == ["AB", "B A"]
    assert capsys.readouterr().out == ""


def test_recordings_in_two_folders_may_share_an_id(tmp_path):
    (tmp_path / "texts").write_text("A (one)\nB (one)\nC (c/one)\n")
    names = ["c/one", "a/one", "b/one"]
    assert speech_corpus.read_transcripts(tmp_path / "texts", names) == ["C", "A", "B"]


def test_unused_transcripts_are_counted(corpus, capsys):
    (corpus / "etc/an4_test.fileids").write_text("three\none\n", encoding="utf-8-sig")
    texts = speech_corpus.read_corpus(corpus, "test").text
    assert [speech_corpus.spell(row) for row in texts] == ["BAB", "AB"]
    assert re.search("skipped 1 of 3 lines.*line 2: <s> B A", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"A (one)\nB (three)\n", "no line for the recording two"),
        (b"A (one)\n\nB (COUGH) A (two)\n", r"line 3, has characters.*'\('"),
        (b"A (one)\nB (two)\nC (one)\n", "line 3, is a second line for one"),
        (b"A (one)\nB\nC (two)\n", "line 2, doesn't end in an id"),
        ("A (one)\nB (two)\n".encode("utf-16"), "not in the UTF-8 encoding"),
    ],
)
def test_transcripts_that_cannot_be_used_are_explained(tmp_path, content, message):
    (tmp_path / "texts").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        speech_corpus.read_transcripts(tmp_path / "texts", ["one", "two"])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("", shutil.rmtree),
        ("etc/an4_test.fileids", lambda path: path.unlink()),
        ("etc/an4_test.fileids", lambda path: path.write_text("")),
        ("etc/an4_train.transcription", lambda path: path.write_text("A\n")),
        ("etc/an4_train.transcription", lambda path: path.write_text("A\nB\n3\n")),
        ("wav/one.wav", lambda path: path.unlink()),
        ("wav/two.flac", lambda path: path.write_text("not audio")),
        ("wav/one.wav", lambda path: soundfile.write(path, np.zeros(8000), 8000)),
        ("wav/one.wav", lambda path: soundfile.write(path, np.zeros(0), 16_000)),
    ],
)
def test_a_bad_file_is_named_in_one_line(corpus, tmp_path, name, damage):
    damage(corpus / name)
    with pytest.raises(SystemExit, match=rf"\A.*{re.escape(str(corpus / name))}.*\Z"):
        speech.main([str(corpus), "--output", str(tmp_path)])
