"""A `dot_general`, seen as blocks of an operand times blocks of weights."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from pallas_kernels.recurrence.expression import FLOAT
from pallas_kernels.recurrence.tracing.entries import Matrix

_PRESETS = jax.lax.DotAlgorithmPreset
_ROUNDING = {
    *(None, jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH),
    *(_PRESETS.DEFAULT, _PRESETS.TF32_TF32_F32, _PRESETS.BF16_BF16_F32),
}


@dataclasses.dataclass(frozen=True)
class Dot:
    """An equation, with `side` the index of the operand that isn't the weights."""

    equation: Any
    side: int

    @property
    def operand(self) -> Any:
        return self.equation.invars[self.side]

    @property
    def weights(self) -> Any:
        return self.equation.invars[1 - self.side]

    @property
    def dtype(self) -> np.dtype:
        return _operand_type(self.equation)

    @property
    def result_dtype(self) -> np.dtype:
        return self.equation.outvars[0].aval.dtype

    def by_block(self, numbers: np.ndarray) -> np.ndarray:
        """The operand's entries as `[blocks, inner]`."""
        batch, free, summed = self._axes(self.side)
        return numbers.transpose(*batch, *free, *summed).reshape(-1, self._sizes(self.side)[2])

    def matrix(self, var: Any) -> Matrix:
        """The weights, as `var` holds them."""
        batch, free, summed = self._axes(1 - self.side)
        blocks, outer, inner = self._sizes(1 - self.side)
        order, repeats = (*batch, *summed, *free), self._sizes(self.side)[1]
        return Matrix(var, order, (blocks, inner, outer), repeats, np.arange(inner))

    def result(self, numbers: np.ndarray) -> np.ndarray:
        """The entries of `[blocks, outer]`, in the order that the equation gives them."""
        numbers = numbers.reshape(*self._sizes(self.side)[:2], -1)
        return numbers.swapaxes(1, 2) if self.side else numbers

    def _axes(self, side: int) -> tuple[list[int], list[int], list[int]]:
        summed, batch = (list(pair[side]) for pair in self.equation.params["dimension_numbers"])
        axes = range(len(self.equation.invars[side].aval.shape))
        return batch, [axis for axis in axes if axis not in batch + summed], summed

    def _sizes(self, side: int) -> list[int]:
        shape = self.equation.invars[side].aval.shape
        return [math.prod(shape[axis] for axis in axes) for axes in self._axes(side)]


def is_exact(equation: Any) -> bool:
    """Whether a `dot_general` asks for more than TF32 gives."""
    asked = equation.params["precision"]
    precisions = asked if type(asked) is tuple else [asked]
    return _operand_type(equation) == FLOAT and any(each not in _ROUNDING for each in precisions)


def _operand_type(equation: Any) -> np.dtype:
    left, right = (atom.aval.dtype for atom in equation.invars)
    return np.dtype(left) if left == right else FLOAT
