"""Speech to text: a stacked BiLSTM trained with CTC on CMU's AN4 corpus.

    git clone https://github.com/cmusphinx/an4
    python examples/speech.py an4

It reports character and word error on the official test set, prints some of the words heard with
their times and confidences, and draws one utterance's alignment. --lm adds a word n-gram model.
Checkpoints and the picture go to --output. Run it again after an interruption and it carries on.
"""

import argparse
import dataclasses
import re
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import soundfile
from flax import nnx
from matplotlib.figure import Figure
from tqdm import tqdm

import jrnn

ALPHABET = "_ ABCDEFGHIJKLMNOPQRSTUVWXYZ"  # the blank first
AUDIO_FORMATS = ("wav", "flac", "ogg", "sph")
SAMPLE_RATE, WINDOW, HOP = 16_000, 400, 160  # 25 ms of sound every 10 ms
BANDS = 24
STACKED = 4  # windows in one frame of the model
FRAME_SECONDS = STACKED * HOP / SAMPLE_RATE
HIDDEN_SIZE, LAYERS = 96, 2
BATCH_SIZE = 16


class Utterances(NamedTuple):
    spectra: np.ndarray  # [utterances, windows, BANDS]
    window_counts: np.ndarray
    text: np.ndarray  # [utterances, characters], as places in ALPHABET
    text_lengths: np.ndarray

    @property
    def frame_counts(self):
        return -(-self.window_counts // STACKED)


# Reading the corpus


def read_corpus(folder, part):
    """The utterances of "train" or "test"."""
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder. AN4 is at https://github.com/cmusphinx/an4.")
    listing = folder / "etc" / f"an4_{part}.fileids"
    names = list(read_lines(listing).values())
    texts = read_transcripts(listing.with_suffix(".transcription"), names)
    spectra = [log_mel_spectrum(read_audio(folder / "wav" / name)) for name in names]
    numbered = [np.int32([ALPHABET.index(character) for character in text]) for text in texts]
    return Utterances(*padded(spectra, multiple=STACKED), *padded(numbered))


def read_lines(path):
    """The lines that aren't blank, by number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Can't read {path}: {error.strerror}.")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not in the UTF-8 encoding. Save it as UTF-8.")
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1)}
    return {number: line for number, line in lines.items() if line} or sys.exit(f"{path} is empty.")


def read_transcripts(path, names):
    """The text of each named recording, from lines like `<s> GO TO(2) TEN </s> (an251-fash-b)`.

    The id in the last brackets says whose line it is. A line without one goes by its position.
    """
    lines, by_id = read_lines(path), {}
    for position, (number, line) in enumerate(lines.items()):
        line = re.sub(r"(?<=[A-Za-z])\(\d+\)", "", line)  # TO(2) is TO, pronounced another way
        words, name = re.fullmatch(r"(.*?)(?:\(([^()]+)\))?", line).groups()
        if name is None and len(lines) != len(names):
            sys.exit(
                f"{path}, line {number}, doesn't end in an id, and the file has {len(lines)} lines "
                f"for {len(names)} recordings. End each line with its recording's (id)."
            )
        by_id.setdefault(utterance_id(name or names[position]), []).append((number, words))

    texts, listed = [], set()
    for name in map(utterance_id, names):
        name = name if name in by_id else Path(name).name  # an id may leave out the folders
        listed.add(name)
        if not by_id.get(name):
            sys.exit(f"{path} has no line for the recording {name}. Add one, or unlist it.")
        number, words = by_id[name].pop(0)
        texts.append(" ".join(re.sub(r"</?S>", " ", words.upper()).split()))
        if unknown := set(texts[-1]) - set(ALPHABET[1:]):
            sys.exit(f"{path}, line {number}, has characters other than A to Z: {sorted(unknown)}.")

    unused = {number: name for name, found in by_id.items() for number, _ in found}
    for number, name in unused.items():
        if name in listed:
            sys.exit(f"{path}, line {number}, is a second line for {name}. Keep one of them.")
    if unused:
        print(
            f"{path}: skipped {len(unused)} of {len(lines)} lines, whose recordings aren't listed; "
            f"the first is line {min(unused)}: {lines[min(unused)]}"
        )
    return texts


def utterance_id(name):
    """A recording's name, without capitals or the suffix of its format."""
    return re.sub(rf"\.({'|'.join(AUDIO_FORMATS)})$", "", name.strip().lower())


def read_audio(stem):
    paths = [Path(f"{stem}.{suffix}") for suffix in AUDIO_FORMATS]
    path = next(filter(Path.exists, paths), None)
    if path is None:
        sys.exit(f"Can't find {stem}.wav, nor a .flac, .ogg or .sph in its place.")
    try:
        samples, rate = soundfile.read(path, always_2d=True)
    except soundfile.LibsndfileError as error:
        sys.exit(f"Can't read {path}: {error.error_string}")
    if rate != SAMPLE_RATE or len(samples) < WINDOW:
        sys.exit(
            f"{path} must be 25 ms or more at 16000 Hz, but is {len(samples)} samples at {rate}."
        )
    return samples.mean(axis=1)


def log_mel_spectrum(samples):
    """`[windows, BANDS]`, each band with mean 0 and variance 1 over the utterance."""
    windows = np.lib.stride_tricks.sliding_window_view(samples, WINDOW)[::HOP] * np.hanning(WINDOW)
    mels = np.log1p(np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE) / 700)
    centres, spacing = np.linspace(0, mels[-1], BANDS + 2, retstep=True)
    triangles = np.maximum(0, 1 - abs(mels[:, None] - centres[None, 1:-1]) / spacing)
    spectrum = np.log(abs(np.fft.rfft(windows)) ** 2 @ triangles + 1e-8)
    return np.float32((spectrum - spectrum.mean(axis=0)) / (spectrum.std(axis=0) + 1e-5))


