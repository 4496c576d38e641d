"""Compiles many benchmark jobs at once, and then times them one at a time on a quiet GPU."""

import collections
import functools
import itertools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent import futures
from queue import LifoQueue
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from worker import Facts, Measure, Worker

import jrnn

# Each of these groups has a process that JAX's jobs never enter.
TORCH_GROUPS = ("torch", "torchaudio")

_QUEUED, _TRIES = 20, 7
_QUICK_COMPILE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Job(NamedTuple):
    """Something to measure.

    Attributes:
        prepare: Compiles what it needs, and returns the function that checks and measures it. All
            the workers share the GPU at that stage, so anything long on it holds up every job.
        group: Jobs of one group share a process, and so its caches.
        rivals: The names of the jobs that it is compared with, which are run whenever it is.
        cost: Roughly how long it takes to prepare, where one plain layer is 1.
        is_huge: Whether it needs so much of the GPU's memory that the other workers must end first.
    """

    prepare: Callable[[], Measure]
    group: Hashable
    rivals: tuple[Hashable, ...] = ()
    cost: float = 1
    is_huge: bool = False


def normal(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def milliseconds(call: Callable[[], Any], wait: Any = jax.block_until_ready) -> float:
    """The time of one call: the median of five rounds that each queue 20 calls and wait once.

    Calls that take over 2 ms are queued fewer at a time, as waiting is then no part of their cost.
    One that takes over half a second is timed once.
    """

    def mean_of(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        wait(result)
        return (time.perf_counter() - start) * 1e3 / count

    mean_of(1)  # which may compile
    warm = time.perf_counter() + 0.05  # both the host and the GPU are slow after a pause
    while time.perf_counter() < warm:
        if (first := mean_of(1)) > 500:
            return first
    count = max(1, min(_QUEUED, int(40 / mean_of(1))))
    return statistics.median(mean_of(count) for _ in range(5))


class Queue(NamedTuple):
    """How to watch one framework's queue of GPU work.

    Attributes:
        short_stall: Queues work that keeps the GPU waiting for a few milliseconds.
        long_stall: The same, for three times as long.
        is_done: Whether the result of a stall is ready.
        wait: Waits for the result of a call.
    """

    short_stall: Callable[[], Any]
    long_stall: Callable[[], Any]
    is_done: Callable[[Any], bool]
    wait: Callable[[Any], Any]


@functools.cache
def jax_queue() -> Queue:
    return Queue(_stall(50_000), _stall(150_000), lambda ys: ys.is_ready(), jax.block_until_ready)


def _stall(steps: int) -> Callable[[], jax.Array]:
    """A very long sequence through one unit."""
    cell = jrnn.GRUCell(1)
    template = jax.eval_shape(lambda: cell.init(jax.random.key(0), 1))
    params = jax.tree.map(lambda x: normal(x.shape, 0), template)
    arguments = jax.device_put((params, normal((1, steps, 1), 0)))
    run = compile_quickly(functools.partial(jrnn.run, cell, implementation="pallas"), *arguments)
    return lambda: run(*arguments)[1]


def both_times(call: Callable[[], Any], queue: Queue) -> tuple[float, float]:
    """The time of one call, and its GPU time, which leaves out the host's cost of making it.

    Calls are queued behind a stall, so that the GPU never waits for the host. The GPU time is what
    each further call adds to the whole, gaps between kernels included. As a difference, it is free
    of the host's delay in noticing the end. For a call of over 2 ms the two times are one.
    """

    def behind(stall: Callable[[], Any], count: int) -> float:
        start, stalled = time.perf_counter(), stall()
        for _ in range(count):
            result = call()
        host_kept_up = not queue.is_done(stalled)
        queue.wait(result)
        return (time.perf_counter() - start) * 1e3 if host_kept_up else math.inf

    def tries(stall: Callable[[], Any]) -> Iterator[tuple[float, float]]:
        return ((behind(stall, 1), behind(stall, 1 + _QUEUED)) for _ in range(_TRIES))

    call_time = milliseconds(call, queue.wait)
    if call_time > 2:
        return call_time, call_time
    pairs = list(itertools.takewhile(lambda pair: math.inf not in pair, tries(queue.short_stall)))
    if len(pairs) < _TRIES:  # the host needs longer to queue these calls
        pairs = list(tries(queue.long_stall))
    few, many = np.min(pairs, axis=0)
    return call_time, float(many - few) / _QUEUED if math.isfinite(few + many) else call_time


def compile_quickly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Without tuning its matmuls, for what isn't compared by time."""
    return jax.jit(function).lower(*arguments).compile(_QUICK_COMPILE)


def error_meter(actual: Any, expected: Any) -> Callable[[Any, Any], float]:
    """A function for the largest relative error, in the 2-norm, of any array in a pytree.

    The arguments give its arguments' types. It runs on the GPU, as the arrays are large.
    """
    leaves, structure = jax.tree.flatten((actual, expected))
    errors = _compile_errors(structure, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))
    return lambda *trees: float(np.max(jax.device_get(jax.tree.leaves(errors(*trees)))))


@functools.cache
def _compile_errors(structure: Any, *leaves: jax.ShapeDtypeStruct) -> Any:
    def error(ours: jax.Array, theirs: jax.Array) -> jax.Array:
        ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
        return jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs)

    return compile_quickly(functools.partial(jax.tree.map, error), *structure.unflatten(leaves))


