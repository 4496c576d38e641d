"""The primitives that only move or copy entries, applied to NumPy arrays that number them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_IDENTITIES = {"copy", "name", "sharding_constraint", "optimization_barrier"}
MOVES = {
    *_IDENTITIES,
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile"),
    *("slice", "split", "unstack", "concatenate", "stack", "pad"),
}


def move(equation: Any, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The results of an equation of `MOVES`."""
    name, options, x = equation.primitive.name, equation.params, operands[0]
    shape = equation.outvars[0].aval.shape
    match name:
        case "broadcast_in_dim":
            kept = options["broadcast_dimensions"]
            added = tuple(axis for axis in range(len(shape)) if axis not in kept)
            return [np.broadcast_to(np.expand_dims(x.transpose(np.argsort(kept)), added), shape)]
        case "reshape" | "squeeze":
            order = options["dimensions"] if name == "reshape" else None
            return [x.transpose(order or range(x.ndim)).reshape(shape)]
        case "transpose":
            return [x.transpose(options["permutation"])]
        case "rev":
            return [np.flip(x, options["dimensions"])]
        case "tile":
            return [np.tile(x, options["reps"])]
        case "slice":
            strides = options["strides"] or [1] * x.ndim
            return [x[*map(slice, options["start_indices"], options["limit_indices"], strides)]]
        case "split":
            return np.split(x, np.cumsum(options["sizes"])[:-1], options["axis"])
        case "unstack":
            return [np.asarray(part) for part in np.moveaxis(x, options["axis"], 0)]
        case "concatenate":
            return [np.concatenate(operands, options["dimension"])]
        case "stack":
            return [np.stack(operands, options["axis"])]
        case "pad":
            return [_pad(x, operands[1], options["padding_config"], shape)]
    return list(operands)


def _pad(x: np.ndarray, fill: np.ndarray, padding: Any, shape: tuple[int, ...]) -> np.ndarray:
    places = [
        low + (between + 1) * np.arange(size)
        for size, (low, _, between) in zip(x.shape, padding, strict=True)
    ]
    inside = [(each >= 0) & (each < size) for each, size in zip(places, shape, strict=True)]
    result = np.full(shape, fill)
    result[np.ix_(*map(np.compress, inside, places))] = x[np.ix_(*inside)]
    return result
