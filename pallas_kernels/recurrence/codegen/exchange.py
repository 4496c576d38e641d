"""How a stage's data get from the threads that make them to the warps that need them.

At each step, every block writes its part of each of its peers' *inboxes* in shared memory. No block
can be more than one step ahead of a peer, as each waits for all the others' parts, so two buffers
are enough.
"""

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pallas_kernels.recurrence.codegen.thread_tile import Position
from pallas_kernels.recurrence.planning.config import Channel, Config
from pallas_kernels.simt import Machine, Shared, Value


class Inbox(NamedTuple):
    """Where a channel ends in one block: so many `buffers` in shared memory, from `start` on."""

    gpu: Machine
    config: Config
    position: Position
    channel: Channel
    start: Shared
    buffers: int


class Exchange(abc.ABC):
    """A step calls in order `post`, `send`, `meet`, `fetch`, `receive` and `inbox`.

    Every thread of the block calls the middle four, and may do other work between them.
    """

    def __init__(self, gpu: Machine, inboxes: Shared, words: int, buffers: int) -> None:
        self.gpu, self.inboxes, self.words, self.buffers = gpu, inboxes, words, buffers

    @abc.abstractmethod
    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        """Writes `words` at `place` in the inbox of the `to`-th peer, or with None of all."""

    def post_from_eight(
        self, step: Value, lane: Value, place: Shared, words: Sequence[Value]
    ) -> None:
        """`post` to all, for eight threads that have the same words, and may share the work."""
        self.gpu.when(lane == 0, lambda: self.post(step, None, place, words))

    def send(self, step: Value) -> None:  # noqa: B027
        """Sets the words on their way, if posting didn't."""

    def meet(self, step: Value) -> None:  # noqa: B027
        """Has one thread wait until the peers have sent theirs, if the words won't show that."""

    def fetch(self, step: Value) -> None:  # noqa: B027
        """Asks for the peers' words, if that can be done without waiting for them to come."""

    def receive(self, step: Value) -> None:  # noqa: B027
        """Brings the words into the inbox, if they don't come by themselves."""

    def inbox(self, step: Value) -> Shared:
        """The inbox, once it is full. Only the threads that read it need call this."""
        return self._buffer(step)

    def pieces(self, step: Value) -> Iterator[Shared]:
        """The inbox, piece by piece as it fills. A warp gives one up by asking for the next."""
        yield self.inbox(step)

    def drain(self, step: Value) -> None:  # noqa: B027
        """Lets a block exit although words were posted for a `step` that isn't taken."""

    def _buffer(self, step: Value) -> Shared:
        return self.inboxes + (0 if self.buffers == 1 else (step & 1) * self.words)


class LocalExchange(Exchange):
    """A block's words to itself: shared memory and a barrier."""

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        self.gpu.store(self._buffer(step) + place, words)

    def send(self, step: Value) -> None:
        self.gpu.sync_block()


@dataclasses.dataclass(frozen=True)
class InboxBarriers:
    """Two barriers that count the words which reach an inbox.

    They alternate, as one step's words may be on their way before all have waited for the last's.
    """

    gpu: Machine
    start: Shared

    def of(self, step: Value) -> Shared:
        return self.start + (step & 1) * 2

    def wait(self, step: Value) -> None:
        self.gpu.wait(self.of(step), step >> 1)