def padded(rows, multiple=1):
    """Rows of any lengths as one array, and the lengths."""
    lengths = np.int32([len(row) for row in rows])
    width = lengths.max() + -lengths.max() % multiple
    array = np.zeros((len(rows), width, *rows[0].shape[1:]), rows[0].dtype)
    array[np.arange(width) < lengths[:, None]] = np.concatenate(rows)
    return array, lengths


# The model and its training


class Recognizer(nnx.Module):
    def __init__(self, implementation, rngs):
        self.implementation = implementation
        self.lstm = jrnn.nnx.LSTM(
            STACKED * BANDS,
            HIDDEN_SIZE,
            num_layers=LAYERS,
            bidirectional=True,
            implementation=implementation,
            rngs=rngs,
        )
        self.head = nnx.Linear(2 * HIDDEN_SIZE, len(ALPHABET), rngs=rngs)

    def __call__(self, batch):
        frames = batch.spectra.reshape(len(batch.spectra), -1, STACKED * BANDS)
        _, ys = self.lstm(frames, lengths=batch.frame_counts)
        return self.head(ys)

    def loss(self, batch):
        return jrnn.ctc_loss(
            self(batch),
            batch.text,
            logit_lengths=batch.frame_counts,
            label_lengths=batch.text_lengths,
            zero_infinity=True,  # fast speech, sped up, can have more characters than frames
            implementation=self.implementation,
        ).mean()


