"""The constants of the planner's model of a step's time, and the part of it inside one block.

They are fitted to Hopper, an H100 and an H200: `benchmarks/planner_timings.py` measures, and
`benchmarks/fit_planner.py` fits. Its data have few rows of the step schedule, and none at a large
batch, so measure more before fitting that. Other GPUs get the same constants, scaled by their SMs
and the speed of their tensor cores.
"""

from collections.abc import Mapping

from pallas_kernels.recurrence.planning.config import Config, FoldTiling
from pallas_kernels.recurrence.planning.matmul_tiling import MatmulTiling, Pieces
from pallas_kernels.recurrence.planning.problem import ceil_div
from pallas_kernels.simt import WARP
from pallas_kernels.target import TARGETS

FITTED_ON = TARGETS["H100"]
_SCHEDULERS = 4  # in an SM, each with a tensor core
_CYCLE = 0.6
_LSTM_OPERATIONS = 60  # at most, with a mask and resets
_MB_ALWAYS_IN_L2 = 18  # of streamed weights and messages. With more, some reads go to memory.
# Nanoseconds for a warp's operation in a fold, and for an SM to read a word. These aren't fitted.
_FOLD_OPERATION, _TABLE_WORD = 1.7, 0.04
_TABLE_LATENCY = 250  # of 16 terms' loads from L2, since a wait for other blocks empties L1
_GATHER_ACROSS_BLOCKS = 200  # beyond the exchange's own time
_SHARED_SCHEDULER = 0.75  # of a warp's time in a fold, where other warps hide its waits
_FRAGMENT_AMONG_STAGES = 5  # more for each that is streamed, as short products hide few loads
EXACT_SLOWDOWN = 8  # of a float32 matmul without tensor cores

# What each thing costs, in nanoseconds.
NANOSECONDS = {
    "block: elementwise work": 102,
    "block: stage": 83.2,
    "block: reductions": 251,
    "block: multiply-add": 1.04,
    "block: partial sum": 3.92,
    "block: input word": 3.41,
    "block: mma": 1.36,
    "block: mma of another warp": 0.903,
    "block: warpgroup's result tile": 1.26,
    "block: warpgroup mma": 4.97,
    "block: warpgroup mma of eight rows": 1.23,
    "block: warpgroup mma of eight rows beyond 48": 0.9,
    "block: fragment from shared memory": 1.72,
    "block: operand load": 0.768,
    "block: result tile": 2.11,
    "block: no idle warps": 20.1,
    "block: idle warps on all SMs": 45.6,
    "block: more than four rows": 39.4,
    "block: ragged rows": 0.388,
    "block: busy SM": 0.127,
    "streaming: latency": 148,
    "streaming: fragment": 0.0438,
    "streaming: fragment in turns": 0.331,
    "streaming: fragment on all SMs": 0.301,
    "streaming: fragment with no other to hide behind": 3.52,
    "streaming: warpgroup's fragment, for each MB too many": 0.19,
    "cluster: latency": 54.8,
    "cluster: block": 2.87,
    "cluster: store": 4.68,
    "cluster: word": 0.0368,
    "packet gather: latency": 467,
    "packet gather: word": 0.0475,
    "packet gather: word on all SMs": 0.0533,
    "packet scatter: latency": 492,
    "packet scatter: word": 0.0809,
    "packet scatter: word on all SMs": 0.0922,
    "counter gather: latency": 1150,
    "counter gather: word": 0.0102,
    "counter gather: word on all SMs": 0.0225,
    "counter scatter: latency": 1130,
    "counter scatter: word": 0.00833,
    "counter scatter: word on all SMs": 0.0992,
    "team: stage": 673,
    "team: gathered word": 0.0585,
    "team of a cluster: latency": 70,
    "team of a cluster: word": 0.111,
    "pieces: piece": 46.4,
    "pieces: refill": 472,
    "pieces: unhidden share": 0.944,
    "warpgroup: latency": 1940,
    "warpgroup: mma of a tile": 6.1,
    "warpgroup: input word": 117,
    "warpgroup: operation": 12.1,
    "warpgroup: partial sum": 25.4,
    "warpgroup: missing register": 88.1,
    "other warpgroup: fragment": 14.5,
    "other warpgroup: mma of a tile": 0.969,
    "other warpgroup: input word": 77.6,
    "other warpgroup: partial sum": 6.77,
    "step: launches in 16 bits": 4750,
    "step: launches in float32": 5730,
    "step: backward": 479,
    "step: word multiplied in 16 bits": 3e-06,
    "step: word multiplied in float32": 3.75e-06,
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
        "idle warps on all SMs": (config.idle_warps > 0) * busy_share(config),
        "more than four rows": config.rows > 4,
        "ragged rows": config.rows > 4 and config.rows % 8 > 0,
        "busy SM": busy_sms(config),
    }
    matmuls = sum(_matmul_nanoseconds(config, each) for each in config.matmuls.values())
    folds = sum(_fold_nanoseconds(config, each) for each in config.folds)
    gathers = sum(len(stage.gathered) > 0 for stage in problem.stages)
    folds += _GATHER_ACROSS_BLOCKS * gathers * (config.blocks > 1)
    return price("block", counts) + matmuls + folds + _streaming_nanoseconds(config)


