"""The constants of the planner's model of a step's time, and the part of it inside one block.

They are fitted to Hopper, an H100 and an H200: `benchmarks/planner_timings.py` measures, and
`benchmarks/fit_planner.py` fits. Its data have few rows of the step schedule, and none at a large
batch, so measure more before fitting that. Other GPUs get the same constants, scaled by their SMs
and the speed of their tensor cores.
"""

from collections.abc import Mapping

from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.matmul_tiling import MatmulTiling
from pallas_kernels.recurrence.problem import ceil_div
from pallas_kernels.simt import WARP
from pallas_kernels.target import TARGETS

FITTED_ON = TARGETS["H100"]
_SCHEDULERS = 4  # in an SM, each with a tensor core
_CYCLE = 0.6
_LSTM_OPERATIONS = 60  # at most, with a mask and resets
EXACT_SLOWDOWN = 8  # of a float32 matmul without tensor cores

# What each thing costs, in nanoseconds.
NANOSECONDS = {
    "block: elementwise work": 109,
    "block: stage": 295,
    "block: reductions": 122,
    "block: multiply-add": 0.6,
    "block: partial sum": 5.27,
    "block: input word": 2.58,
    "block: mma": 2.31,
    "block: mma of another warp": 0.0442,
    "block: warpgroup's result tile": 1.12,
    "block: warpgroup mma": 2.65,
    "block: warpgroup mma of eight rows": 2.04,
    "block: fragment from shared memory": 1.85,
    "block: streamed fragment": 1.57,
    "block: streamed fragment on all SMs": 4.85,
    "block: operand load": 0.873,
    "block: result tile": 1.34,
    "block: no idle warps": 52.3,
    "block: more than four rows": 34.4,
    "block: ragged rows": 8.03,
    "block: busy SM": 0.355,
    "cluster: latency": 65.8,
    "cluster: block": 1.75,
    "cluster: store": 3.53,
    "cluster: word": 0.04,
    "packet gather: latency": 431,
    "packet gather: word": 0.0329,
    "packet gather: word on all SMs": 0.0739,
    "packet scatter: latency": 474,
    "packet scatter: word": 0.0649,
    "packet scatter: word on all SMs": 0.113,
    "counter gather: latency": 1090,
    "counter gather: word": 0.00863,
    "counter gather: word on all SMs": 0.0302,
    "counter scatter: latency": 1100,
    "counter scatter: word": 0.00624,
    "counter scatter: word on all SMs": 0.111,
    "team: stage": 679,
    "team: gathered word": 0.0439,
    "step: launches in 16 bits": 4750,
    "step: launches in float32": 5730,
    "step: backward": 479,
    "step: word multiplied": 3e-06,
    "step: weight read": 0.000713,
    "step: word of a unit": 0.001,
}


def price(part: str, counts: Mapping[str, float]) -> float:
    """The time of so many of each of one part's things."""
    return sum(NANOSECONDS[f"{part}: {thing}"] * count for thing, count in counts.items())


def block_nanoseconds(config: Config) -> float:
    """A step of one block that has an SM to itself, without the exchanges between blocks."""
    problem, rows = config.problem, config.rows_per_thread
    unit_warps = ceil_div(config.unit_threads, WARP)
    turns = rows * ceil_div(unit_warps, _SCHEDULERS)
    counts: dict[str, float] = {
        "elementwise work": turns * max(1, problem.operations / _LSTM_OPERATIONS),
        "stage": len(problem.stages) - 1,
        "reductions": turns * sum(stage.reduction_words > 0 for stage in problem.stages),
        "input word": rows * unit_warps * problem.input_words,
        "no idle warps": config.idle_warps == 0,
        "more than four rows": config.rows > 4,
        "ragged rows": config.rows > 4 and config.rows % 8 > 0,
        "busy SM": busy_sms(config),
    }
    return price("block", counts) + sum(
        _matmul_nanoseconds(config, m) for m in config.matmuls.values()
    )


def _matmul_nanoseconds(config: Config, tiling: MatmulTiling) -> float:
    depth, warps = tiling.warp_inner_steps, tiling.threads // WARP
    tiles, turns = result_tiles(tiling), ceil_div(warps, _SCHEDULERS)
    streamed = warps * config.streamed_fragments(tiling)
    counts: dict[str, float] = {
        "partial sum": config.rows_per_thread * tiling.partial_sums,
        "fragment from shared memory": warps * config.shared_fragments(tiling),
        "streamed fragment": streamed,
        "streamed fragment on all SMs": streamed * busy_sms(config) / config.problem.target.sms,
        "result tile": warps * tiles,
    }
    if tiling.by_warpgroups:
        counts["warpgroup's result tile"] = tiles
        counts["warpgroup mma"] = turns * tiling.fragments
        counts["warpgroup mma of eight rows"] = turns * tiles * depth
        return price("block", counts)
    counts["operand load"] = warps * ceil_div(tiles, 4) * ceil_div(config.rows, 8) * depth
    if not config.problem.uses_tensor_cores(tiling.product):
        counts["multiply-add"] = turns * config.rows * (4 * tiling.fragments + 8 * tiles)
        counts["operand load"] *= config.rows
        return price("block", counts)
    counts |= {"mma": tiles * depth, "mma of another warp": tiles * depth * turns}
    slower = _CYCLE * (config.problem.target.mma_cycles - FITTED_ON.mma_cycles)
    return price("block", counts) + slower * tiles * depth * turns


def result_tiles(tiling: MatmulTiling) -> int:
    """How many tiles of a matmul's result a warp computes."""
    return tiling.warp_outer_tiles * ceil_div(tiling.rows, 8)


def busy_sms(config: Config) -> int:
    return min(config.block_groups * config.blocks, config.problem.target.sms)
