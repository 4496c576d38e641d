"""What `checkpoint_every` saves and costs in a backward pass over a long sequence."""

import jax
from harness import Measure, milliseconds, normal

import jrnn

SHAPE, EVERY = (2, 100_000, 32), 1000

# The outputs and their gradient are whole sequences, which no checkpoint can spare.
LOSSES = {
    "the final state": lambda state, ys: state.h.sum(),
    "the squared outputs": lambda state, ys: (ys**2).sum(),
}
# Scan takes seconds on a GPU, so it gets one loss.
CASES = [
    (implementation, loss, every)
    for implementation, losses in {"pallas": LOSSES, "scan": ["the final state"]}.items()
    for loss in losses
    for every in (None, EVERY)
]


def job(implementation: str, loss: str, every: int | None) -> Measure:
    cell = jrnn.LSTMCell(SHAPE[-1])
    arguments = cell.init(jax.random.key(0), SHAPE[-1]), jax.device_put(normal(SHAPE, 0))

    def objective(params, xs):
        options = {"implementation": implementation, "checkpoint_every": every}
        return LOSSES[loss](*jrnn.run(cell, params, xs, **options))

    gradient = jax.jit(jax.grad(objective, argnums=(0, 1))).lower(*arguments).compile()
    return lambda: {
        "ms": milliseconds(lambda: gradient(*arguments)),
        "temporary_bytes": gradient.memory_analysis().temp_size_in_bytes,
    }
