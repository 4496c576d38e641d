"""Where neighbouring warps of a chain meet, whether they are in one block or in two.

At each meeting a warp sends its edge downstream, into the shared memory of the warp whose halo it
is, and a receipt upstream. It then waits for one of each. So no warp gets two meetings ahead of a
neighbour, and two inboxes in turn are enough. The chain is closed into a ring, to spare its ends
any special case but ignoring what they get.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from pallas_kernels.ctc.chain import UP, Chain
from pallas_kernels.ctc.scaled import select
from pallas_kernels.ctc.tiling import Tiling
from pallas_kernels.simt import WARP, Shared, SharedMemory, Value, split_index

Tree = TypeVar("Tree")

_RECEIPT, _EDGE = 2, 4  # an inbox holds a barrier, the receipt, then each halo lane's words


def reserve_inboxes(memory: SharedMemory, tiling: Tiling) -> Shared:
    return memory.reserve(2 * tiling.warps * _inbox_words(tiling))


class Relay:
    """Passes pytrees of up to four floats a state along a chain. Meetings count up from zero."""

    def __init__(self, chain: Chain, inboxes: Shared) -> None:
        """Readies this warp's inboxes, and waits until the whole cluster has."""
        self._chain, self._inboxes, self._needed = chain, inboxes, chain.tiling.chain > 1
        if self._needed:
            barrier = self._inbox(chain.warp_in_block, chain.lane)
            chain.machine.init_barrier(barrier, chain.active & (chain.lane < 2))
            chain.machine.sync_cluster()

    def send(self, meeting: Value, flow: int, values: Any) -> None:
        if not self._needed:
            return
        chain, machine = self._chain, self._chain.machine
        words = machine.pack(jax.tree.leaves(values))
        place, on_edge = self._end_of_warp(top=flow == UP)

        def post(side: int, offset: Value | int, words: list[Value]) -> None:
            block, inbox = self._neighbour(side, meeting)
            for i in range(0, len(words), 4):
                machine.send(block, inbox + offset + i, words[i : i + 4], inbox)

        machine.when(on_edge, lambda: post(flow, _EDGE + place * len(words), words))
        machine.sync_warp()  # the receipt speaks for every lane's reading of the last inbox
        machine.when(chain.lane == 0, lambda: post(-flow, _RECEIPT, [meeting]))
        own = self._inbox(chain.warp_in_block, meeting)
        machine.expect(own, chain.tiling.halo * len(words) + 1, chain.lane == 0)

    def receive(self, meeting: Value, flow: int, values: Tree) -> Tree:
        """`values`, with those of the halo mended."""
        if not self._needed:
            return values
        chain, machine = self._chain, self._chain.machine
        leaves, tree = jax.tree.flatten(values)
        inbox = self._inbox(chain.warp_in_block, meeting)
        machine.wait(inbox, meeting >> 1)
        place, in_halo = self._end_of_warp(top=flow != UP)
        source = inbox + jnp.where(in_halo, place, 0) * len(leaves) + _EDGE
        words = []
        for i in range(0, len(leaves), 4):
            words += machine.load(source + i, min(4, len(leaves)))
        return select(chain.owns(flow), values, jax.tree.unflatten(tree, machine.unpack(words)))

    def _inbox(self, warp_in_block: Value, meeting: Value) -> Shared:
        index = 2 * warp_in_block + (meeting & 1)
        return self._inboxes + index * _inbox_words(self._chain.tiling)

    def _neighbour(self, side: int, meeting: Value) -> tuple[Value, Shared]:
        """A neighbouring warp's block in the cluster, and its inbox there."""
        chain = self._chain
        warp = chain.warp + side
        warp = jnp.where(warp < 0, chain.warps - 1, jnp.where(warp == chain.warps, 0, warp))
        block, warp_in_block = split_index(warp, chain.tiling.warps)
        return (chain.half & 1) * chain.tiling.blocks + block, self._inbox(warp_in_block, meeting)

    def _end_of_warp(self, *, top: bool) -> tuple[Value, Value]:
        """This lane's place among a halo's worth of lanes at one end, and whether it has one."""
        halo = self._chain.tiling.halo
        place = self._chain.lane - (WARP - halo if top else 0)
        return place, (place >= 0) & (place < halo)


def _inbox_words(tiling: Tiling) -> int:
    return _EDGE + tiling.halo * 4 * tiling.states
