"""A recurrent layer or a stack of them, measured in jrnn, cuDNN and Flax.

Training is the forward pass and the gradients of the inputs and all the weights, for a given
cotangent of the outputs. The input projection is included.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from cases import VARIANTS, Layer, Shape
from harness import (
    Measure,
    Queue,
    both_times,
    compile_quickly,
    error_meter,
    jax_queue,
    milliseconds,
    normal,
)
from stopwatch import best_milliseconds

import jrnn


def draw_params(template: Any, hidden: int, dtype: str) -> Any:
    """Weights as PyTorch draws them."""
    random, bound = np.random.default_rng(0), hidden**-0.5
    return jax.tree.map(lambda x: random.uniform(-bound, bound, x.shape).astype(dtype), template)


def in_float32(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)


def _training(forward: Callable[..., Any]) -> Callable[..., Any]:
    def train(params: Any, xs: Any, d_ys: Any, options: dict[str, Any]) -> Any:
        ys, pull_back = jax.vjp(lambda params, xs: forward(params, xs, options), params, xs)
        return ys, pull_back(d_ys.astype(ys.dtype))

    return train


class UsersCell(jrnn.GatedCell):
    """Four gates, like an LSTM, but other equations."""

    num_gates = 4

    def gates(self, unit_params: Any, state: Any, from_input: Any, from_hidden: Any) -> Any:
        a, b, c, d = (x + h for x, h in zip(from_input, from_hidden, strict=True))
        update = jax.nn.sigmoid(b) * jnp.tanh(c) * jax.nn.sigmoid(d)
        return jax.nn.sigmoid(a) * jnp.tanh(state) + update


def _model(case: Layer) -> Any:
    kind = UsersCell if case.variant == "user's cell" else getattr(jrnn, f"{case.cell}Cell")
    layer = kind(case.shape.hidden)
    if case.bidirectional or case.variant == "both directions":
        layer = jrnn.Bidirectional(layer)
    return jrnn.Stack([layer] * case.depth) if case.depth > 1 else layer


def _options(shape: Shape, variant: str) -> dict[str, np.ndarray]:
    random, (batch, steps, _, _) = np.random.default_rng(1), shape
    return {
        "lengths": {"lengths": random.integers(steps // 2, steps + 1, batch, np.int32)},
        "quarter lengths": {"lengths": np.full(batch, steps // 4, np.int32)},
        "mask": {"mask": random.random((batch, steps)) < 0.8},
        "resets": {"resets": random.random((batch, steps)) < 0.05},
    }.get(variant, {})


@functools.cache
def _problem(case: Layer) -> tuple[Any, tuple[Any, ...]]:
    """A function of `(params, xs, options)`, and NumPy arguments for `_training` of it."""
    (batch, steps, inputs, hidden), model = case.shape, _model(case)
    template = jax.eval_shape(lambda: model.init(jax.random.key(0), inputs))
    params = draw_params(template, hidden, case.dtype)
    xs = normal((batch, steps, inputs), 2).astype(case.dtype)
    d_ys = normal((batch, steps, model.output_size), 3).astype(case.dtype)

    def forward(params: Any, xs: Any, options: Any, implementation: str = "pallas") -> Any:
        return jrnn.run(model, params, xs, implementation=implementation, **options)[1]

    return forward, (params, xs, d_ys, _options(case.shape, case.variant))


@functools.cache
def _compile_training(case: Layer) -> Any:
    forward, arguments = _problem(case)
    return jax.jit(_training(forward)).lower(*arguments).compile()


@functools.cache
def _compile_reference(case: Layer) -> Any:
    """Training on scan, at full float32 precision."""
    forward, arguments = _problem(case)
    train = _training(functools.partial(forward, implementation="scan"))

    def reference(*arguments: Any) -> Any:
        return train(*in_float32(arguments[:3]), arguments[3])

    with jax.default_matmul_precision("highest"):
        return compile_quickly(reference, *arguments)


@functools.lru_cache(maxsize=1)  # the jobs of a case follow one another
def _on_device(case: Layer) -> tuple[tuple[Any, ...], Any]:
    """The arguments for training, and the reference's results."""
    arguments = jax.device_put(_problem(case)[1])
    return arguments, jax.block_until_ready(_compile_reference(case)(*arguments))


def _measure_training(train: Any, case: Layer, infer: Any = None) -> Measure:
    """It checks and times training, and the forward pass alone if that is given."""
    error, queue = error_meter(train.out_info, _compile_reference(case).out_info), jax_queue()

    def measure() -> dict[str, Any]:
        (arguments, expected), facts = _on_device(case), {}
        facts["train_ms"], facts["train_gpu_ms"] = both_times(lambda: train(*arguments), queue)
        ys, gradients = train(*arguments)
        errors = [error((ys, gradients), expected)]
        if infer:
            params, xs, _, options = arguments
            call = functools.partial(infer, params, xs, options)
            errors.append(error((call(), gradients), expected))
            facts["forward_ms"], facts["forward_gpu_ms"] = both_times(call, queue)
        return {"error": float(np.max(errors)), **facts, "peak_bytes": _peak_bytes(train)}

    return measure


