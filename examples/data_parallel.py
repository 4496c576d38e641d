"""Trains an LSTM with CTC on every device, with `pmap` or with a sharded `jit`.

The task is to read a string of symbols from noisy frames. The losses are the same however the
batch is split. On a machine with one device, pretend to have four:

    JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 python examples/data_parallel.py --method pmap

For several processes, start this once in each, with its own `--process-id`:

    python examples/data_parallel.py --coordinator HOST:PORT --processes 2 --process-id 0
"""

import argparse
import functools

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jrnn

CLASSES, LONGEST, FRAMES_A_LABEL = 8, 6, 3
LAYER = jrnn.LSTMCell(32)
OPTIMIZER = optax.adam(2e-2)


def make_batch(step, size):
    """This process's rows of a batch that depends on nothing but the step."""
    random = np.random.default_rng(step)
    labels = random.integers(1, CLASSES, (size, LONGEST), np.int32)
    lengths = random.integers(1, LONGEST + 1, size, np.int32)
    frames = np.eye(CLASSES)[labels.repeat(FRAMES_A_LABEL, axis=1)]
    frames = random.normal(frames, 0.2).astype(np.float32)
    return tuple(
        np.split(array, jax.process_count())[jax.process_index()]
        for array in (frames, labels, lengths)
    )


@jax.jit
def initial_model():
    layer_key, head_key = jax.random.split(jax.random.key(0))
    head = jax.nn.initializers.lecun_normal()(head_key, (LAYER.output_size, CLASSES))
    params = {"layer": LAYER.init(layer_key, CLASSES), "head": head}
    return params, OPTIMIZER.init(params)


def mean_loss(params, frames, labels, lengths):
    """Written for one device: nothing here knows of the others."""
    frame_lengths = lengths * FRAMES_A_LABEL
    _, ys = jrnn.run(LAYER, params["layer"], frames, lengths=frame_lengths)
    logits = ys @ params["head"]
    return jrnn.ctc_loss(logits, labels, logit_lengths=frame_lengths, label_lengths=lengths).mean()


def train_step(model, batch, average=lambda tree: tree):
    params, optimizer_state = model
    loss, gradients = average(jax.value_and_grad(mean_loss)(params, *batch))
    updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state)
    return (optax.apply_updates(params, updates), optimizer_state), loss


def train_with_jit(batches):
    """Shards each batch over a mesh, and leaves the sum of the gradients to JAX."""
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    everywhere, by_rows = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    model = jax.jit(initial_model, out_shardings=everywhere)()
    step = jax.jit(train_step)
    for batch in batches:
        batch = jax.make_array_from_process_local_data(by_rows, batch)
        with jax.set_mesh(mesh):
            model, loss = step(model, batch)
        yield float(loss)


def train_with_pmap(batches):
    """Gives each device its own copy of the model, and averages the gradients by hand."""
    devices = jax.local_device_count()
    model = jax.tree.map(lambda leaf: np.stack([leaf] * devices), initial_model())
    average = functools.partial(jax.lax.pmean, axis_name="data")
    step = jax.pmap(functools.partial(train_step, average=average), axis_name="data")
    for batch in batches:
        model, losses = step(model, tuple(np.stack(np.split(array, devices)) for array in batch))
        yield losses.addressable_data(0).item()


METHODS = {"jit": train_with_jit, "pmap": train_with_pmap}


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--method", choices=METHODS, help="both in turn, if left out")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=64, help="over all devices")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process-id", type=int, default=0)
    args = parser.parse_args(argv)

    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            cluster_detection_method="deactivate",
        )
    elif args.processes > 1:
        parser.error("--processes needs --coordinator")
    if args.batch_size < 1 or args.batch_size % jax.device_count():
        parser.error(f"--batch-size must be a multiple of the {jax.device_count()} devices")

    print(f"devices: {jax.device_count()}, processes: {jax.process_count()}")
    for method in [args.method] if args.method else METHODS:
        batches = (make_batch(step, args.batch_size) for step in range(args.steps))
        for step, loss in enumerate(METHODS[method](batches), start=1):
            if step % max(args.steps // 10, 1) == 0:
                print(f"{method} step {step}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
