"""Timing of JAX calls side by side."""

import time

import jax


def best_milliseconds(calls, rounds, queued=1):
    """The shortest time of each call, after one round that compiles.

    The calls take turns, so that a busy machine is fair to all. Each is made `queued` times before
    its results are awaited, which hides the latency of a GPU.
    """
    jax.block_until_ready([call() for call in calls])
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready([call() for _ in range(queued)])
            taken.append(1e3 * (time.perf_counter() - start) / queued)
    return [min(taken) for taken in times]


def start_table(*columns):
    """Prints the device and the head of a Markdown table."""
    print(f"{jax.devices()[0].device_kind}; JAX {jax.__version__}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)
