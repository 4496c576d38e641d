"""The packet schedule: blocks write tagged packets to L2, and poll for those that they need.

That takes no barrier between blocks, so small messages come in half the counter schedule's time.
A packet holds one word, so messages grow to twice their size; or a pair of float32 that are rounded
anyway, and give their last bit to the tag.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.exchange import Exchange, Inbox
from pallas_kernels.recurrence.planning.config import Channel
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.recurrence.schedules.through_l2 import L2Exchange, L2Schedule, earlier
from pallas_kernels.simt import WARP, Shared, Value
from pallas_kernels.simt.across_blocks import from_packets, to_packets, turn_tag

_LOADS_IN_FLIGHT = 4  # of one thread, each of two packets


class PacketSchedule(L2Schedule):
    name = "packet"

    @classmethod
    def _least_latency(cls) -> float:
        return min(costs.price(f"packet {way}", {"latency": 1}) for way in ("gather", "scatter"))

    def _exchange_nanoseconds(self, channel: Channel) -> float:
        return self._price("packet", channel, packet_words(channel))

    def _channel_workspace(self) -> Workspace:
        channels = self.config.channels
        shape = 1 + self._messages(channels), max(map(packet_words, channels))
        return Workspace(zeroed=jax.ShapeDtypeStruct(shape, jnp.int32))

    def _open_channel(self, inbox: Inbox, workspace: Workspace) -> Exchange:
        before = earlier(inbox.channel, self.config.channels)
        return PacketExchange(inbox, workspace.zeroed, 1 + self._messages(before))


class PacketExchange(L2Exchange):
    """All threads poll, each for its own part of the inbox."""

    def post(self, step: Value, to: Value | None, place: Shared, words: Sequence[Value]) -> None:
        packets = to_packets(words, self._tag(step), dense=self.channel.spare_bit)
        target = self._outgoing(step, to, place, spread=len(packets) // len(words))
        for first in range(0, len(packets), 4):
            self.gpu.store_packets(target + first, packets[first : first + 4])

    def receive(self, step: Value) -> None:
        gpu, threads, loads = self.gpu, self.config.threads, packet_words(self.channel) // 4
        starts = range(0, loads, threads)
        for first in range(0, len(starts), _LOADS_IN_FLIGHT):
            some = starts[first : first + _LOADS_IN_FLIGHT]
            needed = some[0] + threads <= loads or (gpu.thread & -WARP) < loads - some[0]
            gpu.when(needed, functools.partial(self._receive_loads, step, some))
        gpu.sync_block()

    def _receive_loads(self, step: Value, starts: range) -> None:
        """Polls for each thread's load at each start. Threads past the end repeat the last load."""
        gpu, threads, loads = self.gpu, self.config.threads, packet_words(self.channel) // 4
        inside = [start + threads <= loads or gpu.thread < loads - start for start in starts]
        sources = []
        for start, whole in zip(starts, inside, strict=True):
            index = gpu.thread if whole is True else simt.minimum(gpu.thread, loads - start - 1)
            sources.append(self._incoming(step, 4 * index) + 4 * start)
        packets = gpu.poll_packets(sources, self._tag(step))
        for number, start in enumerate(starts):
            words = from_packets(packets[4 * number : 4 * number + 4], dense=self.channel.spare_bit)
            target = self._buffer(step) + len(words) * gpu.thread + len(words) * start
            gpu.store(target, words, inside[number])

    def _tag(self, step: Value) -> Value:
        """Each set of rows has two buffers of its own."""
        return turn_tag(step >> self.config.row_sets - 1)


def packet_words(channel: Channel) -> int:
    """The size of one inbox as packets."""
    return channel.words if channel.spare_bit else 2 * channel.words
