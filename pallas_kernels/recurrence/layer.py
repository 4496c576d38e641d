"""A whole layer: the kernels, and the large matrix products on either side of them.

The input projection and the gradients of the inputs and weights don't depend on the order of time,
so each is one XLA product over all the steps and directions.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.recurrence.arrays import Controls, Saved
from pallas_kernels.recurrence.backward import Cotangents, run_backward
from pallas_kernels.recurrence.forward import run_forward
from pallas_kernels.recurrence.gates import Gates
from pallas_kernels.recurrence.planner import choose_schedule
from pallas_kernels.recurrence.problem import Problem, aligned_size, slice_width
from pallas_kernels.recurrence.thread_tile import REAL, RESET_AFTER
from pallas_kernels.target import current_target


def size_reason(batch: int, steps: int) -> str | None:
    """Why the kernels can't count this many steps in 32 bits, or None if they can."""
    if batch * steps >= 2**30:
        return f"the kernel takes B · T below 2³⁰, not {batch} · {steps}"
    return None


class Weights(NamedTuple):
    """One direction's parameters: `[D, G·H]`, `[H, G·H]`, `[G·H]` or None, and each `[H]`."""

    input_kernel: jax.Array
    recurrent_kernel: jax.Array
    bias: jax.Array | None
    unit_params: Sequence[jax.Array]


