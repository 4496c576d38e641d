"""Time and peak memory of an hour's alignment and loss, and of reading a large ARPA file.

python benchmarks/large_inputs.py
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent import futures
from pathlib import Path

import arpa_files
import jax
import numpy as np
from ctc_problems import random_problem
from stopwatch import print_row, start_table

import jrnn

HOUR = (1, 180_000, 32, 50_000)  # B, T, V, N
LETTERS = "_ abcdefghijklmnopqrstuvwxyz"


def align():
    return jrnn.ctc_align(*random_problem(*HOUR)).scores


def loss():
    return jrnn.ctc_loss(*random_problem(*HOUR), implementation="scan")


def read(path):
    return jrnn.scorers.WordNGram.from_arpa(path, LETTERS)


def write(path, ngrams):
    """A 4-gram of 200,000 words and about that many n-grams."""
    spellings = np.random.default_rng(0).choice(list(LETTERS[2:]), (200_000, 8))
    words = list(dict.fromkeys(map("".join, spellings)))
    arpa_files.random_model(words, 4, int(ngrams / 2.8), path)
    with path.open() as file:
        return sum(int(line.split("=")[1]) for line in file.readlines(99) if "=" in line)


def measure(function, *arguments):
    """Seconds, and gigabytes at the peak: the process's, then the accelerator's."""
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    seconds, on_device = time.perf_counter() - start, jax.devices()[0].memory_stats()
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return (
        seconds,
        time.process_time(),
        host,
        on_device["peak_bytes_in_use"] / 1e9 if on_device else "",
    )


def apart(function, *arguments):
    """Calls it in a process of its own, which has its own peak."""
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=["align", "loss", "read"])
    jobs, rows = parser.parse_args().jobs, []
    for job in align, loss:
        if job.__name__ in jobs:
            rows.append([f"{job.__name__}, an hour", *apart(measure, job)])
    for size in (1e6, 5e6) if "read" in jobs else ():
        with tempfile.TemporaryDirectory() as folder:
            count = apart(write, path := Path(folder, "model.arpa"), size)
            rows.append([f"read, {count} n-grams", *apart(measure, read, path)])
    start_table("job", "s", "CPU s", "host, GB", "device, GB")  # only now may it take the device
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
