"""Speech to text: a stacked BiLSTM trained with CTC on CMU's AN4 corpus.

    git clone https://github.com/cmusphinx/an4
    python examples/speech.py an4

It reports character and word error on the official test set, prints some of the words heard with
their times and confidences, and draws one utterance's alignment. --lm adds a word n-gram model.
Checkpoints and the picture go to --output. Run it again after an interruption and it carries on.
"""

import re
import sys

import jax
import numpy as np
from flax import nnx
from matplotlib.figure import Figure
from speech_corpus import ALPHABET, BANDS, HOP, SAMPLE_RATE, STACKED, read_corpus, spell
from speech_training import command_line, print_error_rates, train, with_language_model

import jrnn

FRAME_SECONDS = STACKED * HOP / SAMPLE_RATE
HIDDEN_SIZE, LAYERS = 96, 2


class Recognizer(nnx.Module):
    def __init__(self, implementation, rngs):
        self.implementation = implementation
        self.lstm = jrnn.nnx.LSTM(
            STACKED * BANDS,
            HIDDEN_SIZE,
            num_layers=LAYERS,
            bidirectional=True,
            implementation=implementation,
            rngs=rngs,
        )
        self.head = nnx.Linear(2 * HIDDEN_SIZE, len(ALPHABET), rngs=rngs)

    def __call__(self, batch):
        frames = batch.spectra.reshape(len(batch.spectra), -1, STACKED * BANDS)
        _, ys = self.lstm(frames, lengths=batch.frame_counts)
        return self.head(ys)

    def loss(self, batch):
        return jrnn.ctc_loss(
            self(batch),
            batch.text,
            logit_lengths=batch.frame_counts,
            label_lengths=batch.text_lengths,
            zero_infinity=True,  # fast speech, sped up, can have more characters than frames
            implementation=self.implementation,
        ).mean()


DECODERS = {
    "greedy": jrnn.CTCDecoder(len(ALPHABET)),
    "beam": jrnn.CTCDecoder(len(ALPHABET), beam_width=16),
}


def timed_words(logits, labels):
    """One utterance's words, each with its start and end in seconds and its confidence."""
    alignment = jrnn.ctc_align(logits, labels)
    scores = np.asarray(jrnn.ctc_label_scores(logits, alignment))
    starts, ends = FRAME_SECONDS * np.array([alignment.starts, alignment.ends])
    for word in re.finditer(r"\S+", spell(labels)):
        first, last = word.span()
        yield word[0], starts[first], ends[last - 1], np.exp(scores[first:last].mean())


def draw_alignment(utterance, alignment, path):
    window_seconds = HOP / SAMPLE_RATE
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        utterance.spectra[: utterance.window_counts].T,
        origin="lower",
        aspect="auto",
        cmap="magma",
        extent=(0, utterance.window_counts * window_seconds, 0, BANDS),
    )
    spans = np.stack([alignment.starts, alignment.ends], axis=1) * FRAME_SECONDS
    for character, (start, end) in zip(spell(utterance.text), spans, strict=False):
        if character != " " and start >= 0:
            axes.axvspan(start, end, facecolor=(1, 1, 1, 0.2), edgecolor="white", linewidth=0.6)
            axes.text((start + end) / 2, BANDS + 0.4, character, ha="center", va="bottom")
    axes.set(xlabel="seconds", ylabel="mel band")
    axes.set_title(spell(utterance.text), pad=22)
    figure.savefig(path, dpi=110)


def report(model, corpus, decoders, picture):
    logits, frames = np.asarray(nnx.jit(Recognizer.__call__)(model, corpus)), corpus.frame_counts
    first = jax.tree.map(lambda array: array[0], corpus)
    alignment = jrnn.ctc_align(logits[0, : frames[0]], first.text[: first.text_lengths])
    draw_alignment(first, jax.device_get(alignment), picture)
    print(f"alignment drawn in {picture}\n")

    labels = {
        name: np.asarray(each(logits, frames).labels)[:, 0] for name, each in decoders.items()
    }
    truths, best = [spell(row) for row in corpus.text], list(labels.values())[-1]
    for truth, row, row_logits, count in zip(truths[:3], best, logits, frames, strict=False):
        print(f"said:  {truth}\nheard: {spell(row)}")
        for word, start, end, confidence in timed_words(row_logits[:count], row[row > 0]):
            print(f"  {start:5.2f} to {end:5.2f} s  {confidence:4.0%}  {word}")
        print()
    for decoder in decoders:
        print_error_rates(decoder, labels[decoder], corpus)


def main(arguments=None):
    parser = command_line(__doc__.splitlines()[0], output="runs/speech")
    options = parser.parse_args(arguments)

    decoders = with_language_model(DECODERS, options)  # first, in case the file is bad
    training, test = (read_corpus(options.folder, part) for part in ("train", "test"))
    print(f"{len(training.text)} utterances to train on, {len(test.text)} to test on")
    model = Recognizer(options.implementation, nnx.Rngs(0))
    try:
        train(model, training, options.steps, options.output / "checkpoints", options.save_every)
        report(model, test, decoders, options.output / "alignment.png")
    except (jrnn.UnsupportedError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
