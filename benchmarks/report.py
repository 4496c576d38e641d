"""Turns the results of gpu.py into the tables and the chart of docs/benchmarks.md."""

import contextlib
import re
from statistics import geometric_mean

import alignment_jobs
import cases
import checkpointing
import ctc_problems
import decoding
import matplotlib.pyplot as plt
import step_cases
import transducer_jobs
from matplotlib import ticker

SHAPE_NAMES = {shape: name for name, shape in cases.SHAPES.items()}


class NotMeasuredError(Exception):
    """A table needs a job that wasn't run."""


class Results(dict):
    """Each job's result, by its name."""

    def __missing__(self, name):
        raise NotMeasuredError(name)


def write(results, docs):
    """Fills each `<!-- name -->` ... `<!-- end -->` block of the page that the results cover.

    Other blocks stay as they are. It returns the summary, or from a partial run all its tables.
    """
    results, tables = Results(results), {}
    for make in TABLES:
        with contextlib.suppress(NotMeasuredError):
            tables[make.__name__] = make(results)
    is_partial = len(tables) < len(TABLES)
    for name in tables:
        if is_partial or name == "summary":  # the rest of the page may be from another card
            tables[name] += f"\n\nMeasured on one {results['machine']['text']}."

    def block(name):
        return f"<!-- {name} -->\n\n{tables[name]}\n\n<!-- end -->"

    page = docs / "benchmarks.md"
    page.write_text(
        re.sub(
            r"<!-- (\w+) -->\n.*?<!-- end -->",
            lambda old: block(old[1]) if old[1] in tables else old[0],
            page.read_text(),
            flags=re.DOTALL,
        )
    )
    if "summary" in tables:
        draw_chart(results, docs / "benchmarks.svg")
    return "\n\n".join(map(block, tables)) if is_partial else tables["summary"]


# Unless it says otherwise, a recurrence is compared by the GPU time of training.
GPU_TIME, CALL_TIME = "train_gpu_ms", "train_ms"


def ours(results, layer, fact=GPU_TIME, who="jrnn"):
    """`who` is "jrnn", "scan", or the GPU that was assumed."""
    return results[f"{who} {layer}"][fact]


def cudnn(results, layer, fact=GPU_TIME):
    return min(results[f"cudnn {rival}"][fact] for rival in cases.cudnn_rivals(layer))


def speedup(results, layer, fact=GPU_TIME, who="jrnn"):
    return cudnn(results, layer, fact) / ours(results, layer, fact, who)


def flax_speedup(results, shape):
    layer = cases.Layer(shape, "LSTM", "float32")
    return results[f"flax {shape}"][CALL_TIME] / ours(results, layer, CALL_TIME)


def ctc_speedup(results, peer, name, who="jrnn"):
    """By the time of a call, since PyTorch's loss waits for the GPU."""
    return results[f"{peer} {name}"][CALL_TIME] / results[f"{who} {name}"][CALL_TIME]


def times(ratio):
    """A ratio, in bold where jrnn loses."""
    return f"**{ratio:.2f}×**" if ratio < 1 else f"{ratio:.1f}×" if ratio < 100 else f"{ratio:.0f}×"


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def sizes(shape):
    return ", ".join(map(str, shape))


def summary(results):
    def against_cudnn(layers, *how):
        return [speedup(results, layer, *how) for layer in layers]

    def ctc_against(peer, *who):
        return [ctc_speedup(results, peer, name, *who) for name in ctc_problems.SHAPES]

    ratios = {
        "Training, against cuDNN": against_cudnn(cases.MAIN),
        "Training, by the time of a call": against_cudnn(cases.MAIN, CALL_TIME),
        **{
            f"Training, within an {gpu}'s limits": against_cudnn(cases.MAIN, GPU_TIME, gpu)
            for gpu in cases.OTHER_GPUS
        },
        "Forward alone, against cuDNN": against_cudnn(cases.MAIN, "forward_gpu_ms"),
        "Training at other sizes, against cuDNN": against_cudnn(cases.BETWEEN),
        "Training at large sizes, against cuDNN": against_cudnn(cases.LARGE),
        "Training an LSTM, against Flax": [flax_speedup(results, shape) for shape in SHAPE_NAMES],
        "CTC, against PyTorch": ctc_against("torch"),
        **{f"CTC, within an {gpu}'s limits": ctc_against("torch", gpu) for gpu in cases.OTHER_GPUS},
        "CTC, against optax": ctc_against("optax"),
    }
    rows = [
        [
            name,
            times(geometric_mean(each)),
            times(min(each)),
            f"{sum(r < 1 for r in each)} of {len(each)}",
        ]
        for name, each in ratios.items()
    ]
    head = ["jrnn's speed", "geometric mean", "worst case", "cases lost"]
    chart = "![jrnn's speed against cuDNN's, by shape](benchmarks.svg)"
    return f"{chart}\n\n{table(head, rows)}"


