"""The loop over time that the forward and backward kernels share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from pallas_kernels.recurrence.mailboxes import GridScratch, join_grid, open_mailboxes
from pallas_kernels.recurrence.plan import Plan
from pallas_kernels.recurrence.product import TensorCoreProduct, ThreadProduct
from pallas_kernels.recurrence.seats import Pair, Seat, find_position, find_seats, warp_is_seated
from pallas_kernels.recurrence.stream import Stream
from pallas_kernels.simt import Buffer, Machine, SharedMemory, Value


class Sweep:
    """One thread's seats, with its stream of inputs and its part in the product."""

    def __init__(
        self,
        gpu: Machine,
        plan: Plan,
        weights: Buffer,
        scratch: GridScratch,
        sources: Sequence[Buffer],
        flags: Buffer | None,
        descending: Sequence[bool],
    ) -> None:
        self.gpu, self.plan, memory = gpu, plan, SharedMemory()
        block = join_grid(gpu, memory, scratch.counters) if plan.schedule == "grid" else gpu.block
        self.position = position = find_position(plan, block)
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
        steps: int,
        carries: list[Any],
        first_operands: list[Sequence[Pair]],
        prepare: Callable[[Value, Seat, Value, list[list[Pair]]], Any],
        advance: Callable[[int, Any, Any, list[Pair]], tuple[Any, Sequence[Pair], Any]],
        record: Callable[[Value, Seat, Any, Any], Any],
        totals: Any = None,
    ) -> tuple[list[Any], Any]:
        """Takes every seat through `steps` steps, and returns their carries and the totals.

        Only `advance` is on the path from one step's product to the next.

        Args:
            steps: How many products to take.
            carries: What each seat starts with.
            first_operands: What each seat gives to the first product.
            prepare: Does what it can with a step's flags and inputs while the product is under way.
            advance: From a seat's index, its carry, what was prepared and the product, gives the
                new carry, the next product's operands, and something to record.
            record: Stores that, and updates the totals.
            totals: What the thread sums over all its seats and steps.
        """
        gpu, seats, product = self.gpu, self.seats, self.product
        seated = warp_is_seated(gpu, self.plan)

        def send(step: Value, operands: Sequence[Sequence[Pair]]) -> list[Any]:
            pairs = zip(seats, operands, strict=True)
            return [product.send(step, seat, planes, step < steps) for seat, planes in pairs]

        def take_step(step: Value, state: Any) -> Any:
            carries, sent, totals = state

            def prepare_all() -> list[Any]:
                inputs = zip(seats, self.stream.read(step), strict=True)
                return [prepare(step, seat, flags, planes) for seat, (flags, planes) in inputs]

            def advance_all() -> Any:
                results = [
                    advance(i, carries[i], prepared[i], product.receive(seat, sent[i]))
                    for i, seat in enumerate(seats)
                ]
                new_carries, operands, records = zip(*results, strict=True)
                new_sent, new_totals = send(step + 1, operands), totals
                for seat, values in zip(seats, records, strict=True):
                    new_totals = record(step, seat, values, new_totals)
                return list(new_carries), new_sent, new_totals

            prepared = product.multiply(step, lambda: gpu.when(seated, prepare_all))
            return gpu.when(seated, advance_all, state)

        sent = send(jnp.int32(0), first_operands)
        carries, _, totals = gpu.loop(steps, take_step, (carries, sent, totals))
        product.close()
        return carries, totals


def by_unit(planes: Sequence[Pair]) -> list[list[Value]]:
    """Turns planes of pairs into each unit's values."""
    return [[pair[unit] for pair in planes] for unit in (0, 1)]


def by_plane(units: Sequence[Sequence[Value]]) -> list[Pair]:
    """Turns each unit's values into planes of pairs."""
    return [list(pair) for pair in zip(*units, strict=True)]


def select(condition: Value, chosen: Sequence[Value], others: Sequence[Any]) -> list[Value]:
    return [jnp.where(condition, a, b) for a, b in zip(chosen, others, strict=True)]


def add(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    return [a + b for a, b in zip(left, right, strict=True)]


def multiply(pair: Pair, factors: Sequence[Pair]) -> Pair:
    """`pair` times recurrent dropout's mask, if there is one."""
    return [a * b for a, b in zip(pair, factors[0], strict=True)] if factors else pair
