"""Relative error, and how much of it each number type is allowed."""

import jax
import jax.numpy as jnp
import numpy as np

_TOLERANCES = {"float64": 1e-10, "float32": 1e-5, "tf32": 3e-3, "float16": 5e-3, "bfloat16": 3e-2}
_LOCAL_FACTOR = 5  # the worst of many vectors is this much further off than all together


def tolerance(dtype=jnp.float32):
    """The relative error allowed against float64 when matmuls run in `dtype` on this machine."""
    name = jnp.dtype(dtype).name
    if name == "float32" and jax.default_backend() == "gpu":
        name = "float32" if jax.config.jax_default_matmul_precision == "highest" else "tf32"
    return _TOLERANCES[name]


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


def worst_local_error(actual, expected):
    """The largest relative error of a vector along the last axis: of one step of one row, say.

    A vector that is smaller than the root mean square of them all is judged against that.
    """
    actual, expected = (
        np.nan_to_num(np.atleast_1d(np.asarray(each).astype(float)), posinf=0, neginf=0)
        for each in (actual, expected)
    )
    if not expected.any():
        return float(np.linalg.norm(actual))
    errors, sizes = (np.linalg.norm(each, axis=-1) for each in (actual - expected, expected))
    return float(np.max(errors / np.maximum(sizes, np.sqrt(np.mean(sizes**2)))))


def assert_close(actual, expected, limit=None):
    """Asserts equal pytree structure and, leaf by leaf, a relative error of at most `limit`.

    The limit is float32's unless given. Each row and step is judged by itself too, as a few wrong
    ones would be lost in the norm of a large array.
    """
    limit = tolerance() if limit is None else limit
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, leaf), wanted in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name, error = jax.tree_util.keystr(path), relative_error(leaf, wanted)
        assert error <= limit, f"{name}: error {error:.2e} > {limit:.0e}"
        error, local_limit = worst_local_error(leaf, wanted), _LOCAL_FACTOR * limit
        assert error <= local_limit, f"{name}: error {error:.2e} > {local_limit:.1e} in one vector"
