"""The whole loop over time in one launch, with the weights on chip."""

import abc
import dataclasses
import functools
from functools import cached_property
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.codegen.layout import Layout
from pallas_kernels.recurrence.codegen.ping_pong import ping_pong
from pallas_kernels.recurrence.codegen.prefetch import ring_words
from pallas_kernels.recurrence.codegen.stage import SharedStage
from pallas_kernels.recurrence.codegen.step_range import SPANS, StepRange
from pallas_kernels.recurrence.codegen.thread_tile import (
    Buffers,
    Position,
    find_position,
    find_thread_tiles,
)
from pallas_kernels.recurrence.codegen.time_loop import StageRunner, TimeLoop, take_steps
from pallas_kernels.recurrence.codegen.values import Memory
from pallas_kernels.recurrence.planning.kernel import Kernel
from pallas_kernels.recurrence.planning.problem import ceil_div, round_up
from pallas_kernels.recurrence.planning.timetable import Timetable
from pallas_kernels.recurrence.schedules.base import Arrays, Call, Schedule
from pallas_kernels.simt import (
    WARP,
    WARPGROUP,
    Grid,
    Machine,
    SharedMemory,
    Value,
    launch,
    max_polls,
)


class Workspace(NamedTuple):
    """A schedule's own global memory: the arrays' types, and in the kernel their buffers."""

    undefined: Any = None
    zeroed: Any = None
    streamed: Any = None
    tickets: Any = None


class PersistentSchedule(Schedule):
    """The schedules that launch once."""

    @cached_property
    def memory(self) -> SharedMemory:
        return SharedMemory(**self._regions())

    @property
    def grid(self) -> Grid:
        return self._grid(self.memory.words)

    def launch(self, call: Call) -> Arrays:
        kernel, config, in_place = call.kernel, self.config, call.kernel.in_place

        def body(gpu: Machine, inputs: Any, outputs: Any, updated: Any) -> None:
            (read, weights), (written, own), (overwritable, zeroed) = inputs, outputs, updated
            written |= {new: overwritable[old] for new, old in in_place.items()}
            memory = Memory(*map(layout.mark, (read | overwritable, written)))
            self._run(gpu, call, memory, weights, own._replace(zeroed=zeroed))

        layout = self._layout(call)
        read = layout.arrange(call.arrays)
        overwritable = {name: read.pop(name) for name in in_place.values()}
        written = jax.eval_shape(layout.arrange, self._new_results(call))
        written |= self._types(kernel, kernel.carries, config.problem.batch)
        written |= self._types(kernel, kernel.totals, self._summed_rows)
        workspace, exchanges = self._workspace(), call.steps * len(kernel.stages) * config.row_sets
        (results, _), (overwritable, _) = launch(
            body,
            dataclasses.replace(self.grid, max_polls=max_polls(exchanges)),
            inputs=(read, dict(call.weights)),
            outputs=(written, workspace._replace(zeroed=None)),
            updated=(overwritable, jax.tree.map(jnp.zeros_like, workspace.zeroed)),
        )
        return layout.restore(results | {new: overwritable[old] for new, old in in_place.items()})

    @property
    def _summed_rows(self) -> int:
        return self.config.summed_rows

    def _layout(self, call: Call) -> Layout:
        return Layout(self.config.problem.batch, {})

    @abc.abstractmethod
    def _regions(self) -> dict[str, int]:
        """The words of each region of shared memory."""

    def _workspace(self) -> Workspace:
        return Workspace()

    @abc.abstractmethod
    def _run(
        self, gpu: Machine, call: Call, memory: Memory, weights: Buffers, workspace: Workspace
    ) -> None:
        """In the kernel: one thread's whole program."""


class StagedSchedule(PersistentSchedule):
    """Those whose threads follow a `TimeLoop`. They differ in how they run a stage."""

    # Whether a thread runs the stages by itself, and so never waits for another.
    threads_work_alone = False

    def _regions(self) -> dict[str, int]:
        return {
            f"ring {row_set}": ring_words(self.config) for row_set in range(self.config.row_sets)
        }

    # In the kernel

    def _run(self, gpu: Machine, *arguments: Any) -> None:
        config, take = self.config, functools.partial(self._take_steps, gpu, *arguments)
        # Where no thread waits for another, a warp without tiles would only take others' turns.
        warps = ceil_div(config.unit_threads, WARP) if self.threads_work_alone else config.warps
        gpu.when(warps == config.warps or gpu.thread < warps * WARP, take)

    def _take_steps(
        self, gpu: Machine, call: Call, memory: Memory, weights: Buffers, workspace: Workspace
    ) -> None:
        config, alone = self.config, self.threads_work_alone
        # Warps with no tile skip the elementwise work, so the tiles of whole warps need no guard.
        together = WARPGROUP if config.by_warpgroups else WARP
        active_threads = round_up(config.unit_threads, together)
        active = alone or active_threads == config.threads or gpu.thread < active_threads
        whole_rows = config.rows % config.rows_per_thread == 0
        whole_warps = whole_rows and config.unit_threads == active_threads

        position = find_position(config, self._block_index(gpu, workspace))
        all_present = whole_warps and not alone
        tiles = [
            find_thread_tiles(gpu, config, position, row_set, all_present=all_present)
            for row_set in range(config.row_sets)
        ]
        step_range = StepRange(tiles[0][0], call.descending, call.steps, memory.read.get(SPANS))
        timetable = Timetable(call.kernel, all_ahead=alone)
        loops = [
            TimeLoop(gpu, timetable, own, step_range, memory, self.memory[f"ring {row_set}"])
            for row_set, own in enumerate(tiles)
        ]
        stages = self._open_stages(
            gpu, call.kernel, position, {**weights, **memory.read}, workspace
        )
        by_row_set = (
            [stages] if config.row_sets == 1 else ping_pong(gpu, cast(list[SharedStage], stages))
        )
        gpu.specialized(active, functools.partial(take_steps, loops, by_row_set))
        self._close(gpu)

    def _block_index(self, gpu: Machine, workspace: Workspace) -> Value:
        """Which block of the grid this one is to be."""
        return gpu.block

    @abc.abstractmethod
    def _open_stages(
        self,
        gpu: Machine,
        kernel: Kernel,
        position: Position,
        weights: Buffers,
        workspace: Workspace,
    ) -> list[StageRunner]:
        """Loads this thread's weights. The tables are among the `weights`."""

    def _close(self, gpu: Machine) -> None:
        """Waits until the block is free to exit."""
