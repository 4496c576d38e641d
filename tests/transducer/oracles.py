"""The loss of one row in float64 NumPy, found in two ways, with its gradient."""

import itertools

import numpy as np
from scipy.special import logsumexp


def log_softmax(logits):
    logits = np.asarray(logits).astype(float)
    totals = logsumexp(logits, axis=-1, keepdims=True) if logits.size else 0
    return logits - np.where(np.isinf(totals), 0, totals)


def through_softmax(log_probs, taken):
    """The loss's gradient, from the probability that a path takes each class at each node."""
    return np.exp(log_probs) * taken.sum(axis=-1, keepdims=True) - taken


def every_path(logits, labels, blank_id, delay_penalty=0):
    """A path is a choice of a frame for each label, in order."""
    log_probs = log_softmax(logits)
    total, taken = 0.0, np.zeros_like(log_probs)
    for times in itertools.combinations_with_replacement(range(len(logits)), len(labels)):
        steps = [(t, n, labels[n]) for n, t in enumerate(times)]
        steps += [(t, sum(each <= t for each in times), blank_id) for t in range(len(logits))]
        earliness = sum((len(logits) - 1) / 2 - t for t in times)
        probability = np.exp(sum(log_probs[step] for step in steps) + delay_penalty * earliness)
        total += probability
        for step in steps:
            taken[step] += probability
    return (-np.log(total), through_softmax(log_probs, taken / total)) if total else (np.inf, taken)


def forward_backward(logits, labels, blank_id):
    """Graves's recursions, for finite logits. A column is a cumulative sum over the one before."""
    log_probs, counts = log_softmax(logits), np.arange(len(labels))
    blank, label = log_probs[:, :, blank_id], log_probs[:, counts, labels]
    waited = np.concatenate([np.zeros_like(blank[:1]), blank.cumsum(axis=0)])
    alpha, beta = waited[:-1].copy(), waited[-1] - waited
    beta[-1, :-1] = -np.inf
    for n in counts:
        arriving = alpha[:, n] + label[:, n] - waited[:-1, n + 1]
        alpha[:, n + 1] = np.logaddexp.accumulate(arriving) + waited[:-1, n + 1]
    for n in counts[::-1]:
        leaving = beta[:-1, n + 1] + label[:, n] + waited[:-1, n]
        beta[:-1, n] = np.logaddexp.accumulate(leaving[::-1])[::-1] - waited[:-1, n]

    taken = np.zeros_like(log_probs)
    taken[:, :, blank_id] = np.exp(alpha + blank + beta[1:] - beta[0, 0])
    taken[:, counts, labels] = np.exp(alpha[:, :-1] + label + beta[:-1, 1:] - beta[0, 0])
    return -beta[0, 0], through_softmax(log_probs, taken)


def on_batch(oracle, batch, blank_id=0):
    """An oracle's answers for each row, as arrays like the batch's."""
    losses, gradient = np.zeros(len(batch.logits)), np.zeros(batch.logits.shape)
    for row, (logits, labels, frames, count) in enumerate(zip(*batch, strict=True)):
        real = np.s_[:frames, : count + 1]
        losses[row], gradient[row][real] = oracle(logits[real], labels[:count], blank_id)
    return losses, gradient
