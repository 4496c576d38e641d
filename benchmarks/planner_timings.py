"""Times single recurrence kernels under many configs: the data that the planner's costs are fit to.

python benchmarks/planner_timings.py

It needs a GPU, and rewrites planner_timings.csv. fit_planner.py reads that.
"""

import ast
import csv
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from cases import Shape
from harness import Job, Measure, measure_all, milliseconds
from step_jobs import CELLS

import jrnn
from pallas_kernels import simulate
from pallas_kernels.recurrence.planner import use_planner
from pallas_kernels.recurrence.planning.config import Config
from pallas_kernels.recurrence.planning.problem import Problem
from pallas_kernels.recurrence.schedules import SCHEDULES, Schedule, StepSchedule
from pallas_kernels.recurrence.schedules.base import Arrays, Call
from pallas_kernels.target import TARGETS, pin_target

TIMINGS = Path(__file__).with_suffix(".csv")
STEPS, INPUTS = 192, 16
_HOPPER_SIZES = [
    *[(12928, 32), (64, 40), (32, 64), (1, 96), (7, 96), (64, 96), (500, 96)],
    *[(32, 128), (100, 128), (4096, 128), (1, 200), (7, 200), (64, 200), (500, 200)],
    *[(32, 256), (256, 256), (1, 320), (7, 320), (64, 320), (500, 320)],
    *[(32, 512), (128, 512), (512, 512), (64, 650), (500, 650)],
    *[(1, 768), (64, 768), (128, 768), (500, 768), (16, 800), (32, 1024), (256, 1024)],
    *[(80, 1150), (64, 1536), (32, 2048), (128, 2048)],
    *[(1024, 512), (700, 768), (300, 1024), (400, 1200)],
    *[(1024, 256), (1500, 400), (2048, 600), (256, 640), (360, 900)],
    *[(128, 1024), (200, 1536), (275, 1850)],
]
_AMPERE_SIZES = [
    *[(32, 64), (32, 128), (100, 128), (32, 256), (256, 256)],
    *[(32, 512), (64, 650), (32, 1024)],
]
# B and H, for each GPU whose instructions and limits are assumed, and each cell.
SIZES = {
    ("H100", "LSTM"): _HOPPER_SIZES,
    ("H100", "GRU"): _HOPPER_SIZES,
    ("H100", "LSTM with layer norm"): [(8, 128), (32, 256), (128, 768)],
    ("H100", "projected LSTM"): [(8, 128), (128, 768), (32, 1024)],
    ("H100", "GRU, reset before"): [(8, 128), (32, 256), (128, 768)],
    ("H100", "LMU"): [(8, 128), (100, 212), (128, 768)],
    ("A100", "LSTM"): _AMPERE_SIZES,
    ("A100", "GRU"): _AMPERE_SIZES,
}
_MOST_CONFIGS, _WORST_RATIO = 6, 1.6  # of each kind; and to the best that the model knows
# The step schedule's time here includes a copy of its in-place array, which matters above this.
_LARGEST_STEP_BATCH = 100
_TRIES = 4  # as the profiler misses one kernel in ten


class Pass(NamedTuple):
    """The forward or the backward half of training one of `step_jobs.CELLS`."""

    gpu: str
    cell: str
    batch: int
    hidden: int
    dtype: str
    backward: bool


CONFIG_FIELDS = [field.name for field in dataclasses.fields(Config)][1:]
COLUMNS = [*Pass._fields, "schedule", *CONFIG_FIELDS, "nanoseconds"]


@functools.cache
def traced(half: Pass) -> tuple[Problem, Call]:
    """What `jrnn.run` gives the planner, and then the schedule, with types for its arrays."""
    cell, found = CELLS[half.cell](Shape(half.batch, STEPS, INPUTS, half.hidden)), {}

    class Recorder(StepSchedule):
        def launch(self, call: Call) -> Arrays:
            problem, kernel = self.config.problem, call.kernel
            arrays, weights = jax.tree.map(_type, (call.arrays, call.weights))
            found[problem.backward] = problem, call._replace(arrays=arrays, weights=weights)
            results = self._types(kernel, kernel.results, problem.batch, STEPS)
            results |= self._types(kernel, [*kernel.carries, *kernel.totals], problem.batch)
            return jax.tree.map(jnp.zeros_like, results)

    def train(xs: jax.Array) -> Any:
        params = cell.init(jax.random.key(0), INPUTS, dtype=half.dtype)
        run = functools.partial(jrnn.run, cell, implementation="pallas")
        ys, pull_back = jax.vjp(lambda params, xs: run(params, xs)[1], params, xs)
        return pull_back(ys)

    planner = use_planner(lambda problem: next(Recorder.candidates(problem)))
    with pin_target(TARGETS[half.gpu]), simulate(), planner:
        jax.jit(train).lower(jax.ShapeDtypeStruct((half.batch, STEPS, INPUTS), half.dtype))
    return found[half.backward]


