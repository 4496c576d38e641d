"""Times single recurrence kernels under many configs: the data that the planner's costs are fit to.

python benchmarks/planner_timings.py

It needs a GPU, and rewrites planner_timings.csv. fit_planner.py reads that.
"""

import csv
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Job, Measure, measure_all, milliseconds

import jrnn
from pallas_kernels.recurrence import Arguments, trace_step
from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.passes import Passes
from pallas_kernels.recurrence.planner import fastest, use_planner
from pallas_kernels.recurrence.problem import Problem
from pallas_kernels.recurrence.schedules import SCHEDULES, Schedule
from pallas_kernels.target import TARGETS, pin_target

TIMINGS = Path(__file__).with_suffix(".csv")
STEPS, INPUTS = 192, 16
# B and H of an LSTM, for each GPU whose instructions and limits are assumed.
SIZES = {
    "H100": [
        (256, 256),
        (32, 512),
        (1, 768),
        (32, 1024),
        (256, 512),
        (256, 1024),
        (80, 1150),
        (64, 1536),
        (32, 2048),
    ],
    "A100": [
        (32, 128),
        (100, 128),
        (32, 256),
        (256, 256),
        (7, 320),
        (32, 512),
        (64, 650),
        (32, 1024),
    ],
}
CONFIGS_A_KIND = {"block": 2, "cluster": 1, "packet": 5, "counter": 3, "step": 1}
# The step schedule's time here includes a copy of its in-place array, which matters above this.
_LARGEST_STEP_BATCH = 100
CONFIG_FIELDS = [field.name for field in dataclasses.fields(Config)][1:]
COLUMNS = ["gpu", "batch", "hidden", "dtype", "backward", "schedule", *CONFIG_FIELDS, "nanoseconds"]


def lstm_problem(gpu: str, batch: int, hidden: int, dtype: str, backward: bool) -> Problem:
    passes = _lstm_passes(hidden, dtype)
    program = passes.backward if backward else passes.forward
    return Problem.of(program, sets=1, batch=batch, sides=1, target=TARGETS[gpu])


def _lstm(hidden: int, dtype: Any) -> tuple[jrnn.LSTMCell, Any]:
    """The cell, and the types of its parameters."""
    cell = jrnn.LSTMCell(hidden)
    return cell, jax.eval_shape(lambda: cell.init(jax.random.key(0), INPUTS, dtype=dtype))


@functools.cache
def _lstm_passes(hidden: int, dtype: str) -> Passes:
    cell, params = _lstm(hidden, dtype)

    def step(arguments: Arguments) -> tuple[list[jax.Array], list[jax.Array]]:
        params, (h, c) = tree.unflatten(arguments.weights), arguments.state
        state, y = cell.step(params, jrnn.LSTMState(h=h, c=c), *arguments.steps)
        return [state.h, state.c], [y]

    weights, tree = jax.tree.flatten(params)
    x, h = jax.ShapeDtypeStruct((1, INPUTS), dtype), jax.ShapeDtypeStruct((1, hidden), jnp.float32)
    return Passes(trace_step(step, Arguments(weights, [], [x], [h, h])), masked=False, resets=False)


def worth_timing(problem: Problem) -> Iterator[Schedule]:
    """Of each kind, the model's best few with different blocks or rows."""
    for kind in SCHEDULES:
        if kind.name == "step" and problem.batch > _LARGEST_STEP_BATCH:
            continue
        best: dict[tuple[int, int], Schedule] = {}
        for each in sorted(kind.candidates(problem), key=lambda each: each.nanoseconds()):
            best.setdefault((each.config.blocks, each.config.rows), each)
        yield from itertools.islice(best.values(), CONFIGS_A_KIND.get(kind.name, 0))