def augment(key, utterance):
    """One utterance at another speed, with noise added and two runs of bands hidden."""
    speed_key, noise_key, place_key, width_key = jax.random.split(key, 4)
    windows = len(utterance.spectra)
    speed = jax.random.uniform(speed_key, minval=0.85, maxval=1.15)
    count = jnp.minimum(jnp.ceil(utterance.window_counts / speed), windows)
    times = jnp.arange(windows) * utterance.window_counts / count
    spectra = utterance.spectra.at[jnp.int32(times)].get(mode="fill", fill_value=0)
    spectra += 0.3 * jax.random.normal(noise_key, spectra.shape)

    above = jnp.arange(BANDS)[None] - jax.random.randint(place_key, (2, 1), 0, BANDS)
    hidden = (above >= 0) & (above < jax.random.randint(width_key, (2, 1), 0, 5))
    spectra = jnp.where(hidden.any(axis=0, keepdims=True), 0, spectra)
    return utterance._replace(spectra=spectra, window_counts=jnp.int32(count))


def make_training(model, steps):
    """The training state, and a function from (state, corpus, step) to (state, loss)."""
    graph, params = nnx.split(model)
    schedule = optax.warmup_cosine_decay_schedule(0, 8e-3, steps // 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(5), optax.adamw(schedule, weight_decay=0.05))

    @jax.jit
    def train_step(state, corpus, step):
        # The batch depends on the step alone, so a resumed run repeats an unbroken one.
        keys = jax.random.split(jax.random.key(step), 1 + BATCH_SIZE)
        rows = jax.random.choice(keys[0], len(corpus.text), (BATCH_SIZE,))
        batch = jax.vmap(augment)(keys[1:], jax.tree.map(lambda array: array[rows], corpus))

        params = state["params"]
        loss, gradients = jax.value_and_grad(lambda p: nnx.merge(graph, p).loss(batch))(params)
        updates, moments = optimizer.update(gradients, state["optimizer"], params)
        return {"params": optax.apply_updates(params, updates), "optimizer": moments}, loss

    params = nnx.to_pure_dict(params)  # plain dicts pass through jit and Orbax fastest
    return {"params": params, "optimizer": optimizer.init(params)}, train_step


def train(model, corpus, steps, folder, save_every):
    state, train_step = make_training(model, steps)
    corpus = jax.device_put(corpus)
    print(jrnn.explain(train_step, state, corpus, 0), flush=True)

    keeping = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(folder.resolve(), options=keeping) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            try:
                state = checkpoints.restore(done, args=ocp.args.StandardRestore(state))
            except Exception:  # Orbax raises many kinds for a damaged checkpoint
                sys.exit(
                    f"Can't restore {folder / str(done)}. Delete it, or pass another --output."
                )
            print(f"resuming from step {done} in {folder}", flush=True)

        progress = tqdm(
            range(done + 1, steps + 1), "training", total=max(steps, done), initial=done
        )
        for step in progress:
            state, loss = train_step(state, corpus, step)
            if step % 10 == 0:
                progress.set_postfix(loss=f"{loss:.2f}", refresh=False)
            if step % save_every == 0 or step == steps:
                checkpoints.save(step, args=ocp.args.StandardSave(state))
    nnx.update(model, state["params"])


# Results


def make_decoders(language_model, weight):
    """The decoders by name, the best last."""
    decoders = {
        "greedy": jrnn.CTCDecoder(len(ALPHABET)),
        "beam": jrnn.CTCDecoder(len(ALPHABET), beam_width=16),
    }
    if language_model:
        try:
            scorers = [(jrnn.scorers.WordNGram.from_arpa(language_model, ALPHABET), weight)]
            decoders["beam + lm"] = dataclasses.replace(decoders["beam"], scorers=scorers)
        except (OSError, ValueError) as error:
            sys.exit(str(error))
    return decoders


def timed_words(logits, labels):
    """One utterance's words, each with its start and end in seconds and its confidence."""
    alignment = jrnn.ctc_align(logits, labels)
    scores = np.asarray(jrnn.ctc_label_scores(logits, alignment))
    starts, ends = FRAME_SECONDS * np.array([alignment.starts, alignment.ends])
    for word in re.finditer(r"\S+", spell(labels)):
        first, last = word.span()
        yield word[0], starts[first], ends[last - 1], np.exp(scores[first:last].mean())


def spell(labels):
    return "".join(ALPHABET[label] for label in labels if label > 0)


def error_rate(guesses, truths):
    """Edits for each true token, where the tokens are characters or words."""
    numbers = {}

    def numbered(rows):
        rows = [[numbers.setdefault(token, len(numbers)) for token in row] for row in rows]
        return padded([np.int32(row) for row in rows])

    (a, a_lengths), (b, b_lengths) = numbered(guesses), numbered(truths)
    edits = jrnn.edit_distance(a, b, a_lengths=a_lengths, b_lengths=b_lengths)
    return int(edits.sum()) / max(1, b_lengths.sum())


def draw_alignment(utterance, alignment, path):
    window_seconds = HOP / SAMPLE_RATE
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        utterance.spectra[: utterance.window_counts].T,
        origin="lower",
        aspect="auto",
        cmap="magma",
        extent=(0, utterance.window_counts * window_seconds, 0, BANDS),
    )
    spans = np.stack([alignment.starts, alignment.ends], axis=1) * FRAME_SECONDS
    for character, (start, end) in zip(spell(utterance.text), spans, strict=False):
        if character != " " and start >= 0:
            axes.axvspan(start, end, facecolor=(1, 1, 1, 0.2), edgecolor="white", linewidth=0.6)
            axes.text((start + end) / 2, BANDS + 0.4, character, ha="center", va="bottom")
    axes.set(xlabel="seconds", ylabel="mel band")
    axes.set_title(spell(utterance.text), pad=22)
    figure.savefig(path, dpi=110)