def _fold_nanoseconds(config: Config, tiling: FoldTiling) -> float:
    fold, terms = tiling.fold, tiling.terms
    turns = max(1, _SHARED_SCHEDULER * ceil_div(tiling.tasks, WARP * _SCHEDULERS))
    sums = price("block", {"partial sum": config.rows_per_thread * tiling.all_parts})
    words = 0 if config.table_registers else tiling.tasks * terms * fold.table_words
    sums += _TABLE_LATENCY * ceil_div(terms, 16) * (words > 0 and config.blocks > 1)
    return sums + _FOLD_OPERATION * turns * terms * fold.operations + _TABLE_WORD * words


def _streaming_nanoseconds(config: Config) -> float:
    if not config.streamed:
        return 0
    fragments = sum(
        m.threads // WARP * config.streamed_fragments(m) for m in config.matmuls.values()
    )
    scattered = sum(channel.words for channel in config.channels if channel.scatters)
    messages = 2 * 4 * scattered * config.row_sets * busy_sms(config) / 1e6  # two buffers of words
    # A second turn finds in L2 what the first one read.
    excess = max(0, config.streamed_megabytes + messages - _MB_ALWAYS_IN_L2) / config.row_sets
    each_fragment = {
        "fragment": 1,
        "fragment in turns": config.row_sets > 1,
        "fragment on all SMs": busy_share(config),
        "fragment with no other to hide behind": config.streamed / config.fragments,
        "warpgroup's fragment, for each MB too many": excess * config.by_warpgroups,
    }
    each = (
        price("streaming", each_fragment) + _FRAGMENT_AMONG_STAGES * config.problem.has_many_stages
    )
    return price("streaming", {"latency": 1}) + fragments * each


def _matmul_nanoseconds(config: Config, tiling: MatmulTiling) -> float:
    depth, warps = tiling.warp_inner_steps, tiling.threads // WARP
    tiles, turns = result_tiles(tiling), ceil_div(warps, _SCHEDULERS)
    counts: dict[str, float] = {
        "partial sum": config.rows_per_thread * tiling.partial_sums,
        "fragment from shared memory": warps * config.shared_fragments(tiling),
        "result tile": warps * tiles,
    }
    if tiling.by_warpgroups:
        counts["warpgroup's result tile"] = tiles
        counts["warpgroup mma"] = turns * tiling.fragments
        counts["warpgroup mma of eight rows"] = turns * tiles * depth
        beyond = max(0, 1 - 48 / config.rows)
        counts["warpgroup mma of eight rows beyond 48"] = turns * tiles * depth * beyond
        return price("block", counts)
    counts["operand load"] = warps * ceil_div(tiles, 4) * ceil_div(config.rows, 8) * depth
    if not config.problem.uses_tensor_cores(tiling.product):
        counts["multiply-add"] = turns * config.rows * (4 * tiling.fragments + 8 * tiles)
        counts["operand load"] *= config.rows
        return price("block", counts)
    counts |= {"mma": tiles * depth, "mma of another warp": tiles * depth * turns}
    slower = _CYCLE * (config.problem.target.mma_cycles - FITTED_ON.mma_cycles)
    return price("block", counts) + slower * tiles * depth * turns


def unhidden_nanoseconds(config: Config, pieces: Pieces, copying: float) -> float:
    """What it adds to a product that its operands arrive, if copying all of them takes so long."""
    count, multiplying = len(pieces.steps), _matmul_nanoseconds(config, pieces.tiling)
    refills = (count - pieces.held) / max(1, pieces.held - 1.5)  # one after another
    copying = max(copying, price("pieces", {"refill": refills}))
    counts = {"piece": count, "unhidden share": min(copying, multiplying)}
    return max(0, copying - multiplying) + price("pieces", counts)


def result_tiles(tiling: MatmulTiling) -> int:
    """How many tiles of a matmul's result a warp computes."""
    return tiling.warp_outer_tiles * ceil_div(tiling.rows, 8)


def busy_sms(config: Config) -> int:
    return min(config.block_groups * config.blocks, config.problem.target.sms)


def busy_share(config: Config) -> float:
    return busy_sms(config) / config.problem.target.sms
