"""Levenshtein distance, for error rates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jrnn import _checks
from jrnn._logits._arguments import Integers, all_valid, check_lengths, check_sequences
from jrnn._logits._frames import real_steps
from jrnn._logits._rows import map_rows


def edit_distance(
    a: Integers,
    b: Integers,
    *,
    a_lengths: Integers | None = None,
    b_lengths: Integers | None = None,
) -> Array:
    """The fewest insertions, deletions and substitutions that turn each row of `a` into `b`'s.

    Args:
        a: Integers `[B, M]`, with any number of batch axes.
        b: Integers `[B, N]`.
        a_lengths: The number of real entries in each row of `a`, `[B]`. None means all but any
            -1s at its end, which is how decoders pad.
        b_lengths: The same for `b`.

    Returns:
        The distances, int32 `[B]`. A row with a bad traced length gives -1.

    Examples:
        >>> import jrnn
        >>> jrnn.edit_distance([[1, 2, 3], [4, 5, -1]], [[1, 3], [4, 5]]).tolist()
        [1, 0]
    """
    a = check_sequences("a", a)
    b = check_sequences("b", b, a.shape[:-1], like="a")
    a_lengths, a_valid = _lengths("a", a, a_lengths)
    b_lengths, b_valid = _lengths("b", b, b_lengths)
    distances = _distances(*_comparable(a, b), a_lengths, b_lengths)
    return _checks.spoil_rows(distances, all_valid(a_valid, b_valid))


def _lengths(
    name: str, entries: _checks.AnyArray, given: Integers | None
) -> tuple[Array, Array | None]:
    if given is None and jnp.issubdtype(entries.dtype, jnp.signedinteger):
        return _up_to_the_last(entries != -1), None
    return check_lengths(f"{name}_lengths", given, entries.shape, of=name)


@jax.jit
def _up_to_the_last(real: Array) -> Array:
    counts = jnp.expand_dims(jnp.arange(real.shape[-1], dtype=jnp.int32) + 1, range(real.ndim - 1))
    return jnp.where(real, counts, 0).max(axis=-1, initial=0)


class _Symbols(NamedTuple):
    """One side's entries, in a type that both sides share."""

    values: Array
    exact: Array  # False where that type can't hold the entry, which then equals no other


def _comparable(a: _checks.AnyArray, b: _checks.AnyArray) -> tuple[_Symbols, _Symbols]:
    dtype = b.dtype if isinstance(b, jax.Array) else a.dtype
    (a, a_exact), (b, b_exact) = _cast(a, dtype), _cast(b, dtype)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        # Renumbered, since JAX would keep only the low 32 bits of entries such as hashed words.
        both = np.concatenate([a, b], axis=-1)
        numbers = np.unique(both, return_inverse=True)[1].reshape(both.shape)
        a, b = np.split(numbers, [a.shape[-1]], axis=-1)
    return _Symbols(jnp.asarray(a), a_exact), _Symbols(jnp.asarray(b), b_exact)


def _cast(entries: _checks.AnyArray, dtype: np.dtype) -> tuple[_checks.AnyArray, Any]:
    cast = entries.astype(dtype)
    return cast, (cast.astype(entries.dtype) == entries) & ((cast < 0) == (entries < 0))


@jax.jit
def _distances(a: _Symbols, b: _Symbols, a_lengths: Array, b_lengths: Array) -> Array:
    sizes = a.values.shape[-1], b.values.shape[-1]
    if not _checks.is_symbolic(sizes) and sizes[0] > sizes[1]:  # the loop runs over a
        a, b, a_lengths, b_lengths = b, a, b_lengths, a_lengths
    return map_rows(_distance, a, b, a_lengths, b_lengths, batch_rank=a_lengths.ndim)


def _distance(a: _Symbols, b: _Symbols, a_length: Array, b_length: Array) -> Array:
    """Fills the usual table a row at a time, holding `distance(a[:i], b[:j]) - j`.

    Less j, an insertion is free, so a whole row's insertions are one running minimum.
    """

    def step(row: Array, entry: tuple[_Symbols, Array]) -> tuple[Array, None]:
        symbol, real = entry
        equal = (symbol.values == b.values) & symbol.exact & b.exact
        substituted = jnp.where(equal, row[:-1] - 1, row[:-1])
        best = jnp.concatenate([row[:1] + 1, jnp.minimum(row[1:] + 1, substituted)])
        return jnp.where(real, lax.cummin(best), row), None

    real = real_steps(a.values.shape[0], a_length)
    # Made from the inputs, so that the carry varies over the same devices as the steps.
    inputs = a.exact.any() | b.exact.any() | real.any()
    first = jnp.zeros_like(inputs, jnp.int32, b.values.shape[0] + 1)
    return lax.scan(step, first, (a, real))[0][b_length] + b_length
