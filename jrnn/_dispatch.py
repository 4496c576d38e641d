"""The choice between lax.scan and the fused kernels, and the report of what was chosen."""

import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from jrnn import _checks, _platform
from jrnn._errors import FallbackWarning, UnsupportedError
from pallas_kernels import simulating, target

Implementation = Literal["scan", "pallas"]

_VARIABLE = "JRNN_IMPLEMENTATION"  # in the environment: what implementation=None means


@dataclasses.dataclass(frozen=True)
class Decision:
    """Which implementation one call takes, and why.

    Attributes:
        operation: The function's name, such as `"run"` or `"ctc_loss"`.
        layer: The layer being run, or None for a loss.
        shape: The shape of the inputs or the logits.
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
        return "\n".join(map(str, self)) or "no call to jrnn.run, to a loss or to jrnn.ctc_align"


class _Report:
    """What one `explain` call has seen. Compared by identity, so no cached trace matches it."""

    def __init__(self) -> None:
        self.decisions = Decisions()


_report = jax.make_user_context(default_value=None)
_filters_when_warned: dict[str, object] = {}


def choose(
    operation: str,
    *,
    layer: Any,
    shape: tuple[int, ...],
    requested: str | None,
    reason: Callable[[], str | None],
    expects_kernel: bool = True,
) -> Implementation:
    """Picks the implementation of one call, and tells the user of a slow path.

    Args:
        operation: The public function that asks.
        layer: Its layer, or None.
        shape: The shape of its main argument.
        requested: The user's `implementation` argument.
        reason: Says why the kernel can't take this call, or returns None if it can. It is asked
            only where kernels run.
        expects_kernel: False where scan is chosen for its speed.
    """
    decision = _decide(operation, layer, tuple(shape), requested, reason)
    if (report := _report.value) is not None:
        if decision not in report.decisions:
            report.decisions.append(decision)
        return "scan"  # nothing will run, and scan can be traced on any machine
    passed_over = decision.implementation == "scan" and not (requested or default_implementation())
    if passed_over and expects_kernel and (simulating() or _platform.on_gpu()):
        warn_of_fallback(_subject(operation, layer), decision.reason)
    return decision.implementation


def default_implementation() -> str | None:
    """What the environment says that `implementation=None` means, if it says anything."""
    name = os.environ.get(_VARIABLE) or None
    if name not in (None, "scan", "pallas"):
        raise ValueError(f"{_VARIABLE} is {name!r}. Set it to scan or pallas, or unset it.")
    return name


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
    """Tells which implementation each `run`, loss and alignment inside a function takes, and why.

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
    if inspect.ismethod(fn):
        args, fn = (fn.__self__, *args), fn.__func__
    leaves, tree = jax.tree.flatten((fn, args, kwargs))
    arrays = {index: leaf for index, leaf in enumerate(leaves) if _is_array(leaf)}

    def call(arrays: dict[int, Any]) -> None:
        fn, args, kwargs = jax.tree.unflatten(
            tree, [arrays.get(*each) for each in enumerate(leaves)]
        )
        fn(*args, **kwargs)

    report = _Report()
    with _report(report):
        jax.eval_shape(call, arrays)
    return report.decisions


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"  # JAX has no type for objects and strings
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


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
    obstacle = _obstacle(reason)
    if obstacle is None:
        return Decision(operation, layer, shape, "pallas", "the fused kernel applies")
    if wanted == "pallas":
        raise UnsupportedError(
            f"{request} can't serve {_subject(operation, layer)}: {obstacle}. "
            f"Leave {'implementation' if requested else _VARIABLE} out to fall back to lax.scan."
        )
    return Decision(operation, layer, shape, "scan", obstacle)


def _obstacle(reason: Callable[[], str | None]) -> str | None:
    """Why the kernel can't take a call, on this machine or on the GPU that `explain` assumes."""
    if _report.value is not None and (assumed := target.assumed_target()):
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
