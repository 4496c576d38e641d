"""Relative error, and how much of it each number type is allowed."""

import jax
import jax.numpy as jnp
import numpy as np


def tolerance(dtype=jnp.float32):
    """The relative error allowed against float64 when matmuls run in `dtype` on this machine."""
    name = jnp.dtype(dtype).name
    if name == "float32" and jax.default_backend() == "gpu":
        name = "float32" if jax.config.jax_default_matmul_precision == "highest" else "tf32"
    return {"float64": 1e-10, "float32": 1e-5, "tf32": 3e-3, "float16": 3e-2, "bfloat16": 3e-2}[
        name
    ]


def relative_error(actual, expected):
    """|actual - expected| / |expected| in the 2-norm, or |actual| where `expected` is all zero.

    Infinities and NaNs must stand in the same places, or the error is infinite.
    """
    actual, expected = np.asarray(actual).astype(float), np.asarray(expected).astype(float)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    finite = np.isfinite(expected)
    same_special_values = np.array_equal(actual[~finite], expected[~finite], equal_nan=True)
    if not same_special_values or not np.isfinite(actual[finite]).all():
        return np.inf
    actual, expected = actual[finite], expected[finite]
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0))


def assert_close(actual, expected, limit=None):
    """Asserts equal pytree structure and, leaf by leaf, a relative error of at most `limit`.

    The limit is float32's unless given.
    """
    limit = tolerance() if limit is None else limit
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, leaf), wanted in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        error = relative_error(leaf, wanted)
        assert error <= limit, f"{jax.tree_util.keystr(path)}: error {error:.2e} > {limit:.0e}"