def report(model, corpus, decoders, picture):
    logits, frames = np.asarray(nnx.jit(Recognizer.__call__)(model, corpus)), corpus.frame_counts
    first = jax.tree.map(lambda array: array[0], corpus)
    alignment = jrnn.ctc_align(logits[0, : frames[0]], first.text[: first.text_lengths])
    draw_alignment(first, jax.device_get(alignment), picture)
    print(f"alignment drawn in {picture}\n")

    labels = {
        name: np.asarray(each(logits, frames).labels)[:, 0] for name, each in decoders.items()
    }
    truths, best = [spell(row) for row in corpus.text], list(labels.values())[-1]
    for truth, row, row_logits, count in zip(truths[:3], best, logits, frames, strict=False):
        print(f"said:  {truth}\nheard: {spell(row)}")
        for word, start, end, confidence in timed_words(row_logits[:count], row[row > 0]):
            print(f"  {start:5.2f} to {end:5.2f} s  {confidence:4.0%}  {word}")
        print()
    for decoder in decoders:
        guesses = [" ".join(spell(row).split()) for row in labels[decoder]]
        characters = error_rate(guesses, truths)
        words = error_rate(map(str.split, guesses), map(str.split, truths))
        print(f"{decoder}: character error rate {characters:.1%}, word error rate {words:.1%}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the corpus, which holds etc/ and wav/")
    parser.add_argument("--output", type=Path, default=Path("runs/speech"))
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--implementation", choices=["scan", "pallas"])
    parser.add_argument(
        "--lm", type=Path, metavar="FILE", help="an ARPA model of words in capitals"
    )
    parser.add_argument("--lm-weight", type=float, default=0.5, metavar="WEIGHT")
    options = parser.parse_args(arguments)
    if min(options.steps, options.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")

    decoders = make_decoders(options.lm, options.lm_weight)  # first, in case the file is bad
    training, test = (read_corpus(options.folder, part) for part in ("train", "test"))
    print(f"{len(training.text)} utterances to train on, {len(test.text)} to test on")
    model = Recognizer(options.implementation, nnx.Rngs(0))
    try:
        train(model, training, options.steps, options.output / "checkpoints", options.save_every)
        report(model, test, decoders, options.output / "alignment.png")
    except (jrnn.UnsupportedError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
