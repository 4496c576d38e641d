"""Seeded random n-gram models, their ARPA text, and their scores by the textbook's recursion."""

import itertools
import math
import random
import re

LN10 = math.log(10)


def random_model(words, order, seed=0, *, unknown=True, share=0.4):
    """{n-gram: (log10 probability, log10 back-off or None)}, with random n-grams missing."""
    rng = random.Random(seed)
    words = ["<s>", "</s>", *["<unk>"] * unknown, *words]
    ngrams = [(word,) for word in words]
    for size in range(2, order + 1):
        ngrams += [each for each in itertools.product(words, repeat=size) if rng.random() < share]

    def back_off(ngram):
        return round(rng.uniform(-1, 0.3), 4) if len(ngram) < order and rng.random() < 0.7 else None

    return {ngram: (round(rng.uniform(-3, 0), 4), back_off(ngram)) for ngram in ngrams}


def arpa_text(model):
    sections = {}
    for ngram, (log_prob, back_off) in model.items():
        fields = [str(log_prob), " ".join(ngram), *[str(back_off)] * (back_off is not None)]
        sections.setdefault(len(ngram), []).append("\t".join(fields))
    lines = ["\\data\\", *(f"ngram {order}={len(rows)}" for order, rows in sections.items())]
    for order, rows in sections.items():
        lines += ["", f"\\{order}-grams:", *rows]
    return "\n".join([*lines, "", "\\end\\", ""])


def write(model, folder):
    (path := folder / "model.arpa").write_text(arpa_text(model), encoding="utf-8")
    return path


def log_probability(model, words):
    """Of a sentence, in natural logs."""

    def conditional(history, word):
        if (*history, word) in model:
            return model[*history, word][0]
        if not history:
            return -100
        return (model.get(history, (0, 0))[1] or 0) + conditional(history[1:], word)

    known = ["<s>", *(word if (word,) in model else "<unk>" for word in words), "</s>"]
    order = max(map(len, model))
    histories = (tuple(known[max(0, n + 1 - order) : n]) for n in range(1, len(known)))
    return LN10 * sum(map(conditional, histories, known[1:]))


def words_of(tokens, separator=" "):
    text = "".join(" " if token == separator else token for token in tokens)
    return re.findall("[^ ▁Ġ]+", text)


def word_score(model, tokens, unknown_score):
    ordinary = {ngram[0]: model[ngram][0] for ngram in model if len(ngram) == 1}
    ordinary = {word: value for word, value in ordinary.items() if word not in ("<s>", "</s>")}
    penalties = [unknown_score for word in words_of(tokens) if word not in ordinary]
    model = {("<unk>",): (min(ordinary.values()), None)} | model
    return log_probability(model, words_of(tokens)) + sum(penalties)


def hot_word_score(phrases, tokens):
    words = words_of(tokens)
    places = itertools.product({tuple(each.split()) for each in phrases}, range(len(words)))
    return sum(len(" ".join(each)) for each, n in places if tuple(words[n : n + len(each)]) == each)


def phrase_score(phrases, labels):
    places = itertools.product(set(map(tuple, phrases)), range(len(labels)))
    return sum(len(each) for each, n in places if tuple(labels[n : n + len(each)]) == each)
