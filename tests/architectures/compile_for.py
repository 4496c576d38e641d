"""Compiles the kernels for one GPU on a machine that has none: XLA, Mosaic GPU and ptxas.

    python -m tests.architectures.compile_for A100

Before each case it prints a line `case NAME`. Then come ptxas's report on each kernel, and its
machine code. Mosaic reads the architecture from the default device, so this patches two private
names, and one process serves one GPU.
"""

import functools
import os
import re
import sys

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core, utils

import jrnn
from jrnn import _platform
from pallas_kernels.recurrence.planner import fastest, use_planner
from pallas_kernels.recurrence.schedules import SCHEDULES, TeamSchedule
from pallas_kernels.target import GPUS, TARGETS, Feature
from tests.kernels.test_elementwise import XS, values_and_slopes
from tests.kernels.test_launch import ROWS, double_a_slice, double_windows
from tests.kernels.test_schedules import FORCED, planner_for, runs_on
from tests.loops.helpers import on_kernel
from tests.loops.test_affine import shared_inputs
from tests.loops.test_operations import IN_64_BITS, on_the_carry

# B and H, where the weights press on registers and shared memory.
SIZES = {
    "thread": (32, 2),
    "chunk": (3, 70),
    "block": (100, 96),
    "cluster": (32, 256),
    "packet": (32, 384),
    "counter": (64, 512),
    "team": (128, 1024),
    "warpgroup": (700, 768),
    "step": (512, 1500),
}
# The RTX 3090 has the L4's instructions and shared memory, so their schedules take one type each.
DTYPES = {"T4": ["float16"], "RTX3090": ["bfloat16"], "L4": ["float32"]}
# All are compiled for the oldest GPU and for Hopper. They differ little on the others.
OPERATION_SIZES = {"logsumexp": 19, "sort": 19, "solve": 4, "samples": 4, "elementwise": 4}


def absent_device(name):
    (major, minor), sms, kib = GPUS[name]
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    facts = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} "
        f"feature_extension: {extension} }}",
        "core_count": sms,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": kib * 1024,
        "shared_memory_per_core": (kib + 1) * 1024,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "thread_dim_limit_x": 1024,
        "thread_dim_limit_y": 1024,
        "thread_dim_limit_z": 64,
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
        # These only steer XLA's fusions.
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "memory_bandwidth": 10**12,
        "l2_cache_size": 2**25,
        "device_memory_size": 2**34,
    }
    info = " ".join(f"{key}: {value}" for key, value in facts.items())
    config = f'platform_name: "CUDA" gpu_device_info {{ {info} }} dnn_version_info {{ major: 9 }}'
    jax.devices()  # loads the CUDA plugin
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


def schedules_of(target):
    has = {"cluster": target.max_cluster > 1, "warpgroup": target.has(Feature.WARPGROUP_MMA)}
    return [kind for kind in SCHEDULES if has.get(kind.name, True)]


def count_launches(program):
    """Those outside any loop, in the text of a compiled program."""
    return len(re.findall(r" (fusion|custom-call|copy)\(", program.split("\nENTRY ")[1]))


def count_fused_kernels(program):
    """Those that XLA has joined with a slice or an update. See `_fence` in `simt/mosaic.py`."""
    fusions = re.findall(r"^%dynamic-slice-fusion.*?^}", program, re.MULTILINE | re.DOTALL)
    return sum("mosaic_gpu" in fusion for fusion in fusions)


def training(cell, dtype):
    """A plain layer's outputs and all its gradients."""
    params = jax.eval_shape(lambda: cell.init(jax.random.key(0), 64, dtype=dtype))

    def train(params, xs, d_ys):
        ys, pull_back = jax.vjp(lambda *arguments: jrnn.run(cell, *arguments)[1], params, xs)
        return ys, pull_back(d_ys)

    return train, params, *[jax.ShapeDtypeStruct((32, 100, 64), dtype)] * 2


def recurrence(cell, batch, dtype, steps=5):
    params = jax.eval_shape(lambda: cell.init(jax.random.key(0), 8, dtype=dtype))

    def loss(params, xs, lengths):
        _, ys = jrnn.run(cell, params, xs, lengths=lengths, implementation="pallas")
        return ys.astype(jnp.float32).sum()

    xs = jax.ShapeDtypeStruct((batch, steps, 8), dtype)
    return jax.grad(loss), params, xs, jax.ShapeDtypeStruct((batch,), "i4")


def selective_scan():
    """States too large for registers to replay, in two launches each way."""
    shapes = (256, 16), (2000, 2, 256), (2000, 2, 16), (2000, 2, 16)
    gradient = jax.grad(lambda *xs: shared_inputs(on_kernel, *xs)[1].sum(), range(4))
    return gradient, *(jax.ShapeDtypeStruct(shape, "f4") for shape in shapes)


