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
from pallas_kernels.recurrence import Gates, Operands
from pallas_kernels.recurrence.arrays import Controls, Saved
from pallas_kernels.recurrence.backward import run_backward
from pallas_kernels.recurrence.config import Config
from pallas_kernels.recurrence.forward import run_forward
from pallas_kernels.recurrence.problem import Problem
from pallas_kernels.recurrence.schedules import SCHEDULES, Schedule
from pallas_kernels.target import TARGETS, pin_target

TIMINGS = Path(__file__).with_suffix(".csv")
STEPS = 192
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
    words = jnp.dtype(dtype).itemsize // 2
    input_words = 5 * words + 2 if backward else 4 * words
    return Problem(batch, 1, hidden, 4, jnp.dtype(dtype), backward, input_words, TARGETS[gpu])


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


def compile_kernel(schedule: Schedule) -> Any:
    problem = schedule.config.problem
    batch, width, dtype = problem.batch, problem.width, problem.dtype
    cell = jrnn.LSTMCell(problem.hidden)

    def equations(operands: Operands) -> list[jax.Array]:
        h, c = operands.state
        state = cell.gates({}, jrnn.LSTMState(h=h, c=c), operands.from_input, operands.from_hidden)
        return [state.h, state.c]

    gates = Gates(equations, hidden=problem.hidden, count=4, states=2, unit_params=0)

    def forward(projected: Any, weights: Any, state: Any) -> Any:
        arguments = projected, weights, None, [], state, Controls()
        return run_forward(gates, schedule, (False,), *arguments, save=True)

    def backward(saved: Any, weights: Any, d_final: Any, d_ys: Any) -> Any:
        arguments = saved, weights, [], Controls(), d_final, d_ys
        return run_backward(gates, schedule, (False,), *arguments)

    def steps(slices: int, dtype: Any = dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, STEPS, slices * width), dtype)

    weights = jax.ShapeDtypeStruct((1, problem.hidden, 4, problem.hidden), dtype)
    state = [jax.ShapeDtypeStruct((batch, width), jnp.float32)] * 2
    saved = Saved(steps(4), None, steps(1), [steps(1, jnp.float32)])
    types = (saved, weights, state, steps(1)) if problem.backward else (steps(4), weights, state)
    with pin_target(problem.target):
        return jax.jit(backward if problem.backward else forward).lower(*types).compile(), types


def job(schedule: Schedule) -> Measure:
    """A persistent kernel is timed by itself; the step schedule with all its launches."""
    from jax.experimental.mosaic.gpu.profiler import Cupti

    call, types = compile_kernel(schedule)
    fill = jax.jit(lambda: jax.tree.map(_filled, types)).lower().compile()

    def measure() -> dict[str, Any]:
        arguments = fill()
        if schedule.name == "step":
            taken = milliseconds(lambda: call(*arguments))
        else:
            _, kernels = Cupti(finalize=False).measure(call, aggregate=False)(*arguments)
            taken = sum(each for name, each in kernels if name.startswith("recurrence"))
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
        row = gpu, problem.batch, problem.hidden, problem.dtype, problem.backward, schedule.name
        row += tuple(getattr(config, name) for name in CONFIG_FIELDS)
        jobs[row] = Job(functools.partial(job, schedule), row)
    rows = [(*row, result["nanoseconds"]) for row, result in measure_all(jobs).items()]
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
