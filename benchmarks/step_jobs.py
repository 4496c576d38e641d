"""Measures the cases of step_cases.py, and checks each against scan at full float32 precision."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from harness import Measure, both_times, compile_quickly, error_meter, jax_queue, normal
from recurrence_jobs import draw_params, in_float32
from step_cases import Acting, Case

import jrnn
from pallas_kernels.recurrence.planner import fastest, use_planner
from pallas_kernels.recurrence.planning.problem import Problem
from pallas_kernels.recurrence.schedules import Schedule

# Each cell, for a shape.
CELLS = {
    "LSTM": lambda shape: jrnn.LSTMCell(shape.hidden),
    "GRU": lambda shape: jrnn.GRUCell(shape.hidden),
    "LSTM with layer norm": lambda shape: jrnn.LSTMCell(shape.hidden, layer_norm=True),
    "projected LSTM": lambda shape: jrnn.LSTMCell(shape.hidden, projection_size=shape.hidden // 2),
    "GRU, reset before": lambda shape: jrnn.GRUCell(shape.hidden, reset_after=False),
    "LMU": lambda shape: jrnn.LMUCell(shape.hidden, order=256, theta=shape.steps),
    "sLSTM": lambda shape: jrnn.SLSTMCell(shape.hidden, num_heads=4),
}


def _function(case: Case, implementation: str) -> Callable[..., Any]:
    """What is timed, as a function of `_arguments(case)`."""
    cell = CELLS[case.cell](case.shape)
    run = functools.partial(jrnn.run, cell, implementation=implementation)

    def train(params: Any, xs: jax.Array, d_ys: jax.Array) -> Any:
        ys, pull_back = jax.vjp(lambda params, xs: run(params, xs)[1], params, xs)
        return ys, pull_back(d_ys)

    def act(params: Any, observations: jax.Array) -> Any:
        start = cell.initial_state((case.shape.batch,))
        return jax.lax.scan(lambda state, xs: run(params, xs, state), start, observations)

    function = act if isinstance(case, Acting) else train
    return jax.vmap(function) if case.seeds > 1 else function


@functools.cache
def _arguments(case: Case) -> tuple[Any, ...]:
    """The parameters and the inputs, and for training the outputs' cotangent, in NumPy."""
    batch, steps, inputs, hidden = case.shape
    cell, seeds = CELLS[case.cell](case.shape), (case.seeds,) if case.seeds > 1 else ()
    one_set = jax.eval_shape(lambda: cell.init(jax.random.key(0), inputs))
    template = jax.tree.map(lambda x: x.update(shape=(*seeds, *x.shape)), one_set)
    params = draw_params(template, hidden, case.dtype)
    if case.cell == "LMU":  # it starts at zero in training, as a large one makes the memory diverge
        params["memory_encoder"] *= 0
    if isinstance(case, Acting):
        return params, normal((*seeds, case.calls, batch, steps, inputs), 2).astype(case.dtype)
    xs = normal((*seeds, batch, steps, inputs), 2).astype(case.dtype)
    return params, xs, normal((*seeds, batch, steps, cell.output_size), 3).astype(case.dtype)


@functools.cache
def _compile_reference(case: Case) -> Any:
    with jax.default_matmul_precision("highest"):
        return compile_quickly(_function(case, "scan"), *_arguments(case))


def _compile(case: Case, implementation: str) -> tuple[Any, list[Schedule]]:
    """The compiled function, and the schedules that the planner chose for it."""
    chosen = {}

    def planner(problem: Problem) -> Schedule:
        if problem.weight_sets == case.seeds:  # `vmap` first traces one set, which is never run
            chosen[problem] = fastest(problem)
        return fastest(problem)

    with use_planner(planner), jax.default_matmul_precision(case.precision):
        compiled = jax.jit(_function(case, implementation)).lower(*_arguments(case)).compile()
    return compiled, list(chosen.values())


def _describe(schedule: Schedule) -> dict[str, Any]:
    config = schedule.config
    return {
        "pass": "backward" if config.problem.backward else "forward",
        "name": schedule.name,
        **{field: getattr(config, field) for field in ("blocks", "rows", "warps", "split_k")},
        "nanoseconds": round(schedule.nanoseconds()),
    }


def job(case: Case, implementation: str) -> Measure:
    (call, schedules), queue = _compile(case, implementation), jax_queue()
    reference = _compile_reference(case._replace(dtype="float32"))
    widen = compile_quickly(in_float32, _arguments(case)) if case.dtype != "float32" else tuple
    error = error_meter(call.out_info, reference.out_info)
    facts: dict[str, Any] = {
        "schedules": list(map(_describe, schedules)),
        "weight_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(_arguments(case)[0])),
    }

    def measure() -> dict[str, Any]:
        arguments = jax.device_put(_arguments(case))
        call_time, gpu_time = both_times(lambda: call(*arguments), queue)
        worst = error(call(*arguments), reference(*widen(arguments)))
        return {"error": worst, "ms": call_time, "gpu_ms": gpu_time, **facts}

    return measure
