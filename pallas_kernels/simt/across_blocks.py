"""How blocks that share no cluster work together, through global memory and so through L2.

A *packet* is eight bytes that are written and read as one, with a tag in the low bit of the second
word. A reader polls until the tag is the one it expects, so data and signal come in a single trip,
with no fence. Buffers start as zeros and two are used in turn, which `turn_tag` relies on.
"""

from collections.abc import Sequence

from pallas_kernels.simt.machine import Buffer, Global, Index, Machine, Shared
from pallas_kernels.simt.program import Value, int32, split_index


def start_order(gpu: Machine, counter: Global, slot: Shared) -> Value:
    """This block's index in the order that blocks started, from a `counter` that was zero.

    Groups filled in that order hold only running blocks. So at most one group waits for a block,
    and the others finish and make room for it. A grid of any size then finishes, if one whole group
    fits on the GPU.
    """
    first = gpu.thread == 0
    gpu.store(slot, [gpu.atomic_add(counter, 1, first)], first)
    gpu.sync_block()
    return gpu.load(slot)[0]


def cluster_start_order(gpu: Machine, counter: Global, tickets: Buffer, size: int) -> Value:
    """The same for clusters of `size` blocks, which stay together. `tickets` has a row for each."""
    cluster, rank = split_index(gpu.block, size)
    first = (rank == 0) & (gpu.thread == 0)
    gpu.store(tickets.at(cluster), [gpu.atomic_add(counter, 1, first)], first)
    gpu.sync_cluster()
    return gpu.load(tickets.at(cluster))[0] * size + rank


def grid_barrier(gpu: Machine, counter: Global, total: Index) -> None:
    """Adds one for this block to `counter`, and waits for `total`. It makes all writes visible."""
    gpu.sync_block()
    gpu.arrive(counter, gpu.thread == 0)
    gpu.wait_for_count(counter, total, gpu.thread == 0)
    gpu.sync_block()


def turn_tag(turn: Value) -> Value:
    """The tag of what buffer `turn & 1` gets at this turn. What it held before has the other."""
    return ~(turn >> 1) & 1


def to_packets(words: Sequence[Value], tag: Value, *, dense: bool = False) -> list[Value]:
    """A packet for each word; or if `dense` for every two, of which the second loses a bit."""
    if not dense:
        return [each for word in words for each in (word, tag)]
    return [word & ~1 | tag if i % 2 else word for i, word in enumerate(words)]


def from_packets(packets: Sequence[Value], *, dense: bool = False) -> list[Value]:
    return to_packets(packets, int32(0), dense=True) if dense else list(packets[::2])
