"""The whole loop over time in one launch, with the weights on chip."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.pairs import Pair
from pallas_kernels.recurrence.prefetch import Prefetcher, ring_words
from pallas_kernels.recurrence.problem import ceil_div
from pallas_kernels.recurrence.schedules.base import Schedule
from pallas_kernels.recurrence.thread_tile import (
    Position,
    ThreadTile,
    count_slices,
    find_position,
    find_thread_tiles,
)
from pallas_kernels.recurrence.time_loop import Advance, Arrays, Kernel, Prepare
from pallas_kernels.simt import WARP, Buffer, Grid, Machine, SharedMemory, Value, launch, max_polls

Result = TypeVar("Result")


class Matmul(Protocol):
    """One thread's part in the recurrent matmul: `h · R` forward, and `d_gates · Rᵀ` backward."""

    def send(self, step: Value, tile: ThreadTile, slices: Sequence[Pair]) -> Any:
        """Gives the matmul of `step` a tile's operands. The result is for `receive`."""

    def multiply(self, step: Value, meanwhile: Callable[[], Result]) -> Result:
        """Multiplies what was sent, and calls `meanwhile` where threads would wait the longest."""

    def receive(self, step: Value, tile: ThreadTile, sent: Any) -> list[Pair]:
        """A tile's results of the matmul of `step`: each gate's, or h's cotangent."""

    def close(self, step: Value) -> None:
        """Waits until the block is free to exit."""


class PersistentSchedule(Schedule):
    """The schedules that launch once. They differ in their `Matmul`."""

    # Whether a thread multiplies by itself, and so never waits for another.
    threads_work_alone = False

    @cached_property
    def memory(self) -> SharedMemory:
        return SharedMemory(**self._regions())

    @property
    def grid(self) -> Grid:
        return self._grid(self.memory.words)

    def launch(
        self, kernel: Kernel, recurrent_kernel: jax.Array, steps: int, arrays: Arrays
    ) -> Arrays:
        def body(gpu: Machine, inputs: Any, outputs: Any, updated: Any) -> None:
            (read, initial, weights), (written, final, undefined) = inputs, outputs
            rewritten, zeroed = updated
            workspace = Workspace(undefined, zeroed)

            def begin(*inputs: Any) -> PersistentLoop:
                return PersistentLoop(self, gpu, steps, weights, workspace, *inputs)

            kernel(gpu, begin, Arrays(read, rewritten, written, initial, final))

        workspace = self._workspace()
        (written, final, _), (rewritten, _) = launch(
            body,
            dataclasses.replace(self.grid, max_polls=max_polls(steps)),
            inputs=(arrays.read, arrays.initial, self._arrange_weights(recurrent_kernel)),
            outputs=(arrays.written, arrays.final, workspace.undefined),
            updated=(arrays.rewritten, jax.tree.map(jnp.zeros_like, workspace.zeroed)),
        )
        return arrays._replace(rewritten=rewritten, written=written, final=final)

    def _regions(self) -> dict[str, int]:
        """The words of each region of shared memory."""
        return {"ring": ring_words(self.config)}

    def _workspace(self) -> "Workspace":
        return Workspace()

    @abc.abstractmethod
    def _arrange_weights(self, recurrent_kernel: jax.Array) -> jax.Array:
        """The weights in the order that the kernel loads them."""

    def block_index(self, gpu: Machine, workspace: "Workspace") -> Value:
        """In the kernel: which block of the grid this one is to be."""
        return gpu.block

    @abc.abstractmethod
    def open_matmul(
        self, gpu: Machine, position: Position, weights: Buffer, workspace: "Workspace"
    ) -> Matmul:
        """In the kernel: loads this thread's weights."""


@dataclasses.dataclass(frozen=True)
class Workspace:
    """A schedule's own global memory: the arrays' types, and in the kernel their buffers."""

    undefined: Any = None
    zeroed: Any = None


