"""Compares the kernels that two commits emit for the benchmark's layers, with no GPU.

    make replay ARGS="HEAD~3 --only 'LSTM.*256x256'"

A change that leaves every kernel's PTX as it was needs no GPU. For a kernel that differs, this
prints its instructions and registers before and after, and exits with 1. It also says if XLA's
launches or the call's temporary memory changed. A case takes a few seconds for each commit.
"""

import argparse
import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
MARK = "\nreplayed "


def benchmark_calls():
    """Each case's name, and a function that gives its call and the arguments."""
    import cases
    import recurrence_jobs
    import step_cases
    import step_jobs

    def layer_call(layer, training):
        forward, (params, xs, d_ys, options) = recurrence_jobs._problem.__wrapped__(layer)
        if training:
            return recurrence_jobs._training(forward), (params, xs, d_ys, options)
        return forward, (params, xs, options)

    def step_call(case):
        return step_jobs._function(case, "pallas"), step_jobs._arguments.__wrapped__(case)

    for suite, layers in cases.SUITES.items():
        for layer in layers:
            yield f"{suite} {layer}", lambda layer=layer: layer_call(layer, training=True)
    for layer in cases.MAIN:
        yield f"inference {layer}", lambda layer=layer: layer_call(layer, training=False)
    for suite, suite_cases, implementations in step_cases.SUITES:
        for case in suite_cases if "pallas" in implementations else []:
            yield f"{suite} {case}", lambda case=case: step_call(case)


def emit(gpu, pattern):
    """In a commit's own tree: prints each case's PTX and machine code, and then its totals."""
    os.environ.update(MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_SASS="1")
    import jax
    from jax.experimental.mosaic.gpu import core, utils

    import jrnn
    from jrnn import _platform
    from pallas_kernels.target import GPUS
    from tests.architectures.compile_for import absent_device

    jax.config.update("jax_platforms", "cpu")
    sharding = jax.sharding.make_single_device_sharding(absent_device(gpu))
    utils._infer_arch, core._SMEM_SIZE_BOUND = lambda: GPUS[gpu][0], GPUS[gpu][2] * 1024
    _platform.unsupported_reason = lambda: None
    for name, build in benchmark_calls():
        if not re.search(pattern, name):
            continue
        function, arguments = build()
        types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
        )
        precision = jax.default_matmul_precision("highest" if "highest" in name else None)
        with jrnn.assume_gpu(gpu), precision:
            lowered = jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",))
            # Kernels that are compiled side by side would mix their reports.
            options = {"xla_gpu_enable_triton_gemm": False}
            compiled = lowered.compile(options | {"xla_gpu_force_compilation_parallelism": 1})
        entry = compiled.as_text().split("\nENTRY ")[1]
        totals = {
            "launches": len(re.findall(r" (fusion|custom-call|copy)\(", entry)),
            "MB": round(compiled.memory_analysis().temp_size_in_bytes / 1e6, 1),
        }
        print(f"{MARK}{json.dumps([name, totals])}", flush=True)


def replay(commit, gpu, pattern):
    """For each case, its totals and a description of each kernel. No commit means the work tree."""
    with tempfile.TemporaryDirectory() if commit else contextlib.nullcontext(ROOT) as tree:
        if commit:
            archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
            subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
        command = [sys.executable, __file__, "--emit", "--gpu", gpu, "--only", pattern]
        environment = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{tree}/benchmarks"}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{commit or 'The work tree'} failed:\n{result.stderr[-4000:]}")
    cases, (report, *rest) = {}, result.stdout.split(MARK)
    for part in rest:
        line, _, following = part.partition("\n")
        name, totals = json.loads(line)
        cases[name], report = (totals, describe_kernels(report)), following
    return cases


def describe_kernels(report):
    """The digests of the kernels' PTX, and in words their sizes."""
    programs = re.findall(r"^\.visible \.entry.*?^}", report, re.MULTILINE | re.DOTALL)
    code = [re.sub(r"\s*(\.loc|//|\$L__tmp).*", "", program) for program in programs]
    listings = re.findall(r"^\.text\.recurrence_(\w+?)_mosaic.*?(?=^//-)", report, re.M | re.S)
    lengths = [
        len(re.findall(r"^\s+/\*\w+\*/\s+(?!NOP|\s)", listing, re.MULTILINE))
        for listing in re.findall(r"^\.text\.recurrence_.*?(?=^//-)", report, re.M | re.S)
    ]
    pairs = re.findall(r"(\d+) bytes spill stores.*?Used (\d+) registers", report, re.DOTALL)
    return {
        "digests": sorted(hashlib.sha256(each.encode()).hexdigest() for each in code),
        "instructions": [
            f"{name[0]}{n}" for name, n in sorted(zip(listings, lengths, strict=True))
        ],
        "registers": sorted(int(registers) for _, registers in pairs),
        "spilled bytes": sum(int(spilled) for spilled, _ in pairs),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("before", nargs="?", default="HEAD", help="a commit; HEAD by default")
    parser.add_argument("after", nargs="?", help="a commit; the work tree by default")
    parser.add_argument("--only", default="", help="take the cases whose names match this regex")
    parser.add_argument("--gpu", default="H100", help="a name that jrnn.assume_gpu takes")
    parser.add_argument("--emit", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.emit:
        return emit(options.gpu, options.only)

    with ThreadPoolExecutor() as pool:
        commits = options.before, options.after
        before, after = pool.map(lambda each: replay(each, options.gpu, options.only), commits)
    names = [name for name in before if name in after]
    if not names:
        sys.exit(f"The two have no case in common that matches {options.only!r}.")
    changed = 0
    for name in names:
        old, new = (totals | kernels for totals, kernels in (before[name], after[name]))
        same = old.pop("digests") == new.pop("digests")
        changes = [f"{key} {old[key]} -> {new[key]}" for key in old if old[key] != new[key]]
        print(f"{name}: " + "; ".join(["same kernels" if same else "other kernels", *changes]))
        changed += not same
    print(f"{changed} of {len(names)} cases have other kernels.")
    sys.exit(changed > 0)


if __name__ == "__main__":
    main()
