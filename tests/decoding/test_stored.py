"""What users store loads again. Version 0.1.0 wrote the pickle: never write it again."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jrnn
from tests.decoding import models
from tests.support import assert_close
from tests.test_serialized_exports import assert_survives
from tests.transducer import test_beam_search, test_decoder


@pytest.fixture
def stored():
    return pickle.loads(Path(__file__).with_name("release_0.1.0.pickle").read_bytes())


@pytest.mark.slow
def test_an_old_stream_goes_on_with_its_old_scorers(stored):
    """The word model has no <unk> and the old default charge. The beam never overflows."""
    decoder, state, rest, expected = stored["ctc"]
    assert_close(decoder.result(decoder.update(state, rest)), expected)


def test_an_old_transducer_stream_goes_on(stored):
    state, expected = stored["transducer"]
    table, _, encoded, lengths = test_decoder.case()
    state = test_decoder.DECODER.update(table, state, encoded[:, 2:], (lengths - 2).clip(0))
    assert_close(test_decoder.DECODER.result(state), expected)


@pytest.mark.parametrize("width", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_an_exported_stream_is_serialized(width, tmp_path):
    path, tokens = models.write(models.random_model("a", 2), tmp_path), "_a "
    kinds = jrnn.scorers.NGram, jrnn.scorers.WordNGram
    scorers = [kind.from_arpa(path, tokens) for kind in kinds]
    scorers += [jrnn.scorers.HotWords(["a"], tokens), jrnn.scorers.Phrases([[1]], 3)]
    pairs = [(scorer, 0.5) for scorer in scorers if width]
    decoder = jrnn.CTCDecoder(3, beam_width=width, scorers=pairs)

    def step(decoder, state, logits):
        return (state := decoder.update(state, logits)), decoder.result(state)

    assert_survives(step, decoder, decoder.initial_state((), 3), np.eye(3, dtype=np.float32))


@pytest.mark.parametrize("width", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_an_exported_transducer_stream_is_serialized(width):
    decoder = test_beam_search.decoder(width)
    table, first, encoded, _ = test_beam_search.case()

    def step(state, encoded):
        return (state := decoder.update(table, state, encoded[:1, :1])), decoder.result(state)

    assert_survives(step, decoder.initial_state(table, jax.device_put(first[:1]), 3), encoded)
