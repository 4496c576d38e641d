"""The interface between the beam search and whatever scores label sequences."""

import abc
from typing import Any

from jax import Array
from jax.typing import ArrayLike


class Scorer(abc.ABC):
    """Scores a label sequence one label at a time, in natural logs.

    Its total for a sequence is the sum of each label's entry in `scores`, plus `final_score`.
    A score of -inf forbids the sequence. A subclass must be a pytree, so that its arrays are
    arguments of a `jit`. Each method is written for one hypothesis, and the decoder maps it.

    Examples:
        >>> import dataclasses, jax, jax.numpy as jnp, jrnn
        >>> @jax.tree_util.register_dataclass
        ... @dataclasses.dataclass
        ... class NoRepeats(jrnn.scorers.Scorer):
        ...     def initial_state(self):
        ...         return jnp.int32(-1)
        ...     def scores(self, state):
        ...         return jnp.where(jnp.arange(3) == state, -jnp.inf, 0.0)
        ...     def advance(self, state, label):
        ...         return label
        >>> decoder = jrnn.CTCDecoder(3, beam_width=4, scorers=[(NoRepeats(), 1.0)])
        >>> logits = jnp.array([[0.0, 9, 0], [9, 0, 5], [0, 9, 0]])
        >>> decoder(logits).labels[0].tolist()
        [1, 2, 1]
    """

    @abc.abstractmethod
    def initial_state(self) -> Any:
        """The state before the first label: a pytree of arrays, whose shapes never change."""

    @abc.abstractmethod
    def scores(self, state: Any) -> Array:
        """What each class would add as the next label, `[V]`. The blank's entry is ignored."""

    @abc.abstractmethod
    def advance(self, state: Any, label: Array) -> Any:
        """The state after one more label, an int32 scalar."""

    def final_score(self, state: Any) -> ArrayLike:
        """What ending here adds, a scalar. It is 0 unless overridden."""
        return 0.0


class LookUpScorer(Scorer):
    """A scorer that pays for each class it scores, so that the search asks about a few only."""

    @abc.abstractmethod
    def _scores_of(self, state: Any, labels: Array) -> Array:
        """`scores(state)[labels]`."""


class CreditScorer(Scorer):
    """A scorer that pays for a phrase before it is finished, and takes that back if it never is.

    Its `advance` takes many labels at once too.
    """

    @abc.abstractmethod
    def _credit(self, state: Any) -> Array:
        """What it has paid so far for unfinished phrases."""
