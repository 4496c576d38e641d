"""Whether the kernels run on this machine, and `assume_gpu`, which asks about another."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax

from pallas_kernels import simulating, target

_OLDEST_JAX = (0, 11, 2)


def assume_gpu(name: str) -> AbstractContextManager[None]:
    """A context that plans for the named GPU.

    Inside it, `explain` answers for that GPU on any machine, as a JAX new enough for the kernels
    would. On a real GPU, the kernels run with the instructions that both GPUs have, and with the
    smaller of each limit: shared memory, SMs and cluster size. Elsewhere, calls run as they would
    outside it. A `jax.jit` that has been called before is traced anew.

    Args:
        name: `"T4"`, `"A100"`, `"RTX3090"`, `"L4"`, `"H100"`, `"B200"` or `"RTX5090"`.

    Raises:
        ValueError: If the name is none of those.

    Examples:
        >>> import jax, jax.numpy as jnp, jrnn
        >>> cell = jrnn.LSTMCell(8)
        >>> params = cell.init(jax.random.key(0), 3)
        >>> with jrnn.assume_gpu("A100"):
        ...     [decision] = jrnn.explain(jrnn.run, cell, params, jnp.ones((2, 5, 3)))
        >>> decision.implementation
        'pallas'
    """
    if not isinstance(name, str) or name not in target.TARGETS:
        known = ", ".join(map(repr, target.TARGETS))
        raise ValueError(f"assume_gpu knows no GPU named {name!r}. It knows {known}.")
    return target.assume_target(target.TARGETS[name])


def unsupported_reason() -> str | None:
    """Why no kernel runs on the default device, or None if they do."""
    if simulating():
        return None
    device = target.default_device()
    if not on_gpu():
        return f"the kernels need a CUDA GPU, and the default device is a {device.platform.upper()}"
    if target.Target.of_device(device) is None:
        return (
            f"the kernels need a CUDA GPU of compute capability "
            f"{_dotted(target.OLDEST_CAPABILITY)} or higher, and this is a {device.device_kind}"
        )
    if jax.__version_info__ < _OLDEST_JAX:
        return (
            f"the kernels need JAX {_dotted(_OLDEST_JAX)} or newer, and this is {jax.__version__}"
        )
    return None


def other_gpu_reason(devices: Sequence[Any]) -> str | None:
    """Why the default device's kernels can't run on these devices, or if none are given, on all."""
    default = target.default_device()
    if built_for := target.Target.of_device(default):
        for device in jax.local_devices(backend=default.platform):
            if device in (devices or [device]) and target.Target.of_device(device) != built_for:
                return (
                    f"the kernels are built for the default device, a {default.device_kind}, and "
                    f"it may run on a {device.device_kind}. CUDA_VISIBLE_DEVICES can hide one kind"
                )
    return None


def on_gpu() -> bool:
    """Whether the default device is a GPU of any make."""
    return target.default_device().platform in ("gpu", "cuda")


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
