"""A process that prepares jobs, and holds them until each one's turn to be measured."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Hashable
from concurrent import futures
from typing import Any

import jax

Facts = dict[str, Any]
Measure = Callable[[], Facts]

_prepared: dict[Hashable, Measure] = {}


class Worker:
    """The process starts at the first request. An exception in it comes back as a "failure"."""

    def __init__(self) -> None:
        self._process = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def prepare(self, name: Hashable, prepare: Callable[[], Measure]) -> Facts:
        """Empty, unless it fails."""
        return self._ask(_prepare, name, prepare)

    def measure(self, name: Hashable) -> Facts:
        return self._ask(_measure, name)

    def is_broken(self) -> bool:
        """Whether it has crashed, or has lost the GPU to a failed launch."""
        return "failure" in self._ask(_use_device)

    def end(self) -> None:
        """Returns when its GPU memory is free for the others."""
        self._ask(os._exit, 0)
        self._process.shutdown()  # a pool that is dropped while its process dies can deadlock

    def _ask(self, function: Callable[..., Facts], *arguments: Any) -> Facts:
        try:
            return self._process.submit(function, *arguments).result()
        except Exception as error:
            return {"failure": f"{type(error).__name__}: {error}"[:500]}


def _prepare(name: Hashable, prepare: Callable[[], Measure]) -> Facts:
    usual = gc.get_threshold()
    gc.set_threshold(100_000)  # tracing makes objects so fast that the default collects constantly
    try:
        _prepared[name] = prepare()
    finally:
        gc.set_threshold(*usual)
    return {}


def _measure(name: Hashable) -> Facts:
    return _prepared.pop(name)()


def _use_device() -> Facts:
    return {"zero": int(jax.device_put(0))}
