"""Runs a nest of layers, cell by cell."""

import dataclasses

import jax

from jrnn.cells._cell import Cell
from jrnn.cells._key import LayerKey
from jrnn.cells._layer import Layer, Output, State
from jrnn.recurrence._bidirectional import Bidirectional, merged
from jrnn.recurrence._dropout import dropout, split_key
from jrnn.recurrence._engines import Options, run_cell
from jrnn.recurrence._reversed import Reversed
from jrnn.recurrence._rows import Direction
from jrnn.recurrence._stack import Stack, next_input


def run_layer(
    layer: Layer, direction: Direction, xs: jax.Array, options: Options
) -> tuple[State, Output]:
    """Runs any layer over `xs [B, T, D]`."""
    if isinstance(layer, Stack):
        return _run_stack(layer, direction, xs, options)
    if isinstance(layer, Bidirectional):
        return _run_both_ways(layer, direction, xs, options)
    if isinstance(layer, Reversed):
        turned = dataclasses.replace(direction, reverse=not direction.reverse)
        return run_layer(layer.cell, turned, xs, options)
    assert isinstance(layer, Cell)
    (state,), ys = run_cell(layer, [direction], xs, options)
    return state, ys


def _run_stack(
    stack: Stack, whole: Direction, xs: jax.Array, options: Options
) -> tuple[State, Output]:
    keys = split_key(whole.key, 2 * len(stack.layers))
    states = []
    for index, layer in enumerate(stack.layers):
        input_key, layer_key = keys[2 * index : 2 * index + 2]
        if index:
            xs = next_input(stack.layers[index - 1], xs, rank=3)
            if stack.dropout and input_key is not None:
                xs = dropout(input_key, xs, stack.dropout)
        state, xs = run_layer(layer, _part(whole, index, layer_key, whole.reverse), xs, options)
        states.append(state)
    return tuple(states), xs


def _run_both_ways(
    layer: Bidirectional, whole: Direction, xs: jax.Array, options: Options
) -> tuple[State, Output]:
    keys = split_key(whole.key, 2)
    first, second = (
        _part(whole, 0, keys[0], whole.reverse),
        _part(whole, 1, keys[1], not whole.reverse),
    )
    forward, backward = layer._directions
    if isinstance(forward, Cell) and LayerKey(forward) == LayerKey(backward):
        # The kernel takes both in one launch.
        return run_cell(forward, [first, second], xs, options, layer.merge)
    forward_state, forward_ys = run_layer(forward, first, xs, options)
    backward_state, backward_ys = run_layer(backward, second, xs, options)
    return (forward_state, backward_state), merged(layer.merge, forward_ys, backward_ys)


def _part(whole: Direction, index: int, key: jax.Array | None, reverse: bool) -> Direction:
    """The pass of one of the layers inside another, whose parameters and states are tuples."""
    state, reset_state = whole.inputs.state[index], whole.inputs.reset_state
    reset_state = None if reset_state is None else reset_state[index]
    inputs = dataclasses.replace(whole.inputs, state=state, reset_state=reset_state)
    return Direction(whole.params[index], inputs, key, reverse)
