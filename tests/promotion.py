"""A way out of the suite's strict settings, for code that isn't jrnn's own."""

import contextlib

import jax


@contextlib.contextmanager
def default_promotion():
    """JAX's default rules for ranks and types, which users have and other libraries rely on."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
