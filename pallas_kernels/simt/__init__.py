"""Kernels written one thread at a time, for Mosaic GPU or for a simulator on the CPU."""

from pallas_kernels.simt.launch import Grid, launch
from pallas_kernels.simt.machine import (
    SHARED_WORDS,
    WARP,
    WARPGROUP,
    Buffer,
    Global,
    Machine,
    Shared,
    SharedMemory,
    Value,
    split_index,
)

__all__ = [
    "SHARED_WORDS",
    "WARP",
    "WARPGROUP",
    "Buffer",
    "Global",
    "Grid",
    "Machine",
    "Shared",
    "SharedMemory",
    "Value",
    "launch",
    "split_index",
]
