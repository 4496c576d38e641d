"""The tables of other cells' steps, of many seeds, and of acting."""

from statistics import geometric_mean

import step_cases

from report.markdown import sizes, table, times
from report.recurrence import cudnn


def step_result(results, suite, case, implementation="pallas"):
    return results[f"{suite} {implementation} {case}"]


def step_ms(*which):
    """The GPU time of a `step_result`."""
    return step_result(*which)["gpu_ms"]


def other_steps(results):
    return against_nearest(results, "variant")


def other_steps_at_other_sizes(results):
    return against_nearest(results, "variant-other")


def nearest_speedup(results, suite, case):
    return cudnn(results, step_cases.nearest_in_cudnn(case)) / step_ms(results, suite, case)


def against_nearest(results, suite):
    rows, ratios = [], []
    for case in step_cases.VARIANTS_BY_SUITE[suite]:
        facts, plain = step_result(results, suite, case), step_cases.without_norm(case)
        taken, theirs = facts["gpu_ms"], cudnn(results, step_cases.nearest_in_cudnn(case))
        ratios.append(nearest_speedup(results, suite, case))
        cost = f"{taken / step_ms(results, suite, plain):.2f}" if plain else ""
        figures = f"{taken:.2f}", f"{theirs:.2f}", times(ratios[-1]), cost, f"{facts['error']:.0e}"
        rows.append([case.cell, sizes(case.shape), case.dtype, *figures])
    head = ["cell", "B, T, D, H", "type", "jrnn, ms", "cuDNN's nearest, ms", "speed"]
    head += ["time over the plain cell's", "error"]
    return f"{table(head, rows)}\n\nThe geometric mean is {times(geometric_mean(ratios))}."


def exact(results):
    return against(results, "variant", [step_cases.EXACT])


def slstm(results):
    return against(results, "slstm", step_cases.SLSTM)


def against(results, suite, layers):
    def row(case):
        facts, theirs = step_result(results, suite, case), step_ms(results, suite, case, "scan")
        figures = f"{facts['gpu_ms']:.2f}", f"{theirs:.2f}", times(theirs / facts["gpu_ms"])
        return [case.cell, sizes(case.shape), case.dtype, *figures, f"{facts['error']:.0e}"]

    head = ["cell", "B, T, D, H", "type", "kernel, ms", "`lax.scan`, ms", "speed", "error"]
    return table(head, map(row, layers))


def seeds(results):
    bandwidth = results["peak copy"]["bytes_per_ms"]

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
        taken = [step_ms(results, "acting", case, each) for each in ("pallas", "scan")]
        figures = (f"{1e3 * each / case.calls:.1f}" for each in taken)
        return [sizes(case.shape), case.seeds, *figures, times(taken[1] / taken[0])]

    head = ["B, T, D, H", "seeds", '`"pallas"`, µs a call', '`"scan"`, µs a call']
    return table([*head, "the kernel's speed"], map(row, step_cases.ACTING))
