"""Loads the trained LSTM of Silero's voice activity detector, and streams sound through it.

The `silero-vad` wheel ships it twice: as a PyTorch state dict in safetensors, and as a
node of an ONNX graph. Each is converted in one line, run in uneven chunks with the state carried,
and compared with onnxruntime running the whole sequence at once.

    pip install onnx onnxruntime safetensors
    pip install --no-deps silero-vad
    python examples/pretrained.py
"""

import importlib.metadata
import sys

import jax
import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import load_file

import jrnn

SAMPLE_RATE, FRAME, CONTEXT = 16_000, 512, 64
CHUNKS = (1, 30, 7, 1, 30, 7, 30)
TOLERANCE = 1e-5


def shipped_file(name):
    """Finds a file of the wheel without importing the package, which would need PyTorch."""
    try:
        return importlib.metadata.distribution("silero-vad").locate_file(f"silero_vad/data/{name}")
    except importlib.metadata.PackageNotFoundError:
        sys.exit("silero-vad is not installed. Run: pip install --no-deps silero-vad")


def sound_frames(count):
    """Bursts of a gliding, vowel-like buzz in faint noise, cut into the detector's frames."""
    time = np.arange(CONTEXT + count * FRAME) / SAMPLE_RATE
    phase = 2 * np.pi * 130 * time + 12 * np.sin(2 * np.pi * 2 * time)
    buzz = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
    noise = np.random.default_rng(0).normal(0, 0.005, time.shape)
    sound = (0.2 * buzz * np.maximum(np.sin(2 * np.pi * time), 0) + noise).astype(np.float32)
    return np.lib.stride_tricks.sliding_window_view(sound, CONTEXT + FRAME)[::FRAME]


def lstm_node(model):
    return next(node for node in model.graph.node if node.op_type == "LSTM")


def with_weights(model, state_dict):
    """The ONNX model with the state dict's LSTM, since in some releases the two files differ."""

    def in_onnx_order(name):
        i, f, g, o = np.split(state_dict[f"lstm_cell.{name}"], 4)
        return np.concatenate([i, o, f, g])[None]

    w, r, *biases = map(in_onnx_order, ["weight_ih", "weight_hh", "bias_ih", "bias_hh"])
    weights = dict(zip(lstm_node(model).input[1:4], [w, r, np.hstack(biases)], strict=True))
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    return model


def run_onnxruntime(model, frames):
    """Runs the whole detector, and returns the LSTM's inputs, outputs and final cell state."""
    inner = [lstm_node(model).input[0], lstm_node(model).output[0]]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    zeros = np.zeros((1, 1, 128), np.float32)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    results = session.run([*inner, "cn"], {"input": frames, "h": zeros, "c": zeros})
    return [result.squeeze() for result in results]


def stream(layer, params, xs):
    """Runs one sequence `[T, D]` chunk by chunk, and returns the final state and the outputs."""
    state, outputs = None, []
    for chunk in np.split(xs, np.cumsum(CHUNKS)[:-1]):
        state, ys = jrnn.run(layer, params, chunk, state)
        outputs.append(ys)
    return state, np.concatenate(outputs)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def main():
    onnx_path = shipped_file("silero_vad_16k_sequence.onnx")
    state_dict = load_file(shipped_file("silero_vad_16k.safetensors"))
    sources = {
        "safetensors": (
            jrnn.interop.from_torch(state_dict, prefix="lstm_cell."),
            with_weights(onnx.load(onnx_path), state_dict),
        ),
        "ONNX": (jrnn.interop.from_onnx(onnx_path), onnx.load(onnx_path)),
    }
    for source, ((layer, params), reference) in sources.items():
        xs, expected_ys, expected_c = run_onnxruntime(reference, sound_frames(sum(CHUNKS)))
        with jax.default_matmul_precision("highest"):  # a GPU would otherwise use TF32
            state, ys = stream(layer, params, xs)
        c = state[0].c if isinstance(layer, jrnn.Stack) else state.c
        errors = relative_error(ys, expected_ys), relative_error(c, expected_c)
        print(f"{source}: {layer}")
        print(f"  relative error: {errors[0]:.1e} in the outputs, {errors[1]:.1e} in the state")
        if not all(error < TOLERANCE for error in errors):
            sys.exit(f"The weights from {source} don't match onnxruntime.")
    print(f"{sum(CHUNKS)} frames in {len(CHUNKS)} chunks: both match onnxruntime")


if __name__ == "__main__":
    main()
