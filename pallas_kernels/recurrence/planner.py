"""Chooses a plan: the fastest by a model of one step's time."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from pallas_kernels.recurrence.plan import TILE, Plan, Schedule, Work, ceil_div
from pallas_kernels.simt import SHARED_WORDS, WARP, WARPGROUP

PROCESSORS = 132
_REGISTERS = 255  # of one thread
_PROCESSOR_REGISTERS = 65536
_LARGEST_CLUSTER = 16
_MOST_PASSES = 4
_ROWS = (1, 2, 4, 6, 8, 10, 12, 16, 24, 32)
_WARPS = ((4, 0), (8, 0), (8, 4))  # in all, and idle in the product


@functools.cache
def choose_plan(work: Work) -> Plan:
    return min(candidates(work), key=step_nanoseconds)


def candidates(work: Work) -> Iterator[Plan]:
    """Every plan whose weights and buffers fit in a block's registers and shared memory."""
    if work.hidden <= 2:
        rows = min(WARP, ceil_div(work.batch * work.directions, PROCESSORS))
        if (plan := Plan(work, "thread", rows=rows, stages=8)).shared_words <= SHARED_WORDS:
            yield plan
            return
    yield Plan(work, "step", ceil_div(work.hidden, 2 * WARPGROUP), rows=_MOST_PASSES)
    row_counts = [n for n, fewer in zip(_ROWS, (0, *_ROWS), strict=False) if fewer < work.batch]
    for team, rows, (warps, idle) in itertools.product(_teams(work), row_counts, _WARPS):
        for splits in range(1, warps - idle + 1):
            try:
                plan = Plan(work, *team, rows, warps, idle, splits)
            except ValueError:
                continue
            if plan.passes <= _MOST_PASSES:
                yield from itertools.islice(_ways_to_fit(plan), 1)


def _teams(work: Work) -> Iterator[tuple[Schedule, int]]:
    tiles = ceil_div(work.hidden, TILE)
    yield "block", 1
    for blocks in sorted({ceil_div(tiles, each) for each in range(1, tiles)}):
        yield "cluster" if blocks <= _LARGEST_CLUSTER else "grid", blocks


def _ways_to_fit(plan: Plan) -> Iterator[Plan]:
    spare = _REGISTERS - _working_registers(plan)
    # Blocks that take turns hide each other's waits, and gain more from being small.
    for stages in (8, 4, 2) if plan.teams <= _teams_at_once(plan) else (4, 2):
        fitted = dataclasses.replace(plan, weight_registers=spare, stages=stages)
        if fitted.shared_words <= SHARED_WORDS:
            yield fitted


def _working_registers(plan: Plan) -> int:
    """About how many registers a thread needs for all but weights, with an LSTM's gates."""
    base, each_pass = (76, 20) if plan.work.backward else (68, 16)
    return base + each_pass * plan.passes + plan.rows // 2


def _teams_at_once(plan: Plan) -> int:
    """How many teams can run with a processor to each block."""
    if plan.schedule == "cluster" and plan.blocks > 2:
        # A cluster lies within one of 8 groups of processors, and the last is often short.
        return 7 * (_LARGEST_CLUSTER // plan.blocks) + 8 // plan.blocks
    return PROCESSORS // plan.blocks


def step_nanoseconds(plan: Plan) -> float:
    """The time of one step of the whole batch, fitted to measurements of 400 plans on an H200."""
    if plan.schedule == "step":
        return _launches_nanoseconds(plan.work)
    work, seated, multiplying = plan.work, ceil_div(plan.seats, WARP), plan.groups * plan.splits
    sums = plan.warp_outer_tiles * ceil_div(plan.rows, 8)
    parts = plan.splits * (plan.blocks if work.backward else work.gates)
    gates = plan.passes * (
        175 * ceil_div(seated, 4) + 5 * parts + 2.4 * seated * work.streamed_words
    )
    product = sums * plan.warp_inner_steps * (1.85 + 0.22 * ceil_div(multiplying, 4))
    operand_loads = ceil_div(sums, 4) * ceil_div(plan.rows, 8) * plan.warp_inner_steps
    product += multiplying * (1.4 * plan.shared_fragments + 0.7 * operand_loads + sums)
    product += (0 if plan.idle_warps else 20) + (35 if plan.rows > 4 and plan.rows % 8 else 0)
    words = plan.partial_words if work.backward else plan.operand_words
    sends = sums if work.backward else plan.blocks * plan.passes
    exchange = {
        "cluster": 20 + 5 * sends + 0.09 * words,
        "grid": 1150 + (0.15 if work.backward else 0.05) * words,
    }.get(plan.schedule, 0)
    crowding = 0.3 * min(plan.teams * plan.blocks, PROCESSORS)

    turns = ceil_div(plan.teams, _teams_at_once(plan))
    registers = plan.threads * (_working_registers(plan) + 4 * plan.fragments)
    together = max(1, min(_PROCESSOR_REGISTERS // registers, SHARED_WORDS // plan.shared_words))
    overlapped = 1 + (turns - 1) * (0.4 if plan.schedule == "block" else 0.8)
    return (gates + product + exchange + crowding) * max(ceil_div(turns, together), overlapped)


def _launches_nanoseconds(work: Work) -> float:
    """The step schedule's time: XLA's product, and a kernel that memory's bandwidth bounds."""
    units = work.batch * work.directions * work.hidden
    fixed = (10_000 if work.pair_words == 2 else 4500) + (3000 if work.backward else 0)
    product = 3e-6 * units * work.hidden * work.gates * work.pair_words
    return fixed + product + 1e-3 * units * (6 + work.streamed_words)
