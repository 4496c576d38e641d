"""Keeps a beam from filling with prefixes that differ only in words that no longer matter.

Two entries with the same last label, and the same state in every scorer, gain alike from whatever
follows. The worse is then *redundant*: it is unlikely ever to overtake the better. Dropping it, as
speech decoders do, would make room for new words, which a word model charges for before their
letters pay. Here it only competes with a handicap, so a beam that has room for all is still exact.

A separator right after a separator gets the same handicap, since it adds nothing to the words of
its parent. Without that, the search spares itself a short word's charge by leaving the word out.

This costs variety among the W results, so it is done only with a word model. With a model of
letters, the search gains next to nothing.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jrnn.decoding._beam import Beam
from jrnn.decoding._scoring import Scoring, States
from jrnn.decoding._stream import NO_LABEL
from jrnn.scorers import WordNGram

_HANDICAP = 16.0  # in natural logs
_MOST_RIVALS = 64  # the first entries, with which each is compared, so that no cost grows with W²


def handicaps(
    scoring: Scoring, states: States, beam: Beam, stayed: Array, labels: Array
) -> tuple[Array | float, Array | float]:
    """What the candidates lose when they are ranked: `[W]` that stay, and `[W, K]` that grow.

    One that stays is judged by its score after this frame, `stayed`, since its parent's paths may
    just have made it the best.
    """
    contexts, weights, after_separator = [], [], jnp.zeros_like(beam.used)
    for scorer, weight, state in scoring.paired_with(states):
        if isinstance(scorer, WordNGram):
            weights.append(weight)
            after_separator |= jax.vmap(scorer._is_after_separator)(state, beam.last)
            state = jax.vmap(scorer._context)(state)
        contexts.append(state)
    if not weights:
        return 0.0, 0.0

    scores = jnp.stack([stayed, beam.summed.either])
    yields_to = scores[:, :, None] < scores[:, None, :_MOST_RIVALS]
    for leaf in jax.tree.leaves((beam.last, contexts)):
        equal = leaf[:, None] == leaf[None, :_MOST_RIVALS]
        yields_to &= equal.all(axis=range(2, equal.ndim))[None]
    staying, growing = yields_to.any(axis=2)
    repeated = jnp.where(after_separator, beam.last, NO_LABEL)
    growing = growing[:, None] | (repeated[:, None] == labels[None])
    handicap = jnp.where(jnp.any(jnp.stack(weights) != 0), _HANDICAP, 0.0)
    return jnp.where(staying, handicap, 0.0), jnp.where(growing, handicap, 0.0)
