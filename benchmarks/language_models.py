"""Word error and speed of decoding with n-gram models, beside pyctcdecode and flashlight.

    pip install flashlight-text kenlm pygtrie soundfile torch transformers
    pip install --no-deps pyctcdecode    # it asks for an old NumPy, and runs on a new one
    git clone https://github.com/cmusphinx/an4
    python benchmarks/language_models.py an4

The logits are wav2vec2's for AN4's test set, and the models are estimated from its training text.
The n-gram scores are first checked against KenLM's. Last, both read a large random model.
"""

import argparse
import dataclasses
import functools
import itertools
import math
from pathlib import Path

import an4
import arpa_files
import kenlm
import large_inputs
import numpy as np
import pyctcdecode
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary
from stopwatch import best_milliseconds, print_row, start_table

import jrnn

SEPARATOR = "|"
LN10 = math.log(10)
ROUNDS = 5


def letters_of(text):
    """As wav2vec2 spells: each word ends with the separator."""
    return [letter for word in text.split() for letter in word + SEPARATOR]


def text_of(labels, tokens):
    return "".join(tokens[label] for label in labels if label > 0).replace(SEPARATOR, " ")


def joined(items, count, join):
    return [join(items[start : start + count]) for start in range(0, len(items), count)]


def padded(rows):
    lengths = np.int32(list(map(len, rows)))
    array = np.zeros((len(rows), lengths.max(), *np.shape(rows[0])[1:]), np.asarray(rows[0]).dtype)
    array[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
    return array, lengths


def word_error(guesses, texts):
    (a, a_lengths), (b, b_lengths) = (
        padded([np.int64(list(map(hash, text.split()))) for text in side])
        for side in (guesses, texts)
    )
    edits = jrnn.edit_distance(a, b, a_lengths=a_lengths, b_lengths=b_lengths)
    return 100 * int(edits.sum()) / int(b_lengths.sum())


def with_jrnn(tokens, width, scorers):
    decoder = jrnn.CTCDecoder(len(tokens), beam_width=width, scorers=scorers)
    return lambda rows: [
        text_of(labels, tokens) for labels in np.asarray(decoder(*padded(rows)).labels)[:, 0]
    ]


def with_pyctcdecode(tokens, width, path, weight):
    decoder = pyctcdecode.build_ctcdecoder(tokens, str(path), alpha=weight, beta=0.0)
    return lambda rows: [decoder.decode(row, beam_width=width) for row in rows]


def with_flashlight(tokens, width, path, weight):
    options = flashlight.LexiconFreeDecoderOptions(
        beam_size=width,
        beam_size_token=len(tokens),
        beam_threshold=1000,
        lm_weight=weight * LN10,  # its scores are base-10 logs
        sil_score=0,
        log_add=True,
        criterion_type=flashlight.CriterionType.CTC,
    )
    model = KenLM(str(path), Dictionary(tokens))
    decoder = flashlight.LexiconFreeDecoder(options, model, tokens.index(SEPARATOR), 0, [])

    def decode(row):
        path = decoder.decode(row.ctypes.data, *row.shape)[0].tokens
        return text_of((label for label, _ in itertools.groupby(path)), tokens)

    return lambda rows: list(map(decode, rows))


def check_against_kenlm(scorer, path, sentences, label_rows):
    """A beam's score for logits that allow one path alone is the scorer's total."""
    paths, lengths = padded([np.insert(row, range(len(row)), 0) for row in label_rows])
    classes = len(scorer.scores(scorer.initial_state()))
    logits = np.where(paths[..., None] == np.arange(classes), np.float32(0), -np.inf)
    found = jrnn.CTCDecoder(classes, beam_width=1, scorers=[(scorer, 1.0)])(logits, lengths)
    model = kenlm.Model(str(path))
    expected = [LN10 * model.score(" ".join(sentence)) for sentence in sentences]
    np.testing.assert_allclose(found.scores[:, 0], expected, rtol=1e-5)


def time_reading(path, ngrams):
    count, quiet = large_inputs.write(path, ngrams), kenlm.Config()
    quiet.show_progress = False
    readers = [lambda: large_inputs.read(path), lambda: kenlm.Model(str(path), quiet).order]
    start_table("n-grams", "jrnn, s", "KenLM, s")
    print_row(count, *(each / 1e3 for each in best_milliseconds(readers, ROUNDS)))
    path.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("an4", type=Path, help="the corpus's folder")
    parser.add_argument("--cache", type=Path, default=Path("runs/language_models"))
    parser.add_argument("--join", type=int, default=8, help="utterances to make one of")
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--weights", type=float, nargs="+", default=[0.5, 1.0])
    parser.add_argument("--ngrams", type=float, default=5e6, help="in the large model")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)

    rows, tokens = an4.test_log_probs(options.an4, options.cache / "log_probs.npz")
    rows = joined(rows, options.join, np.concatenate)
    training, texts = (
        joined(an4.transcripts(options.an4, part), options.join, " ".join)
        for part in ("train", "test")
    )
    word_file = arpa_files.estimate(map(str.split, training), 3, options.cache / "words.arpa")
    letter_file = arpa_files.estimate(map(letters_of, training), 6, options.cache / "letters.arpa")
    words = jrnn.scorers.WordNGram.from_arpa(word_file, tokens, separator=SEPARATOR)
    letters = jrnn.scorers.NGram.from_arpa(letter_file, tokens)

    labels = [list(map(tokens.index, letters_of(text))) for text in texts]
    check_against_kenlm(letters, letter_file, map(letters_of, texts), labels)
    plain = dataclasses.replace(words, unknown_score=np.float32(0))
    check_against_kenlm(plain, word_file, map(str.split, texts), labels)

    def measure(model, width, weight, *decoders):
        errors = [word_error(decode(rows), texts) for decode in decoders]
        times = best_milliseconds([functools.partial(each, rows) for each in decoders], ROUNDS)
        cells = []
        for error, milliseconds in zip(errors, times, strict=True):
            cells += [f"{error:.1f}%", milliseconds / 1e3]
        print_row(model, width, weight, *cells, *[""] * (4 - len(cells)))

    seconds, total = sum(map(len, rows)) / 50, sum(len(text.split()) for text in texts)
    print(f"{len(rows)} utterances, {seconds:.0f} seconds, {total} words")
    start_table("model", "width", "weight", "jrnn", "s", "peer", "s")
    measure("none, greedy", 1, "", with_jrnn(tokens, None, []))
    measure("none", options.widths[0], "", with_jrnn(tokens, options.widths[0], []))
    for name, scorer, path, with_peer in [
        ("word 3-gram; pyctcdecode", words, word_file, with_pyctcdecode),
        ("letter 6-gram; flashlight", letters, letter_file, with_flashlight),
    ]:
        for width, weight in itertools.product(options.widths, options.weights):
            ours = with_jrnn(tokens, width, [(scorer, weight)])
            measure(name, width, weight, ours, with_peer(tokens, width, path, weight))
    time_reading(options.cache / "large.arpa", options.ngrams)


if __name__ == "__main__":
    main()