def read_timings(path: Path = TIMINGS) -> list[tuple[Schedule, float]]:
    """Each schedule that was timed, and its nanoseconds a step."""
    kinds = {kind.name: kind for kind in SCHEDULES}

    def parse(row: dict[str, str]) -> tuple[Schedule, float]:
        sizes = int(row["batch"]), int(row["hidden"])
        problem = lstm_problem(row["gpu"], *sizes, row["dtype"], row["backward"] == "True")
        config = Config(problem, *(int(row[name]) for name in CONFIG_FIELDS))
        return kinds[row["schedule"]](config), float(row["nanoseconds"])

    with path.open(newline="") as file:
        return list(map(parse, csv.DictReader(file)))


def compile_pass(schedule: Schedule) -> tuple[Any, Any]:
    """One half of training with `jrnn.run`, on this schedule, and the types of its arguments."""
    problem = schedule.config.problem
    [product] = problem.products
    cell, params = _lstm(problem.width, product.dtype)
    xs = jax.ShapeDtypeStruct((problem.batch, STEPS, INPUTS), product.dtype)

    def planner(asked: Problem) -> Schedule:
        if asked.backward != problem.backward:
            return fastest(asked)
        if asked != problem:
            raise ValueError(f"jrnn.run has {asked}, but the schedule is for {problem}.")
        return schedule

    def forward(params: Any, xs: jax.Array) -> Any:
        run = functools.partial(jrnn.run, cell, implementation="pallas")
        return jax.vjp(lambda params, xs: run(params, xs)[1], params, xs)

    def backward(d_ys: jax.Array, pull_back: Any) -> Any:
        return pull_back(d_ys)

    with pin_target(problem.target), use_planner(planner):
        types = jax.eval_shape(forward, params, xs) if problem.backward else (params, xs)
        return jax.jit(backward if problem.backward else forward).lower(*types).compile(), types


def job(schedule: Schedule) -> Measure:
    """A persistent kernel is timed by itself; the step schedule as the call less all outside it."""
    from jax.experimental.mosaic.gpu.profiler import Cupti

    call, types = compile_pass(schedule)
    fill = jax.jit(lambda: jax.tree.map(_filled, types)).lower().compile()

    def measure() -> dict[str, Any]:
        arguments = fill()
        _, kernels = Cupti(finalize=False).measure(call, aggregate=False)(*arguments)
        names, times = zip(*kernels, strict=True)
        own = [index for index, name in enumerate(names) if name.startswith(schedule.grid.name)]
        taken = sum(times[own[0] : own[-1] + 1])
        if schedule.name == "step":  # whose gaps between launches count too
            taken += milliseconds(lambda: call(*arguments)) - sum(times)
        return {"nanoseconds": round(taken * 1e6 / STEPS)}

    return measure


def _filled(like: jax.ShapeDtypeStruct) -> jax.Array:
    """Small values that vary, as tensor cores run faster on zeros."""
    ramp = jnp.arange(np.prod(like.shape), dtype=jnp.int32) % 10007
    return (0.03 * jnp.sin(ramp.astype(jnp.float32) * 12.9)).astype(like.dtype).reshape(like.shape)


def time_all(schedules: list[tuple[str, Schedule]], path: Path) -> None:
    jobs = {}
    for gpu, schedule in schedules:
        config, problem = schedule.config, schedule.config.problem
        dtype = problem.products[0].dtype
        row = gpu, problem.batch, problem.width, dtype, problem.backward, schedule.name
        row += tuple(getattr(config, name) for name in CONFIG_FIELDS)
        jobs[row] = Job(functools.partial(job, schedule), row)
    results = dict(measure_all(jobs))
    rows = [(*row, results[row]["nanoseconds"]) for row in jobs]
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])


def main() -> None:
    kinds = list(itertools.product(["float32", "bfloat16"], [False, True]))
    schedules = [
        (gpu, schedule)
        for gpu, sizes in SIZES.items()
        for size, kind in itertools.product(sizes, kinds)
        for schedule in worth_timing(lstm_problem(gpu, *size, *kind))
    ]
    time_all(schedules, TIMINGS)


if __name__ == "__main__":
    main()
