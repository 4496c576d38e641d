"""Turns the results of gpu.py into the tables and the chart of docs/benchmarks.md."""

import re
from statistics import geometric_mean

import cases
import checkpointing
import ctc_problems
import decoding
import matplotlib.pyplot as plt
from matplotlib import ticker

SHAPE_NAMES = {shape: name for name, shape in cases.SHAPES.items()}


def write(results, docs):
    """Fills each `<!-- name -->` ... `<!-- end -->` block of the page, and returns the summary."""
    tables = {make.__name__: make(results) for make in TABLES}
    page = docs / "benchmarks.md"
    page.write_text(
        re.sub(
            r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
            lambda block: f"{block[1]}\n{tables[block[2]]}\n\n{block[3]}",
            page.read_text(),
            flags=re.DOTALL,
        )
    )
    draw_chart(results, docs / "benchmarks.svg")
    return tables["summary"]


def ours(results, layer, fact="train_ms"):
    return results[f"jrnn {layer}"][fact]


def cudnn(results, layer, fact="train_ms"):
    return min(results[f"cudnn {rival}"][fact] for rival in cases.cudnn_rivals(layer))


def speedup(results, layer, fact="train_ms"):
    return cudnn(results, layer, fact) / ours(results, layer, fact)


def flax_speedup(results, shape):
    layer = cases.Layer(shape, "LSTM", "float32")
    return results[f"flax {shape}"]["train_ms"] / ours(results, layer)


def ctc_speedup(results, peer, name):
    return results[f"{peer} {name}"]["train_ms"] / results[f"jrnn {name}"]["train_ms"]


def times(ratio):
    """A ratio, in bold where jrnn loses."""
    return f"**{ratio:.2f}×**" if ratio < 1 else f"{ratio:.1f}×" if ratio < 100 else f"{ratio:.0f}×"


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def sizes(shape):
    return ", ".join(map(str, shape))


def summary(results):
    ratios = {
        "Training, against cuDNN": [speedup(results, layer) for layer in cases.MAIN],
        "Forward alone, against cuDNN": [
            speedup(results, each, "forward_ms") for each in cases.MAIN
        ],
        "Training at other sizes, against cuDNN": [
            speedup(results, each) for each in cases.BETWEEN
        ],
        "Training at large sizes, against cuDNN": [speedup(results, each) for each in cases.LARGE],
        "Training an LSTM, against Flax": [flax_speedup(results, shape) for shape in SHAPE_NAMES],
        "CTC, against PyTorch": [ctc_speedup(results, "torch", n) for n in ctc_problems.SHAPES],
        "CTC, against optax": [ctc_speedup(results, "optax", n) for n in ctc_problems.SHAPES],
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
    return f"{chart}\n\n{table(head, rows)}\n\nMeasured on one {results['machine']['text']}."


def layers(results):
    def row(layer):
        milliseconds = ours(results, layer)
        return [
            f"{SHAPE_NAMES[layer.shape]} {layer.cell} {layer.dtype}",
            f"{milliseconds:.3f}",
            f"{cudnn(results, layer):.3f}",
            times(speedup(results, layer)),
            f"{milliseconds * 1e3 / layer.shape.steps:.2f}",
            times(speedup(results, layer, "forward_ms")),
            f"{1 / speedup(results, layer, 'peak_bytes'):.0%}",
            f"{ours(results, layer, 'error'):.0e}",
        ]

    head = ["layer", "jrnn, ms", "cuDNN, ms", "speed", "µs a step", "forward", "memory", "error"]
    return table(head, map(row, cases.MAIN))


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
    return by_size(results, cases.BETWEEN)


def large(results):
    return by_size(results, cases.LARGE)


def by_size(results, layers):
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
        return [name, sizes(shape), *figures, *ratios, f"{results[f'jrnn {name}']['error']:.0e}"]

    head = ["shape", "B, T, V, N", "jrnn, ms", "PyTorch, ms", "optax, ms"]
    head += ["against PyTorch", "against optax", "error"]
    return table(head, [row(*each) for each in ctc_problems.SHAPES.items()])


def decoders(results):
    rows = [
        [f"`{name}`", *(f"{results[f'decoding {name, n}']['ms']:.2f}" for n in decoding.STRETCHES)]
        for name in decoding.FUNCTIONS
    ]
    return table(["function", "T = 800, ms", "T = 8000, ms"], rows)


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


TABLES = [summary, layers, flax, between, large, variants, first_calls, checkpoints]
TABLES += [ctc, decoders, speech]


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
