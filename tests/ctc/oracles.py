"""Slow, plain answers in float64, for one unpadded row."""

import collections
import itertools

import numpy as np
from scipy.special import log_softmax


def log_probabilities(logits):
    logits = np.asarray(logits).astype(float)
    allowed = (logits > -np.inf).any(axis=-1, keepdims=True)
    if not logits.size:
        return logits
    return np.where(allowed, log_softmax(np.where(allowed, logits, 0), axis=-1), -np.inf)


def spell(path, blank_id=0):
    return tuple(int(label) for label, _ in itertools.groupby(path) if label != blank_id)


def all_paths(logits, blank_id=0):
    """{labels: {path: log-probability}} for every path that isn't forbidden."""
    log_probs = log_probabilities(logits)
    frames, classes = log_probs.shape
    paths = collections.defaultdict(dict)
    for path in itertools.product(range(classes), repeat=frames):
        score = log_probs[range(frames), path].sum()
        if score > -np.inf:
            paths[spell(path, blank_id)][path] = score
    return paths


def brute_force_loss(logits, labels, blank_id=0):
    """The loss and its gradient, from a list of all paths."""
    paths = all_paths(logits, blank_id).get(tuple(labels))
    if not paths:
        return np.inf, np.zeros(np.shape(logits))
    total = np.logaddexp.reduce(list(paths.values()))
    gradient = np.exp(log_probabilities(logits))
    for path, score in paths.items():
        gradient[range(len(path)), path] -= np.exp(score - total)
    return -total, gradient


def textbook_forward(log_probs, labels, blank_id=0, join=np.logaddexp):
    """Graves's forward variables `[T, 2N + 1]`, and the class of each state."""
    states = np.full(2 * len(labels) + 1, blank_id)
    states[1::2] = labels
    may_skip = states != np.concatenate([[blank_id] * 2, states])[:-2]
    alpha = np.full((len(log_probs) + 1, len(states) + 2), -np.inf)
    alpha[0, 2] = 0
    for t, frame in enumerate(log_probs):
        skipped = np.where(may_skip, alpha[t, :-2], -np.inf)
        alpha[t + 1, 2:] = join(join(alpha[t, 2:], alpha[t, 1:-1]), skipped) + frame[states]
    return alpha[1:, 2:], states


def textbook_loss(logits, labels, blank_id=0):
    """The loss and its gradient, for finite logits that can spell the labels."""
    log_probs, labels = log_probabilities(logits), np.asarray(labels)
    alpha, states = textbook_forward(log_probs, labels, blank_id)
    beta = textbook_forward(log_probs[::-1], labels[::-1], blank_id)[0][::-1, ::-1]
    total = np.logaddexp.reduce(alpha[-1, -2:])
    gradient = np.exp(log_probs)
    for t, frame in enumerate(log_probs):
        np.subtract.at(gradient[t], states, np.exp(alpha[t] + beta[t] - frame[states] - total))
    return -total, gradient


def prefix_search(logits, width, blank_id=0):
    """[(labels, score)], best first, from a dictionary of prefixes that tries every class."""
    beam = {(): (0.0, -np.inf)}
    for frame in log_probabilities(logits):
        grown = collections.defaultdict(lambda: np.full(2, -np.inf))
        for prefix, (on_blank, on_label) in beam.items():
            total = np.logaddexp(on_blank, on_label)
            moves = [(prefix, 0, total + frame[blank_id])]
            moves += [(prefix, 1, on_label + frame[last]) for last in prefix[-1:]]
            moves += [
                ((*prefix, label), 1, (on_blank if prefix[-1:] == (label,) else total) + log_prob)
                for label, log_prob in enumerate(frame)
                if label != blank_id
            ]
            for target, ending, score in moves:
                grown[target][ending] = np.logaddexp(grown[target][ending], score)
        beam = dict(sorted(grown.items(), key=lambda item: -np.logaddexp(*item[1]))[:width])
    scored = [(prefix, np.logaddexp(*endings)) for prefix, endings in beam.items()]
    return [(prefix, score) for prefix, score in scored if score > -np.inf]


def levenshtein(a, b):
    table = np.add.outer(np.arange(len(a) + 1), np.arange(len(b) + 1))
    for (i, x), (j, y) in itertools.product(enumerate(a), enumerate(b)):
        table[i + 1, j + 1] = min(table[i, j] + (x != y), table[i, j + 1] + 1, table[i + 1, j] + 1)
    return table[-1, -1]
