"""A training step of examples/speech.py against the same model in Flax and optax.

Both sides run the example's own step (sampling, augmentation, gradient and AdamW) from the same
weights, on random utterances with the shapes of AN4's training set.
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from harness import Measure, error_meter, milliseconds

import jrnn

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import speech
from speech_corpus import Utterances
from speech_training import make_training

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


def with_weights_of(flax_model):
    model = speech.Recognizer("pallas", nnx.Rngs(0))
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
    return Utterances(
        random.standard_normal((UTTERANCES, WINDOWS, speech.BANDS), np.float32),
        windows,
        random.integers(1, len(speech.ALPHABET), (UTTERANCES, CHARACTERS), np.int32),
        np.minimum(windows // 14, CHARACTERS),
    )


def job() -> Measure:
    corpus, flax_model = jax.device_put(random_corpus()), FlaxRecognizer(nnx.Rngs(0))
    models = with_weights_of(flax_model), flax_model
    trainings = [make_training(model, steps=1000) for model in models]
    ours, theirs = (functools.partial(step, state, corpus, 1) for state, step in trainings)
    results = ours()[1], theirs()[1]
    error = error_meter(*results)(*results)
    return lambda: {"jrnn_ms": milliseconds(ours), "flax_ms": milliseconds(theirs), "error": error}