def _type(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def worth_timing(problem: Problem) -> Iterator[Schedule]:
    """Of each kind, the model's best few that differ in more than their details."""
    ranked = [sorted(kind.candidates(problem), key=kind.nanoseconds) for kind in SCHEDULES]
    limit = _WORST_RATIO * min(each[0].nanoseconds() for each in ranked if each)
    for candidates in ranked:
        best: dict[tuple[int, ...], Schedule] = {}
        for each in candidates:
            config, is_step = each.config, each.name == "step"
            if each.nanoseconds() < limit and not (is_step and problem.batch > _LARGEST_STEP_BATCH):
                outline = config.blocks, config.rows, config.row_sets, config.team
                ways = config.by_warpgroups, config.pieces_held > 0, config.teams_are_clusters
                best.setdefault((*outline, *ways), each)
        yield from itertools.islice(best.values(), _MOST_CONFIGS)


def as_row(half: Pass, schedule: Schedule) -> tuple[Any, ...]:
    return *half, schedule.name, *(getattr(schedule.config, name) for name in CONFIG_FIELDS)


def from_row(row: Iterable[Any]) -> tuple[Pass, Schedule]:
    gpu, cell, batch, hidden, dtype, backward, name, *fields = map(str, row)
    half = Pass(gpu, cell, int(batch), int(hidden), dtype, backward == "True")
    [kind] = [each for each in SCHEDULES if each.name == name]
    return half, kind(Config(traced(half)[0], *map(ast.literal_eval, fields)))


def read_timings(path: Path = TIMINGS) -> list[tuple[Schedule, float]]:
    """Each schedule that was timed, and its nanoseconds a step."""
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    return [(from_row(row[:-1])[1], float(row[-1])) for row in rows]


def job(row: tuple[Any, ...]) -> Measure:
    """A persistent kernel is timed by itself; the step schedule as the call less all outside it."""
    from jax.experimental.mosaic.gpu.profiler import Cupti

    half, schedule = from_row(row)
    problem, call = traced(half)

    def launch() -> jax.Array:
        arrays, weights = jax.tree.map(_filled, (call.arrays, call.weights))
        results = schedule.launch(call._replace(arrays=arrays, weights=weights))
        return jnp.abs(results[call.kernel.results[0].name].astype(jnp.float32)).mean()

    # The profiler doesn't see into a CUDA graph, so only the step schedule's loop may become one.
    options = {"xla_gpu_graph_min_graph_size": 1000, "xla_gpu_autotune_level": 0}
    if schedule.name == "step":
        options = {"xla_gpu_graph_min_graph_size": 12}
    with pin_target(problem.target):
        compiled = jax.jit(launch).lower().compile(options)

    def measure() -> dict[str, Any]:
        for _ in range(_TRIES):
            _, kernels = Cupti(finalize=False).measure(compiled, aggregate=False)()
            names, times = zip(*kernels or [("", 0)], strict=True)
            if own := [i for i, name in enumerate(names) if name.startswith(schedule.grid.name)]:
                taken = sum(times[own[0] : own[-1] + 1])
                if schedule.name == "step":  # whose gaps between launches count too
                    taken += milliseconds(compiled) - sum(times)
                return {"nanoseconds": round(taken * 1e6 / STEPS)}
        return {"failure": "the profiler missed the kernel"}

    return measure


def _filled(like: jax.ShapeDtypeStruct) -> jax.Array:
    """Small values that vary, as tensor cores run faster on zeros."""
    ramp = jnp.arange(np.prod(like.shape), dtype=jnp.int32) % 10007
    return ((ramp * ramp % 1021 - 510) * 2.0**-14).astype(like.dtype).reshape(like.shape)


def all_rows() -> Iterator[tuple[Any, ...]]:
    for (gpu, cell), sizes in SIZES.items():
        for size, *kind in itertools.product(sizes, ["float32", "bfloat16"], [False, True]):
            half = Pass(gpu, cell, *size, *kind)
            yield from (as_row(half, each) for each in worth_timing(traced(half)[0]))


def main() -> None:
    jobs = {row: Job(functools.partial(job, row), row) for row in all_rows()}
    results = dict(measure_all(jobs))
    rows = [(*row, results[row]["nanoseconds"]) for row in jobs if "failure" not in results[row]]
    with TIMINGS.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])


if __name__ == "__main__":
    main()
