"""From a step in `jax.numpy` to the graph that the kernels run. `step.py` is the way in."""
