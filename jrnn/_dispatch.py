"""The choice between lax.scan and the fused kernels, and the report of what was chosen."""

import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any, Literal

import jax

from jrnn import _checks, _platform
from jrnn._errors import FallbackWarning, UnsupportedError
from jrnn._pytrees import call_as_pytree, split_arrays
from pallas_kernels import simulating, target

Implementation = Literal["scan", "pallas"]

_VARIABLE = "JRNN_IMPLEMENTATION"  # in the environment: what implementation=None means


class NoFallback(str):
    """A reason to take scan that needs neither a warning nor an error, such as its speed."""


@dataclasses.dataclass(frozen=True)
class Decision:
    """Which implementation one call takes, and why.

    Attributes:
        operation: The function's name, such as `"run"` or `"ctc_loss"`.
        layer: The layer being run, the step of a scan, or None for a loss.
        shape: The shape of the inputs or the logits. For a scan, T and its largest carry's shape.
        implementation: `"scan"` or `"pallas"`.
        reason: Why, in words.
    """

    operation: str
    layer: Any
    shape: tuple[int, ...]
    implementation: Implementation
    reason: str

    def __str__(self) -> str:
        subject = _subject(self.operation, self.layer)
        return f"{subject} on {self.shape}: {self.implementation} ({self.reason})"


class Decisions(list[Decision]):
    """A list of decisions that prints one a line."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no call to jrnn.run, to a scan, a loss or an alignment"


class _Report:
    """What one `explain` call has seen. Compared by identity, so no cached trace matches it."""

    def __init__(self) -> None:
        self.decisions = Decisions()


_report = jax.make_user_context(default_value=None)
_filters_when_warned: dict[str, object] = {}


def choose(operation: str, **call: Any) -> Implementation:
    """`decide`. But inside `explain` nothing will run, and scan can be traced on any machine."""
    decision = decide(operation, **call)
    return "scan" if explaining() else decision.implementation


def explaining() -> bool:
    return _report.value is not None


def decide(
    operation: str,
    *,
    layer: Any,
    shape: tuple[int, ...],
    requested: str | None,
    reason: Callable[[], str | None],
    schedules: Callable[[], str] | None = None,
) -> Decision:
    """Picks the implementation of one call, and tells the user of a slow path.

    Args:
        operation: The public function that asks.
        layer: Its layer, or None.
        shape: The shape of its main argument.
        requested: The user's `implementation` argument.
        reason: Says why the kernel can't take this call, or returns None if it can. It is asked
            only where kernels run.
        schedules: Says how the kernels would run the call. Only `explain` asks.
    """
    decision = _decide(operation, layer, tuple(shape), requested, reason)
    if (report := _report.value) is not None:
        if schedules and decision.implementation == "pallas":
            with target.pin_target(target.assumed_target() or target.current_target()):
                decision = dataclasses.replace(decision, reason=f"{decision.reason}: {schedules()}")
        if decision not in report.decisions:
            report.decisions.append(decision)
        return decision
    passed_over = decision.implementation == "scan" and may_choose_by_speed(requested)
    is_fallback = passed_over and not isinstance(decision.reason, NoFallback)
    if is_fallback and (simulating() or _platform.on_gpu()):
        warn_of_fallback(_subject(operation, layer), decision.reason)
    return decision


def default_implementation() -> str | None:
    """What the environment says that `implementation=None` means, if it says anything."""
    name = os.environ.get(_VARIABLE) or None
    if name not in (None, "scan", "pallas"):
        raise ValueError(f"{_VARIABLE} is {name!r}. Set it to scan or pallas, or unset it.")
    return name


def may_choose_by_speed(requested: str | None) -> bool:
    """Whether the user has left the implementation to jrnn."""
    return not (requested or default_implementation())


def warn_of_fallback(subject: str, reason: str) -> None:
    """Tells the user that `subject` runs on scan where a kernel was to be expected."""
    _warn_once(
        f"{subject} falls back to lax.scan, which is much slower: {reason}. "
        'Pass implementation="scan" to accept that.'
    )


def symbolic_reason(*shapes: tuple[int, ...]) -> str | None:
    """Why no kernel takes these shapes, if they are symbolic ones from `jax.export`."""
    if _checks.is_symbolic(*shapes):
        return "the kernel is built for fixed sizes, and the shape is symbolic"
    return None


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Decisions:
    """Tells which implementation each `run`, scan, loss and alignment inside a function takes.

    The function is traced, never compiled or run, and its arguments are left as they were. That
    holds for a `jax.jit` that has been called before, too. No `FallbackWarning` is given. Inside
    `assume_gpu`, the answers are for that GPU.

    Args:
        fn: Any function, or a Flax NNX module.
        *args: Its arguments. Arrays and `jax.ShapeDtypeStruct`s anywhere inside them are made
            abstract; all else is passed as it is.
        **kwargs: Its keyword arguments, treated likewise.

    Returns:
        A list of the distinct decisions, in the order first seen. Each has `.operation`, `.layer`,
        `.shape`, `.implementation` and `.reason`. It prints as one line a decision.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> cell = jrnn.LSTMCell(8)
        >>> params = cell.init(jax.random.key(0), 3)
        >>> xs = jnp.ones((2, 5, 3))
        >>> (decision,) = jrnn.explain(jrnn.run, cell, params, xs, implementation="scan")
        >>> decision.operation, decision.shape, decision.implementation
        ('run', (2, 5, 3), 'scan')
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be callable, but got {type(fn).__name__}. "
            "Pass the function and then its arguments: explain(fn, *args)."
        )
    # fn is flattened too, so that a module which updates itself works on a copy.
    arrays, with_arrays = split_arrays(call_as_pytree(fn, args, kwargs))

    def call(arrays: list[Any]) -> None:
        fn, args, kwargs = with_arrays(arrays)
        fn(*args, **kwargs)

    report = _Report()
    with _report(report):
        jax.eval_shape(call, arrays)
    return report.decisions