def measure_all(jobs: Mapping[Hashable, Job]) -> Iterator[tuple[Hashable, Facts]]:
    """Runs the jobs in worker processes, and yields each one's result. A failure is one too."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    origin = time.perf_counter()

    def logged(stage: str, request: Callable[..., Facts], name: Hashable, *more: Any) -> Facts:
        start = time.perf_counter()
        facts, end = request(name, *more), time.perf_counter()
        line = f"{end - origin:4.0f} s: {stage} in {end - start:.1f} s: {name} {facts or ''}"
        sys.stderr.write(f"{line.rstrip()}\n")  # in one piece, as threads take turns
        return facts

    def turn(names: list[Hashable]) -> tuple[bool, bool]:
        """Huge jobs go last, and else PyTorch's first, as a run that is cut off needs those."""
        return any(jobs[name].is_huge for name in names), jobs[names[0]].group not in TORCH_GROUPS

    held, failures = _prepare_all(jobs, functools.partial(logged, "prepared"))
    for worker, names in sorted(held.items(), key=lambda each: turn(each[1])):
        for name in names:
            yield name, failures.get(name) or logged("measured", worker.measure, name)
        worker.end()


def _prepare_all(
    jobs: Mapping[Hashable, Job], logged: Callable[..., Facts]
) -> tuple[dict[Worker, list[Hashable]], dict[Hashable, Facts]]:
    """The names that each worker holds, and the failures. Whichever worker is free takes the
    costliest group that is left."""
    count = max(2, min(os.cpu_count() or 1, 16))
    groups, held, failures = collections.defaultdict(list), collections.defaultdict(list), {}
    for name, job in jobs.items():
        groups[job.group].append(name)
    idle: LifoQueue[Worker] = LifoQueue()
    for _ in range(count):
        idle.put(Worker())

    def prepare_on(worker: Worker, names: list[Hashable]) -> bool:
        held[worker] += names
        for name in names:
            if failure := logged(worker.prepare, name, jobs[name].prepare):
                failures[name] = failure
        return failures.keys().isdisjoint(names)

    def prepare(group: Hashable) -> None:
        if group in TORCH_GROUPS:
            prepare_on(Worker(), groups[group])
        else:
            worker = idle.get()
            is_sound = prepare_on(worker, groups[group]) or not worker.is_broken()
            idle.put(worker if is_sound else Worker())

    def urgency(group: Hashable) -> float:
        return math.inf if group in TORCH_GROUPS else sum(jobs[name].cost for name in groups[group])

    with futures.ThreadPoolExecutor(count) as threads:
        list(threads.map(prepare, sorted(groups, key=urgency, reverse=True)))
    return held, failures
