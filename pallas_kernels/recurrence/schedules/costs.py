"""The constants of the planner's model of a step's time, and the part of it inside one block.

They are fitted to Hopper: `benchmarks/planner_timings.py` measures, and `benchmarks/fit_planner.py`
fits. Its data have few rows of the block and cluster schedules, or of the step schedule at a large
batch, so measure more before fitting those. Other GPUs get the same constants, scaled by their SMs
and the speed of their tensor cores.
"""

from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.problem import ceil_div
from pallas_kernels.simt import WARP
from pallas_kernels.target import TARGETS

FITTED_ON = TARGETS["H100"]
_SCHEDULERS = 4  # in an SM, each with a tensor core
_CYCLE = 0.6

# What each thing costs, in nanoseconds.
NANOSECONDS = {
    "block: gate function": 175,
    "block: partial sum": 5,
    "block: input word": 2.4,
    "block: mma": 1.85,
    "block: mma of another warp": 0.22,
    "block: fragment from shared memory": 1.4,
    "block: operand load": 0.7,
    "block: result tile": 1,
    "block: no idle warps": 20,
    "block: ragged rows": 35,
    "block: busy SM": 0.3,
    "cluster: latency": 20,
    "cluster: store": 5,
    "cluster: word": 0.09,
    "packet forward: latency": 508,
    "packet forward: word": 0.0722,
    "packet forward: word on all SMs": 0.0274,
    "packet backward: latency": 592,
    "packet backward: word": 0.095,
    "packet backward: word on all SMs": 0.0859,
    "counter forward: latency": 1220,
    "counter forward: word": 0.0237,
    "counter forward: word on all SMs": 0.0216,
    "counter backward: latency": 1200,
    "counter backward: word": 0.00535,
    "counter backward: word on all SMs": 0.174,
    "step: launches in 16 bits": 4750,
    "step: launches in float32": 5730,
    "step: backward": 479,
    "step: word multiplied": 3e-06,
    "step: weight read": 0.000713,
    "step: word of a unit": 0.001,
}


def price(part: str, counts: dict[str, float]) -> float:
    """The time of so many of each of one part's things."""
    return sum(NANOSECONDS[f"{part}: {thing}"] * count for thing, count in counts.items())


def block_nanoseconds(config: Config) -> float:
    """A step of one block that has an SM to itself, without the exchange between blocks."""
    problem, rows, depth = config.problem, config.rows_per_thread, config.warp_inner_steps
    gate_warps, warps = ceil_div(config.gate_threads, WARP), config.matmul_threads // WARP
    partial_sums = config.split_k * (config.blocks if problem.backward else problem.gates)
    tiles = result_tiles(config)
    tensor_core_mmas = tiles * depth * ceil_div(warps, _SCHEDULERS)
    counts: dict[str, float] = {
        "gate function": rows * ceil_div(gate_warps, _SCHEDULERS),
        "partial sum": rows * partial_sums,
        "input word": rows * gate_warps * problem.input_words,
        "mma": tiles * depth,
        "mma of another warp": tensor_core_mmas,
        "fragment from shared memory": warps * config.shared_fragments,
        "operand load": warps * ceil_div(tiles, 4) * ceil_div(config.rows, 8) * depth,
        "result tile": warps * tiles,
        "no idle warps": config.idle_warps == 0,
        "ragged rows": config.rows > 4 and config.rows % 8 > 0,
        "busy SM": busy_sms(config),
    }
    slower = _CYCLE * (problem.target.mma_cycles - FITTED_ON.mma_cycles)
    return price("block", counts) + slower * tensor_core_mmas


def result_tiles(config: Config) -> int:
    """How many tiles of the matmul's result a warp computes."""
    return config.warp_outer_tiles * ceil_div(config.rows, 8)


def busy_sms(config: Config) -> int:
    return min(config.block_groups * config.blocks, config.problem.target.sms)
