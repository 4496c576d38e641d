"""The constants of the planner's model of a step's time, and the part of it inside one block.

They are fitted to Hopper: `benchmarks/planner_timings.py` measures, and `benchmarks/fit_planner.py`
fits. Its data have few rows of the block and cluster schedules, or of the step schedule at a large
batch, so measure more before fitting those. Other GPUs get the same constants, scaled by their SMs
and the speed of their tensor cores.
"""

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
    "block: elementwise work": 175,
    "block: stage": 60,
    "block: reductions": 120,
    "block: multiply-add": 0.6,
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
    "packet gather: latency": 508,
    "packet gather: word": 0.0722,
    "packet gather: word on all SMs": 0.0274,
    "packet scatter: latency": 592,
    "packet scatter: word": 0.095,
    "packet scatter: word on all SMs": 0.0859,
    "counter gather: latency": 1220,
    "counter gather: word": 0.0237,
    "counter gather: word on all SMs": 0.0216,
    "counter scatter: latency": 1200,
    "counter scatter: word": 0.00535,
    "counter scatter: word on all SMs": 0.174,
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
        "ragged rows": config.rows > 4 and config.rows % 8 > 0,
        "busy SM": busy_sms(config),
    }
    return price("block", counts) + sum(
        _matmul_nanoseconds(config, m) for m in config.matmuls.values()
    )


def _matmul_nanoseconds(config: Config, tiling: MatmulTiling) -> float:
    depth, warps = tiling.warp_inner_steps, tiling.threads // WARP
    tiles, turns = result_tiles(tiling), ceil_div(warps, _SCHEDULERS)
    counts: dict[str, float] = {
        "partial sum": config.rows_per_thread * tiling.partial_sums,
        "fragment from shared memory": warps * config.shared_fragments(tiling),
        "operand load": warps * ceil_div(tiles, 4) * ceil_div(config.rows, 8) * depth,
        "result tile": warps * tiles,
    }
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
