"""Greedy decoding of a batch of streams, in one loop.

Each row keeps its own place in the chunk, so the loop takes as many turns as the row with the most
frames plus labels. Rows that moved frame by frame together would wait for each other's labels.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jrnn._logits._frames import log_probabilities
from jrnn._logits._split_log import SplitLog
from jrnn._pytrees import exportable, where
from jrnn.decoding._hypotheses import Hypotheses
from jrnn.decoding._stream import NO_LABEL, spoil
from jrnn.transducer._joiner import fill_padding


@exportable
class Prediction(NamedTuple):
    """What the predictor made of the labels so far."""

    state: Any
    output: Array  # [B, P]


Predict = Callable[[Any, Array], Prediction]
Join = Callable[[Array, Array], Array]


@exportable
class Streams(NamedTuple):
    """The decoder's state. Every leaf has the batch as its first axis."""

    prediction: Prediction
    labels: Array  # [B, L], padded with NO_LABEL
    frames: Array  # [B, L], likewise
    lengths: Array  # labels past L are counted, but not kept
    score: SplitLog  # NaN once the row is spoiled
    frames_seen: Array


class Place(NamedTuple):
    frame: Array  # in the chunk
    emitted: Array  # the number of labels on that frame so far


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GreedySearch:
    label_bonus: Array
    blank_id: int = dataclasses.field(metadata={"static": True})
    max_labels_per_frame: int = dataclasses.field(metadata={"static": True})

    def start(self, prediction: Prediction, max_labels: int) -> Streams:
        rows = prediction.output.shape[0]
        zeros = jnp.zeros_like(prediction.output, jnp.int32, shape=(rows,))
        empty = jnp.full_like(prediction.output, NO_LABEL, jnp.int32, shape=(rows, max_labels))
        certain = zeros.astype(self.label_bonus.dtype)
        return Streams(prediction, empty, empty, zeros, SplitLog(certain, certain), zeros)

    def update(
        self, predict: Predict, join: Join, streams: Streams, encoded: Array, lengths: Array
    ) -> Streams:
        """The streams after the first `lengths` frames of `encoded [B, T, E]`."""
        # A row that has finished waits on the frame after its last.
        encoded = fill_padding(jnp.pad(encoded, ((0, 0), (0, 1), (0, 0))), lengths)
        columns = jnp.arange(streams.labels.shape[1], dtype=jnp.int32)[None]

        def has_frames_left(carry: tuple[Streams, Place]) -> Array:
            return jnp.any(carry[1].frame < lengths)

        def turn(carry: tuple[Streams, Place]) -> tuple[Streams, Place]:
            streams, place = carry
            active = place.frame < lengths
            before = streams.prediction
            logits = join(jax.vmap(operator.getitem)(encoded, place.frame), before.output)
            may_emit = active & (place.emitted < self.max_labels_per_frame)
            chosen = jnp.where(may_emit, lax.argmax(logits, 1, jnp.int32), self.blank_id)
            emits = chosen != self.blank_id
            log_prob = jax.vmap(chosen_log_probability)(logits, chosen, active)

            def read_labels(_: Array, old: Prediction) -> Prediction:
                return where(emits, predict(old.state, chosen), old)

            # Once or never. Under vmap, lax.cond would copy the weights for each example.
            prediction = lax.fori_loop(
                jnp.int32(0), emits.any().astype(jnp.int32), read_labels, before
            )
            slot = emits[:, None] & (columns == streams.lengths[:, None])
            moves = (active & ~emits).astype(jnp.int32)
            streams = Streams(
                prediction,
                labels=jnp.where(slot, chosen[:, None], streams.labels),
                frames=jnp.where(slot, streams.frames_seen[:, None], streams.frames),
                lengths=streams.lengths + emits.astype(jnp.int32),
                score=streams.score.times(log_prob.astype(streams.score.whole.dtype)),
                frames_seen=streams.frames_seen + moves,
            )
            return streams, Place(place.frame + moves, jnp.where(emits, place.emitted + 1, 0))

        def chosen_log_probability(logits: Array, chosen: Array, active: Array) -> Array:
            return log_probabilities(logits[None], active.astype(jnp.int32), self.blank_id)[
                0, chosen
            ]

        first = Place(jnp.zeros_like(lengths), jnp.zeros_like(lengths))
        return lax.while_loop(has_frames_left, turn, (streams, first))[0]

    def result(self, streams: Streams) -> Hypotheses:
        scores = streams.score.value + self.label_bonus * streams.lengths.astype(
            self.label_bonus.dtype
        )
        found = Hypotheses(streams.labels, streams.lengths, scores, streams.frames)
        return spoil(jax.tree.map(lambda leaf: leaf[:, None], found))
