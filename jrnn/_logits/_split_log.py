"""Log-probabilities that keep their precision however far below zero they fall."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array


class SplitLog(NamedTuple):
    """A log-probability, as a whole number or -inf, plus a small fraction.

    Sums over thousands of frames reach -1e4, where one float32 has three decimals left, yet
    gradients and best paths depend on the differences between such sums. The fraction keeps seven.
    """

    whole: Array
    fraction: Array

    @property
    def value(self) -> Array:
        return self.whole + self.fraction

    def times(self, log_prob: Array) -> "SplitLog":
        """Multiplies by a probability, and moves the fraction's excess to the whole part."""
        fraction = self.fraction + log_prob
        excess = jnp.round(fraction)
        return SplitLog(self.whole + excess, _difference(fraction, excess, excess == -jnp.inf))

    def plus(self, other: Self) -> tuple["SplitLog", Array]:
        """The sum of two probabilities, and the share of it that `other` gave."""
        whole = jnp.maximum(self.whole, other.whole)
        mine, theirs = jnp.exp(self._minus(whole)), jnp.exp(other._minus(whole))
        return SplitLog(whole, jnp.log(mine + theirs)), theirs / (mine + theirs)

    def larger(self, other: Self) -> tuple["SplitLog", Array]:
        """The larger of two probabilities, and whether it is `other`, which wins ties."""
        other_wins = other._minus(self.whole) >= self.fraction
        return other.where(other_wins, self), other_wins

    def where(self, condition: Array, otherwise: Self) -> "SplitLog":
        return SplitLog(
            *(jnp.where(condition, *pair) for pair in zip(self, otherwise, strict=True))
        )

    def _minus(self, whole: Array) -> Array:
        return self.fraction + _difference(self.whole, whole, self.whole == whole)


def _difference(first: Array, second: Array, is_zero: Array) -> Array:
    """`first - second`, or 0. The NaN of -inf minus -inf, even if dropped, sets off NaN checks."""
    return jnp.where(is_zero, 0, first) - jnp.where(is_zero, 0, second)
