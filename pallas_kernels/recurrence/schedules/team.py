"""The team schedule: the counter schedule, with remedies for a large cell or batch.

- Its blocks form teams (see `MatmulTiling`), so that each gathers only a part of the operands. The
  partial sums go round a team as packets, or through its shared memory if it is a cluster.
- Two sets of rows may take turns (see `ping_pong.py`).
- Weights that find no room on chip are read from L2 for each product.
- Where the GPU can, warpgroups multiply together, and take their operands in `Pieces`.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.codegen.exchange import Exchange, Inbox
from pallas_kernels.recurrence.codegen.stage import Exchanges
from pallas_kernels.recurrence.planning.config import Channel, Config, StageTiling
from pallas_kernels.recurrence.planning.matmul_tiling import TILE, best_split
from pallas_kernels.recurrence.planning.problem import Problem, ceil_div, round_up
from pallas_kernels.recurrence.schedules import costs
from pallas_kernels.recurrence.schedules.block_group import (
    row_counts,
    working_registers,
)
from pallas_kernels.recurrence.schedules.cluster import (
    ClusterExchange,
    clusters_at_once,
    init_cluster_barriers,
)
from pallas_kernels.recurrence.schedules.counter import CounterSchedule
from pallas_kernels.recurrence.schedules.packet import PacketExchange, packet_words
from pallas_kernels.recurrence.schedules.persistent import Workspace
from pallas_kernels.recurrence.schedules.through_l2 import earlier
from pallas_kernels.simt import WARP, Grid, Machine, Value
from pallas_kernels.simt.across_blocks import cluster_start_order
from pallas_kernels.target import THREAD_REGISTERS, Feature

_WARPS = 8
_ROWS = (4, 8, 16, 24, 32, 40, 48, 64, 80, 96, 128)
_TEAMS = (1, 2, 3, 4, 6, 8, 12, 16)
_CLUSTERS = (2, 4, 8)
_PIECES_HELD = (4, 3)  # more would crowd out weights, and hide no more of the copying
_MOST_UNIT_TILES = 4
_MOST_THREAD_TILES = 5
_FEWEST_BLOCKS = 8
_MOST_MMAS = 768  # of a warp in a step. All are unrolled, and more would take long to compile.


class TeamSchedule(CounterSchedule):
    name = "team"
    has_teams = True
    unhidden_share = 1.0

    @classmethod
    def _outlines(cls, problem: Problem) -> Iterator[Config]:
        return _tilings(problem)

    @classmethod
    def _variants(cls, outline: Config) -> Iterator[Self]:
        most = max((stage.pieces.held for stage in outline.stages if stage.pieces), default=0)
        for held in dict.fromkeys(min(most, each) for each in _PIECES_HELD):
            config = dataclasses.replace(outline, pieces_held=held)
            ways = cls._placements(config, (4, 2, 1), may_stream=True)
            yield from itertools.islice(filter(cls.fits, ways), 1)

    def fits(self) -> bool:
        config = self.config
        if config.by_warpgroups and (config.rows % 8 or not _warpgroups_serve(config.problem)):
            return False
        if config.pieces_held and not (config.by_warpgroups and config.row_sets == 1):
            return False
        if config.teams_are_clusters and not _fits_in_clusters(
            config.problem, config.team, config.blocks
        ):
            return False
        return 0 < config.team < config.blocks and config.row_sets <= 2 and super().fits()

    @property
    def grid(self) -> Grid:
        cluster = self.config.team if self.config.teams_are_clusters else 1
        return self._grid(self.memory.words, cluster)

    @property
    def _clustered(self) -> Sequence[Channel]:
        config = self.config
        return [each for each in config.channels if each.scatters and config.teams_are_clusters]

    @property
    def _counted(self) -> Sequence[Channel]:
        return [channel for channel in self.config.channels if self._takes_a_counter(channel)]

    def _takes_a_counter(self, channel: Channel) -> bool:
        """Small messages come faster as packets, but those can't be copied in the background."""
        config = self.config
        if channel.scatters:
            return False
        if config.row_sets > 1 or (config.by_warpgroups and channel.has_products):
            return True
        as_packets = self._price("packet", channel, packet_words(channel))
        return self._price("counter", channel, channel.words) < as_packets

    @property
    def _packed(self) -> Sequence[Channel]:
        others = [*self._counted, *self._clustered]
        return [channel for channel in self.config.channels if channel not in others]

    def _groups_at_once(self) -> int:
        config = self.config
        if not config.teams_are_clusters:
            return super()._groups_at_once()
        return clusters_at_once(config.problem.target, config.team) * config.team // config.blocks

    def _step_nanoseconds(self) -> float:
        config = self.config
        gathers = sum(map(self._exchange_nanoseconds, self._counted))
        step = super()._step_nanoseconds()
        if config.row_sets == 2:
            words = sum(channel.words for channel in self._counted)
            unhidden = {"stage": len(config.stages), "gathered word": words}
            step = max(step, 2 * (step - gathers)) + costs.price(self.name, unhidden)
        return step

    def _exchange_nanoseconds(self, channel: Channel) -> float:
        if channel in self._clustered:
            return costs.price("team of a cluster", {"latency": 1, "word": channel.words})
        if channel in self._packed:
            return self._price("packet", channel, packet_words(channel))
        whole = super()._exchange_nanoseconds(channel)
        if pieces := self.config.stage_of(channel).pieces:
            latency = self._price("counter", channel, 0)
            return latency + costs.unhidden_nanoseconds(self.config, pieces, whole - latency)
        return whole

    def _buffers(self, stage: StageTiling) -> Exchanges:
        buffers = super()._buffers(stage)
        if stage.scattered not in self._clustered:
            return buffers
        # No barrier follows a product whose sums go round a cluster.
        return buffers._replace(scattered=2, gathered=1 if stage.gathered in self._counted else 2)

    def _regions(self) -> dict[str, int]:
        return super()._regions() | {"cluster's barriers": 4 * len(self._clustered)}

    def _channel_workspace(self) -> Workspace:
        """The packets follow the counters, in rows as long as the longest of either."""
        counted, grid = super()._channel_workspace(), self.grid
        rows = counted.zeroed.shape[0] + self._messages(self._packed)
        words = max([WARP, *map(packet_words, self._packed)])
        tickets = jax.ShapeDtypeStruct((grid.blocks // grid.cluster, 1), jnp.int32)
        return counted._replace(
            zeroed=jax.ShapeDtypeStruct((rows, words), jnp.int32),
            tickets=tickets if grid.cluster > 1 else None,
        )

    def _block_index(self, gpu: Machine, workspace: Workspace) -> Value:
        if not self.config.teams_are_clusters:
            return super()._block_index(gpu, workspace)
        return cluster_start_order(gpu, workspace.zeroed.at(0), workspace.tickets, self.config.team)

    def _prepare_channels(self, gpu: Machine) -> None:
        if self._clustered:
            init_cluster_barriers(gpu, self.memory["cluster's barriers"], len(self._clustered))

    def _open_channel(self, inbox: Inbox, workspace: Workspace) -> Exchange:
        if (channel := inbox.channel) in self._counted:
            return super()._open_channel(inbox, workspace)
        if channel in self._clustered:
            barriers = self.memory["cluster's barriers"] + 4 * self._clustered.index(channel)
            return ClusterExchange(inbox, barriers)
        first = 1 + self._counters(self._counted) + self._messages(earlier(channel, self._packed))
        return PacketExchange(inbox, workspace.zeroed, first)

    def _close(self, gpu: Machine) -> None:
        if self._clustered:
            gpu.sync_cluster()


def _fits_in_clusters(problem: Problem, team: int, blocks: int) -> bool:
    """Only Hopper's groups of SMs are known well enough for that."""
    target = problem.target
    is_known = target.has(Feature.WARPGROUP_MMA) and team in _CLUSTERS
    return is_known and blocks <= target.free_sms_for_clusters(team)


def _warpgroups_serve(problem: Problem) -> bool:
    has_them = problem.target.has(Feature.WARPGROUP_MMA)
    return has_them and all(map(problem.uses_tensor_cores, problem.products))


def _tilings(problem: Problem) -> Iterator[Config]:
    """Those in which each block has a few unit tiles, before its memory is shared out."""
    if not (largest := problem.largest_product):
        return
    tiles = ceil_div(problem.width, TILE)
    for own, team in itertools.product(range(1, _MOST_UNIT_TILES + 1), _TEAMS):
        blocks = round_up(ceil_div(tiles, own), team)
        if not max(_FEWEST_BLOCKS, 2 * team) <= blocks <= problem.target.free_sms:
            continue
        in_clusters = (False, True) if _fits_in_clusters(problem, team, blocks) else (False,)
        for rows, clustered in itertools.product(row_counts(problem, _ROWS), in_clusters):
            for fields in _ways_to_multiply(problem, rows):
                split_k = best_split(largest, blocks, team, _WARPS, "by_warpgroups" in fields)
                fields |= {"team": team, "teams_are_clusters": clustered}
                with contextlib.suppress(ValueError):
                    config = Config(problem, blocks, rows, _WARPS, 0, split_k, **fields)
                    if _is_small_enough(config):
                        yield config


def _ways_to_multiply(problem: Problem, rows: int) -> Iterator[dict[str, Any]]:
    row_sets = (1, 2) if rows < problem.batch else (1,)
    yield from ({"row_sets": each} for each in row_sets)
    if _warpgroups_serve(problem) and rows % 8 == 0:
        yield from ({"row_sets": each, "by_warpgroups": True} for each in row_sets)
        yield {"by_warpgroups": True, "pieces_held": _PIECES_HELD[0]}


def _is_small_enough(config: Config) -> bool:
    mmas = config.fragments * config.row_sets * (1 if config.by_warpgroups else config.rows // 8)
    return (
        config.rows_per_thread * config.row_sets <= _MOST_THREAD_TILES
        and working_registers(config) <= THREAD_REGISTERS
        and mmas <= _MOST_MMAS
    )
