"""Writes language models for the benchmarks: estimated from text, or random and large.

As a script, it writes a word 3-gram of AN4's training text:

    python benchmarks/arpa_files.py an4 words.arpa
"""

import argparse
import collections
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import an4
import numpy as np


def estimate(sentences: Iterable[Sequence[str]], order: int, path: Path) -> Path:
    """An interpolated Witten–Bell model."""
    followers = collections.defaultdict(collections.Counter)
    for sentence in sentences:
        words = ("<s>", *sentence, "</s>")
        for end in range(1, len(words)):
            for start in range(max(0, end + 1 - order), end + 1):
                followers[words[start:end]][words[end]] += 1
    left_over = {key: len(seen) / (len(seen) + seen.total()) for key, seen in followers.items()}
    uniform = 1 / (len(followers[()]) + 1)
    probabilities = {("<s>",): 1e-99, ("<unk>",): left_over[()] * uniform}
    for history in sorted(followers, key=len):
        seen, rest = followers[history], left_over[history]
        for word, count in seen.items():
            shorter = probabilities[*history[1:], word] if history else uniform
            probabilities[*history, word] = (1 - rest) * count / seen.total() + rest * shorter

    sections = [[] for _ in range(order)]
    for ngram, probability in probabilities.items():
        back_off = f"\t{math.log10(left_over[ngram]):.6f}" if ngram in left_over else ""
        line = f"{math.log10(probability):.6f}\t{' '.join(ngram)}{back_off}\n"
        sections[len(ngram) - 1].append(line)
    return _write(path, list(map(len, sections)), sections)


def random_text(words: int, length: int, seed: int = 0) -> np.ndarray:
    """Numbers from 1 to `words`, as unevenly frequent as words are."""
    return np.minimum((words + 1) ** np.random.default_rng(seed).random(length), words).astype(int)


def random_model(words: Sequence[str], order: int, length: int, path: Path) -> Path:
    """Every n-gram of `random_text`, in which n stands for `words[n - 1]`, at random values."""
    text, names = random_text(len(words), length), ["</s>", *words, "<s>", "<unk>"]
    windows = (np.lib.stride_tricks.sliding_window_view(text, n) for n in range(2, order + 1))
    ngrams = [np.arange(len(names))[:, None], *(np.unique(each, axis=0) for each in windows)]

    def lines(rows: np.ndarray) -> Iterable[str]:
        values = -3 * np.random.default_rng(0).random((len(rows), 2))
        for row, (log_prob, back_off) in zip(rows.tolist(), values.tolist(), strict=True):
            ending = f"\t{back_off / 4:.6f}\n" if len(row) < order else "\n"
            yield f"{log_prob:.6f}\t{' '.join([names[n] for n in row])}{ending}"

    return _write(path, list(map(len, ngrams)), map(lines, ngrams))


def _write(path: Path, counts: Sequence[int], sections: Iterable[Iterable[str]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.write("\\data\\\n")
        file.writelines(f"ngram {order}={count}\n" for order, count in enumerate(counts, 1))
        for order, lines in enumerate(sections, 1):
            file.write(f"\n\\{order}-grams:\n")
            file.writelines(lines)
        file.write("\n\\end\\\n")
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes a word 3-gram of AN4's training text.")
    parser.add_argument("an4", type=Path, help="the corpus's folder")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    estimate(map(str.split, an4.transcripts(options.an4, "train")), 3, options.output)
