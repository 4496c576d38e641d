"""Launches the forward or the backward kernel as its plan says."""

import jax

from pallas_kernels.recurrence.persistent import launch_once
from pallas_kernels.recurrence.plan import Plan
from pallas_kernels.recurrence.stepwise import launch_steps
from pallas_kernels.recurrence.sweep import Arrays, Kernel


def launch_sweep(
    kernel: Kernel, plan: Plan, recurrent_kernel: jax.Array, steps: int, arrays: Arrays
) -> Arrays:
    """Takes `steps` products with the `[directions, H, gates, H]` weights, each before a step."""
    launch = launch_steps if plan.schedule == "step" else launch_once
    return launch(kernel, plan, recurrent_kernel, steps, arrays)
