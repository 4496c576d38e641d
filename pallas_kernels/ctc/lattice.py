"""Second launch: each row's loss and, for the gradient, each label's occupancy at each frame.

A cluster owns a row, and half of its blocks start from each end. They `sweep` to the middle, `join`
there, and `hand_back` the occupancy to the ends. So T frames take T / 2 costly steps and T / 2
cheap ones. Neighbouring warps meet once a chunk, at a `relay`, and the cluster only in the middle.
"""

import functools
import math

import jax
import jax.numpy as jnp

from pallas_kernels.ctc import scaled
from pallas_kernels.ctc.chain import Chain, State
from pallas_kernels.ctc.hand_back import hand_back, reserve_ring
from pallas_kernels.ctc.join import join
from pallas_kernels.ctc.problem import CERTAIN, Problem
from pallas_kernels.ctc.relay import Relay, reserve_inboxes
from pallas_kernels.ctc.sweep import Frames, sweep
from pallas_kernels.ctc.tiling import Tiling
from pallas_kernels.simt import WARP, WARPGROUP, Buffer, Grid, Machine, SharedMemory, launch


def sum_paths(
    problem: Problem[jax.Array],
    softmax: jax.Array,
    tiling: Tiling,
    *,
    blank_id: int,
    with_occupancy: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """The loss `[B]` and, if wanted, the occupancy `[B, T, width]` as a fraction of `CERTAIN`.

    Of a row's n labels, label i is in column i + 1 before its middle frame, and in column n - i
    from there on. Other entries are undefined.
    """
    memory = SharedMemory()
    inboxes = reserve_inboxes(memory, tiling)
    ring = reserve_ring(memory, tiling) if with_occupancy else None

    def kernel(
        machine: Machine, inputs: tuple[Problem[Buffer], Buffer], out: dict[str, Buffer], _: None
    ) -> None:
        problem, softmax = inputs
        chain = Chain(machine, tiling, problem, blank_id)
        relay = Relay(chain, inboxes)
        states = sweep(chain, relay, Frames(problem.logits, softmax, blank_id), out.get("shares"))
        through, total = join(chain, states, out["middle"], out["sums"])

        loss = -scaled.log(machine, total)
        loss = jnp.where(loss <= 0, 0.0, loss)  # rounding can leave a certain row just below
        first = ~chain.backwards & (chain.states[0] == 0)
        machine.store(out["loss"].at(0, chain.row.index), machine.pack([loss]), first)

        if ring is not None:
            occupancy = [
                State(*(scaled.ratio(machine, part, total) * float(CERTAIN) for part in state))
                for state in through
            ]
            hand_back(chain, relay, occupancy, out["shares"], ring, out["occupancy"])

    batch, frames, _ = problem.logits.shape
    words = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
    outputs = {
        "loss": jax.ShapeDtypeStruct((batch,), jnp.float32),
        "middle": words((2 * batch, 4 * tiling.width)),
        "sums": words((2 * batch, 2 * tiling.chain)),
    }
    if with_occupancy:
        chunks = math.ceil(frames / (2 * tiling.chunk))
        outputs["shares"] = words((2 * batch, chunks, tiling.chunk * 2 * tiling.width))
        outputs["occupancy"] = words((batch, frames, tiling.width))

    cluster = 2 * tiling.blocks
    threads = math.ceil(tiling.warps * WARP / WARPGROUP) * WARPGROUP
    grid = Grid("ctc_lattice", batch * cluster, threads, memory.words, cluster)
    results, _ = launch(kernel, grid, inputs=(problem, softmax), outputs=outputs)
    return results["loss"], results.get("occupancy")