class PersistentLoop:
    """A `TimeLoop` over every step, with prefetched inputs and a part in the matmul."""

    def __init__(
        self,
        schedule: PersistentSchedule,
        gpu: Machine,
        steps: int,
        weights: Buffer,
        workspace: Workspace,
        sources: Sequence[Buffer],
        flags: Buffer | None,
        descending: Sequence[bool],
    ) -> None:
        config, alone = schedule.config, schedule.threads_work_alone
        self.gpu, self.config, self.steps, self.alone = gpu, config, steps, alone
        # Warps with no tile skip the gate function, so the tiles of whole warps need no guard.
        gate_warps = ceil_div(config.gate_threads, WARP)
        self.runs_gates = alone or gate_warps == config.warps or gpu.thread < gate_warps * WARP
        whole_warps = config.gate_threads % WARP == 0 == config.rows % config.rows_per_thread

        position = find_position(config, schedule.block_index(gpu, workspace))
        self.tiles = find_thread_tiles(gpu, config, position, all_present=whole_warps and not alone)
        ring = schedule.memory["ring"]
        self.prefetcher = Prefetcher(gpu, config, ring, self.tiles, sources, flags, descending)
        self.matmul = schedule.open_matmul(gpu, position, weights, workspace)

    def run(
        self,
        carries: list[Any],
        first_operands: Sequence[Sequence[Pair]],
        prepare: Prepare,
        advance: Advance,
        targets: Sequence[Buffer],
    ) -> list[Any]:
        """Only `advance` is on the path from one matmul to the next.

        A step's results are stored, and the next step's inputs prepared, while the matmul between
        them is under way.
        """
        gpu, tiles, matmul, prefetcher = self.gpu, self.tiles, self.matmul, self.prefetcher
        steps, runs_gates = self.steps, self.runs_gates

        def send(step: Value, operands: Sequence[Sequence[Pair]]) -> list[Any]:
            return [matmul.send(step, *each) for each in zip(tiles, operands, strict=True)]

        def store(step: Value, results: Sequence[Any], where: Value | bool) -> None:
            for tile, slices in zip(tiles, results, strict=True):
                for target, pairs in zip(targets, slices, strict=True):
                    tile.store_slices(target, prefetcher.row(tile, step), pairs, where)

        def prepare_all(step: Value) -> list[Any]:
            return [prepare(step, *inputs) for inputs in prefetcher.read(step)]

        def take_step(step: Value, state: Any) -> Any:
            (carries, sent, results), early = state

            def meanwhile() -> list[Any]:
                prepared = prepare_all(step + 1 if early else step)
                store(step - 1, results, step > 0)
                return prepared

            def advance_all(prepared: list[Any]) -> Any:
                taken = [
                    advance(i, carries[i], prepared[i], matmul.receive(step, tile, sent[i]))
                    for i, tile in enumerate(tiles)
                ]
                new_carries, operands, new_results = map(list, zip(*taken, strict=True))
                return new_carries, send(step + 1, operands), new_results

            prepared = matmul.multiply(step, lambda: gpu.when(runs_gates, meanwhile))
            if early:
                return advance_all(early), prepared
            unchanged = carries, sent, nothing
            return gpu.when(runs_gates, lambda: advance_all(prepared), unchanged), None

        zeros = [jnp.float32(0)] * 2
        nothing = [[[zeros] * count_slices(self.config, target) for target in targets]] * len(tiles)
        sent = gpu.when(runs_gates, lambda: send(jnp.int32(0), first_operands))
        # A thread that never waits for others prepares a step ahead, beside its own arithmetic.
        early = prepare_all(jnp.int32(0)) if self.alone else None
        (carries, _, results), _ = gpu.loop(steps, take_step, ((carries, sent, nothing), early))
        if steps == prefetcher.steps:  # or else the last step was idle
            store(jnp.int32(steps - 1), results, True)
        matmul.close(jnp.int32(steps))
        return carries
