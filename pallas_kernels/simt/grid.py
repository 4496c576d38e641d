"""The shape of a launch, and the layout of a block's shared memory."""

import dataclasses

from pallas_kernels.simt.machine import WARP, WARPGROUP, Shared
from pallas_kernels.target import Target

_POLLS = 2**25  # each is a round trip to L2, so these take about ten seconds
_POLLS_A_STEP = 256


@dataclasses.dataclass(frozen=True)
class Grid:
    """How many threads run a kernel.

    Attributes:
        name: What profilers show.
        blocks, threads: Blocks in the grid, and threads in each.
        shared_words: Each block's shared memory.
        cluster: Blocks in a cluster.
        max_polls: How often a thread that waits for another block looks before it gives up, which
            fails the launch. Polls are counted, not seconds, so that a paused GPU doesn't time out.
    """

    name: str
    blocks: int
    threads: int
    shared_words: int
    cluster: int = 1
    max_polls: int = _POLLS

    def fits(self, target: Target) -> bool:
        return (
            0 < self.blocks < 2**31
            and self.blocks % self.cluster == 0
            and self.cluster <= target.max_cluster
            and self.threads in range(WARPGROUP, 1025, WARPGROUP)
            and self.shared_words <= target.shared_words
        )


def max_polls(steps: int) -> int:
    """`Grid.max_polls` for a kernel in which a block may wait while others take `steps` steps."""
    return min(_POLLS + _POLLS_A_STEP * steps, 2**31 - 1)


class SharedMemory:
    """A block's shared memory as named regions, given in words. Each starts a 128-byte line."""

    def __init__(self, **regions: int) -> None:
        self._starts, self.words = {}, 0
        for name, words in regions.items():
            self._starts[name] = self.words
            self.words += -(-words // WARP) * WARP

    def __getitem__(self, name: str) -> Shared:
        return Shared(offset=self._starts[name])
