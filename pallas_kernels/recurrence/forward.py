"""The forward kernel.

A thread keeps its units' state in registers. Threads wait for each other only in the matmul.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.arrays import Controls, Saved
from pallas_kernels.recurrence.gates import Gates, Operands
from pallas_kernels.recurrence.pairs import Pair, add, by_slice, by_unit, drop_out, select
from pallas_kernels.recurrence.schedules import Schedule
from pallas_kernels.recurrence.thread_tile import RESET_AFTER
from pallas_kernels.recurrence.time_loop import Arrays, Begin, Step
from pallas_kernels.simt import Machine, Value


def saved_state(gates: Gates, controls: Controls) -> tuple[int, ...]:
    """The parts of the state to save. `Saved.hidden` may serve for h, though it is rounded."""
    hidden_serves = controls.dropout_mask is None and not gates.branches
    return tuple(part for part in gates.needed_state if part > 0 or not hidden_serves)


def run_forward(
    gates: Gates,
    schedule: Schedule,
    reverse: Sequence[bool],
    projected: jax.Array,
    recurrent_kernel: jax.Array,
    bias: jax.Array | None,
    unit_params: Sequence[jax.Array],
    state: Sequence[jax.Array],
    controls: Controls,
    *,
    save: bool,
) -> tuple[list[jax.Array], jax.Array, Saved | None]:
    """Runs the recurrence on `projected = xs · W`, and returns the final state and the outputs.

    With `save`, it also returns what `run_backward` needs, reusing the memory of `projected`.
    The gates' operands are saved in its type.
    """
    batch, steps, columns = projected.shape
    kept = saved_state(gates, controls)

    def slices(count: int, dtype: Any = recurrent_kernel.dtype) -> jax.ShapeDtypeStruct | None:
        shape = batch, steps, columns // gates.count * count
        return jax.ShapeDtypeStruct(shape, dtype) if count else None

    def kernel(gpu: Machine, begin: Begin, arrays: Arrays) -> None:
        (projected, bias, unit_params, controls), (ys, saved) = arrays.read, arrays.written
        projected = arrays.rewritten if save else projected
        loop = begin([projected], controls.flags, reverse)
        tiles = loop.tiles

        def load_state(parts: Any) -> list[list[Pair]]:
            return [[tile.load(part, tile.batch_row) for part in parts] for tile in tiles]

        biases = tiles[0].load_slices(bias, 0)
        params = by_unit([tiles[0].load(param, 0) for param in unit_params])
        dropout_mask = [tile.load_slices(controls.dropout_mask, tile.batch_row) for tile in tiles]
        fresh = load_state(controls.reset_state or [])

        def prepare(step: Value, flags: Value, inputs: list[list[Pair]]) -> Any:
            return flags, list(map(add, inputs[0], biases)) if biases else inputs[0]

        def advance(index: int, state: list[Pair], prepared: Any, product: list[Pair]) -> Step:
            flags, from_input = prepared
            from_hidden = [product[gate] for gate in gates.separate]
            from_input = [
                pair if gate in gates.separate else add(pair, product[gate])
                for gate, pair in enumerate(from_input)
            ]
            units = zip(params, *map(by_unit, (state, from_input, from_hidden)), strict=True)
            real = tiles[index].real_units(flags)
            new, output = [], []
            for unit, operands in enumerate(map(Operands._make, units)):
                stepped = gates.apply(gpu, operands)
                output.append(jnp.where(real[unit], stepped[0], 0))
                stepped = select(real[unit], stepped, operands.state)
                if fresh[index]:
                    stepped = select(flags & RESET_AFTER != 0, by_unit(fresh[index])[unit], stepped)
                new.append(stepped)
            results = [[output]]
            if save:
                results += [from_input, [drop_out(state[0], dropout_mask[index])]]
                results += [[state[part]] for part in kept] + [from_hidden] * bool(from_hidden)
            state = by_slice(new)
            return Step(state, [drop_out(state[0], dropout_mask[index])], results)

        targets = [ys]
        if save:
            targets += [projected, saved.hidden, *saved.state]
            targets += [saved.from_hidden] * bool(gates.separate)
        states = load_state(arrays.initial)
        first = [
            [drop_out(state[0], factor)] for state, factor in zip(states, dropout_mask, strict=True)
        ]
        states = loop.run(states, first, prepare, advance, targets)
        for tile, state in zip(tiles, states, strict=True):
            for buffer, part in zip(arrays.final, state, strict=True):
                tile.store_slices(buffer, tile.batch_row, [part])

    saved = Saved(
        from_input=None,
        from_hidden=slices(len(gates.separate), projected.dtype),
        hidden=slices(1),
        state=[slices(1, jnp.float32)] * len(kept),
    )
    arrays = Arrays(
        read=(None if save else projected, bias, unit_params, controls),
        rewritten=projected if save else None,
        written=(slices(1), saved if save else None),
        initial=list(state),
        final=[jax.ShapeDtypeStruct(part.shape, jnp.float32) for part in state],
    )
    arrays = schedule.launch(kernel, recurrent_kernel, steps, arrays)
    ys, saved = arrays.written
    return arrays.final, ys, saved._replace(from_input=arrays.rewritten) if save else None
