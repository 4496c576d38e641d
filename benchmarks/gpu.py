"""Checks and times jrnn against cuDNN, PyTorch, Flax and optax, side by side on one GPU.

python benchmarks/gpu.py

It needs PyTorch with CUDA, torchaudio and the `examples` extra, and rewrites the tables and the
chart of docs/benchmarks.md. It fails if any result is wrong. With `--only`, it rewrites and prints
just the tables that those jobs fill, each with a line that names the card.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from catalogue import all_jobs
from harness import measure_all

# A job has the first of these that its name mentions.
TOLERANCES = {"highest": 1e-4, "float32": 3e-3, "bfloat16": 3e-2, "ctc": 1e-3}


def select(jobs, pattern):
    """The jobs whose names match, their rivals, and the one that names the machine."""
    matching = [name for name in jobs if re.search(pattern, name)]
    wanted = {"machine", *matching, *(rival for name in matching for rival in jobs[name].rivals)}
    return {name: job for name, job in jobs.items() if name in wanted}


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
    parser.add_argument("--list", action="store_true", help="print the jobs' names, and stop")
    options = parser.parse_args()

    jobs = select(all_jobs(), options.only)
    if options.list:
        print(*jobs, sep="\n")
        return
    if not options.reuse:
        results = {}
        for name, result in measure_all(jobs):
            results[name] = result
            options.results.write_text(json.dumps(results, indent=1))  # in case the run is cut off
    saved = json.loads(options.results.read_text())
    results = {name: result for name, result in saved.items() if name in jobs}
    wrong = {name: result for name, result in results.items() if is_wrong(name, result)}
    import report  # here, so that the workers don't load matplotlib

    right = {name: result for name, result in results.items() if name not in wrong}
    if len(results) < len(jobs):
        print(f"{options.results} has {len(results)} of these {len(jobs)} jobs.", file=sys.stderr)
    print(report.write(right, Path(__file__).parents[1] / "docs"))
    if wrong:
        lines = (f"{name}: {result}" for name, result in wrong.items())
        sys.exit("\n".join(["These failed or were wrong, so their tables are left out:", *lines]))


if __name__ == "__main__":
    main()
