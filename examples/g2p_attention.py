"""Spelling to pronunciation again, by a decoder that attends to the letters.

    python examples/g2p_attention.py [--dictionary PATH]

Training and decoding are each one `jrnn.scan` of the same step. In training the step is fed the
dictionary's last phoneme. In decoding it is fed its own last choice, so that loop also holds an
`argmax` and a lookup in the embedding. On a GPU, each loop is one kernel.
"""

import argparse
from pathlib import Path

import g2p
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import jrnn

UNITS = 128
END = 0  # the class that follows a word's last phoneme, and that stands before its first


class Pronouncer(nnx.Module):
    def __init__(self, classes, rngs):
        self.letters = nnx.Embed(len(g2p.LETTERS), 32, rngs=rngs)
        self.encoder = jrnn.nnx.LSTM(32, UNITS // 2, bidirectional=True, rngs=rngs)
        self.phonemes = nnx.Embed(classes, 32, rngs=rngs)
        self.cell = nnx.GRUCell(32 + UNITS, UNITS, rngs=rngs)
        self.head = nnx.Linear(2 * UNITS, classes, rngs=rngs)

    def start(self, words):
        """The decoder's first state, and its step from a state and a phoneme to logits."""
        _, source = self.encoder(8 * self.letters(words.letters), lengths=words.letter_counts)
        is_letter = jnp.arange(source.shape[1])[None] < words.letter_counts[:, None]

        def step(state, phoneme):
            h, read = state
            h, _ = self.cell(h, jnp.concatenate([self.phonemes(phoneme), read], -1))
            scores = jnp.where(is_letter, jnp.einsum("bh,bsh->bs", h, source), -jnp.inf)
            read = jnp.einsum("bs,bsh->bh", jax.nn.softmax(scores), source)
            return (h, read), self.head(jnp.concatenate([h, read], -1))

        return (source[:, 0], source[:, 0]), step


def mean_loss(model, words):
    state, step = model.start(words)
    padded = jnp.pad(words.phonemes.T, [(1, 1), (0, 0)], constant_values=END)
    _, logits = jrnn.scan(step, state, padded[:-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, padded[1:])
    return losses.mean(where=jnp.arange(len(losses))[:, None] <= words.phoneme_counts[None])


def pronounce(model, words):
    """The model's phonemes for each word, and how many there are."""
    state, step = model.start(words)

    def choose(carry, _):
        state, logits = step(*carry)
        return (state, logits.argmax(-1)), logits.argmax(-1)

    first = jnp.full(len(words.letters), END)
    _, guesses = jrnn.scan(choose, (state, first), length=g2p.LONGEST_IN_TRAINING)
    return guesses.T, jnp.cumprod(guesses != END, axis=0).sum(0)


@nnx.jit
def train_step(model, optimizer, batch):
    loss, gradients = nnx.value_and_grad(mean_loss)(model, batch)
    optimizer.update(model, gradients)
    return loss


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dictionary", type=Path, help="default: the one that pocketsphinx ships")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    inventory, training, held_out = g2p.prepare(options.dictionary)
    words, others = g2p.encode(training, inventory), g2p.encode(held_out, inventory)
    model = Pronouncer(len(inventory), nnx.Rngs(0))
    some = g2p.Words(*(array[: g2p.BATCH_SIZE] for array in words))
    print(jrnn.explain(mean_loss, model, some), jrnn.explain(pronounce, model, some), sep="\n")

    adam = optax.adam(optax.cosine_decay_schedule(5e-3, options.steps))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    for step in (progress := trange(options.steps, desc="training")):
        rows = np.random.default_rng(step).integers(len(training), size=g2p.BATCH_SIZE)
        loss = train_step(model, optimizer, g2p.Words(*(array[rows] for array in words)))
        if step % 20 == 0:
            progress.set_postfix(loss=f"{loss:.2f}", refresh=False)
    g2p.report(inventory, held_out, *nnx.jit(pronounce)(model, others))


if __name__ == "__main__":
    main()
