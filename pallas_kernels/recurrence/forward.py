"""The forward kernel.

A thread keeps its units' state in registers. Threads meet only in the recurrent product.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.arrays import Controls, Saved
from pallas_kernels.recurrence.gates import Gates, Operands
from pallas_kernels.recurrence.pairs import Pair, add, by_plane, by_unit, drop_out, select
from pallas_kernels.recurrence.plan import Plan
from pallas_kernels.recurrence.schedules import launch_sweep
from pallas_kernels.recurrence.seats import RESET_AFTER
from pallas_kernels.recurrence.sweep import Arrays, Begin, Step
from pallas_kernels.simt import Machine, Value


def saved_state(gates: Gates, controls: Controls) -> tuple[int, ...]:
    """The parts of the state to save. Without dropout, h is there already as `Saved.hidden`."""
    return tuple(part for part in gates.needed_state if part > 0 or controls.keep is not None)


def sweep_forward(
    gates: Gates,
    plan: Plan,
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

    With `save`, it also returns what `sweep_backward` needs, reusing the memory of `projected`.
    """
    batch, steps, columns = projected.shape
    kept = saved_state(gates, controls)

    def planes(count: int, dtype: Any = projected.dtype) -> jax.ShapeDtypeStruct | None:
        shape = batch, steps, columns // gates.count * count
        return jax.ShapeDtypeStruct(shape, dtype) if count else None

    def kernel(gpu: Machine, begin: Begin, arrays: Arrays) -> None:
        (projected, bias, unit_params, controls), (ys, saved) = arrays.read, arrays.written
        projected = arrays.rewritten if save else projected
        sweep = begin([projected], controls.flags, reverse)
        seats = sweep.seats

        def load_state(parts: Any) -> list[list[Pair]]:
            return [[seat.load(part, seat.batch_row) for part in parts] for seat in seats]

        biases = seats[0].load_planes(bias, 0)
        params = by_unit([seats[0].load(param, 0) for param in unit_params])
        keep = [seat.load_planes(controls.keep, seat.batch_row) for seat in seats]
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
            real = seats[index].real_units(flags)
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
                results += [from_input, [drop_out(state[0], keep[index])]]
                results += [[state[part]] for part in kept] + [from_hidden] * bool(from_hidden)
            state = by_plane(new)
            return Step(state, [drop_out(state[0], keep[index])], results)

        targets = [ys]
        if save:
            targets += [projected, saved.hidden, *saved.state]
            targets += [saved.from_hidden] * bool(gates.separate)
        states = load_state(arrays.initial)
        first = [[drop_out(state[0], factor)] for state, factor in zip(states, keep, strict=True)]
        states = sweep.run(states, first, prepare, advance, targets)
        for seat, state in zip(seats, states, strict=True):
            for buffer, part in zip(arrays.final, state, strict=True):
                seat.store_planes(buffer, seat.batch_row, [part])

    saved = Saved(
        None, planes(len(gates.separate)), planes(1), [planes(1, jnp.float32)] * len(kept)
    )
    arrays = Arrays(
        read=(None if save else projected, bias, unit_params, controls),
        rewritten=projected if save else None,
        written=(planes(1), saved if save else None),
        initial=list(state),
        final=[jax.ShapeDtypeStruct(part.shape, jnp.float32) for part in state],
    )
    arrays = launch_sweep(kernel, plan, recurrent_kernel, steps, arrays)
    ys, saved = arrays.written
    return arrays.final, ys, saved._replace(from_input=arrays.rewritten) if save else None
