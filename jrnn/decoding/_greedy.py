"""Best-path decoding of one row."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jrnn._logits._frames import log_probabilities, real_steps
from jrnn.decoding._stream import NO_LABEL, Progress


@dataclasses.dataclass(frozen=True)
class GreedySearch:
    """Takes each frame's likeliest class, merges repeats and drops blanks.

    Its state is the class of the last frame seen.
    """

    blank_id: int
    label_bonus: Array
    paths = 1

    def start(self) -> Array:
        return jnp.int32(self.blank_id)

    def advance(self, state: Array, logits: Array, length: Array) -> tuple[Array, Progress]:
        # Of the logits themselves, since normalising can round two classes to a tie.
        path = jnp.argmax(logits, axis=-1).astype(jnp.int32)
        classes = jnp.concatenate([state[None], path])
        emits = real_steps(path.shape[0], length) & (path != self.blank_id) & (path != classes[:-1])
        score = log_probabilities(logits, length, self.blank_id).max(axis=-1).sum()
        score += self.label_bonus * emits.sum(dtype=logits.dtype)
        emitted = jnp.where(emits, path, NO_LABEL)
        return classes[length], Progress(jnp.zeros(1, jnp.int32), emitted[None], score)

    def finish(self, state: Array) -> tuple[Array, Array]:
        return jnp.zeros(1, jnp.int32), jnp.zeros(1, self.label_bonus.dtype)
