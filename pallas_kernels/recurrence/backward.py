"""The backward kernel: the forward kernel's steps, last to first.

A thread keeps its units' state cotangent in registers, and sums the gradients of their biases and
unit parameters. Threads wait for each other only in the matmul. One idle step at the end takes in
the last matmul, which belongs to the initial state.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.arrays import Controls, Saved
from pallas_kernels.recurrence.forward import saved_state
from pallas_kernels.recurrence.gates import Gates, Operands
from pallas_kernels.recurrence.pairs import Pair, add, by_slice, by_unit, drop_out, select
from pallas_kernels.recurrence.schedules import Schedule
from pallas_kernels.recurrence.thread_tile import RESET_AFTER
from pallas_kernels.recurrence.time_loop import Arrays, Begin, Step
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


def run_backward(
    gates: Gates,
    schedule: Schedule,
    reverse: Sequence[bool],
    saved: Saved,
    recurrent_kernel: jax.Array,
    unit_params: Sequence[jax.Array],
    controls: Controls,
    d_final: Sequence[jax.Array],
    d_ys: jax.Array,
) -> Cotangents:
    """Pulls the cotangents of `run_forward`'s results back, reusing `saved.from_input`."""
    steps, columns = d_ys.shape[1:]
    totalled = gates.count + gates.unit_params
    resets = controls.reset_state is not None

    def kernel(gpu: Machine, begin: Begin, arrays: Arrays) -> None:
        saved, unit_params, controls, d_ys = arrays.read
        from_input, d_from_hidden = arrays.rewritten, arrays.written
        (d_final, totals_so_far), (d_initial, unit_totals) = arrays.initial, arrays.final
        sources = backward_sources(gates, controls, saved._replace(from_input=from_input), d_ys)
        loop = begin(sources, controls.flags, [not flag for flag in reverse])
        tiles, zero = loop.tiles, jnp.float32(0)
        params = by_unit([tiles[0].load(param, 0) for param in unit_params])
        dropout_mask = [tile.load_slices(controls.dropout_mask, tile.batch_row) for tile in tiles]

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
            d_state = [add(d_state[0], drop_out(product[0], dropout_mask[index])), *d_state[1:]]
            real, units = tiles[index].real_units(flags), []
            for unit, d_after in enumerate(by_unit(d_state)):
                if resets:
                    d_after = select(flags & RESET_AFTER == 0, d_after, [zero] * gates.states)
                d_new = [d_after[0] + d_output[unit], *d_after[1:]]
                pulled = gates.pull_back(gpu, slopes[unit], d_new)
                skipped = jax.tree.map(lambda _: zero, pulled)._replace(state=d_after)
                units.append(
                    [select(real[unit], *each) for each in zip(pulled, skipped, strict=True)]
                )
            d = Operands._make(map(by_slice, zip(*units, strict=True)))
            separate = dict(zip(gates.separate, d.from_hidden, strict=True))
            d_product = [separate.get(gate, pair) for gate, pair in enumerate(d.from_input)]
            totals = list(map(add, totals, [*d.from_input, *d.unit_params]))
            results = [list(d.from_input)] + [d_product] * bool(gates.separate)
            return Step((d.state, totals), d_product, results)

        targets = [from_input] + [d_from_hidden] * bool(gates.separate)
        nothing = [[zero, zero]] * totalled
        carries = [
            ([tile.load(part, tile.batch_row) for part in d_final], nothing) for tile in tiles
        ]
        so_far = tiles[0].load_slices(totals_so_far, tiles[0].summed_row)
        first = [[[zero, zero]] * gates.count] * len(tiles)
        carries = loop.run(carries, first, prepare, advance, targets)
        for tile, (d_state, totals) in zip(tiles, carries, strict=True):
            so_far = list(map(add, so_far, totals)) if so_far else totals
            for buffer, part in zip(d_initial, d_state, strict=True):
                tile.store_slices(buffer, tile.batch_row, [part])
        tiles[0].store_slices(unit_totals, tiles[0].summed_row, so_far)

    read = saved._replace(from_input=None), unit_params, controls._replace(reset_state=None), d_ys
    gate_slices = jax.ShapeDtypeStruct(saved.from_input.shape, d_ys.dtype)
    arrays = Arrays(
        read=read,
        rewritten=saved.from_input,
        written=gate_slices if gates.separate else None,
        initial=(list(d_final), None),
        final=(
            [jax.ShapeDtypeStruct(part.shape, jnp.float32) for part in d_final],
            jax.ShapeDtypeStruct((schedule.config.summed_rows, totalled * columns), jnp.float32),
        ),
    )
    arrays = schedule.launch(kernel, recurrent_kernel, steps + 1, arrays)
    d_from_input = arrays.rewritten.astype(d_ys.dtype)
    d_from_hidden = arrays.written if gates.separate else d_from_input
    return Cotangents(d_from_input, d_from_hidden, *arrays.final)
