"""Compares each schedule of the recurrence, the losses and alignment with scan on this machine.

`_gate` does so for the random problems of `_cases`, which `make gate` takes many more of.
"""

import functools
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jrnn
from jrnn._dispatch import Implementation
from jrnn._self_check import _cases, _gate
from jrnn._self_check._errors import TOLERANCES, worst_error
from pallas_kernels import current_target
from pallas_kernels.recurrence.planner import NoScheduleError, fastest, use_planner
from pallas_kernels.recurrence.schedules import SCHEDULES

BATCH, STEPS = 32, 128
_CLASSES = 32
# The hidden size and the type that each schedule is checked at.
LAYERS = {
    "thread": (2, "float32"),
    "chunk": (64, "float32"),
    "block": (64, "float16"),
    "cluster": (256, "bfloat16"),
    "packet": (256, "float32"),
    "counter": (256, "bfloat16"),
    "team": (512, "bfloat16"),
    "warpgroup": (256, "bfloat16"),
    "step": (256, "float32"),
}
_TOLERANCES = TOLERANCES | {"loss": 1e-3, "path": 0.0}
CASES = [_cases.UNROLLED[-1], *map(_cases.draw, (9, 27)), _cases.draw_general(4)]


class Outcome(NamedTuple):
    passed: bool
    text: str


def checks() -> Iterator[tuple[str, Callable[[], Outcome]]]:
    """Each check's name, and a function that makes it."""
    layer = functools.cache(_layer)  # schedules that share a layer share its scan
    for kind in SCHEDULES:
        hidden, dtype = LAYERS[kind.name]
        dtype = dtype if current_target().multiplies(dtype) else "float16"
        cell = jrnn.MinGRUCell(hidden) if kind.name == "chunk" else jrnn.LSTMCell(hidden)

        def check(kind: Any = kind, cell: jrnn.Cell = cell, dtype: str = dtype) -> Outcome:
            with use_planner(functools.partial(fastest, kinds=(kind,))):
                on_kernel = functools.partial(_layer, cell, dtype, "pallas")
                return _compare(on_kernel, lambda: layer(cell, dtype, "scan"), _TOLERANCES[dtype])

        yield f"{kind.name} schedule, {type(cell).__name__}({hidden}), {dtype}", check
    for case in CASES:
        name = f"{type(case.cell).__name__}, {case.steps} steps, {case.products}"
        yield name, functools.partial(_check_case, case)
    for name, call, tolerance in [
        ("CTC loss", _ctc, _TOLERANCES["loss"]),
        ("CTC alignment", _alignment, _TOLERANCES["path"]),
        ("transducer loss", _transducer, _TOLERANCES["loss"]),
    ]:
        on_kernel, on_scan = functools.partial(call, "pallas"), functools.partial(call, "scan")
        yield name, functools.partial(_compare, on_kernel, on_scan, tolerance)


def _check_case(case: _cases.Case) -> Outcome:
    try:
        comparison = _gate.compare(case)
    except Exception as failure:
        return _failed(failure)
    return _judge(max(comparison.errors.values()), comparison.tolerance)


def _layer(cell: Any, dtype: str, implementation: Implementation) -> Callable[[], Any]:
    random, hidden = np.random.default_rng(0), cell.hidden_size
    shapes = jax.eval_shape(lambda: cell.init(jax.random.key(0), 16))
    params = jax.tree.map(lambda x: random.uniform(-1, 1, x.shape) / np.sqrt(hidden), shapes)
    floats = params, random.normal(size=(BATCH, STEPS, 16))
    floats = jax.tree.map(lambda x: x.astype(jnp.dtype(dtype)), floats)

    def loss(params: Any, xs: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        _, ys = jrnn.run(cell, params, xs, lengths=lengths, implementation=implementation)
        return jnp.square(ys.astype(jnp.float32)).sum(), ys

    lengths = random.integers(STEPS // 2, STEPS + 1, BATCH, np.int32)
    return _compile(jax.grad(loss, (0, 1), has_aux=True), *floats, lengths)


def _ctc(implementation: Implementation) -> Callable[[], Any]:
    loss = functools.partial(jrnn.ctc_loss, implementation=implementation)
    return _compile(_with_gradient(loss), *_logits_and_labels((3 * STEPS,), STEPS))


def _alignment(implementation: Implementation) -> Callable[[], Any]:
    def path(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return jrnn.ctc_align(logits, labels, implementation=implementation).path

    return _compile(path, *_logits_and_labels((3 * STEPS,), STEPS))


def _transducer(implementation: Implementation) -> Callable[[], Any]:
    loss, length = functools.partial(jrnn.rnnt_loss, implementation=implementation), STEPS // 2
    return _compile(_with_gradient(loss), *_logits_and_labels((STEPS, length + 1), length))


def _logits_and_labels(positions: tuple[int, ...], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Logits `[B, *positions, V]` and labels `[B, length]`."""
    random = np.random.default_rng(0)
    logits = random.standard_normal((BATCH, *positions, _CLASSES), np.float32)
    return logits, random.integers(1, _CLASSES, (BATCH, length), np.int32)


def _with_gradient(loss: Callable[..., jax.Array]) -> Callable[..., Any]:
    def total(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        losses = loss(logits, labels)
        return losses.sum(), losses[:, None]

    return jax.grad(total, has_aux=True)


def _compile(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return functools.partial(
        jax.jit(function).lower(*arguments).compile(), *jax.device_put(arguments)
    )


def _compare(on_kernel: Callable[[], Any], on_scan: Callable[[], Any], tolerance: float) -> Outcome:
    """Each argument compiles a call that returns values, and any gradients."""
    try:
        calls = on_kernel(), on_scan()
        errors = jax.tree.map(worst_error, *(call() for call in calls))
        kernel_time, scan_time = map(_seconds, calls)
    except NoScheduleError:
        return Outcome(True, "not used on this GPU")
    except Exception as failure:
        return _failed(failure)
    speed = f", {scan_time / kernel_time:.1f} times scan's speed"
    return _judge(max(jax.tree.leaves(errors)), tolerance, speed)


def _failed(failure: Exception) -> Outcome:
    """An error is reported and not raised, since the other checks belong in the report too."""
    return Outcome(False, f"FAILED: {type(failure).__name__}: {failure}")


def _judge(error: float, tolerance: float, remark: str = "") -> Outcome:
    if not error <= tolerance:
        return Outcome(False, f"MISMATCH: error {error:.0e}, over {tolerance:.0e}")
    return Outcome(True, f"ok, error {error:.0e}{remark}")


def _seconds(call: Callable[[], Any]) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=5))