class Start(NamedTuple):
    """One direction's inputs for each row.

    Attributes:
        state: `[B, H]` float32 for each part of the state, h first.
        resets: `[B, T]` or None: True replaces the state just before that step is taken.
        reset_state: What replaces it, if there are resets.
        dropout_mask: `[B, H]` or None: recurrent dropout's factor.
    """

    state: Sequence[jax.Array]
    resets: jax.Array | None = None
    reset_state: Sequence[jax.Array] | None = None
    dropout_mask: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Layer:
    """One or two directions of a cell, over the same inputs.

    Attributes:
        gates: The cell's equations.
        reverse: For each direction, whether time runs backward.
        dtype: The type of the products' operands and of the outputs.
    """

    gates: Gates
    reverse: tuple[bool, ...]
    dtype: np.dtype

    def unsupported_reason(self) -> str | None:
        """Why the kernels can't run this layer, whatever the batch, or None if they can."""
        if self.dtype.name not in ("float32", "bfloat16", "float16"):
            return f"the kernel takes float32, bfloat16 and float16, not {self.dtype}"
        if not current_target().multiplies(self.dtype):
            return f"this GPU's tensor cores take float16, not {self.dtype}"
        return None

    def forward(
        self,
        weights: Sequence[Weights],
        xs: jax.Array,
        mask: jax.Array | None,
        starts: Sequence[Start],
        *,
        save: bool,
    ) -> tuple[list[list[jax.Array]], jax.Array, Saved | None]:
        """Each direction's final state, the outputs `[B, T, directions·H]`, and what was saved."""
        if reason := size_reason(*xs.shape[:2]):  # vmap can enlarge a batch that was checked
            raise ValueError(reason)
        controls = self._controls(mask, starts)
        states = [
            start.state if start.resets is None else _where(first, start.reset_state, start.state)
            for start, first in zip(starts, self._first_resets(starts), strict=True)
        ]
        input_kernel, recurrent_kernel, bias, unit_params = self._join_weights(weights)
        operands = _align(xs.astype(self.dtype), 2), input_kernel
        projected = jnp.einsum("btd,dg->btg", *operands, preferred_element_type=self._saved_dtype)
        final, ys, saved = run_forward(
            self.gates,
            choose_schedule(self._problem(len(xs), False, flags=controls.flags is not None)),
            self.reverse,
            projected,
            recurrent_kernel,
            bias,
            unit_params,
            self._join(states),
            controls,
            save=save,
        )
        return self._split(final), self._trim(ys), saved

    def backward(
        self,
        weights: Sequence[Weights],
        xs: jax.Array,
        mask: jax.Array | None,
        starts: Sequence[Start],
        saved: Saved,
        d_final: Sequence[Sequence[jax.Array]],
        d_ys: jax.Array,
    ) -> tuple[list[Weights], jax.Array, list[list[jax.Array]]]:
        """The cotangents of each direction's weights, of `xs`, and of each direction's state."""
        controls = self._controls(mask, starts)
        input_kernel, recurrent_kernel, _, unit_params = self._join_weights(weights)
        d = run_backward(
            self.gates,
            choose_schedule(self._problem(len(xs), True, flags=controls.flags is not None)),
            self.reverse,
            saved,
            recurrent_kernel,
            unit_params,
            controls,
            self._join(d_final),
            self._pad(d_ys),
        )
        wide = self.dtype if xs.dtype == self.dtype else jnp.float32
        d_xs = jnp.einsum("btg,dg->btd", d.from_input, input_kernel, preferred_element_type=wide)
        d_xs = d_xs[..., : xs.shape[-1]]
        real_xs = xs if mask is None else jnp.where(mask[..., None], xs, 0)
        d_states = [
            d_state if first is None else _where(first, [0] * len(d_state), d_state)
            for d_state, first in zip(self._split(d.state), self._first_resets(starts), strict=True)
        ]
        return self._weight_gradients(real_xs.astype(self.dtype), saved.hidden, d), d_xs, d_states

    def _weight_gradients(self, xs: jax.Array, hs: jax.Array, d: Cotangents) -> list[Weights]:
        """Each is cut out of the kernels' layout before its last sum, so that XLA fuses the two."""
        count, hidden, directions = self.gates.count, self.gates.hidden, len(self.reverse)
        pieces = _pieces(xs.shape[0] * xs.shape[1], hidden, directions * count)
        d_input = _outer_sums(_align(xs, 2), d.from_input, pieces, 1)[:, 0, : xs.shape[-1]]
        d_recurrent = self._trim(_outer_sums(hs, d.from_hidden, pieces, directions)[:, :, :hidden])
        cuts = [(count + unit) * hidden for unit in range(self.gates.unit_params)]
        gradients = []
        for index, (d_input_kernel, totals) in enumerate(self._split([d_input, d.unit_totals])):
            d_bias, *d_units = jnp.split(totals, cuts, 1)
            terms = Weights(d_input_kernel, d_recurrent[:, index], d_bias, d_units)
            gradients.append(jax.tree.map(lambda each: each.sum(axis=0), terms))
        return gradients

    @property
    def _saved_dtype(self) -> np.dtype:
        """Rounding a gate's operands could send backward down another branch than forward took."""
        return np.dtype("float32") if self.gates.branches else self.dtype

    def _problem(self, batch: int, backward: bool, *, flags: bool) -> Problem:
        gates, saved_words = self.gates, self._saved_dtype.itemsize // 2
        words = saved_words * gates.count + flags
        if backward:
            words += self.dtype.itemsize // 2 + saved_words * len(gates.separate)
            words += 2 * len(gates.needed_state)
        sizes = batch, len(self.reverse), gates.hidden, gates.count
        return Problem(*sizes, self.dtype, backward, words, current_target())

    def _first_resets(self, starts: Sequence[Start]) -> list[Any]:
        """The kernels reset after a step, so a reset before the first is applied out here."""
        return [
            None if start.resets is None else start.resets[:, -1 if reverse else 0]
            for start, reverse in zip(starts, self.reverse, strict=True)
        ]

    def _controls(self, mask: jax.Array | None, starts: Sequence[Start]) -> Controls:
        def flags(start: Start, reverse: bool) -> jax.Array:
            real = jnp.int32(REAL) if mask is None else REAL * mask.astype(jnp.int32)
            if start.resets is None:
                return real
            later = start.resets[:, :-1] if reverse else start.resets[:, 1:]
            later = jnp.pad(later, [(0, 0), (1, 0) if reverse else (0, 1)])
            return real + RESET_AFTER * later.astype(jnp.int32)

        steered = mask is not None or starts[0].resets is not None
        return Controls(
            jnp.stack(list(map(flags, starts, self.reverse)), axis=-1) if steered else None,
            self._join([start.reset_state for start in starts]),
            self._join([start.dropout_mask for start in starts]),
        )

    def _join_weights(self, weights: Sequence[Weights]) -> Weights:
        def as_row(vector: jax.Array) -> jax.Array:
            return vector[None].astype(jnp.float32 if vector.itemsize > 4 else vector.dtype)

        input_kernel = self._join([each.input_kernel.astype(self.dtype) for each in weights])
        recurrent = jnp.stack([each.recurrent_kernel.astype(self.dtype) for each in weights])
        vectors = self._join([jax.tree.map(as_row, each[2:]) for each in weights])
        recurrent = recurrent.reshape(*recurrent.shape[:2], self.gates.count, -1)
        return Weights(_align(input_kernel, 0), recurrent, *vectors)

    # Between `[..., slices·H]` for each direction and the kernels' `[..., directions·slices·width]`

    def _join(self, directions: Sequence[Any]) -> Any:
        return jax.tree.map(lambda *parts: self._pad(jnp.concatenate(parts, -1)), *directions)

    def _split(self, arrays: Sequence[jax.Array]) -> list[list[jax.Array]]:
        parts = [jnp.split(self._trim(array), len(self.reverse), axis=-1) for array in arrays]
        return [list(direction) for direction in zip(*parts, strict=True)]

    def _pad(self, array: jax.Array) -> jax.Array:
        return _resize_slices(array, self.gates.hidden, self._width)

    def _trim(self, array: jax.Array) -> jax.Array:
        return _resize_slices(array, self._width, self.gates.hidden)

    @property
    def _width(self) -> int:
        return slice_width(self.gates.hidden, self.dtype)


