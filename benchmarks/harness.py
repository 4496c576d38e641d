"""Compiles many benchmark jobs at once, and then times them one at a time on a quiet GPU."""

import collections
import functools
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent import futures
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jrnn

Measure = Callable[[], dict[str, Any]]

# For references, which are run once and not timed.
QUICK_COMPILE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

_QUEUED = 20
_prepared: dict[Hashable, Measure] = {}


class Job(NamedTuple):
    """Something to measure.

    Attributes:
        prepare: Compiles and checks what it needs, and returns the function that measures it.
        group: Jobs of one group share a process, and so its caches. PyTorch's has its own.
        rivals: The names of the jobs that it is compared with, which are run whenever it is.
    """

    prepare: Callable[[], Measure]
    group: Hashable
    rivals: tuple[Hashable, ...] = ()


def normal(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def milliseconds(call: Callable[[], Any], wait: Any = jax.block_until_ready) -> float:
    """The time of one call: the median of five rounds that each queue 20 calls and wait once.

    Calls that take over 2 ms are queued fewer at a time, as waiting is then no part of their cost.
    One that takes over half a second is timed once.
    """

    def queue(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        wait(result)
        return (time.perf_counter() - start) * 1e3 / count

    queue(1)  # which may compile
    warm = time.perf_counter() + 0.05  # both the host and the GPU are slow after a pause
    while time.perf_counter() < warm:
        if (first := queue(1)) > 500:
            return first
    count = max(1, min(_QUEUED, int(40 / queue(1))))
    return statistics.median(queue(count) for _ in range(5))


class Queue(NamedTuple):
    """How to watch one framework's queue of GPU work.

    Attributes:
        stall: Queues work that keeps the GPU waiting for some tens of milliseconds.
        is_done: Whether a result of `stall` is ready.
        wait: Waits for the result of a call.
    """

    stall: Callable[[], Any]
    is_done: Callable[[Any], bool]
    wait: Callable[[Any], Any]


@functools.cache
def jax_queue() -> Queue:
    """Its stall is a very long sequence through one unit."""
    cell = jrnn.GRUCell(1)
    arguments = cell.init(jax.random.key(0), 1), jax.device_put(normal((1, 150_000, 1), 0))
    run = jax.jit(functools.partial(jrnn.run, cell, implementation="pallas"))
    run = run.lower(*arguments).compile()
    return Queue(lambda: run(*arguments)[1], lambda ys: ys.is_ready(), jax.block_until_ready)


def both_times(call: Callable[[], Any], queue: Queue) -> tuple[float, float]:
    """The time of one call, and its GPU time, which leaves out the host's cost of making it.

    Calls are queued behind a stall, so that the GPU never waits for the host. The GPU time is what
    each further call adds to the whole, gaps between kernels included. As a difference, it is free
    of the host's delay in noticing the end. For a call of over 2 ms the two times are one.
    """

    def with_stall(count: int) -> float:
        start, stalled = time.perf_counter(), queue.stall()
        for _ in range(count):
            result = call()
        host_kept_up = not queue.is_done(stalled)
        queue.wait(result)
        return (time.perf_counter() - start) * 1e3 if host_kept_up else math.inf

    call_time = milliseconds(call, queue.wait)
    if call_time > 2:
        return call_time, call_time
    few, many = np.min([(with_stall(1), with_stall(1 + _QUEUED)) for _ in range(7)], axis=0)
    return call_time, float(many - few) / _QUEUED if math.isfinite(few + many) else call_time


def error_meter(actual: Any, expected: Any) -> Callable[[Any, Any], float]:
    """A function for the largest relative error, in the 2-norm, of any array in a pytree.

    The arguments give its arguments' types. It runs on the GPU, as the arrays are large.
    """

    def error(ours: jax.Array, theirs: jax.Array) -> jax.Array:
        ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
        return jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs)

    errors = jax.jit(functools.partial(jax.tree.map, error)).lower(actual, expected)
    compiled = errors.compile(QUICK_COMPILE)
    return lambda *trees: float(np.max(jax.device_get(jax.tree.leaves(compiled(*trees)))))


def measure_all(jobs: Mapping[Hashable, Job]) -> Iterator[tuple[Hashable, dict[str, Any]]]:
    """Runs the jobs in worker processes, and yields each one's result. A failure is one too."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    count = max(2, min(os.cpu_count() or 1, 16))
    torch_worker, *others = workers = [
        futures.ProcessPoolExecutor(1, context) for _ in range(count)
    ]
    load, places = dict.fromkeys(others, 0), {"torch": torch_worker}
    for group, size in collections.Counter(job.group for job in jobs.values()).most_common():
        if group not in places:
            places[group] = min(load, key=load.get)
            load[places[group]] += 1 + size
    owners = {key: places[job.group] for key, job in jobs.items()}
    preparing = {key: owners[key].submit(_prepare, key, job) for key, job in jobs.items()}
    futures.wait(preparing.values())
    for worker in workers:
        for key in (key for key in jobs if owners[key] is worker):
            try:
                preparing[key].result()
                result = worker.submit(_measure, key).result()
            except Exception as error:
                result = {"failure": f"{type(error).__name__}: {error}"[:500]}
            print(key, result, file=sys.stderr, flush=True)
            yield key, result
        worker.submit(os._exit, 0).exception()  # which frees its GPU memory for the others


def _prepare(key: Hashable, job: Job) -> None:
    _prepared[key] = job.prepare()


def _measure(key: Hashable) -> dict[str, Any]:
    return _prepared.pop(key)()
