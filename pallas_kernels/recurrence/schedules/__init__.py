"""The ways to take a problem through time. Each is one class."""

from pallas_kernels.recurrence.schedules.base import Schedule
from pallas_kernels.recurrence.schedules.block import BlockSchedule
from pallas_kernels.recurrence.schedules.chunk import ChunkSchedule
from pallas_kernels.recurrence.schedules.cluster import ClusterSchedule
from pallas_kernels.recurrence.schedules.counter import CounterSchedule
from pallas_kernels.recurrence.schedules.packet import PacketSchedule
from pallas_kernels.recurrence.schedules.step import StepSchedule
from pallas_kernels.recurrence.schedules.team import TeamSchedule
from pallas_kernels.recurrence.schedules.thread import ThreadSchedule
from pallas_kernels.recurrence.schedules.warpgroup import WarpgroupSchedule

SCHEDULES: tuple[type[Schedule], ...] = (
    ThreadSchedule,
    ChunkSchedule,
    BlockSchedule,
    ClusterSchedule,
    PacketSchedule,
    CounterSchedule,
    TeamSchedule,
    WarpgroupSchedule,
    StepSchedule,
)

__all__ = [
    "SCHEDULES",
    "BlockSchedule",
    "ChunkSchedule",
    "ClusterSchedule",
    "CounterSchedule",
    "PacketSchedule",
    "Schedule",
    "StepSchedule",
    "TeamSchedule",
    "ThreadSchedule",
    "WarpgroupSchedule",
]
