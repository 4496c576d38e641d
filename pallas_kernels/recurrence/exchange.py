"""How a step's data get from the threads that make them to the warps that need them.

Each block of a group sends every block one *message* a step, and a block's *inbox* in shared memory
holds the messages in their senders' order. No block can be more than one step ahead of another, as
each waits for all the others' messages, so two buffers are enough.
"""

import abc
from collections.abc import Sequence

from pallas_kernels.simt import Machine, Shared, Value


class Exchange(abc.ABC):
    """At each step its methods are called in this order: `post`, `send`, `receive`, `inbox`.

    Every thread of the block calls `send` and `receive`, and does other work between them.
    """

    @abc.abstractmethod
    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        """Writes `words` at `place` in the message for rank `to`, or with None for all."""

    def send(self, step: Value) -> None:  # noqa: B027
        """Sets the messages on their way, if posting didn't."""

    def receive(self, step: Value) -> None:  # noqa: B027
        """Brings the messages into the inbox, if they don't come by themselves."""

    @abc.abstractmethod
    def inbox(self, step: Value) -> Shared:
        """The inbox, once it is full. Only the threads that read it need call this."""

    def close(self, step: Value) -> None:  # noqa: B027
        """Waits until the block is free to exit, if `step`'s messages may have been posted."""


class LocalExchange(Exchange):
    """A block's message to itself: shared memory and a barrier."""

    def __init__(self, gpu: Machine, inboxes: Shared, words: int, buffers: int = 1) -> None:
        self.gpu, self.inboxes, self.words, self.buffers = gpu, inboxes, words, buffers

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        self.gpu.store(self.inbox(step) + place, words)

    def send(self, step: Value) -> None:
        self.gpu.sync_block()

    def inbox(self, step: Value) -> Shared:
        return self.inboxes + (0 if self.buffers == 1 else (step & 1) * self.words)