def layers(results):
    return by_layer(results, cases.MAIN, standard=True)


def large(results):
    return by_layer(results, cases.LARGE)


def scan(results):
    return by_layer(results, cases.ON_SCAN, who="scan")


def by_layer(results, layers, who="jrnn", standard=False):
    def row(layer):
        name = SHAPE_NAMES[layer.shape] if standard else f"{sizes(layer.shape)}:"
        cells = {
            "layer": f"{name} {layer.cell} {layer.dtype}",
            f"{who}, ms": f"{ours(results, layer, GPU_TIME, who):.3f}",
            "cuDNN, ms": f"{cudnn(results, layer):.3f}",
            "speed": times(speedup(results, layer, GPU_TIME, who)),
        }
        if standard:
            cells["a call, ms"] = f"{ours(results, layer, CALL_TIME):.3f}"
            cells["by call"] = times(speedup(results, layer, CALL_TIME))
            cells["forward"] = times(speedup(results, layer, "forward_gpu_ms"))
        cells["memory"] = f"{1 / speedup(results, layer, 'peak_bytes', who):.0%}"
        return cells | {"error": f"{ours(results, layer, 'error', who):.0e}"}

    rows = list(map(row, layers))
    return table(list(rows[0]), [each.values() for each in rows])


def other_gpus(results):
    def cell(layer):
        return ", ".join(times(speedup(results, layer, GPU_TIME, gpu)) for gpu in cases.OTHER_GPUS)

    rows = [
        [name, *(cell(cases.Layer(shape, *kind)) for kind in cases.KINDS)]
        for name, shape in cases.SHAPES.items()
    ]
    return table(["shape", *map(" ".join, cases.KINDS)], rows)


def flax(results):
    rows = [
        [
            name,
            sizes(shape),
            f"{results[f'flax {shape}']['train_ms']:.2f}",
            times(flax_speedup(results, shape)),
        ]
        for name, shape in cases.SHAPES.items()
    ]
    return table(["shape", "B, T, D, H", "Flax's LSTM in float32, ms", "jrnn's speed"], rows)


def between(results):
    layers = cases.BETWEEN

    def cell(batch, hidden):
        return "<br>".join(
            f"{layer.cell} {layer.dtype[0]}{layer.dtype[-2:]}".replace("b16", "bf16")
            + f" {times(speedup(results, layer))}"
            for layer in layers
            if (layer.shape.batch, layer.shape.hidden) == (batch, hidden)
        )

    batches = sorted({layer.shape.batch for layer in layers})
    hiddens = sorted({layer.shape.hidden for layer in layers})
    rows = [[hidden, *(cell(batch, hidden) for batch in batches)] for hidden in hiddens]
    return table(["H", *(f"B = {batch}" for batch in batches)], rows)


def variants(results):
    def cost(plain, variant):
        layer = plain._replace(variant=variant)
        return f"{ours(results, layer, 'against_plain'):.2f}" if layer in cases.VARIED else ""

    rows = [
        [f"{SHAPE_NAMES[plain.shape]} {plain.dtype}", *(cost(plain, v) for v in cases.VARIANTS)]
        for plain in dict.fromkeys(layer._replace(variant="") for layer in cases.VARIED)
    ]
    return table(["LSTM", *cases.VARIANTS], rows)


def first_calls(results):
    def row(layer):
        facts = results[f"first {layer}"]
        figures = facts["first_call_s"], facts["train_ms"], facts["peak_bytes"] / 1e6
        return [sizes(layer.shape), *map(format, figures, (".1f", ".2f", ".0f"))]

    head = ["B, T, D, H", "first call, s", "later calls, ms", "memory, MB"]
    return table(head, map(row, cases.FIRST_CALLS))


