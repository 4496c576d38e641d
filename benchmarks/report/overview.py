"""The summary at the top of the page, and its chart."""

from statistics import geometric_mean

import cases
import ctc_problems
import matplotlib.pyplot as plt
import step_cases
import transducer_jobs
from matplotlib import ticker

from report.lattices import ctc_speedup, transducer_speedup
from report.markdown import table, times
from report.recurrence import CALL_TIME, GPU_TIME, SHAPE_NAMES, flax_speedup, speedup
from report.steps import nearest_speedup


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
        "Training at random sizes, against cuDNN": against_cudnn(cases.DRAWN),
        "Training at random sizes, by the time of a call": against_cudnn(cases.DRAWN, CALL_TIME),
        "Training at large sizes, against cuDNN": against_cudnn(cases.LARGE),
        "Training whole models, against cuDNN": against_cudnn(cases.MODELS),
        "Training other cells, against cuDNN's nearest": [
            nearest_speedup(results, suite, case)
            for suite, variants in step_cases.VARIANTS_BY_SUITE.items()
            for case in variants
        ],
        "Training an LSTM, against Flax": [flax_speedup(results, shape) for shape in SHAPE_NAMES],
        "CTC, against PyTorch": ctc_against("torch"),
        **{f"CTC, within an {gpu}'s limits": ctc_against("torch", gpu) for gpu in cases.OTHER_GPUS},
        "CTC, against optax": ctc_against("optax"),
        "Transducer loss, against torchaudio": [
            transducer_speedup(results, shape) for shape in transducer_jobs.SHAPES
        ],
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


def draw_chart(results, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jrnn", "font.size": 10})
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    colors = "#1f5fa8", "#86b6e8", "#b3541e", "#f0b184"
    for index, (kind, color) in enumerate(zip(cases.KINDS, colors, strict=True)):
        ratios = [speedup(results, cases.Layer(shape, *kind)) for shape in SHAPE_NAMES]
        places = [place + (index - 1.5) * 0.21 for place in range(len(ratios))]
        bars = axes.bar(places, ratios, 0.2, color=color, label=" ".join(kind))
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="cuDNN")
    sizes = [f"B = {b}\nT = {t}\nD = {d}\nH = {h}" for b, t, d, h in SHAPE_NAMES]
    axes.set_xticks(range(len(sizes)), sizes, fontsize=8)
    axes.set_xlabel("batch size B, steps T, input features D and hidden units H")
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g×"))
    axes.set_title("One layer, forward and backward: jrnn's speed against cuDNN's", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
