"""The backward kernel: the forward kernel's steps, last to first.

A thread keeps its units' state cotangent in registers, and sums the gradients of their biases and
unit parameters. Threads meet only in the recurrent product. One idle step at the end takes in the
last product, which belongs to the initial state.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.arrays import Controls, Saved
from pallas_kernels.recurrence.forward import saved_state
from pallas_kernels.recurrence.gates import Gates, Operands
from pallas_kernels.recurrence.pairs import Pair, add, by_plane, by_unit, drop_out, select
from pallas_kernels.recurrence.plan import Plan
from pallas_kernels.recurrence.schedules import launch_sweep
from pallas_kernels.recurrence.seats import RESET_AFTER
from pallas_kernels.recurrence.sweep import Arrays, Begin, Step
from pallas_kernels.simt import Machine, Value


class Cotangents(NamedTuple):
    """The backward kernel's results.

    Attributes:
        from_input, from_hidden: Each step's, as `[B, T, ...]`; one array if no gate is separate.
        state: The initial state's.
        unit_totals: Rows that add up to the gradients of each gate's bias and each unit parameter.
    """

    from_input: jax.Array
    from_hidden: jax.Array
    state: list[jax.Array]
    unit_totals: jax.Array


def backward_sources(gates: Gates, controls: Controls, saved: Saved, d_ys: Any) -> list[Any]:
    """What the kernel reads at each step."""
    h_is_hidden = 0 in gates.needed_state and 0 not in saved_state(gates, controls)
    state = [saved.hidden] * h_is_hidden + list(saved.state)
    return [d_ys, saved.from_input, *state] + [saved.from_hidden] * bool(gates.separate)


def sweep_backward(
    gates: Gates,
    plan: Plan,
    reverse: Sequence[bool],
    saved: Saved,
    recurrent_kernel: jax.Array,
    unit_params: Sequence[jax.Array],
    controls: Controls,
    d_final: Sequence[jax.Array],
    d_ys: jax.Array,
) -> Cotangents:
    """Pulls the cotangents of `sweep_forward`'s results back, reusing `saved.from_input`."""
    steps, columns = d_ys.shape[1:]
    totalled = gates.count + gates.unit_params
    resets = controls.reset_state is not None

    def kernel(gpu: Machine, begin: Begin, arrays: Arrays) -> None:
        saved, unit_params, controls, d_ys = arrays.read
        from_input, d_from_hidden = arrays.rewritten, arrays.written
        (d_final, totals_so_far), (d_initial, unit_totals) = arrays.initial, arrays.final
        sources = backward_sources(gates, controls, saved._replace(from_input=from_input), d_ys)
        sweep = begin(sources, controls.flags, [not flag for flag in reverse])
        seats, zero = sweep.seats, jnp.float32(0)
        params = by_unit([seats[0].load(param, 0) for param in unit_params])
        keep = [seat.load_planes(controls.keep, seat.batch_row) for seat in seats]

        def prepare(step: Value, flags: Value, inputs: list[list[Pair]]) -> Any:
            [d_output], from_input, *rest = inputs
            from_hidden = rest.pop() if gates.separate else []
            known = dict(zip(gates.needed_state, rest, strict=True))
            state = [known.get(part, [[zero, zero]])[0] for part in range(gates.states)]
            units = zip(params, *map(by_unit, (state, from_input, from_hidden)), strict=True)
            slopes = [gates.linearize(gpu, Operands._make(operands)) for operands in units]
            return jnp.where(step < steps, flags, 0), d_output, slopes

        def advance(index: int, carry: Any, prepared: Any, product: list[Pair]) -> Step:
            (d_state, totals), (flags, d_output, slopes) = carry, prepared
            d_state = [add(d_state[0], drop_out(product[0], keep[index])), *d_state[1:]]
            real, units = seats[index].real_units(flags), []
            for unit, d_after in enumerate(by_unit(d_state)):
                if resets:
                    d_after = select(flags & RESET_AFTER == 0, d_after, [zero] * gates.states)
                d_new = [d_after[0] + d_output[unit], *d_after[1:]]
                pulled = gates.pull_back(gpu, slopes[unit], d_new)
                skipped = jax.tree.map(lambda _: zero, pulled)._replace(state=d_after)
                units.append(map(select, [real[unit]] * 4, pulled, skipped))
            d = Operands._make(map(by_plane, zip(*units, strict=True)))
            separate = dict(zip(gates.separate, d.from_hidden, strict=True))
            d_product = [separate.get(gate, pair) for gate, pair in enumerate(d.from_input)]
            totals = list(map(add, totals, [*d.from_input, *d.unit_params]))
            results = [list(d.from_input)] + [d_product] * bool(gates.separate)
            return Step((d.state, totals), d_product, results)

        targets = [from_input] + [d_from_hidden] * bool(gates.separate)
        nothing = [[zero, zero]] * totalled
        carries = [
            ([seat.load(part, seat.batch_row) for part in d_final], nothing) for seat in seats
        ]
        so_far = seats[0].load_planes(totals_so_far, seats[0].thread_row)
        first = [[[zero, zero]] * gates.count] * plan.passes
        carries = sweep.run(carries, first, prepare, advance, targets)
        for seat, (d_state, totals) in zip(seats, carries, strict=True):
            so_far = list(map(add, so_far, totals)) if so_far else totals
            for buffer, part in zip(d_initial, d_state, strict=True):
                seat.store_planes(buffer, seat.batch_row, [part])
        seats[0].store_planes(unit_totals, seats[0].thread_row, so_far)

    read = saved._replace(from_input=None), unit_params, controls._replace(reset_state=None), d_ys
    gate_planes = jax.ShapeDtypeStruct(saved.from_input.shape, d_ys.dtype)
    arrays = Arrays(
        read=read,
        rewritten=saved.from_input,
        written=gate_planes if gates.separate else None,
        initial=(list(d_final), None),
        final=(
            [jax.ShapeDtypeStruct(part.shape, jnp.float32) for part in d_final],
            jax.ShapeDtypeStruct((plan.thread_rows, totalled * columns), jnp.float32),
        ),
    )
    arrays = launch_sweep(kernel, plan, recurrent_kernel, steps + 1, arrays)
    d_from_hidden = arrays.written if gates.separate else arrays.rewritten
    return Cotangents(arrays.rewritten, d_from_hidden, *arrays.final)
