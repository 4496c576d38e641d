"""Keeps a beam from filling with prefixes that differ only in words that no longer matter.

Two entries with the same last label, and the same state in every scorer, gain alike from whatever
follows. The worse is then *redundant*: it is unlikely ever to overtake the better. Dropping it, as
speech decoders do, would make room for new words, which a word model charges for before their
letters pay. Here it only competes with a handicap, so a beam that has room for all is still exact.

This costs variety among the W results, so it is done only with a word model. With a model of
letters, the search gains next to nothing.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jrnn.decoding._beam import Beam
from jrnn.decoding._scoring import Weighted
from jrnn.scorers import WordNGram

_HANDICAP = 16.0  # in natural logs
_MOST_RIVALS = 64  # the first entries, with which each is compared, so that no cost grows with W²


def handicaps(beam: Beam, scorers: Sequence[Weighted], states: Sequence[Any]) -> Array | None:
    """What each entry's candidates lose when they are ranked, `[W]`. None without a word model."""
    weights = [weight for scorer, weight in scorers if isinstance(scorer, WordNGram)]
    if not weights:
        return None
    contexts = [
        jax.vmap(scorer._context)(state) if isinstance(scorer, WordNGram) else state
        for (scorer, _), state in zip(scorers, states, strict=True)
    ]
    scores = beam.summed.either
    yields_to = scores[:, None] < scores[None, :_MOST_RIVALS]
    for leaf in jax.tree.leaves((beam.last, contexts)):
        equal = leaf[:, None] == leaf[None, :_MOST_RIVALS]
        yields_to &= equal.all(axis=range(2, equal.ndim))
    redundant = yields_to.any(axis=1) & jnp.any(jnp.stack(weights) != 0)
    return jnp.where(redundant, _HANDICAP, jnp.zeros_like(scores))
