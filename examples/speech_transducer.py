"""Speech to text: a transducer (RNN-T) trained on CMU's AN4 corpus.

    git clone https://github.com/cmusphinx/an4
    python examples/speech_transducer.py an4

It reports character and word error on the official test set, and prints some of what it heard.
--lm adds a word n-gram model. Checkpoints go to --output. Run it again after an interruption and it
carries on.
"""

import sys

import jax.numpy as jnp
import numpy as np
from flax import nnx
from speech_corpus import ALPHABET, BANDS, STACKED, read_corpus, spell
from speech_training import command_line, print_error_rates, train, with_language_model

import jrnn

ENCODER_SIZE, LAYERS = 96, 2
PREDICTOR_SIZE, JOINER_SIZE = 32, 64
CTC_WEIGHT = 0.5
BEAM_WIDTHS = None, 1, 4, 16  # None is greedy


class Transducer(nnx.Module):
    def __init__(self, implementation, rngs):
        self.implementation = implementation
        options = {"implementation": implementation, "rngs": rngs}
        self.encoder = jrnn.nnx.LSTM(
            STACKED * BANDS, ENCODER_SIZE, num_layers=LAYERS, bidirectional=True, **options
        )
        self.embedding = nnx.Embed(len(ALPHABET), PREDICTOR_SIZE, rngs=rngs)
        self.predictor = jrnn.nnx.LSTM(PREDICTOR_SIZE, PREDICTOR_SIZE, **options)
        self.from_encoder = nnx.Linear(2 * ENCODER_SIZE, JOINER_SIZE, rngs=rngs)
        self.from_predictor = nnx.Linear(PREDICTOR_SIZE, JOINER_SIZE, rngs=rngs)
        self.head = nnx.Linear(JOINER_SIZE, len(ALPHABET), rngs=rngs)
        self.ctc_head = nnx.Linear(JOINER_SIZE, len(ALPHABET), rngs=rngs)

    def encode(self, batch):
        frames = batch.spectra.reshape(len(batch.spectra), -1, STACKED * BANDS)
        _, ys = self.encoder(frames, lengths=batch.frame_counts)
        return self.from_encoder(ys)

    def predict(self, state, labels):
        """Reads one more label of each row."""
        state, ys = self.predictor(self.embedding(labels[:, None]), state)
        return state, self.from_predictor(ys[:, 0])

    def join(self, encoded, predicted):
        return self.head(jnp.tanh(encoded + predicted))

    def loss(self, batch):
        encoded = self.encode(batch)
        _, ys = self.predictor(self.embedding(jnp.pad(batch.text, ((0, 0), (1, 0)))))  # blank first
        options = {
            "logit_lengths": batch.frame_counts,
            "label_lengths": batch.text_lengths,
            "implementation": self.implementation,
        }
        losses = jrnn.rnnt_joint_loss(
            Transducer.join, self, encoded, self.from_predictor(ys), batch.text, **options
        )
        # A second loss, on the encoder alone, keeps the model from leaning on the predictor.
        ctc = jrnn.ctc_loss(self.ctc_head(encoded), batch.text, zero_infinity=True, **options)
        return (losses + CTC_WEIGHT * ctc).mean()


DECODERS = {
    f"beam of {width}" if width else "greedy": jrnn.RNNTDecoder(
        Transducer.predict, Transducer.join, len(ALPHABET), beam_width=width
    )
    for width in BEAM_WIDTHS
}


@nnx.jit
def transcribe(decoder, model, batch):
    """The labels of each utterance, padded with -1."""
    encoded = model.encode(batch)
    rows, frames, _ = encoded.shape
    start = model.predictor.layer.initial_state((rows,))
    state = decoder.initial_state(model, start, max_labels=2 * frames)
    state = decoder.update(model, state, encoded, batch.frame_counts)
    return decoder.result(state).labels[:, 0]


def report(model, corpus, decoders):
    labels = {name: np.asarray(transcribe(each, model, corpus)) for name, each in decoders.items()}
    for truth, row in zip(corpus.text[:3], list(labels.values())[-1], strict=False):
        print(f"said:  {spell(truth)}\nheard: {spell(row)}\n")
    for decoder in decoders:
        print_error_rates(decoder, labels[decoder], corpus)


def main(arguments=None):
    parser = command_line(__doc__.splitlines()[0], output="runs/speech_transducer")
    options = parser.parse_args(arguments)

    decoders = with_language_model(DECODERS, options)  # first, in case the file is bad
    training, test = (read_corpus(options.folder, part) for part in ("train", "test"))
    print(f"{len(training.text)} utterances to train on, {len(test.text)} to test on")
    model = Transducer(options.implementation, nnx.Rngs(0))
    try:
        train(model, training, options.steps, options.output / "checkpoints", options.save_every)
        report(model, test, decoders)
    except (jrnn.UnsupportedError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
