"""The switch that sends kernels to the CPU simulator instead of the GPU."""

from contextlib import AbstractContextManager

import jax

# A user context is part of jit's cache key, so a trace is never reused across the switch.
_simulating = jax.make_user_context(default_value=False)


def simulate() -> AbstractContextManager[None]:
    """Runs the kernels traced inside this context on the simulator."""
    return _simulating(True)


def simulating() -> bool:
    """Whether kernels traced now run on the simulator."""
    return _simulating.value
