"""The forward kernel: the whole loop over time in one launch.

A thread keeps its units' state in registers. Threads meet only in the recurrent product.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.arrays import Controls, Saved
from pallas_kernels.recurrence.gates import Gates, Operands
from pallas_kernels.recurrence.mailboxes import GridScratch, grid_scratch
from pallas_kernels.recurrence.pairs import Pair, add, by_plane, by_unit, drop_out, select
from pallas_kernels.recurrence.plan import Plan
from pallas_kernels.recurrence.seats import RESET_AFTER
from pallas_kernels.recurrence.sweep import Step, Sweep
from pallas_kernels.recurrence.weights import arrange_weights
from pallas_kernels.simt import Machine, Value, launch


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

    def kernel(gpu: Machine, inputs: Any, outputs: Any, updated: Any) -> None:
        projected, weights, bias, unit_params, initial, controls = inputs
        final, ys, saved, parcels = outputs
        if save:
            projected = updated[0]
        scratch = GridScratch(parcels, updated[1])
        sweep = Sweep(gpu, plan, weights, scratch, [projected], controls.flags, reverse)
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
        states = load_state(initial)
        first = [[drop_out(state[0], factor)] for state, factor in zip(states, keep, strict=True)]
        states = sweep.run(steps, states, first, prepare, advance, targets)
        for seat, state in zip(seats, states, strict=True):
            for buffer, part in zip(final, state, strict=True):
                seat.store_planes(buffer, seat.batch_row, [part])

    scratch, weights = grid_scratch(plan), arrange_weights(recurrent_kernel, plan)
    final = [jax.ShapeDtypeStruct(part.shape, jnp.float32) for part in state]
    saved = Saved(
        None, planes(len(gates.separate)), planes(1), [planes(1, jnp.float32)] * len(kept)
    )
    (final, ys, saved, _), (from_input, _) = launch(
        kernel,
        plan.grid("recurrence_forward"),
        inputs=(None if save else projected, weights, bias, unit_params, state, controls),
        outputs=(final, planes(1), saved if save else None, scratch.parcels),
        updated=(projected if save else None, scratch.counters),
    )
    return final, ys, saved._replace(from_input=from_input) if save else None