def ctc(results):
    def row(name, shape):
        figures = [
            f"{results[f'{who} {name}']['train_ms']:.3f}" for who in ("jrnn", "torch", "optax")
        ]
        ratios = [times(ctc_speedup(results, peer, name)) for peer in ("torch", "optax")]
        on_gpu = [
            f"{results[f'{who} {name}'][GPU_TIME]:.3f}" for who in ("jrnn", *cases.OTHER_GPUS)
        ]
        error = f"{results[f'jrnn {name}']['error']:.0e}"
        return [name, sizes(shape), *figures, *ratios, *on_gpu, error]

    head = ["shape", "B, T, V, N", "jrnn, ms", "PyTorch, ms", "optax, ms"]
    head += ["against PyTorch", "against optax", "GPU time, ms"]
    head += [*(f"as an {gpu}" for gpu in cases.OTHER_GPUS), "error"]
    return table(head, [row(*each) for each in ctc_problems.SHAPES.items()])


def alignment(results):
    def row(name, shape):
        facts, timed = results[f"jrnn alignment {name}"], name in alignment_jobs.ON_TORCHAUDIO
        theirs = results[f"torchaudio alignment {name}"]["ms"] if timed else None
        rival = [f"{theirs:.0f}", times(theirs / facts["ms"])] if theirs else ["", ""]
        return [sizes(shape), f"{facts['ms']:.2f}", *rival, f"{facts['peak_bytes'] / 1e9:.2f}"]

    head = ["B, T, V, N", "jrnn, ms", "torchaudio, ms", "speed", "jrnn's memory, GB"]
    return table(head, [row(*each) for each in alignment_jobs.SHAPES.items()])


def transducer(results):
    def row(shape):
        facts = results[f"jrnn transducer {shape}"]
        ms, theirs = facts[CALL_TIME], results[f"torchaudio transducer {shape}"][CALL_TIME]
        figures = f"{ms:.2f}", f"{theirs:.2f}", times(theirs / ms), f"{facts['share_of_limit']:.0%}"
        return [sizes(shape), *figures, f"{facts['error']:.0e}"]

    head = ["B, T, N, V", "jrnn, ms", "torchaudio, ms", "speed", "of memory's limit", "error"]
    return table(head, map(row, transducer_jobs.SHAPES))


def decoders(results):
    rows = [
        [f"`{name}`", *(f"{results[f'decoding {name, n}']['ms']:.2f}" for n in decoding.STRETCHES)]
        for name in decoding.FUNCTIONS
    ]
    models = [
        [f"{order}-gram" if order else "none", f"{results[f'beam {order}']['ms']:.2f}"]
        for order in decoding.ORDERS
    ]
    head = [f"language model, at B, T, V, W = {sizes(decoding.BEAM_SHAPE)}", "`CTCDecoder`, ms"]
    return f"{table(['function', 'T = 800, ms', 'T = 8000, ms'], rows)}\n\n{table(head, models)}"


def checkpoints(results):
    def row(implementation, loss, every):
        without, using = (
            results[f"checkpointing {implementation, loss, k}"] for k in (None, every)
        )
        megabytes = [f"{each['temporary_bytes'] / 1e6:.1f}" for each in (without, using)]
        return [implementation, loss, *megabytes, f"{without['ms']:.0f}", f"{using['ms']:.0f}"]

    head = ["on", "loss of", "temporary MB", "with checkpoints", "ms", "with checkpoints"]
    return table(head, [row(*case) for case in checkpointing.CASES if case[2]])


def speech(results):
    jrnn, peers = (results["speech float32"][fact] for fact in ("jrnn_ms", "flax_ms"))
    row = f"{jrnn:.2f}", f"{peers:.2f}", times(peers / jrnn)
    return table(["jrnn, ms a step", "Flax and optax, ms a step", "jrnn's speed"], [row])


def step_result(results, suite, case, implementation="pallas"):
    return results[f"{suite} {implementation} {case}"]


def step_ms(*which):
    """The GPU time of a `step_result`."""
    return step_result(*which)["gpu_ms"]


def other_steps(results):
    return against_nearest(results, "variant", step_cases.VARIANTS)


def other_steps_at_other_sizes(results):
    return against_nearest(results, "variant-other", step_cases.OTHER_VARIANTS)


def against_nearest(results, suite, variants):
    rows, ratios = [], []
    for case in variants:
        facts, plain = step_result(results, suite, case), step_cases.without_norm(case)
        taken, theirs = facts["gpu_ms"], cudnn(results, step_cases.nearest_in_cudnn(case))
        ratios.append(theirs / taken)
        cost = f"{taken / step_ms(results, suite, plain):.2f}" if plain else ""
        figures = f"{taken:.2f}", f"{theirs:.2f}", times(ratios[-1]), cost, f"{facts['error']:.0e}"
        rows.append([case.cell, sizes(case.shape), case.dtype, *figures])
    head = ["cell", "B, T, D, H", "type", "jrnn, ms", "cuDNN's nearest, ms", "speed"]
    head += ["time over the plain cell's", "error"]
    return f"{table(head, rows)}\n\nThe geometric mean is {times(geometric_mean(ratios))}."


