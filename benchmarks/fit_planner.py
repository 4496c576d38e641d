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
_INERTIA = 0.05  # keeps a constant that the data say little about near its old value
_RANKING = 4  # the weight of an error that could change a choice, beside one that couldn't


def as_it_ran(schedule: Schedule) -> Schedule:
    """The schedule on the whole GPU that timed it, whichever it was planned for."""
    problem = dataclasses.replace(schedule.config.problem, target=costs.FITTED_ON)
    return dataclasses.replace(
        schedule, config=dataclasses.replace(schedule.config, problem=problem)
    )


def log_errors(timings: Timings) -> np.ndarray:
    return np.log([schedule.nanoseconds() / taken for schedule, taken in timings])


def fit(timings: Timings, rivals: list[list[int]], names: list[str]) -> None:
    """Changes these entries of `costs.NANOSECONDS`.

    An error that all schedules of a problem share does little harm. So what counts most is how
    the errors differ between them, and the more the nearer they are to the fastest.
    """
    old = np.array([costs.NANOSECONDS[name] for name in names])
    taken = np.array([nanoseconds for _, nanoseconds in timings])
    nearness = [(taken[each].min() / taken[each]) ** 2 for each in rivals]

    def residuals(log_factors: np.ndarray) -> np.ndarray:
        costs.NANOSECONDS.update(zip(names, old * np.exp(log_factors), strict=True))
        errors = log_errors(timings)
        differences = [
            _RANKING * near * (errors[each] - np.average(errors[each], weights=near))
            for each, near in zip(rivals, nearness, strict=True)
        ]
        return np.concatenate([errors, *differences, _INERTIA * log_factors])

    residuals(least_squares(residuals, np.zeros(len(names)), loss="soft_l1", f_scale=0.1).x)


def by_problem(timings: Timings) -> list[list[int]]:
    """For each problem, the indices of its timings."""
    indices = collections.defaultdict(list)
    for index, (schedule, _) in enumerate(timings):
        indices[schedule.config.problem].append(index)
    return list(indices.values())


def describe(timings: Timings, rivals: list[list[int]]) -> str:
    predicted, taken = np.transpose([(each.nanoseconds(), taken) for each, taken in timings])
    regrets = [taken[each][predicted[each].argmin()] / taken[each].min() for each in rivals]
    return (
        f"median error {np.median(np.abs(log_errors(timings))):.1%}; the choice takes "
        f"{statistics.geometric_mean(regrets):.3f} times the best, at worst {max(regrets):.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", help="such as block, streaming, cluster or step")
    parts = tuple(parser.parse_args().parts)
    names = [name for name in costs.NANOSECONDS if name.startswith(parts)]
    planned = read_timings()
    timings = [(as_it_ran(schedule), taken) for schedule, taken in planned]
    rivals = by_problem(planned)
    print(f"{len(timings)} timings. Before: {describe(timings, rivals)}")
    fit(timings, rivals, names)
    print(f"After: {describe(timings, rivals)}")
    for name in names:
        print(f'    "{name}": {float(f"{costs.NANOSECONDS[name]:.3g}"):g},')


if __name__ == "__main__":
    main()
