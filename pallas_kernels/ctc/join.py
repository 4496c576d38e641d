"""Joins the two halves of a row at its middle.

All of a row's blocks wait for each other twice: once when both halves have written their states to
global memory, and once when every warp has written its part of the sum over them.
"""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.ctc.chain import Chain, State
from pallas_kernels.lattice import extended_float
from pallas_kernels.lattice.chain import DOWN, UP
from pallas_kernels.lattice.extended_float import ZERO, ExtendedFloat, select
from pallas_kernels.lattice.halo import HaloExchange
from pallas_kernels.lattice.warp import across_warp
from pallas_kernels.simt import WARP, Buffer, Value


def join(
    chain: Chain, halo: HaloExchange, states: list[State], middle: Buffer, sums: Buffer
) -> tuple[list[State], ExtendedFloat]:
    """The probability of all paths through each of this thread's states, and of all paths."""
    machine, labels = chain.machine, chain.row.labels
    for number, state in zip(chain.states, states, strict=True):
        words = machine.pack(jax.tree.leaves(state))
        machine.store(middle.at(chain.half, 4 * number), words, chain.owns(UP))
    halo.sync_row()

    def read(half: Value, number: Value) -> State:
        values = machine.unpack(machine.load(middle.at(half, 4 * jnp.clip(number, 0, labels)), 4))
        return State(ExtendedFloat(*values[:2]), ExtendedFloat(*values[2:]))

    def join_state(item: Any, total: ExtendedFloat) -> tuple[ExtendedFloat, State]:
        number, repeats = item
        # Seen from the other end, our blank and the next label are one state; our label is above.
        own, facing = read(chain.half, number), read(chain.half ^ 1, labels - number)
        same_label = read(chain.half ^ 1, labels - number + 1).label
        after_blank = extended_float.add(machine, facing.blank, facing.label)
        after_label = extended_float.add(
            machine, select(repeats, facing.blank, after_blank), same_label
        )
        through = State(own.blank.times(after_blank), own.label.times(after_label))
        through = select(number <= labels, through, State(ZERO, ZERO))
        return extended_float.add(machine, total, extended_float.add(machine, *through)), through

    items = list(zip(chain.states, chain.repeats, strict=True))
    total, through = machine.unrolled(items, join_state, ZERO)
    return through, _across_chain(chain, halo, select(chain.owns(DOWN), total, ZERO), sums)


def _across_chain(
    chain: Chain, halo: HaloExchange, term: ExtendedFloat, sums: Buffer
) -> ExtendedFloat:
    machine = chain.machine

    def add(a: ExtendedFloat, b: ExtendedFloat) -> ExtendedFloat:
        return extended_float.add(machine, a, b)

    total = across_warp(machine, add, term)
    if chain.tiling.chain == 1:
        return total
    first_lane = chain.active & (chain.lane == 0)
    machine.store(sums.at(chain.half, 2 * chain.warp), machine.pack(total), first_lane)
    halo.sync_row()

    total = ZERO
    for start in range(0, chain.tiling.chain, WARP):
        warp = chain.lane + start
        words = machine.load(sums.at(chain.half, 2 * warp), 2, warp < chain.warps)
        total = add(total, select(warp < chain.warps, ExtendedFloat(*machine.unpack(words)), ZERO))
    return across_warp(machine, add, total)