def assumed_job(case: Layer, gpu: str) -> Measure:
    """The fused kernels with another GPU's instructions and limits."""
    forward, arguments = _problem(case)
    with jrnn.assume_gpu(gpu):
        train = jax.jit(_training(forward)).lower(*arguments).compile()
    return _measure_training(train, case)


def scan_job(case: Layer) -> Measure:
    forward, arguments = _problem(case)
    on_scan = jax.jit(_training(functools.partial(forward, implementation="scan")))
    return _measure_training(on_scan.lower(*arguments).compile(), case)


def jrnn_job(case: Layer, inference: bool) -> Measure:
    """The fused kernels, checked against scan. The `VARIANTS` take turns with the plain layer."""
    (forward, (params, xs, _, options)), train = _problem(case), _compile_training(case)
    infer = jax.jit(forward).lower(params, xs, options).compile() if inference else None
    measure_training = _measure_training(train, case, infer)
    if case.variant not in VARIANTS:
        return measure_training
    plain = _compile_training(case.plain)

    def measure() -> dict[str, Any]:
        facts = measure_training()
        calls = [
            functools.partial(train, *_on_device(case)[0]),
            functools.partial(plain, *jax.device_put(_problem(case.plain)[1])),
        ]
        rounds = max(3, int(10 / facts["train_ms"]))
        varied_ms, plain_ms = best_milliseconds(calls, rounds, queued=20)
        return facts | {"against_plain": varied_ms / plain_ms}

    return measure


def first_call_job(case: Layer) -> Measure:
    """Training from a cold start, which is timed with the machine to itself."""
    forward, arguments = _problem(case)

    def measure() -> dict[str, Any]:
        on_device, start = jax.block_until_ready(jax.device_put(arguments)), time.perf_counter()
        train = jax.jit(_training(forward)).lower(*on_device).compile()
        jax.block_until_ready(train(*on_device))
        return {
            "first_call_s": time.perf_counter() - start,
            "train_ms": milliseconds(lambda: train(*on_device)),
            "peak_bytes": _peak_bytes(train),
        }

    return measure


def _peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def flax_job(shape: Shape) -> Measure:
    """Flax's `OptimizedLSTMCell` in its `RNN`, in float32."""
    batch, steps, inputs, hidden = shape
    module = nn.RNN(nn.OptimizedLSTMCell(hidden))
    xs, d_ys = normal((batch, steps, inputs), 2), normal((batch, steps, hidden), 3)
    params = draw_params(jax.eval_shape(module.init, jax.random.key(0), xs), hidden, "float32")
    arguments = jax.device_put((params, xs, d_ys, {}))
    train = jax.jit(_training(lambda params, xs, _: module.apply(params, xs)))
    train = train.lower(*arguments).compile()
    return lambda: {"train_ms": milliseconds(lambda: train(*arguments))}


def cudnn_job(case: Layer, inference: bool) -> Measure:
    """cuDNN through PyTorch, time-major as it prefers, replayed as a CUDA graph.

    Its one variant is "projected", to half the units.
    """
    import torch

    batch, steps, inputs, hidden = case.shape
    layout = {"num_layers": case.depth, "bidirectional": case.bidirectional}
    layout |= {"proj_size": hidden // 2} if case.variant == "projected" else {}
    outputs = layout.get("proj_size", hidden) * (2 if case.bidirectional else 1)
    stream = _torch_stream()

    def build() -> tuple[Callable[[], Any], Callable[[], Any]]:
        options = {"device": "cuda", "dtype": getattr(torch, case.dtype)}
        module = getattr(torch.nn, case.cell)(inputs, hidden, **layout, **options)
        xs = torch.randn(steps, batch, inputs, requires_grad=True, **options)
        d_ys = torch.randn(steps, batch, outputs, **options)
        return (
            lambda: torch.autograd.grad(module(xs)[0], [xs, *module.parameters()], d_ys),
            torch.no_grad()(lambda: module(xs)),
        )

    def capture(call: Callable[[], Any]) -> Any:
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            call()
        return graph

    def stall(cycles: int) -> Any:
        torch.cuda._sleep(cycles)
        return stream.record_event()

    def replay_times(call: Callable[[], Any]) -> tuple[float, float]:
        stalls = (functools.partial(stall, cycles) for cycles in (7_000_000, 21_000_000))
        queue = Queue(*stalls, torch.cuda.Event.query, lambda _: stream.synchronize())
        return both_times(capture(call).replay, queue)

    with torch.cuda.stream(stream):
        build()[0]()  # what cuDNN and cuBLAS allocate once isn't counted as the layer's memory
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        build()[0]()
        peak = torch.cuda.max_memory_allocated() - before
    torch.cuda.empty_cache()

    def measure() -> dict[str, Any]:
        facts = {}
        with torch.cuda.stream(stream):
            for name, call in zip(["train", "forward"][: 1 + inference], build(), strict=False):
                facts[f"{name}_ms"], facts[f"{name}_gpu_ms"] = replay_times(call)
        torch.cuda.empty_cache()
        return {**facts, "peak_bytes": peak}

    return measure


@functools.cache
def _torch_stream() -> Any:
    """A graph must be captured on the stream that warmed it up."""
    import torch

    return torch.cuda.Stream()
