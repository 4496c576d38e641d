"""Launches a kernel on the GPU or, when simulating, on the simulator."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.simt.machine import SHARED_WORDS, WARPGROUP, Buffer, Machine
from pallas_kernels.simulation import simulating


@dataclasses.dataclass(frozen=True)
class Grid:
    """The shape of a launch, and the name that profilers show for it."""

    name: str
    blocks: int
    threads: int
    shared_words: int
    cluster: int = 1

    def __post_init__(self) -> None:
        if (
            not 0 < self.blocks < 2**31
            or self.blocks % self.cluster
            or self.threads not in range(WARPGROUP, 1025, WARPGROUP)
            or self.shared_words > SHARED_WORDS
        ):
            raise ValueError(f"A Hopper GPU can't launch {self}.")


def launch(
    body: Callable[..., None], grid: Grid, *, inputs: Any, outputs: Any, updated: Any = None
) -> tuple[Any, Any]:
    """Runs `body(machine, inputs, outputs, updated)` on every thread, with `Buffer`s for arrays.

    Args:
        body: One thread's program.
        grid: How many threads run it.
        inputs: A pytree of arrays that are only read.
        outputs: A pytree of `jax.ShapeDtypeStruct`s, for arrays that start undefined.
        updated: A pytree of arrays that are read and written in place.

    Returns:
        The `outputs` and the `updated` arrays.
    """
    if simulating():
        from pallas_kernels.simt.simulator import run
    else:
        from pallas_kernels.simt.hardware import run

    groups, trees = zip(*map(jax.tree.flatten, (inputs, updated, outputs)), strict=True)

    def unflatten(leaves: list[Any], trees: tuple[Any, ...]) -> list[Any]:
        remaining = iter(leaves)
        return [tree.unflatten([next(remaining) for _ in range(tree.num_leaves)]) for tree in trees]

    def flat_body(machine: Machine, buffers: list[Buffer]) -> None:
        inputs, updated, outputs = unflatten(buffers, trees)
        body(machine, inputs, outputs, updated)

    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        updated, outputs = unflatten(run(flat_body, grid, *groups), trees[1:])
    return outputs, updated
