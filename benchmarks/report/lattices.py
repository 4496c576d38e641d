"""The tables of CTC, alignment, transducers and decoding."""

import alignment_jobs
import cases
import ctc_problems
import decoding
import transducer_jobs

from report.markdown import sizes, table, times
from report.recurrence import CALL_TIME, GPU_TIME


def ctc_speedup(results, peer, name, who="jrnn"):
    """By the time of a call, since PyTorch's loss waits for the GPU."""
    return results[f"ctc {peer} {name}"][CALL_TIME] / results[f"ctc {who} {name}"][CALL_TIME]


def ctc(results):
    def row(name, shape):
        figures = [
            f"{results[f'ctc {who} {name}'][CALL_TIME]:.3f}" for who in ("jrnn", "torch", "optax")
        ]
        ratios = [times(ctc_speedup(results, peer, name)) for peer in ("torch", "optax")]
        on_gpu = [
            f"{results[f'ctc {who} {name}'][GPU_TIME]:.3f}" for who in ("jrnn", *cases.OTHER_GPUS)
        ]
        error = f"{results[f'ctc jrnn {name}']['error']:.0e}"
        return [name, sizes(shape), *figures, *ratios, *on_gpu, error]

    head = ["shape", "B, T, V, N", "jrnn, ms", "PyTorch, ms", "optax, ms"]
    head += ["against PyTorch", "against optax", "GPU time, ms"]
    head += [*(f"as an {gpu}" for gpu in cases.OTHER_GPUS), "error"]
    return table(head, [row(*each) for each in ctc_problems.SHAPES.items()])


def alignment(results):
    def row(name, shape):
        facts, timed = results[f"alignment jrnn {name}"], name in alignment_jobs.ON_TORCHAUDIO
        theirs = results[f"alignment torchaudio {name}"]["ms"] if timed else None
        rival = [f"{theirs:.0f}", times(theirs / facts["ms"])] if theirs else ["", ""]
        return [sizes(shape), f"{facts['ms']:.2f}", *rival, f"{facts['peak_bytes'] / 1e9:.2f}"]

    head = ["B, T, V, N", "jrnn, ms", "torchaudio, ms", "speed", "jrnn's memory, GB"]
    return table(head, [row(*each) for each in alignment_jobs.SHAPES.items()])


def transducer_ms(results, who, shape):
    return results[f"transducer {who} {cases.by(shape)}"][CALL_TIME]


def transducer_speedup(results, shape):
    return transducer_ms(results, "torchaudio", shape) / transducer_ms(results, "jrnn", shape)


def transducer(results):
    def row(shape):
        facts = results[f"transducer jrnn {cases.by(shape)}"]
        figures = [f"{transducer_ms(results, who, shape):.2f}" for who in ("jrnn", "torchaudio")]
        ratios = times(transducer_speedup(results, shape)), f"{facts['share_of_limit']:.0%}"
        return [sizes(shape), *figures, *ratios, f"{facts['error']:.0e}"]

    head = ["B, T, N, V", "jrnn, ms", "torchaudio, ms", "speed", "of memory's limit", "error"]
    return table(head, map(row, transducer_jobs.SHAPES))


def transducer_joint(results):
    facts = results["transducer joint float32"]
    ways = {
        "`rnnt_joint_loss`": (facts["train_ms"], facts["temporary_bytes"]),
        "joining whole, and `rnnt_loss`": (facts["whole_ms"], facts["whole_bytes"]),
    }
    rows = [[name, f"{ms:.0f}", f"{size / 1e9:.2f}"] for name, (ms, size) in ways.items()]
    return table(["loss and gradients", "ms", "temporary memory, GB"], rows)


def decoders(results):
    def label(name):
        return f"`{name}` on scan" if name == "ctc_align" else f"`{name}`"

    rows = [
        [label(name), *(f"{results[f'decoding {name} {n}']['ms']:.2f}" for n in decoding.STRETCHES)]
        for name in decoding.FUNCTIONS
    ]
    models = [
        [f"{order}-gram" if order else "none", f"{results[f'decoding beam {order}']['ms']:.2f}"]
        for order in decoding.ORDERS
    ]
    head = [f"language model, at B, T, V, W = {sizes(decoding.BEAM_SHAPE)}", "`CTCDecoder`, ms"]
    return f"{table(['function', 'T = 800, ms', 'T = 8000, ms'], rows)}\n\n{table(head, models)}"


def speech(results):
    jrnn, peers = (results["speech float32"][fact] for fact in ("jrnn_ms", "flax_ms"))
    row = f"{jrnn:.2f}", f"{peers:.2f}", times(peers / jrnn)
    return table(["jrnn, ms a step", "Flax and optax, ms a step", "jrnn's speed"], [row])
