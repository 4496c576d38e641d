"""Trains a model that has a method `loss(batch)`, for speech.py and speech_transducer.py."""

import argparse
import dataclasses
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from speech_corpus import ALPHABET, BANDS, padded, spell
from tqdm import tqdm

import jrnn

BATCH_SIZE = 16


def command_line(description, output):
    """A parser of the arguments that both examples take."""

    def positive(text):
        if not text.isdecimal() or int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
        return int(text)

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="the corpus, which holds etc/ and wav/")
    parser.add_argument("--output", type=Path, default=Path(output))
    parser.add_argument("--steps", type=positive, default=1500)
    parser.add_argument("--save-every", type=positive, default=100, metavar="STEPS")
    parser.add_argument("--implementation", choices=["scan", "pallas"])
    parser.add_argument(
        "--lm", type=Path, metavar="FILE", help="an ARPA model of words in capitals"
    )
    parser.add_argument("--lm-weight", type=float, default=0.5, metavar="WEIGHT")
    return parser


def with_language_model(decoders, options):
    """The decoders by name, and after them each beam search with the model of --lm, if given."""
    if not options.lm:
        return decoders
    try:
        scorers = [(jrnn.scorers.WordNGram.from_arpa(options.lm, ALPHABET), options.lm_weight)]
        return decoders | {
            f"{name} + lm": dataclasses.replace(decoder, scorers=scorers)
            for name, decoder in decoders.items()
            if decoder.beam_width
        }
    except (OSError, ValueError) as error:
        sys.exit(str(error))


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


def error_rate(guesses, truths):
    """Edits for each true token, where the tokens are characters or words."""
    numbers = {}

    def numbered(rows):
        rows = [[numbers.setdefault(token, len(numbers)) for token in row] for row in rows]
        return padded([np.int32(row) for row in rows])

    (a, a_lengths), (b, b_lengths) = numbered(guesses), numbered(truths)
    edits = jrnn.edit_distance(a, b, a_lengths=a_lengths, b_lengths=b_lengths)
    return int(edits.sum()) / max(1, b_lengths.sum())


def print_error_rates(decoder, labels, corpus):
    guesses = [" ".join(spell(row).split()) for row in labels]
    truths = [spell(row) for row in corpus.text]
    characters = error_rate(guesses, truths)
    words = error_rate(map(str.split, guesses), map(str.split, truths))
    print(f"{decoder}: character error rate {characters:.1%}, word error rate {words:.1%}")