def exact(results):
    return against(results, "variant", [step_cases.EXACT], "scan")


def min_gru(results):
    return against(results, "mingru", step_cases.MIN_GRU, "associative_scan")


def slstm(results):
    return against(results, "slstm", step_cases.SLSTM, "scan")


def against(results, suite, layers, rival):
    def row(case):
        facts, theirs = step_result(results, suite, case), step_ms(results, suite, case, rival)
        figures = f"{facts['gpu_ms']:.2f}", f"{theirs:.2f}", times(theirs / facts["gpu_ms"])
        return [case.cell, sizes(case.shape), case.dtype, *figures, f"{facts['error']:.0e}"]

    head = ["cell", "B, T, D, H", "type", "kernel, ms", f"`lax.{rival}`, ms", "speed", "error"]
    return table(head, map(row, layers))


def seeds(results):
    bandwidth = results["seeds copy"]["bytes_per_ms"]

    def row(case):
        facts, one = step_result(results, "seeds", case), step_ms(results, "seeds", case.as_one_set)
        traffic = 2 * facts["weight_bytes"] / bandwidth
        figures = [f"{each:.3f}" for each in (facts["gpu_ms"], one, traffic)]
        ratio = (facts["gpu_ms"] - traffic) / one
        return [case.seeds, sizes(case.shape), case.dtype, *figures, f"{ratio:.2f}"]

    head = ["S", "B, T, D, H", "type", "S sets, ms", "one set at batch S·B, ms"]
    head += ["weights' traffic, ms", "S sets less the traffic, over one set"]
    return (
        f"{table(head, map(row, step_cases.SEEDS))}\n\nThe traffic is the time to read the weights "
        f"and write their gradients at the {bandwidth / 1e9:.2f} TB/s of a large copy."
    )


def acting(results):
    def row(case):
        on_scan = step_ms(results, "acting", case, "scan")
        default = step_result(results, "acting", case, None)
        figures = step_ms(results, "acting", case), on_scan, default["gpu_ms"]
        outcome = default["chose"], times(on_scan / default["gpu_ms"])
        return [sizes(case.shape), case.seeds, *(f"{each:.2f}" for each in figures), *outcome]

    head = ["B, T, D, H", "seeds", '`"pallas"`, ms', '`"scan"`, ms', "`None`, ms", "`None` takes"]
    return table([*head, "its speed against scan"], map(row, step_cases.ACTING))


def acting_sweep(results):
    def row(case):
        taken = [step_ms(results, "acting-sweep", case, each) for each in ("pallas", "scan")]
        figures = (f"{1e3 * each / case.calls:.1f}" for each in taken)
        return [sizes(case.shape), case.seeds, *figures, times(taken[1] / taken[0])]

    head = ["B, T, D, H", "seeds", '`"pallas"`, µs a call', '`"scan"`, µs a call']
    return table([*head, "the kernel's speed"], map(row, step_cases.ACTING_SWEEP))


TABLES = [
    summary,
    layers,
    flax,
    between,
    large,
    other_gpus,
    scan,
    variants,
    first_calls,
    checkpoints,
]
TABLES += [other_steps, other_steps_at_other_sizes, exact, min_gru, slstm]
TABLES += [seeds, acting, acting_sweep]
TABLES += [ctc, alignment, transducer, decoders, speech]


def draw_chart(results, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jrnn", "font.size": 10})
    figure, axes = plt.subplots(figsize=(9, 3.4), layout="constrained")
    colors = "#1f5fa8", "#86b6e8", "#b3541e", "#f0b184"
    for index, (kind, color) in enumerate(zip(cases.KINDS, colors, strict=True)):
        ratios = [speedup(results, cases.Layer(shape, *kind)) for shape in SHAPE_NAMES]
        places = [place + (index - 1.5) * 0.21 for place in range(len(ratios))]
        bars = axes.bar(places, ratios, 0.2, color=color, label=" ".join(kind))
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="cuDNN")
    axes.set_xticks(range(len(SHAPE_NAMES)), SHAPE_NAMES.values())
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g×"))
    axes.set_title("One layer, forward and backward: jrnn's speed against cuDNN's", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
