"""The base class of every cell."""

import abc
import dataclasses
import inspect
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jrnn import _checks
from jrnn.cells._layer import Layer, Output, Params, State, checked_params, checked_state
from jrnn.cells._precision import cast_floats, matmul_type, state_type

EMBED_FIRST = "Embed token ids first, or cast measurements with .astype('float32')."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cell(Layer):
    """A recurrent cell with any step at all.

    A subclass defines `init`, `initial_state`, `step` and `output_size`. If the step is two
    matmuls and an elementwise function, `GatedCell` is the short way to write it.

    Examples:
        >>> import dataclasses, jax, jax.numpy as jnp, jrnn
        >>> @dataclasses.dataclass(frozen=True)
        ... class RunningSum(jrnn.Cell):
        ...     size: int
        ...
        ...     @property
        ...     def output_size(self):
        ...         return self.size
        ...
        ...     def init(self, key, input_size, *, dtype=jnp.float32):
        ...         return {"kernel": jnp.ones((input_size, self.size), dtype)}
        ...
        ...     def initial_state(self, batch_shape, *, dtype=jnp.float32):
        ...         return jnp.zeros((*batch_shape, self.size), dtype)
        ...
        ...     def step(self, params, state, x, *, dtype=None):
        ...         total = state + x @ params["kernel"]
        ...         return total, total
        >>> cell = RunningSum(1)
        >>> state, ys = jrnn.run(cell, cell.init(jax.random.key(0), 2), jnp.ones((3, 2)))
        >>> ys.tolist()
        [[2.0], [4.0], [6.0]]
    """

    @abc.abstractmethod
    def step(
        self, params: Params, state: State, x: ArrayLike, *, dtype: DTypeLike | None = None
    ) -> tuple[State, Output]:
        """Takes one step.

        A subclass may add the keywords `extras` and `context`. `run` then passes one step of its
        own `extras`, and its `context`, whenever it is given them.

        Args:
            params: What `init` returns.
            state: A pytree like `initial_state(batch_shape)`.
            x: The input, `[*batch_shape, D]`.
            dtype: The type of the matmuls and the output. None promotes `x` with `params`.

        Returns:
            The new state and the output, as `lax.scan` wants them. The output is an array
            `[*batch_shape, output_size]`, or any pytree of arrays `[*batch_shape, ...]`.
        """

    def _takes(self, keyword: str) -> bool:
        named = inspect.signature(self.step).parameters.get(keyword)
        return named is not None and named.kind in (named.POSITIONAL_OR_KEYWORD, named.KEYWORD_ONLY)


def overrides_step(cell: Any, base: Any) -> bool:
    """Whether a subclass of `base` has replaced its step."""
    return type(cell).step is not base.step


def step_arguments(
    cell: Layer, base: Any, params: Params, state: State, x: Any, dtype: DTypeLike | None
) -> tuple[Params, State, jax.Array, np.dtype]:
    """The arguments of `base.step`, checked and converted."""
    x = _checks.floats("x", x, EMBED_FIRST)
    _checks.min_rank("x", x, 1, "[..., D]")
    if overrides_step(cell, base):  # it may hand super().step() just a part of its own pytrees
        dtype = matmul_type(dtype, x, params)
        return params, cast_floats(state, state_type(dtype)), x, dtype
    params = checked_params(cell, params, _checks.size("the last axis of x", x.shape[-1]))
    dtype = matmul_type(dtype, x, params)
    return params, checked_state(cell, state, x.shape[:-1], state_type(dtype)), x, dtype
