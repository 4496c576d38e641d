"""Chooses a plan: the fastest of those that fit, by a rough model of a step's clock cycles."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from pallas_kernels.recurrence.plan import TILE, Plan, Schedule, Work, ceil_div
from pallas_kernels.simt import SHARED_WORDS

PROCESSORS = 132
_WARPS = ((4, 0), (8, 0), (8, 4), (12, 0), (12, 4), (16, 0), (16, 8))
_ROWS = (1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 64, 128)


def fits(work: Work) -> bool:
    return any(candidates(work))


@functools.cache
def choose_plan(work: Work) -> Plan:
    return min(candidates(work), key=estimate_cycles)


def candidates(work: Work) -> Iterator[Plan]:
    """Every plan whose registers and shared memory fit in a block."""
    tiles = ceil_div(work.hidden, TILE)
    teams: list[tuple[Schedule, int]] = [("thread" if work.hidden <= 2 else "block", 1)]
    for blocks in sorted({ceil_div(tiles, each) for each in range(1, tiles)}):
        teams += [("cluster", blocks), ("bulk", blocks)] * (blocks <= 16) + [("grid", blocks)] * (
            blocks > 8
        )
    rows = [n for n, fewer in zip(_ROWS, (0, *_ROWS), strict=False) if fewer < work.batch]
    for (schedule, blocks), n, (warps, idle) in itertools.product(teams, rows, _WARPS):
        for splits in range(1, 2 if schedule == "thread" else warps + 1):
            try:
                plan = Plan(work, schedule, blocks, n, warps, idle, splits)
            except ValueError:
                continue
            if plan.passes > 4 or (n > 32 and schedule != "thread"):
                continue
            spare = min(255, 65536 // plan.threads // 8 * 8) - _working_registers(plan)
            for stages in (8, 4, 2) if spare >= 0 else ():
                plan = dataclasses.replace(plan, weight_registers=spare, stages=stages)
                if plan.shared_words <= SHARED_WORDS:
                    yield plan
                    break


def _working_registers(plan: Plan) -> int:
    return (84 + 20 * plan.passes if plan.work.backward else 68 + 16 * plan.passes) + 4 * (
        plan.rows // 8
    )


def estimate_cycles(plan: Plan) -> float:
    work = plan.work
    gates = 150 + 110 * plan.passes * ceil_div(plan.seats, 128)
    if plan.schedule == "thread":
        return (gates + 10 * min(plan.rows, 32)) * ceil_div(plan.teams, 4 * PROCESSORS)
    lines = ceil_div(plan.rows, 8)
    busy = plan.groups * plan.splits
    tensor = 6.5 * plan.fragments * lines * ceil_div(busy, 4)
    loads = busy * (
        4 * plan.shared_fragments
        + 2 * lines * plan.warp_inner_steps * ceil_div(plan.warp_outer_tiles * lines, 4)
    )
    parts = plan.splits * (plan.blocks if work.backward else work.gates)
    remote = plan.partial_words if work.backward else plan.operand_words
    exchange = {
        "block": 0,
        "cluster": 250 + remote / 4,
        "bulk": 500 + remote / 8,
        "grid": 2000 + remote / 8,
    }[plan.schedule]
    step = 200 + gates + max(tensor, loads) + 8 * parts * plan.passes + exchange + 5 * plan.warps - 80 * (plan.idle_warps > 0)
    resident = PROCESSORS // plan.blocks
    if plan.schedule in ("cluster", "bulk") and plan.blocks > 2:
        resident = 7 * (16 // plan.blocks) + 8 // plan.blocks
    return step * ceil_div(plan.teams, resident)
