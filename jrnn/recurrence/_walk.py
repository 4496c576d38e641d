"""Runs a nest of layers, cell by cell."""

import dataclasses

import jax
import jax.numpy as jnp

from jrnn.cells._cell import Cell
from jrnn.cells._key import LayerKey
from jrnn.cells._layer import Layer, State
from jrnn.recurrence._bidirectional import MERGES, Bidirectional
from jrnn.recurrence._dropout import dropout, split_key
from jrnn.recurrence._engines import Call, Direction, run_cell
from jrnn.recurrence._reversed import Reversed
from jrnn.recurrence._stack import Stack


def run_layer(
    layer: Layer, direction: Direction, xs: jax.Array, call: Call
) -> tuple[State, jax.Array]:
    """Runs any layer over `xs [B, T, D]`."""
    if isinstance(layer, Stack):
        return _run_stack(layer, direction, xs, call)
    if isinstance(layer, Bidirectional):
        return _run_both_ways(layer, direction, xs, call)
    if isinstance(layer, Reversed):
        turned = dataclasses.replace(direction, reverse=not direction.reverse)
        return run_layer(layer.cell, turned, xs, call)
    assert isinstance(layer, Cell)
    (state,), ys = run_cell(layer, (direction,), xs, call)
    return state, ys


def _run_stack(
    stack: Stack, whole: Direction, xs: jax.Array, call: Call
) -> tuple[State, jax.Array]:
    keys = split_key(whole.key, 2 * len(stack.layers))
    states = []
    for index, layer in enumerate(stack.layers):
        input_key, layer_key = keys[2 * index : 2 * index + 2]
        if index and stack.dropout and input_key is not None:
            xs = dropout(input_key, xs, stack.dropout)
        part = Direction(whole.params[index], whole.state[index], layer_key, whole.reverse)
        state, xs = run_layer(layer, part, xs, call)
        states.append(state)
    return tuple(states), xs


def _run_both_ways(
    layer: Bidirectional, whole: Direction, xs: jax.Array, call: Call
) -> tuple[State, jax.Array]:
    reverse = (whole.reverse, not whole.reverse)
    directions = tuple(map(Direction, whole.params, whole.state, split_key(whole.key, 2), reverse))
    forward, backward = layer._directions
    if isinstance(forward, Cell) and LayerKey(forward) == LayerKey(backward):
        # The kernel takes both in one launch.
        states, ys = run_cell(forward, directions, xs, call)
        if layer.merge == "concat":
            return states, ys
        return states, MERGES[layer.merge](*jnp.split(ys, 2, axis=-1))
    forward_state, forward_ys = run_layer(forward, directions[0], xs, call)
    backward_state, backward_ys = run_layer(backward, directions[1], xs, call)
    return (forward_state, backward_state), MERGES[layer.merge](forward_ys, backward_ys)
