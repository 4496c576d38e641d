"""Turns the results of gpu.py into the tables and the chart of docs/benchmarks.md."""

import contextlib
import re

from report import lattices, overview, recurrence, steps

# Each makes the block of the page that has its name.
TABLES = [
    overview.summary,
    recurrence.flax,
    recurrence.layers,
    recurrence.drawn,
    recurrence.large,
    recurrence.models,
    recurrence.padding,
    recurrence.other_gpus,
    recurrence.scan,
    recurrence.variants,
    steps.other_steps,
    steps.other_steps_at_other_sizes,
    steps.exact,
    steps.slstm,
    steps.seeds,
    steps.acting,
    recurrence.first_calls,
    recurrence.checkpoints,
    lattices.ctc,
    lattices.alignment,
    lattices.transducer,
    lattices.transducer_joint,
    lattices.decoders,
    lattices.speech,
]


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
    machine = results.get("machine", {"text": "GPU that the results don't name"})["text"]
    for name in tables:
        if is_partial or name == "summary":  # the rest of the page may be from another card
            tables[name] += f"\n\nMeasured on one {machine}."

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
        overview.draw_chart(results, docs / "benchmarks.svg")
    return "\n\n".join(map(block, tables)) if is_partial else tables["summary"]
