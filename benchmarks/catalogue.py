"""Every job of gpu.py by name: a word for its suite, and then who runs what."""

import itertools
from collections.abc import Iterator
from functools import partial

import alignment_jobs
import cases
import checkpointing
import ctc_jobs
import ctc_problems
import decoding
import limit_jobs
import recurrence_jobs
import step_cases
import step_jobs
import transducer_jobs
from cases import Layer, by, job_name
from harness import Job, Measure

_Jobs = Iterator[tuple[str, Job]]


def all_jobs() -> dict[str, Job]:
    """In the order in which those of one group are measured."""
    suites = _of_the_card, _of_cudnn, _of_layers, _of_steps, _of_lattices, _of_the_rest
    return {name: job for suite in suites for name, job in suite()}


def describe_machine() -> Measure:
    import jax
    import torch

    versions = f"cuDNN {torch.backends.cudnn.version()}, PyTorch {torch.__version__}"
    return lambda: {"text": f"{torch.cuda.get_device_name()}, JAX {jax.__version__}, {versions}"}


def speech_job() -> Measure:
    import speech_step

    return speech_step.job()


def _of_the_card() -> _Jobs:
    yield "machine", Job(describe_machine, "torch")
    yield "peak copy", Job(limit_jobs.copy_job, "peak")
    for dtype in cases.DTYPES:
        yield f"peak matmul {dtype}", Job(partial(limit_jobs.matmul_job, dtype), "peak")


def _in_cudnn(layer: Layer) -> tuple[str, ...]:
    return tuple(job_name(rival, "cudnn") for rival in cases.cudnn_rivals(layer))


def _of_cudnn() -> _Jobs:
    layers = cases.MAIN + cases.DRAWN + cases.LARGE + cases.MODELS
    layers += map(step_cases.nearest_in_cudnn, step_cases.VARIANTS + step_cases.OTHER_VARIANTS)
    for layer in layers:
        for rival in cases.cudnn_rivals(layer):
            prepare = partial(recurrence_jobs.cudnn_job, rival, layer in cases.MAIN)
            yield job_name(rival, "cudnn"), Job(prepare, "torch")


def _of_layers() -> _Jobs:
    for layer in itertools.chain(*cases.SUITES.values()):
        is_main = layer in cases.MAIN
        rivals = (job_name(layer.plain),) if layer in cases.PADDED else ()
        rivals += () if layer.variant else _in_cudnn(layer)
        rivals += (f"peak matmul {layer.dtype}",) if layer in cases.LARGE + cases.DRAWN else ()
        job = partial(Job, group=layer.plain, rivals=rivals, cost=layer.depth)
        yield job_name(layer), job(partial(recurrence_jobs.jrnn_job, layer, is_main))
        for gpu in cases.OTHER_GPUS if is_main else ():
            prepare = partial(recurrence_jobs.assumed_job, layer, gpu)
            yield job_name(layer, gpu), job(prepare, cost=0.4)  # its matmuls are tuned by then
        if layer in cases.ON_SCAN:
            yield job_name(layer, "scan"), job(partial(recurrence_jobs.scan_job, layer))
    for shape in cases.SHAPES.values():
        name, rival = f"flax {by(shape)}", job_name(Layer(shape, "LSTM", "float32"))
        yield name, Job(partial(recurrence_jobs.flax_job, shape), name, (rival,))


def _of_steps() -> _Jobs:
    for suite, suite_cases, implementations in step_cases.SUITES:
        for case, implementation in itertools.product(suite_cases, implementations):
            rivals = tuple(job_name(rival, "cudnn") for rival in step_cases.rivals(case))
            rivals += ("peak copy",) if suite == "seeds" else ()
            is_huge = case.seeds * case.shape.batch * case.shape.steps * case.shape.hidden > 1e8
            cost = 0.4 if isinstance(case, step_cases.Acting) else 1.5
            cost *= 3 if is_huge else 1
            group = case._replace(dtype="")  # both types have one reference
            prepare = partial(step_jobs.job, case, implementation)
            yield f"{suite} {implementation} {case}", Job(prepare, group, rivals, cost, is_huge)


def _of_lattices() -> _Jobs:
    for name, shape in ctc_problems.SHAPES.items():
        yield f"ctc jrnn {name}", Job(partial(ctc_jobs.jrnn_job, shape), name)
        for gpu in cases.OTHER_GPUS:
            yield f"ctc {gpu} {name}", Job(partial(ctc_jobs.jrnn_job, shape, gpu), name, cost=0.4)
        yield f"ctc optax {name}", Job(partial(ctc_jobs.optax_job, shape), name)
        yield f"ctc torch {name}", Job(partial(ctc_jobs.torch_job, shape), "torch")
    for name, shape in alignment_jobs.SHAPES.items():
        yield f"alignment jrnn {name}", Job(partial(alignment_jobs.jrnn_job, shape), name, cost=4)
        if name in alignment_jobs.ON_TORCHAUDIO:
            prepare = partial(alignment_jobs.torchaudio_job, shape)
            yield f"alignment torchaudio {name}", Job(prepare, "torchaudio")
    huge = partial(Job, cost=5, is_huge=True)
    for shape in transducer_jobs.SHAPES:
        name = f"transducer jrnn {by(shape)}"
        yield name, huge(partial(transducer_jobs.jrnn_job, shape), name)
        prepare = partial(transducer_jobs.torch_job, shape)
        yield f"transducer torchaudio {by(shape)}", huge(prepare, "torchaudio")
    joint = transducer_jobs.JOINT_SHAPE, transducer_jobs.JOINER_WIDTH
    yield "transducer joint float32", huge(partial(transducer_jobs.joint_job, *joint), "joint")


def _of_the_rest() -> _Jobs:
    for function, stretch in itertools.product(decoding.FUNCTIONS, decoding.STRETCHES):
        name = f"decoding {function} {stretch}"
        yield name, Job(partial(decoding.job, function, stretch), name)
    for order in decoding.ORDERS:
        name = f"decoding beam {order}"
        yield name, Job(partial(decoding.beam_job, order), name, cost=6 if order else 1)
    for implementation, loss, every in checkpointing.CASES:
        prepare = partial(checkpointing.job, implementation, loss, every)
        yield f"checkpointing {implementation} {loss} {every}", Job(prepare, implementation)
    yield "speech float32", Job(speech_job, "speech", cost=20)
    for layer in cases.FIRST_CALLS:
        # With the least cost it goes last, to a worker that has already loaded the compilers.
        prepare = partial(recurrence_jobs.first_call_job, layer)
        yield job_name(layer, "first"), Job(prepare, layer, cost=0)
