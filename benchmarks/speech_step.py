"""Times a training step of examples/speech.py against the same model in Flax and optax.

python benchmarks/speech_step.py

Both sides run the example's own step (sampling, augmentation, gradient and AdamW) from the same
weights, on random utterances with the shapes of AN4's training set.
"""

import argparse
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from stopwatch import best_milliseconds, print_row, start_table

import jrnn

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import speech

UTTERANCES, WINDOWS, CHARACTERS = 948, 640, 57


class FlaxRecognizer(nnx.Module):
    def __init__(self, rngs):
        def rnn(inputs):
            cell = nnx.OptimizedLSTMCell(inputs, speech.HIDDEN_SIZE, rngs=rngs)
            return nnx.RNN(cell, rngs=False)

        sizes = [speech.STACKED * speech.BANDS] + [2 * speech.HIDDEN_SIZE] * (speech.LAYERS - 1)
        self.layers = nnx.List(nnx.Bidirectional(rnn(n), rnn(n), rngs=False) for n in sizes)
        self.head = nnx.Linear(2 * speech.HIDDEN_SIZE, len(speech.ALPHABET), rngs=rngs)

    def loss(self, batch):
        ys = batch.spectra.reshape(len(batch.spectra), -1, speech.STACKED * speech.BANDS)
        zeros = (jnp.zeros((len(ys), speech.HIDDEN_SIZE)),) * 2
        for layer in self.layers:
            ys = layer(ys, initial_carry=(zeros, zeros), seq_lengths=batch.frame_counts)
        frame_paddings = jnp.float32(jnp.arange(ys.shape[1]) >= batch.frame_counts[:, None])
        text_paddings = jnp.float32(jnp.arange(CHARACTERS) >= batch.text_lengths[:, None])
        return optax.ctc_loss(self.head(ys), frame_paddings, batch.text, text_paddings).mean()


def with_weights_of(flax_model, implementation):
    model = speech.Recognizer(implementation, nnx.Rngs(0))
    model.head = flax_model.head
    weights = tuple(
        tuple(jrnn.interop.from_flax(rnn.cell)[1] for rnn in (each.forward_rnn, each.backward_rnn))
        for each in flax_model.layers
    )
    model.lstm.weights = nnx.data(jax.tree.map(nnx.Param, weights))
    return model


def random_corpus():
    random = np.random.default_rng(0)
    windows = random.normal(270, 120, UTTERANCES).clip(70, WINDOWS).astype(np.int32)
    return speech.Utterances(
        random.standard_normal((UTTERANCES, WINDOWS, speech.BANDS), np.float32),
        windows,
        random.integers(1, len(speech.ALPHABET), (UTTERANCES, CHARACTERS), np.int32),
        np.minimum(windows // 14, CHARACTERS),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--implementation", choices=["scan", "pallas"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--queued", type=int, default=20, help="steps in one round")
    options = parser.parse_args()

    corpus, flax_model = jax.device_put(random_corpus()), FlaxRecognizer(nnx.Rngs(0))
    models = with_weights_of(flax_model, options.implementation), flax_model
    trainings = [speech.make_training(model, steps=1000) for model in models]
    calls = [functools.partial(step, state, corpus, 1) for state, step in trainings]
    np.testing.assert_allclose(*(call()[1] for call in calls), rtol=3e-3)
    ours, theirs = best_milliseconds(calls, options.rounds, options.queued)

    used = " and ".join(sorted({each.implementation for each in jrnn.explain(calls[0])}))
    start_table("jrnn runs on", "jrnn, ms a step", "Flax and optax, ms a step", "speed-up")
    print_row(used, ours, theirs, theirs / ours)


if __name__ == "__main__":
    main()
