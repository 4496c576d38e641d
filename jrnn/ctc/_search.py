"""Runs a search for paths, written for one row, on a checked batch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jrnn import _checks
from jrnn.ctc._arguments import Frames
from jrnn.ctc._rows import map_rows

Result = TypeVar("Result")


def search_rows(
    search: Callable[..., Result], frames: Frames, *others: Array, **options: int
) -> Result:
    """Maps `search(logits, length, *others, blank_id=, **options)`, whose result has `.scores`.

    Rows that aren't valid, or that score NaN, come back as NaN and -1 throughout.
    """
    static = (("blank_id", frames.blank_id), *options.items())
    return _search_rows(search, static, frames.valid, frames.logits, frames.lengths, *others)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _search_rows(
    search: Callable[..., Any],
    options: tuple[tuple[str, int], ...],
    valid: Array | None,
    logits: Array,
    *others: Array,
) -> Any:
    def search_row(*row: Array) -> Any:
        result = search(*row, **dict(options))
        return _checks.spoil_rows(result, ~jnp.isnan(result.scores).any())

    results = map_rows(search_row, logits, *others, batch_rank=logits.ndim - 2)
    return _checks.spoil_rows(results, valid)