def two_steps_with_flags():
    """A loop so short that it is unrolled, with a mask and resets."""
    cell, flags = jrnn.ElmanCell(2), jax.ShapeDtypeStruct((2, 2), bool)
    params = jax.eval_shape(lambda: cell.init(jax.random.key(0), 8, dtype="float16"))

    def outputs(params, xs, mask, resets):
        return jrnn.run(cell, params, xs, mask=mask, resets=resets, implementation="pallas")[1]

    return outputs, params, jax.ShapeDtypeStruct((2, 2, 8), "float16"), flags, flags


def operation(name, size, dtype="f4"):
    def loss(w, xs):
        results = on_the_carry(IN_64_BITS[name], on_kernel, w, xs)
        return sum(x.astype("f4").sum() for x in jax.tree.leaves(results))

    shapes = (size, size), (50, 3, size)
    return jax.value_and_grad(loss, 1), *(jax.ShapeDtypeStruct(x, dtype) for x in shapes)


def ctc(labels, dtype):
    def loss(logits, labels):
        return jrnn.ctc_loss(logits, labels, implementation="pallas").sum()

    logits = jax.ShapeDtypeStruct((2, 100, 1001), dtype)
    return jax.grad(loss), logits, jax.ShapeDtypeStruct((2, labels), "i4")


def alignment(frames, labels):
    align = functools.partial(jrnn.ctc_align, implementation="pallas")
    return align, jax.ShapeDtypeStruct((frames, 32), "f4"), jax.ShapeDtypeStruct((labels,), "i4")


def transducer(labels, classes, dtype):
    def loss(logits, labels):
        return jrnn.rnnt_loss(logits, labels, implementation="pallas").sum()

    logits = jax.ShapeDtypeStruct((2, 100, labels + 1, classes), jnp.dtype(dtype))
    return jax.grad(loss), logits, jax.ShapeDtypeStruct((2, labels), "i4")


def main(name):
    os.environ.update(MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_SASS="1")
    jax.config.update("jax_platforms", "cpu")
    (capability, _, kib), target = GPUS[name], TARGETS[name]
    sharding = jax.sharding.make_single_device_sharding(absent_device(name))
    utils._infer_arch, core._SMEM_SIZE_BOUND = lambda: capability, kib * 1024
    _platform.unsupported_reason = lambda: None

    def build(case, function, *arguments):
        print("case", case, flush=True)
        types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
        )
        lowered = jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",))
        program = lowered.compile({"xla_gpu_enable_triton_gemm": False}).as_text()
        print("launches", count_launches(program), flush=True)
        print("fused kernels", count_fused_kernels(program), flush=True)

    with jrnn.assume_gpu(name):
        dtypes = DTYPES.get(name, ["float32", "bfloat16"])
        for kind in schedules_of(target):
            for dtype in dtypes:
                batch, hidden = SIZES[kind.name]
                cell, steps = (jrnn.MinGRUCell, 300) if kind.name == "chunk" else (jrnn.LSTMCell, 5)
                with use_planner(functools.partial(fastest, kinds=(kind,))):
                    build(f"{kind.name} {dtype}", *recurrence(cell(hidden), batch, dtype, steps))
        build("chunk selective", *selective_scan())
        # Weights with no room on chip, and the hints that keep them in L2.
        with use_planner(functools.partial(fastest, kinds=(TeamSchedule,))):
            build("team streaming", *recurrence(jrnn.LSTMCell(1150), 80, dtypes[-1]))
        for case in FORCED:
            if "warpgroups" in case and runs_on(target, case):
                layer, batch, dtype, fields = FORCED[case]
                with use_planner(planner_for(case, fields)):
                    build(case, *recurrence(layer, batch, dtype))
        build("training", *training(jrnn.GRUCell(64), dtypes[-1]))
        build("slices", lambda x: (double_a_slice(x), double_windows(x)), ROWS.ravel())
        build("flags", *two_steps_with_flags())
        # Reductions, and products without tensor cores.
        with jax.default_matmul_precision("highest"):
            cell = jrnn.GRUCell(128, reset_after=False, layer_norm=True)
            build("stages", *recurrence(cell, 8, "float32"))
        shifting = jrnn.ElmanCell(200, activation=lambda x: jnp.tanh(x + jnp.roll(x, 1, -1)))
        build("stages with gathers", *recurrence(shifting, 8, "float16"))
        for kind in OPERATION_SIZES if name in ("T4", "H100") else ["logsumexp"]:
            build(f"operations {kind}", *operation(kind, OPERATION_SIZES[kind]))
        for kind in ["functions", "uint64", "logsumexp"] if name in ("T4", "H100") else []:
            with jax.enable_x64():
                build(f"operations {kind} in 64 bits", *operation(kind, 19, "f8"))
        for labels, dtype in [(200, "bfloat16"), (1000, "float16"), (31_759, "float32")]:
            build(f"ctc {labels}", *ctc(labels, jnp.dtype(dtype)))
        build("ctc alignment", *alignment(180_000, 50_000))
        build("gate functions", values_and_slopes, XS)
        for case in [(40, 29, "bfloat16"), (1000, 4096, "float32")]:
            build(f"transducer {case}", *transducer(*case))


if __name__ == "__main__":
    main(sys.argv[1])
