"""From a step in JAX to a program for one row. It knows nothing of cells, threads or GPUs."""
