"""Checks and times jrnn against cuDNN, PyTorch, Flax and optax, side by side on one GPU.

python benchmarks/gpu.py

It needs PyTorch with CUDA, torchaudio and the `examples` extra, and rewrites the tables and the
chart of docs/benchmarks.md. It fails if any result is wrong. With `--only`, it rewrites and prints
just the tables that those jobs fill, each with a line that names the card.
"""

import argparse
import itertools
import json
import re
import sys
from functools import partial
from pathlib import Path

import alignment_jobs
import cases
import checkpointing
import ctc_jobs
import ctc_problems
import decoding
import recurrence_jobs
import step_cases
import step_jobs
import transducer_jobs
from harness import Job, measure_all

# A job has the first of these that its name mentions.
TOLERANCES = {"highest": 1e-4, "float32": 3e-3, "bfloat16": 3e-2, "ctc": 1e-3}


def describe_machine():
    import jax
    import torch

    versions = f"cuDNN {torch.backends.cudnn.version()}, PyTorch {torch.__version__}"
    return lambda: {"text": f"{torch.cuda.get_device_name()}, JAX {jax.__version__}, {versions}"}


def speech_job():
    import speech_step

    return speech_step.job()


def all_jobs():
    """The jobs by name. A name is the `repr` of who runs what."""
    jobs = {"machine": Job(describe_machine, "torch")}

    def add(who, what, group, function, *arguments):
        jobs[f"{who} {what}"] = Job(partial(function, *arguments), group)

    for layer in cases.MAIN + cases.VARIED + cases.BETWEEN + cases.LARGE:
        main = layer in cases.MAIN
        add("jrnn", layer, layer[:3], recurrence_jobs.jrnn_job, *layer, main)
        for rival in [] if layer.variant else cases.cudnn_rivals(layer):
            add("cudnn", rival, "torch", recurrence_jobs.cudnn_job, *rival, main)
    for gpu, layer in itertools.product(cases.OTHER_GPUS, cases.MAIN):
        add(gpu, layer, layer[:3], recurrence_jobs.assumed_job, gpu, *layer)
    for layer in cases.ON_SCAN:
        add("scan", layer, layer[:3], recurrence_jobs.scan_job, *layer)
    for shape in cases.SHAPES.values():
        add("flax", shape, shape, recurrence_jobs.flax_job, shape)
    for name, shape in ctc_problems.SHAPES.items():
        add("jrnn", name, name, ctc_jobs.jrnn_job, shape)
        for gpu in cases.OTHER_GPUS:
            add(gpu, name, name, ctc_jobs.jrnn_job, shape, gpu)
        add("optax", name, name, ctc_jobs.optax_job, shape)
        add("torch", name, "torch", ctc_jobs.torch_job, shape)
    for name, shape in alignment_jobs.SHAPES.items():
        add("jrnn alignment", name, shape, alignment_jobs.jrnn_job, shape)
        if name in alignment_jobs.ON_TORCHAUDIO:
            add("torchaudio alignment", name, "torch", alignment_jobs.torchaudio_job, shape)
    for case in itertools.product(decoding.FUNCTIONS, decoding.STRETCHES):
        add("decoding", case, "decoding", decoding.job, *case)
    for order in decoding.ORDERS:
        add("beam", order, "beam", decoding.beam_job, order)
    for shape in transducer_jobs.SHAPES:
        add("jrnn transducer", shape, ("transducer", shape), transducer_jobs.jrnn_job, shape)
        add("torchaudio transducer", shape, "torch", transducer_jobs.torch_job, shape)
    joint = transducer_jobs.JOINT_SHAPE, transducer_jobs.JOINER_WIDTH
    add("joint transducer float32", joint, joint, transducer_jobs.joint_job, *joint)
    for case in checkpointing.CASES:
        add("checkpointing", case, case[0], checkpointing.job, *case)
    add("speech", "float32", "speech", speech_job)
    for layer in cases.FIRST_CALLS:
        add("first", layer, layer, recurrence_jobs.first_call_job, *layer[:3])
    return jobs_of_steps() | jobs


def jobs_of_steps():
    """Those of step_cases.py. Their names begin with a word for their suite."""
    jobs = {"seeds copy": Job(step_jobs.copy_job, "copy")}
    for word, suite, implementations in step_cases.SUITES:
        for case, implementation in itertools.product(suite, implementations):
            rivals = {
                f"cudnn {rival}": Job(partial(recurrence_jobs.cudnn_job, *rival, False), "torch")
                for rival in step_cases.rivals(case)
            }
            prepare = partial(step_jobs.job, case, implementation)
            group = case._replace(dtype="")  # both types have one reference
            jobs |= rivals | {f"{word} {implementation} {case}": Job(prepare, group, (*rivals,))}
    return jobs


def select(jobs, pattern):
    """The jobs whose names match, their rivals, and the one that names the machine."""
    matching = [name for name in jobs if re.search(pattern, name)]
    rivals = [rival for name in matching for rival in jobs[name].rivals]
    return {name: jobs[name] for name in ["machine", *matching, *rivals]}


def is_wrong(name, result):
    limit = next((limit for kind, limit in TOLERANCES.items() if kind in name), TOLERANCES["ctc"])
    return "failure" in result or not result.get("error", 0) <= limit


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=Path("benchmark-results.json"))
    parser.add_argument(
        "--reuse", action="store_true", help="report saved results; measure nothing"
    )
    parser.add_argument("--only", default="", help="take the jobs whose names match this regex")
    options = parser.parse_args()

    jobs = select(all_jobs(), options.only)
    if not options.reuse:
        results = {}
        for name, result in measure_all(jobs):
            results[name] = result
            options.results.write_text(json.dumps(results, indent=1))  # in case the run is cut off
    saved = json.loads(options.results.read_text())
    results = {name: result for name, result in saved.items() if name in jobs}
    if wrong := [f"{name}: {each}" for name, each in results.items() if is_wrong(name, each)]:
        sys.exit("\n".join(["These cases failed or were wrong:", *wrong]))
    import report  # here, so that the workers don't load matplotlib

    print(report.write(results, Path(__file__).parents[1] / "docs"))


if __name__ == "__main__":
    main()
