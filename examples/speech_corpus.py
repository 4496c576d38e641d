"""Reads a corpus in the layout of CMU's AN4, for speech.py and speech_transducer.py."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

ALPHABET = "_ ABCDEFGHIJKLMNOPQRSTUVWXYZ"  # the blank first
AUDIO_FORMATS = ("wav", "flac", "ogg", "sph")
SAMPLE_RATE, WINDOW, HOP = 16_000, 400, 160  # 25 ms of sound every 10 ms
BANDS = 24
STACKED = 4  # windows in one frame of the model


class Utterances(NamedTuple):
    spectra: np.ndarray  # [utterances, windows, BANDS]
    window_counts: np.ndarray
    text: np.ndarray  # [utterances, characters], as places in ALPHABET
    text_lengths: np.ndarray

    @property
    def frame_counts(self):
        return -(-self.window_counts // STACKED)


def read_corpus(folder, part):
    """The utterances of "train" or "test"."""
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder. AN4 is at https://github.com/cmusphinx/an4.")
    listing = folder / "etc" / f"an4_{part}.fileids"
    names = list(read_lines(listing).values())
    texts = read_transcripts(listing.with_suffix(".transcription"), names)
    spectra = [log_mel_spectrum(read_audio(folder / "wav" / name)) for name in names]
    numbered = [np.int32([ALPHABET.index(character) for character in text]) for text in texts]
    return Utterances(*padded(spectra, multiple=STACKED), *padded(numbered))


def read_lines(path):
    """The lines that aren't blank, by number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Can't read {path}: {error.strerror}.")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not in the UTF-8 encoding. Save it as UTF-8.")
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1)}
    return {number: line for number, line in lines.items() if line} or sys.exit(f"{path} is empty.")


def read_transcripts(path, names):
    """The text of each named recording, from lines like `<s> GO TO(2) TEN </s> (an251-fash-b)`.

    The id in the last brackets says whose line it is. A line without one goes by its position.
    """
    lines, by_id = read_lines(path), {}
    for position, (number, line) in enumerate(lines.items()):
        line = re.sub(r"(?<=[A-Za-z])\(\d+\)", "", line)  # TO(2) is TO, pronounced another way
        words, name = re.fullmatch(r"(.*?)(?:\(([^()]+)\))?", line).groups()
        if name is None and len(lines) != len(names):
            sys.exit(
                f"{path}, line {number}, doesn't end in an id, and the file has {len(lines)} lines "
                f"for {len(names)} recordings. End each line with its recording's (id)."
            )
        by_id.setdefault(utterance_id(name or names[position]), []).append((number, words))

    texts, listed = [], set()
    for name in map(utterance_id, names):
        name = name if name in by_id else Path(name).name  # an id may leave out the folders
        listed.add(name)
        if not by_id.get(name):
            sys.exit(f"{path} has no line for the recording {name}. Add one, or unlist it.")
        number, words = by_id[name].pop(0)
        texts.append(" ".join(re.sub(r"</?S>", " ", words.upper()).split()))
        if unknown := set(texts[-1]) - set(ALPHABET[1:]):
            sys.exit(f"{path}, line {number}, has characters other than A to Z: {sorted(unknown)}.")

    unused = {number: name for name, found in by_id.items() for number, _ in found}
    for number, name in unused.items():
        if name in listed:
            sys.exit(f"{path}, line {number}, is a second line for {name}. Keep one of them.")
    if unused:
        print(
            f"{path}: skipped {len(unused)} of {len(lines)} lines, whose recordings aren't listed; "
            f"the first is line {min(unused)}: {lines[min(unused)]}"
        )
    return texts


def utterance_id(name):
    """A recording's name, without capitals or the suffix of its format."""
    return re.sub(rf"\.({'|'.join(AUDIO_FORMATS)})$", "", name.strip().lower())


def read_audio(stem):
    paths = [Path(f"{stem}.{suffix}") for suffix in AUDIO_FORMATS]
    path = next(filter(Path.exists, paths), None)
    if path is None:
        sys.exit(f"Can't find {stem}.wav, nor a .flac, .ogg or .sph in its place.")
    try:
        samples, rate = soundfile.read(path, always_2d=True)
    except soundfile.LibsndfileError as error:
        sys.exit(f"Can't read {path}: {error.error_string}")
    if rate != SAMPLE_RATE or len(samples) < WINDOW:
        sys.exit(
            f"{path} must be 25 ms or more at 16000 Hz, but is {len(samples)} samples at {rate}."
        )
    return samples.mean(axis=1)


def log_mel_spectrum(samples):
    """`[windows, BANDS]`, each band with mean 0 and variance 1 over the utterance."""
    windows = np.lib.stride_tricks.sliding_window_view(samples, WINDOW)[::HOP] * np.hanning(WINDOW)
    mels = np.log1p(np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE) / 700)
    centres, spacing = np.linspace(0, mels[-1], BANDS + 2, retstep=True)
    triangles = np.maximum(0, 1 - abs(mels[:, None] - centres[None, 1:-1]) / spacing)
    spectrum = np.log(abs(np.fft.rfft(windows)) ** 2 @ triangles + 1e-8)
    return np.float32((spectrum - spectrum.mean(axis=0)) / (spectrum.std(axis=0) + 1e-5))


def padded(rows, multiple=1):
    """Rows of any lengths as one array, and the lengths."""
    lengths = np.int32([len(row) for row in rows])
    width = lengths.max() + -lengths.max() % multiple
    array = np.zeros((len(rows), width, *rows[0].shape[1:]), rows[0].dtype)
    array[np.arange(width) < lengths[:, None]] = np.concatenate(rows)
    return array, lengths


def spell(labels):
    return "".join(ALPHABET[label] for label in labels if label > 0)
