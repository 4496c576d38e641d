"""Compiles many benchmark jobs at once, and then times them one at a time on a quiet GPU."""

import concurrent.futures as futures
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

# A job compiles and checks what it needs, and returns the function that measures it.
Job = Callable[[], Callable[[], dict[str, Any]]]

_prepared: dict[Hashable, Callable[[], dict[str, Any]]] = {}


def milliseconds(call: Callable[[], Any], wait: Callable[[Any], Any], rounds: int = 5) -> float:
    """The time of one call: the median of rounds that each queue 20 calls and wait once.

    Calls that take over 2 ms are queued fewer at a time, as waiting is then no part of their cost.
    """

    def queue(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        wait(result)
        return (time.perf_counter() - start) * 1e3 / count

    queue(1)
    count = max(1, min(20, int(40 / queue(1))))
    return statistics.median(queue(count) for _ in range(rounds))


def relative_error(actual: Any, expected: Any) -> float:
    """The largest relative error, in the 2-norm, of any array in a pytree."""
    import jax
    import jax.numpy as jnp

    def error(ours: jax.Array, theirs: jax.Array) -> jax.Array:
        ours, theirs = ours.astype(jnp.float32).ravel(), theirs.astype(jnp.float32).ravel()
        return jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs)

    def largest(*trees: Any) -> jax.Array:
        return jnp.stack(jax.tree.leaves(jax.tree.map(error, *trees))).max()

    return float(jax.jit(largest)(actual, expected))


def measure_all(
    jobs: Mapping[Hashable, Job], torch_jobs: Mapping[Hashable, Job]
) -> dict[Hashable, dict[str, Any]]:
    """Runs the jobs in worker processes, PyTorch's in one of their own. A failure is a result."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    count = max(1, min(len(jobs), (os.cpu_count() or 1) - 2, 14))
    workers = [futures.ProcessPoolExecutor(1, context) for _ in range(count + 1)]
    owners = {key: workers[index % count] for index, key in enumerate(jobs)}
    owners |= dict.fromkeys(torch_jobs, workers[-1])
    preparing = {
        key: owners[key].submit(_prepare, key, job) for key, job in {**jobs, **torch_jobs}.items()
    }
    futures.wait(preparing.values())
    results = {}
    for key, prepared in preparing.items():
        try:
            prepared.result()
            results[key] = owners[key].submit(_measure, key).result()
        except Exception as error:
            results[key] = {"failure": f"{type(error).__name__}: {error}"[:500]}
            print(key, results[key], flush=True)
    for worker in workers:
        worker.shutdown(wait=False)
    return results


def _prepare(key: Hashable, job: Job) -> None:
    _prepared[key] = job()


def _measure(key: Hashable) -> dict[str, Any]:
    return _prepared.pop(key)()
