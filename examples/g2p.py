"""Spelling to pronunciation: a BiLSTM trained with CTC on the CMU Pronouncing Dictionary.

    python examples/g2p.py [--dictionary PATH]

The model reads a word's letters and gives two frames for each, since a letter such as x can stand
for two phonemes. CTC learns which frames carry which phonemes; the dictionary doesn't say.
"""

import argparse
import importlib.util
import re
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import jrnn

LETTERS = "'abcdefghijklmnopqrstuvwxyz"
FRAMES_PER_LETTER = 2
BATCH_SIZE = 64
LONGEST_IN_TRAINING = 14  # letters or phonemes; the few longer words would slow every step


class Words(NamedTuple):
    letters: np.ndarray  # [words, longest]
    letter_counts: np.ndarray
    phonemes: np.ndarray  # [words, longest], numbered from 1: class 0 is the blank
    phoneme_counts: np.ndarray


class Pronouncer(nnx.Module):
    def __init__(self, classes, implementation, rngs):
        self.embed = nnx.Embed(
            len(LETTERS), 32, embedding_init=nnx.initializers.normal(1), rngs=rngs
        )
        self.lstm = jrnn.nnx.LSTM(
            32, 64, bidirectional=True, implementation=implementation, rngs=rngs
        )
        self.head = nnx.Linear(2 * 64, FRAMES_PER_LETTER * classes, rngs=rngs)

    def __call__(self, words):
        """The logits `[B, T, V]`, and how many frames of each row are real."""
        _, ys = self.lstm(self.embed(words.letters), lengths=words.letter_counts)
        logits = self.head(ys).reshape(len(ys), FRAMES_PER_LETTER * ys.shape[1], -1)
        return logits, FRAMES_PER_LETTER * words.letter_counts


def train(model, words, steps, implementation):
    graph, params = nnx.split(model)
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    def mean_loss(params, batch):
        logits, frames = nnx.merge(graph, params)(batch)
        return jrnn.ctc_loss(
            logits,
            batch.phonemes,
            logit_lengths=frames,
            label_lengths=batch.phoneme_counts,
            zero_infinity=True,  # "w" has more phonemes than frames
            implementation=implementation,
        ).mean()

    @jax.jit
    def train_step(params, optimizer_state, words, step):
        rows = jax.random.choice(jax.random.key(step), len(words.letters), (BATCH_SIZE,))
        batch = jax.tree.map(lambda array: array[rows], words)
        loss, gradients = jax.value_and_grad(mean_loss)(params, batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state, loss

    words, optimizer_state = jax.device_put(words), optimizer.init(params)
    print(jrnn.explain(train_step, params, optimizer_state, words, 0), flush=True)
    for step in (progress := trange(steps, desc="training")):
        params, optimizer_state, loss = train_step(params, optimizer_state, words, step)
        if step % 20 == 0:
            progress.set_postfix(loss=f"{loss:.2f}", refresh=False)
    nnx.update(model, params)


@nnx.jit
def pronounce(model, words):
    """The model's phonemes for each word, and how many there are."""
    logits, frames = model(words)
    guesses = jrnn.ctc_greedy_decode(logits, logit_lengths=frames)
    return guesses.labels, guesses.lengths


def packaged_dictionary():
    # The package is found and not imported, since it loads audio drivers.
    package = importlib.util.find_spec("pocketsphinx")
    if package is None:
        sys.exit("No dictionary: pip install pocketsphinx, or pass --dictionary PATH.")
    return Path(package.origin).parent / "model" / "en-us" / "cmudict-en-us.dict"


def read_dictionary(path):
    """[(word, phonemes)] from lines like `cat K AE1 T`, without stress, comments or variants."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Can't read {path}: {error.strerror}.")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not in the UTF-8 encoding. Save it as UTF-8.")

    entries, skipped = {}, {}
    for number, line in enumerate(text.split("\n"), 1):
        line = re.sub("(#|;;;).*", "", line).strip()
        entry = re.fullmatch(r"([A-Za-z']+)(\(\d+\))?((?:\s+[A-Z]+\d?)+)", line)
        if entry and not entry[2] and entry[1].lower() not in entries:
            entries[entry[1].lower()] = re.findall("[A-Z]+", entry[3])
        elif line:
            reason = "other pronunciations" if entry else "not a word in a-z with phonemes in A-Z"
            skipped.setdefault(reason, []).append(f"line {number}: {line[:60]!a}")
    for reason, lines in skipped.items():
        print(f"{path}: skipped {len(lines)} line(s), {reason}; the first is {lines[0]}")
    if len(entries) < 20:
        sys.exit(f"{path} needs at least 20 lines like 'cat K AE T', but has {len(entries)}.")
    return list(entries.items())


def encode(entries, inventory):
    def padded(sequences, alphabet):
        numbers = {symbol: number for number, symbol in enumerate(alphabet)}
        width = max(map(len, sequences))
        rows = [[numbers[symbol] for symbol in row] + [0] * (width - len(row)) for row in sequences]
        return np.int32(rows), np.int32([len(row) for row in sequences])

    spellings, pronunciations = zip(*entries, strict=True)
    return Words(*padded(spellings, LETTERS), *padded(pronunciations, inventory))


def prepare(path):
    """The phonemes, the words to train on, and those that are held out."""
    entries = read_dictionary(path or packaged_dictionary())
    entries = [entries[index] for index in np.random.default_rng(0).permutation(len(entries))]
    inventory = ["", *sorted({phoneme for _, phonemes in entries for phoneme in phonemes})]
    held_out, others = entries[: len(entries) // 20], entries[len(entries) // 20 :]
    training = [entry for entry in others if max(map(len, entry)) <= LONGEST_IN_TRAINING] or others
    too_long = len(others) - len(training)
    print(f"{len(training)} words to train on, {len(held_out)} held out, {too_long} too long")
    return inventory, training, held_out


def report(inventory, held_out, guesses, lengths):
    words, guesses = encode(held_out, inventory), np.asarray(guesses)
    print(f"\n{'word':<18}{'model':<36}dictionary")
    for row, (word, phonemes) in enumerate(held_out[:10]):
        guess = " ".join(inventory[label] for label in guesses[row, : int(lengths[row])])
        print(f"{word:<18}{guess:<36}{' '.join(phonemes)}")
    counts = words.phoneme_counts
    edits = jrnn.edit_distance(guesses, words.phonemes, a_lengths=lengths, b_lengths=counts)
    print(f"\nphoneme error rate: {edits.sum() / counts.sum():.1%}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dictionary", type=Path, help="default: the one that pocketsphinx ships")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--implementation", choices=["scan", "pallas"])
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    inventory, training, held_out = prepare(options.dictionary)
    model = Pronouncer(len(inventory), options.implementation, nnx.Rngs(0))
    try:
        train(model, encode(training, inventory), options.steps, options.implementation)
    except jrnn.UnsupportedError as error:
        sys.exit(str(error))

    report(inventory, held_out, *pronounce(model, encode(held_out, inventory)))


if __name__ == "__main__":
    main()
