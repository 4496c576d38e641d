"""How a step's data get from the threads that make them to the warps that need them.

This is all that differs between the schedules. Each block of a team sends every block one *parcel*
a step, and a block's inbox holds the parcels in their senders' order. No block can be more than one
step ahead of another, as each waits for all the others' parcels, so two buffers are enough.
"""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.plan import Plan
from pallas_kernels.recurrence.seats import Position
from pallas_kernels.simt import WARP, Buffer, Machine, Shared, SharedMemory, Value


class Mailbox(abc.ABC):
    """Every thread posts its part, then calls `dispatch`, then `collect`."""

    @abc.abstractmethod
    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        """Writes `words` at `place` in the parcel for member `to`, or with None for all."""

    @abc.abstractmethod
    def dispatch(self, step: Value) -> None:
        """Sets the parcels on their way."""

    @abc.abstractmethod
    def collect(self, step: Value) -> Shared:
        """Waits for the parcels, and returns the inbox."""

    def close(self, step: Value) -> None:  # noqa: B027
        """Waits until the block is free to exit, if `step`'s parcels may have been posted."""


class BlockMailbox(Mailbox):
    """A block's parcel to itself: shared memory and a barrier."""

    def __init__(self, gpu: Machine, memory: SharedMemory, words: int, buffers: int = 1) -> None:
        self.gpu, self.words, self.buffers = gpu, words, buffers
        self.inbox = memory.reserve(buffers * words)

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        self.gpu.store(self.collect(step) + place, words)

    def dispatch(self, step: Value) -> None:
        self.gpu.sync_block()

    def collect(self, step: Value) -> Shared:
        return self.inbox + (0 if self.buffers == 1 else (step & 1) * self.words)


class ClusterMailbox(Mailbox):
    """Threads write straight into their peers' inboxes, whose barriers count the words."""

    def __init__(
        self, gpu: Machine, plan: Plan, memory: SharedMemory, words: int, position: Position
    ) -> None:
        self.gpu, self.plan, self.words = gpu, plan, words
        self.parcel = position.member * (words // plan.blocks)
        self.inboxes, self.barriers = memory.reserve(2 * words), memory.reserve(4)
        gpu.init_barrier(self.barriers + 2 * gpu.thread, gpu.thread < 2)
        gpu.sync_cluster()

    def _buffer(self, step: Value) -> tuple[Shared, Shared]:
        return self.inboxes + (step & 1) * self.words, self.barriers + (step & 1) * 2

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        inbox, barrier = self._buffer(step)
        for peer in range(self.plan.blocks) if to is None else [to]:
            self.gpu.send(peer, inbox + self.parcel + place, words, barrier)

    def dispatch(self, step: Value) -> None:
        self.gpu.expect(self._buffer(step)[1], self.words, self.gpu.thread == self.plan.threads - 1)

    def collect(self, step: Value) -> Shared:
        inbox, barrier = self._buffer(step)
        self.gpu.wait(barrier, step >> 1)
        return inbox

    def close(self, step: Value) -> None:
        if self.plan.gathers:
            self.dispatch(step)
            self.collect(step)
        self.gpu.sync_cluster()


class GridScratch(NamedTuple):
    """The grid schedule's global memory: parcels, and counters that each have a cache line."""

    parcels: Any
    counters: Any


def grid_scratch(plan: Plan) -> GridScratch:
    """The type of the parcels and the zeroed counters; None for other schedules."""
    if plan.schedule != "grid":
        return GridScratch(None, None)
    inboxes, words = (plan.blocks, plan.partial_words) if plan.scatters else (1, plan.operand_words)
    parcels = jax.ShapeDtypeStruct((plan.teams * 2 * inboxes, words), jnp.int32)
    return GridScratch(parcels, jnp.zeros((1 + plan.teams, WARP), jnp.int32))


def join_grid(gpu: Machine, memory: SharedMemory, counters: Buffer) -> Value:
    """This block's index in the order that blocks started.

    Teams filled in that order hold only running blocks, so at most one team waits for a member,
    and the others finish and make room for it. A grid of any size therefore can't hang.
    """
    slot, first = memory.reserve(1), gpu.thread == 0
    gpu.store(slot, [gpu.take_ticket(counters.at(0), first)], first)
    gpu.sync_block()
    return gpu.load(slot)[0]


class GridMailbox(Mailbox):
    """Parcels go to L2; one thread a block waits at the team's counter, then fetches the inbox."""

    def __init__(
        self,
        gpu: Machine,
        plan: Plan,
        memory: SharedMemory,
        words: int,
        position: Position,
        scratch: GridScratch,
    ) -> None:
        self.gpu, self.plan, self.words, self.position = gpu, plan, words, position
        self.scratch = scratch
        self.inbox, self.barrier = memory.reserve(words), memory.reserve(2)
        self.courier = gpu.thread == plan.threads - 1
        gpu.init_barrier(self.barrier, self.courier)

    def _row(self, step: Value, to: Value | None) -> Value:
        buffer = 2 * self.position.team + (step & 1)
        return buffer if to is None else buffer * self.plan.blocks + to

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        column = self.position.member * (self.words // self.plan.blocks) + place.index
        target = self.scratch.parcels.at(self._row(step, to), column) + place.offset
        self.gpu.store(target, words)

    def dispatch(self, step: Value) -> None:
        gpu, (team, member, _) = self.gpu, self.position
        gpu.sync_block()
        gpu.meet(self.scratch.counters.at(1 + team), (step + 1) * self.plan.blocks, self.courier)
        parcels = self.scratch.parcels.at(self._row(step, member if self.plan.scatters else None))
        gpu.expect(self.barrier, self.words, self.courier)
        gpu.fetch(self.inbox, parcels, self.words, self.barrier, self.courier)

    def collect(self, step: Value) -> Shared:
        self.gpu.wait(self.barrier, step)
        return self.inbox


def open_mailboxes(
    gpu: Machine, plan: Plan, memory: SharedMemory, position: Position, scratch: GridScratch
) -> tuple[Mailbox, Mailbox]:
    """The mailboxes for the product's operands and for its partial sums."""

    def across_team(words: int) -> Mailbox:
        if plan.schedule == "grid":
            return GridMailbox(gpu, plan, memory, words, position, scratch)
        return ClusterMailbox(gpu, plan, memory, words, position)

    if plan.gathers:
        return across_team(plan.operand_words), BlockMailbox(gpu, memory, plan.partial_words)
    if plan.scatters:
        # A warp whose sums are all for other blocks may still be reading last step's operands.
        return BlockMailbox(gpu, memory, plan.operand_words, 2), across_team(plan.partial_words)
    operands = BlockMailbox(gpu, memory, plan.operand_words)
    return operands, BlockMailbox(gpu, memory, plan.partial_words)