def _decide(
    operation: str,
    layer: Any,
    shape: tuple[int, ...],
    requested: str | None,
    reason: Callable[[], str | None],
) -> Decision:
    _checks.option("implementation", requested, (None, "scan", "pallas"))
    wanted = requested or default_implementation()
    request = f'implementation="{wanted}"' if requested else f"{_VARIABLE}={wanted}"
    if wanted == "scan":
        return Decision(operation, layer, shape, "scan", f"{request} was given")
    obstacle = find_obstacle(reason)
    if obstacle is None:
        return Decision(operation, layer, shape, "pallas", "the fused kernel applies")
    if wanted == "pallas" and not isinstance(obstacle, NoFallback):
        raise UnsupportedError(
            f"{request} can't serve {_subject(operation, layer)}: {obstacle}. "
            f"Leave {'implementation' if requested else _VARIABLE} out to fall back to lax.scan."
        )
    return Decision(operation, layer, shape, "scan", obstacle)


def find_obstacle(reason: Callable[[], str | None]) -> str | None:
    """Why the kernel can't take a call, on this machine or on the GPU that `explain` assumes."""
    if explaining() and (assumed := target.assumed_target()):
        with target.pin_target(assumed):
            return reason()
    return _platform.unsupported_reason() or reason()


def _subject(operation: str, layer: Any) -> str:
    return operation if layer is None else f"{operation} of {layer!r}"


def _warn_once(message: str) -> None:
    """Warns at the user's own line, once however many layers, directions and calls share a cause.

    `warnings.catch_warnings` installs a new list of filters, so each such block hears it afresh.
    """
    if _filters_when_warned.get(message) is warnings.filters:
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("jrnn", "jax", "flax"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FallbackWarning, stacklevel=level)
    _filters_when_warned[message] = warnings.filters
