"""Fits the planner's costs to planner_timings.csv, and says how well they choose. It needs no GPU.

python benchmarks/fit_planner.py packet counter

It prints the entries of `costs.NANOSECONDS` that begin with the given words, to be pasted there.
"""

import argparse
import collections
import dataclasses
import statistics

import numpy as np
from planner_timings import read_timings
from scipy.optimize import least_squares

from pallas_kernels.recurrence.schedules import Schedule, costs

Timings = list[tuple[Schedule, float]]
_INERTIA = 0.02  # keeps a constant that the data say little about near its old value


def as_it_ran(schedule: Schedule) -> Schedule:
    """The schedule on the whole GPU that timed it, whichever it was planned for."""
    problem = dataclasses.replace(schedule.config.problem, target=costs.FITTED_ON)
    return dataclasses.replace(
        schedule, config=dataclasses.replace(schedule.config, problem=problem)
    )


def log_errors(timings: Timings) -> np.ndarray:
    return np.log([schedule.nanoseconds() / taken for schedule, taken in timings])


def fit(timings: Timings, names: list[str]) -> None:
    """Changes these entries of `costs.NANOSECONDS`."""
    old = np.array([costs.NANOSECONDS[name] for name in names])

    def residuals(log_factors: np.ndarray) -> np.ndarray:
        costs.NANOSECONDS.update(zip(names, old * np.exp(log_factors), strict=True))
        return np.concatenate([log_errors(timings), _INERTIA * log_factors])

    residuals(least_squares(residuals, np.zeros(len(names)), loss="soft_l1", f_scale=0.1).x)


def describe(planned: Timings, timings: Timings) -> str:
    by_problem = collections.defaultdict(list)
    for (schedule, _), timing in zip(planned, timings, strict=True):
        by_problem[schedule.config.problem].append(timing)
    regrets = [
        min(each, key=lambda timing: timing[0].nanoseconds())[1] / min(taken for _, taken in each)
        for each in by_problem.values()
    ]
    return (
        f"median error {np.median(np.abs(log_errors(timings))):.1%}; the choice takes "
        f"{statistics.geometric_mean(regrets):.3f} times the best, at worst {max(regrets):.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", help="block, cluster, packet, counter or step")
    parts = tuple(parser.parse_args().parts)
    names = [name for name in costs.NANOSECONDS if name.startswith(parts)]
    planned = read_timings()
    timings = [(as_it_ran(schedule), taken) for schedule, taken in planned]
    print(f"{len(timings)} timings. Before: {describe(planned, timings)}")
    fit(timings, names)
    print(f"After: {describe(planned, timings)}")
    for name in names:
        print(f'    "{name}": {float(f"{costs.NANOSECONDS[name]:.3g}"):g},')


if __name__ == "__main__":
    main()
