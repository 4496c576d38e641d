"""The warpgroup schedule, for a batch in the hundreds: each warpgroup has 64 rows to itself.

The warpgroups of a block share its weights, which fill its shared memory, and nothing else. So one
multiplies while another waits for L2, and a third does its elementwise work.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp

from pallas_kernels import simt
from pallas_kernels.recurrence.codegen.step_range import SPANS, StepRange
from pallas_kernels.recurrence.codegen.thread_tile import Buffers, Position, find_position
from pallas_kernels.recurrence.codegen.values import Memory
from pallas_kernels.recurrence.codegen.warpgroup.loop import WarpgroupLoop
from pallas_kernels.recurrence.codegen.warpgroup.product import LaneProduct, Mail, Turns
from pallas_kernels.recurrence.codegen.warpgroup.quads import find_quads
from pallas_kernels.recurrence.codegen.warpgroup.weights import load_weights
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.matmul_tiling import TILE
from pallas_kernels.recurrence.planning.problem import Problem, ceil_div, round_up
from pallas_kernels.recurrence.planning.warpgroup_tiling import (
    ROWS,
    WARPS,
    WarpgroupTiling,
    suits_warpgroups,
)
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.base import Call
from pallas_kernels.recurrence.schedules.persistent import PersistentSchedule, Workspace
from pallas_kernels.simt import WARP, WARPGROUP, Grid, Machine, split_index
from pallas_kernels.simt.across_blocks import start_order

_UNIT_TILES, _TEAMS, _ROW_SETS = (1, 2), (1, 2, 4), (2, 3, 4)
_MOST_OUTER_TILES = 8
_MOST_MISSING_REGISTERS = 20


class WarpgroupSchedule(PersistentSchedule):
    name = "warpgroup"
    has_teams = True

    @classmethod
    def candidates(cls, problem: Problem) -> Iterator[Self]:
        if not suits_warpgroups(problem):
            return
        outlines = [_least_traffic(problem, own) for own in _UNIT_TILES]
        for outline, sets in itertools.product(outlines, _ROW_SETS):
            schedule = cls(dataclasses.replace(outline, row_sets=sets))
            if schedule.fits() and schedule.tiling.missing_registers <= _MOST_MISSING_REGISTERS:
                yield schedule

    @cached_property
    def tiling(self) -> WarpgroupTiling:
        return WarpgroupTiling(self.config)

    @property
    def grid(self) -> Grid:
        return dataclasses.replace(super().grid, threads=self.tiling.threads)

    def fits(self) -> bool:
        config = self.config
        return (
            suits_warpgroups(config.problem)
            and (config.rows, config.warps) == (ROWS, WARPS)
            and config.blocks <= config.problem.target.free_sms
            and self.tiling.matmul.outer_tiles <= _MOST_OUTER_TILES
            and super().fits()
        )

    def nanoseconds(self) -> float:
        """One warpgroup's way through a step, and what the block's others hold it up by."""
        config, tiling = self.config, self.tiling
        fragments = tiling.matmul.warp_inner_steps
        work = {
            "mma of a tile": fragments * tiling.matmul.outer_tiles,
            "input word": config.unit_tiles * config.problem.input_words,
            "partial sum": tiling.partial_words / WARP,
        }
        own = {
            "latency": 1,
            "operation": config.unit_tiles * config.problem.operations,
            "missing register": tiling.missing_registers,
        }
        other = costs.price("other warpgroup", work | {"fragment": fragments})
        return tiling.waves * (costs.price(self.name, work | own) + (config.row_sets - 1) * other)

    @property
    def _summed_rows(self) -> int:
        return self.tiling.summed_rows

    def _regions(self) -> dict[str, int]:
        return {"weights": self.tiling.weight_words, "start_order": 1}

    def _workspace(self) -> Workspace:
        """A *circle* is the warps that share their operands: one in a member of every team.

        The zeroed rows count the blocks, then count each circle's messages, and then take packets.
        """
        config, tiling = self.config, self.tiling
        circles = tiling.row_warps * config.team
        inboxes = tiling.row_warps * config.blocks * tiling.matmul.scatters
        zeroed = 1 + circles + 2 * inboxes, max(WARP, tiling.partial_words)
        return Workspace(
            undefined=jax.ShapeDtypeStruct((2 * circles, tiling.operand_words), jnp.int32),
            zeroed=jax.ShapeDtypeStruct(zeroed, jnp.int32),
        )

    # In the kernel

    def _run(
        self, gpu: Machine, call: Call, memory: Memory, weights: Buffers, workspace: Workspace
    ) -> None:
        config, tiling, shared = self.config, self.tiling, self.memory["weights"]
        block = start_order(gpu, workspace.zeroed.at(0), self.memory["start_order"])
        position = find_position(config, block)
        load_weights(gpu, config, position, weights[tiling.matmul.product.weights], shared)
        # Coming from a shuffle, it is known to the compiler to be the same in a whole warp.
        row_set = gpu.shuffle(split_index(gpu.thread, WARPGROUP)[0], 0)
        sets_left = ceil_div(config.problem.batch, ROWS) - position.row_group * config.row_sets
        turns = Turns(gpu, row_set, simt.minimum(sets_left, config.row_sets))

        def take_steps() -> None:
            quads, spans = find_quads(gpu, tiling, position, row_set), memory.read.get(SPANS)
            step_range = StepRange(quads[0].upper.origin, call.descending, call.steps, spans)
            mail = self._mail(gpu, position, workspace)
            product = LaneProduct(gpu, tiling, position, shared, mail, turns)
            WarpgroupLoop(gpu, call.kernel, quads, step_range, memory, product).take_steps()

        gpu.when(row_set < sets_left, take_steps)

    def _mail(self, gpu: Machine, position: Position, workspace: Workspace) -> Mail:
        config, zeroed = self.config, workspace.zeroed
        warp = position.group * (config.row_sets * WARPS) + split_index(gpu.thread, WARP)[0]
        _, member = split_index(position.rank, config.team)
        circle = warp * config.team + member
        first_inbox = warp * config.blocks + position.rank - member
        partial_row = 1 + self.tiling.row_warps * config.team + 2 * first_inbox
        return Mail(zeroed.at(1 + circle), workspace.undefined, 2 * circle, zeroed, partial_row)


def _least_traffic(problem: Problem, unit_tiles: int) -> Config:
    """The config with the best teams. A partial sum is written, polled for, and kept meanwhile."""

    def in_teams(team: int) -> WarpgroupTiling:
        blocks = round_up(ceil_div(problem.width, TILE * unit_tiles), team)
        return WarpgroupTiling(Config(problem, blocks, ROWS, WARPS, team=team))

    ways = (x for x in map(in_teams, _TEAMS) if x.config.team == 1 or x.matmul.outer_tiles <= 4)
    return min(ways, key=lambda each: each.operand_words + 4 * each.partial_words).config
