"""The whole loop over time in one launch, with the weights on chip."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.mailboxes import GridScratch, grid_scratch, join_grid, open_mailboxes
from pallas_kernels.recurrence.pairs import Pair
from pallas_kernels.recurrence.plan import Plan
from pallas_kernels.recurrence.product import TensorCoreProduct
from pallas_kernels.recurrence.seats import (
    count_planes,
    find_position,
    find_seats,
    warp_is_seated,
)
from pallas_kernels.recurrence.stream import Stream
from pallas_kernels.recurrence.sweep import Advance, Arrays, Kernel, Prepare
from pallas_kernels.recurrence.thread_product import ThreadProduct
from pallas_kernels.recurrence.weights import arrange_weights
from pallas_kernels.simt import Buffer, Machine, SharedMemory, Value, launch


def launch_once(
    kernel: Kernel, plan: Plan, recurrent_kernel: jax.Array, steps: int, arrays: Arrays
) -> Arrays:
    """`launch_sweep` for the schedules that keep the weights on chip."""

    def body(gpu: Machine, inputs: Any, outputs: Any, updated: Any) -> None:
        (read, initial, weights), (written, final, parcels) = inputs, outputs
        rewritten, counters = updated
        begin = functools.partial(Loop, gpu, plan, steps, weights, GridScratch(parcels, counters))
        kernel(gpu, begin, Arrays(read, rewritten, written, initial, final))

    scratch = grid_scratch(plan)
    (written, final, _), (rewritten, _) = launch(
        body,
        plan.grid,
        inputs=(arrays.read, arrays.initial, arrange_weights(recurrent_kernel, plan)),
        outputs=(arrays.written, arrays.final, scratch.parcels),
        updated=(arrays.rewritten, scratch.counters),
    )
    return arrays._replace(rewritten=rewritten, written=written, final=final)


class Loop:
    """A `Sweep` over every step, with a stream of inputs and a part in the product."""

    def __init__(
        self,
        gpu: Machine,
        plan: Plan,
        steps: int,
        weights: Buffer,
        scratch: GridScratch,
        sources: Sequence[Buffer],
        flags: Buffer | None,
        descending: Sequence[bool],
    ) -> None:
        self.gpu, self.plan, self.steps, memory = gpu, plan, steps, SharedMemory()
        block = join_grid(gpu, memory, scratch.counters) if plan.schedule == "grid" else gpu.block
        position = find_position(plan, block)
        self.seats = find_seats(gpu, plan, position)
        self.stream = Stream(gpu, plan, memory, self.seats, sources, flags, descending)
        self.product: ThreadProduct | TensorCoreProduct
        if plan.schedule == "thread":
            self.product = ThreadProduct(gpu, plan, weights, position)
        else:
            mailboxes = open_mailboxes(gpu, plan, memory, position, scratch)
            self.product = TensorCoreProduct(gpu, plan, weights, position, memory, mailboxes)
        if memory.words > plan.shared_words:
            raise ValueError(f"{plan} needs {memory.words} words of shared memory.")

    def run(
        self,
        carries: list[Any],
        first_operands: Sequence[Sequence[Pair]],
        prepare: Prepare,
        advance: Advance,
        targets: Sequence[Buffer],
    ) -> list[Any]:
        """Only `advance` is on the path from one product to the next.

        A step's results are stored, and the next step's inputs prepared, while the product between
        them is under way.
        """
        gpu, seats, product, stream = self.gpu, self.seats, self.product, self.stream
        steps, seated = self.steps, warp_is_seated(gpu, self.plan)

        def send(step: Value, operands: Sequence[Sequence[Pair]]) -> list[Any]:
            return [product.send(step, *each) for each in zip(seats, operands, strict=True)]

        def store(step: Value, results: Sequence[Any], where: Value | bool) -> None:
            for seat, planes in zip(seats, results, strict=True):
                for target, pairs in zip(targets, planes, strict=True):
                    seat.store_planes(target, stream.row(seat, step), pairs, where)

        def prepare_all(step: Value) -> list[Any]:
            return [prepare(step, *inputs) for inputs in stream.read(step)]

        def take_step(step: Value, state: Any) -> Any:
            (carries, sent, results), early = state

            def meanwhile() -> list[Any]:
                prepared = prepare_all(step + 1 if early else step)
                store(step - 1, results, step > 0)
                return prepared

            def advance_all(prepared: list[Any]) -> Any:
                taken = [
                    advance(i, carries[i], prepared[i], product.receive(step, seat, sent[i]))
                    for i, seat in enumerate(seats)
                ]
                new_carries, operands, new_results = map(list, zip(*taken, strict=True))
                return new_carries, send(step + 1, operands), new_results

            prepared = product.multiply(step, lambda: gpu.when(seated, meanwhile))
            if early:
                return advance_all(early), prepared
            return gpu.when(seated, lambda: advance_all(prepared), (carries, sent, nothing)), None

        zeros = [jnp.float32(0)] * 2
        nothing = [[[zeros] * count_planes(self.plan, target) for target in targets]] * len(seats)
        sent = gpu.when(seated, lambda: send(jnp.int32(0), first_operands))
        # A thread that never waits for others prepares a step ahead, beside its own arithmetic.
        early = prepare_all(jnp.int32(0)) if self.plan.schedule == "thread" else None
        (carries, _, results), _ = gpu.loop(steps, take_step, ((carries, sent, nothing), early))
        if steps == stream.steps:  # or else the last step was idle
            store(jnp.int32(steps - 1), results, True)
        product.close(jnp.int32(steps))
        return carries