def _pieces(terms: int, hidden: int, slices: int) -> int:
    """Into how many equal pieces to cut the sum that gives a weight gradient.

    Few weights make too few tiles to fill the GPU. XLA would cut the sum itself, but into a power
    of two, after padding and so copying both operands. A piece is long enough that its sum takes
    less memory than its terms.
    """
    sms = current_target().sms
    to_fill = 2 * sms * 128 * 64 // (slices * hidden**2)
    wanted = min(sms, to_fill, terms // max(64, 2 * hidden))
    return max((n for n in range(2, wanted + 1) if terms % n == 0), default=1)


def _outer_sums(left: jax.Array, right: jax.Array, pieces: int, groups: int) -> jax.Array:
    """Sums the steps' outer products within each group of columns, to `[pieces, groups, ·, ·]`."""
    if groups == 1:
        subscripts, rows = "psa,psb->pab", (pieces, -1)
    else:  # the pieces take turns, to form one axis with the groups, or XLA would transpose both
        subscripts, rows = "spa,spb->pab", (-1, pieces * groups)
    operands = (array.reshape(*rows, array.shape[-1] // groups) for array in (left, right))
    sums = jnp.einsum(subscripts, *operands, preferred_element_type=jnp.float32)
    return sums.reshape(pieces, groups, *sums.shape[1:])


def _align(array: jax.Array, axis: int) -> jax.Array:
    size = array.shape[axis]
    padding = [(0, 0)] * array.ndim
    padding[axis] = 0, aligned_size(size, array.dtype) - size
    return jnp.pad(array, padding)


def _resize_slices(array: jax.Array, old: int, new: int) -> jax.Array:
    if old == new:
        return array
    slices = array.reshape(*array.shape[:-1], -1, old)
    padding = [(0, 0, 0)] * (slices.ndim - 1) + [(0, new - old, 0)]
    return jax.lax.pad(slices, jnp.zeros((), array.dtype), padding).reshape(*array.shape[:-1], -1)


def _where(rows: jax.Array, chosen: Any, others: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.where(rows[:, None], a, b) for a, b in zip(chosen, others, strict=True)]
