"""Which frames and which lattice states a thread works on.

State n is a pair: on label n, or on a blank after it, for n in 0..N. Label 0 is never reached.

    blank[n]  is entered from  blank[n], label[n]
    label[n]  is entered from  label[n], blank[n - 1], and label[n - 1] unless it repeats it

Read backwards, frames and labels make a lattice of the same kind, so one program serves both halves
of a row. A half has a chain of warps, each with a window of consecutive states. Windows overlap by
a halo of a few lanes. Lacking its neighbour's states, a window goes wrong from one end, by one
state a frame; so warps can run a whole chunk of frames before they exchange their halos.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels.ctc.problem import Problem, Row
from pallas_kernels.ctc.tiling import Tiling
from pallas_kernels.ctc.warp import lane_of, warp_of
from pallas_kernels.simt import WARP, Buffer, Global, Machine, Value, split_index

UP, DOWN = 1, -1  # which way values flow along the chain


class State(NamedTuple):
    blank: Any
    label: Any


class Chain:
    """A thread's place in the chain of warps that works on half a row.

    Attributes:
        half: Twice the row, plus one for the half that is read backwards.
        warp: This warp's position in the chain.
        warps: How many warps the row's labels need. The others are not `active`.
        chunks: How many chunks of frames this warp runs.
        states: The numbers of this thread's states.
        classes: The class of each one's label.
        repeats: Whether the next label is the same, so that a blank must come between.
    """

    def __init__(
        self,
        machine: Machine,
        block: Value,
        tiling: Tiling,
        problem: Problem[Buffer],
        blank_id: int,
    ) -> None:
        self.machine, self.tiling = machine, tiling
        self.half, block = split_index(block, tiling.blocks)
        self.row = row = Row(machine, problem, self.half >> 1)
        self.backwards = (self.half & 1) == 1

        self.lane, self.warp_in_block = lane_of(machine), warp_of(machine)
        spare = self.warp_in_block >= tiling.warps  # blocks come in whole warpgroups
        self.warp = jnp.where(spare, tiling.chain, block * tiling.warps + self.warp_in_block)
        stride = WARP - tiling.halo
        beyond_halo = jnp.maximum(row.labels - tiling.halo * tiling.states, 0)
        self.warps = lax.div(beyond_halo, jnp.int32(stride * tiling.states)) + 1
        self.active = self.warp < self.warps

        self._frames = jnp.where(self.backwards, row.frames - row.middle, row.middle)
        self._origin = row.start + jnp.where(self.backwards, jnp.maximum(row.frames - 1, 0), 0)
        self._direction = jnp.where(self.backwards, -1, 1)
        chunks = lax.div(self._frames + (tiling.chunk - 1), jnp.int32(tiling.chunk))
        self._lead_in = chunks * tiling.chunk - self._frames
        self.chunks = jnp.where(self.active, chunks, 0)

        def class_of(state: Value) -> Value:
            real = (state >= 1) & (state <= row.labels)
            position = jnp.where(self.backwards, row.labels - state, state - 1)
            return jnp.where(real, row.label(position, real), blank_id)

        self._position = self.warp * stride + self.lane
        *self.states, after = (self._position * tiling.states + i for i in range(tiling.states + 1))
        self.classes = [class_of(state) for state in self.states]
        following = [*self.classes[1:], class_of(after)]
        self.repeats = [a == b for a, b in zip(self.classes, following, strict=True)]

    def frame(self, chunk: Value, step: Value | int) -> tuple[Value, Value]:
        """The frame at a step of a chunk, and whether it is real.

        A half is padded at its start to whole chunks. Steps outside it name a frame that is safe
        to read.
        """
        steps = chunk * self.tiling.chunk - self._lead_in + step
        inside = jnp.maximum(jnp.minimum(steps, self._frames - 1), 0)
        return self._origin + self._direction * inside, steps >= 0

    def owns(self, flow: int) -> Value:
        """Whether this lane stays right through a chunk. Each state has one such lane."""
        if flow == UP:
            return self.active & ((self.lane >= self.tiling.halo) | (self.warp == 0))
        last = self.warp == self.warps - 1
        return self.active & ((self.lane < WARP - self.tiling.halo) | last)

    def shares_at(self, shares: Buffer, chunk: Value, step: Value | int) -> list[Global]:
        """Where this thread's shares for one step are kept: an address for every two states."""
        tiling, words = self.tiling, min(4, 2 * self.tiling.states)
        first = shares.at(self.half * shares.shape[1] + chunk, self._position * words)
        first += step * 2 * tiling.width
        return [first + offset for offset in range(0, 2 * tiling.width, tiling.lanes * words)]
