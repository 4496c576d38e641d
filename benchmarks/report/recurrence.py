"""The tables of LSTMs and GRUs."""

from statistics import geometric_mean

import cases
import checkpointing

from report.markdown import sizes, table, times

SHAPE_NAMES = {shape: name for name, shape in cases.SHAPES.items()}

# Unless it says otherwise, a recurrence is compared by the GPU time of training.
GPU_TIME, CALL_TIME = "train_gpu_ms", "train_ms"


def ours(results, layer, fact=GPU_TIME, who=None):
    """`who` is "scan", the GPU that was assumed, or None for the kernels on the whole card."""
    return results[cases.job_name(layer, who)][fact]


def cudnn(results, layer, fact=GPU_TIME):
    return min(ours(results, rival, fact, "cudnn") for rival in cases.cudnn_rivals(layer))


def speedup(results, layer, fact=GPU_TIME, who=None):
    return cudnn(results, layer, fact) / ours(results, layer, fact, who)


def flax_ms(results, shape):
    return results[f"flax {cases.by(shape)}"][CALL_TIME]


def flax_speedup(results, shape):
    return flax_ms(results, shape) / ours(results, cases.Layer(shape, "LSTM", "float32"), CALL_TIME)


def layers(results):
    def more(layer):
        return {
            "a call, ms": f"{ours(results, layer, CALL_TIME):.3f}",
            "by call": times(speedup(results, layer, CALL_TIME)),
            "forward": times(speedup(results, layer, "forward_gpu_ms")),
        }

    def name(layer):
        return f"{SHAPE_NAMES[layer.shape]} {layer.cell} {layer.dtype}"

    return by_layer(results, cases.MAIN, name, more)


def share_of_peak(results, layer):
    peak = results[f"peak matmul {layer.dtype}"]["flops_per_ms"]
    return cases.training_flops(layer) / ours(results, layer) / peak


def large(results):
    layers = cases.LARGE
    peaks = {dtype: results[f"peak matmul {dtype}"]["flops_per_ms"] for dtype in cases.DTYPES}

    def more(layer):
        return {"of the matmul peak": f"{share_of_peak(results, layer):.0%}"}

    rates = " and ".join(f"{peak / 1e9:.0f} TFLOP/s in {dtype}" for dtype, peak in peaks.items())
    notes = f"{mean_speedup(results, layers)} The matmul peak is {rates}."
    return f"{by_layer(results, layers, more=more)}\n\n{notes}"


def models(results):
    return f"{by_layer(results, cases.MODELS, model_name)}\n\n{mean_speedup(results, cases.MODELS)}"


def padding(results):
    def row(layer):
        full, padded = ours(results, layer.plain), ours(results, layer)
        error = ours(results, layer, "error")
        return [
            model_name(layer),
            f"{full:.2f}",
            f"{padded:.2f}",
            f"{padded / full:.0%}",
            f"{error:.0e}",
        ]

    head = ["layer", "full batch, ms", "every length T/4, ms", "of the full batch's time", "error"]
    return table(head, map(row, cases.PADDED))


def scan(results):
    return by_layer(results, cases.ON_SCAN, who="scan")


def layer_name(layer):
    return f"{sizes(layer.shape)}: {layer.cell} {layer.dtype}"


def model_name(layer):
    return f"{sizes(layer.shape)}: {layer.depth} × {layer.kind} {layer.dtype}"


def mean_speedup(results, layers):
    mean = geometric_mean(speedup(results, layer) for layer in layers)
    return f"The geometric mean is {times(mean)}."


def by_layer(results, layers, name=layer_name, more=lambda layer: {}, who=None):
    """A row for each layer against cuDNN. `more` gives a row's further cells, by their heads."""

    def row(layer):
        return {
            "layer": name(layer),
            f"{who or 'jrnn'}, ms": f"{ours(results, layer, GPU_TIME, who):.3f}",
            "cuDNN, ms": f"{cudnn(results, layer):.3f}",
            "speed": times(speedup(results, layer, GPU_TIME, who)),
            **more(layer),
            "memory": f"{1 / speedup(results, layer, 'peak_bytes', who):.0%}",
            "error": f"{ours(results, layer, 'error', who):.0e}",
        }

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
        [name, sizes(shape), f"{flax_ms(results, shape):.2f}", times(flax_speedup(results, shape))]
        for name, shape in cases.SHAPES.items()
    ]
    return table(["shape", "B, T, D, H", "Flax's LSTM in float32, ms", "jrnn's speed"], rows)


def drawn(results):
    """A column for each kind of layer, from its weakest size down."""

    def cell(layer):
        ratio = speedup(results, layer)
        share = f" ({share_of_peak(results, layer):.0%})" if ratio < 2 else ""
        return f"{sizes(layer.shape)}: {times(ratio)}{share}"

    layers = sorted(cases.DRAWN, key=lambda layer: speedup(results, layer))
    columns = [[cell(x) for x in layers if (x.cell, x.dtype) == kind] for kind in cases.KINDS]
    return table(list(map(" ".join, cases.KINDS)), zip(*columns, strict=True))


def variants(results):
    def cost(plain, variant):
        layer = plain._replace(variant=variant)
        return f"{ours(results, layer, 'against_plain'):.2f}" if layer in cases.VARIED else ""

    rows = [
        [f"{SHAPE_NAMES[plain.shape]} {plain.dtype}", *(cost(plain, v) for v in cases.VARIANTS)]
        for plain in dict.fromkeys(layer.plain for layer in cases.VARIED)
    ]
    return table(["LSTM", *cases.VARIANTS], rows)


def first_calls(results):
    def row(layer):
        facts = results[cases.job_name(layer, "first")]
        figures = facts["first_call_s"], facts["train_ms"], facts["peak_bytes"] / 1e6
        return [sizes(layer.shape), *map(format, figures, (".1f", ".2f", ".0f"))]

    head = ["B, T, D, H", "first call, s", "later calls, ms", "memory, MB"]
    return table(head, map(row, cases.FIRST_CALLS))


def checkpoints(results):
    def row(implementation, loss, every):
        without, using = (
            results[f"checkpointing {implementation} {loss} {k}"] for k in (None, every)
        )
        megabytes = [f"{each['temporary_bytes'] / 1e6:.1f}" for each in (without, using)]
        return [implementation, loss, *megabytes, f"{without['ms']:.0f}", f"{using['ms']:.0f}"]

    head = ["on", "loss of", "temporary MB", "with checkpoints", "ms", "with checkpoints"]
    return table(head, [row(*case) for case in checkpointing.CASES if case[2]])
