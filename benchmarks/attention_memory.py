"""Memory of an attention decoder with its source in `context`, beside a plain masked `lax.scan`.

The programs are compiled and never run. Their size is XLA's count of arguments, results and
temporary buffers.

    python benchmarks/attention_memory.py
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from stopwatch import print_row, start_table

import jrnn

B, T, S, H = 64, 100, 100, 512


@dataclasses.dataclass(frozen=True)
class AttentionDecoder(jrnn.Cell):
    """A GRU that reads its source with dot-product (Luong) or additive (Bahdanau) attention."""

    scoring: str

    output_size = H

    def init(self, key, input_size):
        params = {"gru": jrnn.GRUCell(H).init(key, input_size + H), "query": jnp.eye(H)}
        additive = {"key": jnp.eye(H), "score": jnp.ones(H)}
        return params | (additive if self.scoring == "additive" else {})

    def initial_state(self, batch_shape):
        return jnp.zeros((*batch_shape, H))

    def step(self, params, h, x, *, context):
        source, source_mask = context
        query = h @ params["query"]
        if self.scoring == "additive":
            scores = jnp.tanh(source @ params["key"] + query[:, None]) @ params["score"]
        else:
            scores = jnp.einsum("bh,bsh->bs", query, source)
        read = jnp.einsum("bs,bsh->bh", jax.nn.softmax(scores, where=source_mask), source)
        return jrnn.GRUCell(H).step(params["gru"], h, jnp.concatenate([x, read], axis=-1))


def with_run(cell, params, xs, source, source_mask, lengths):
    context = source, source_mask
    return jrnn.run(cell, params, xs, lengths=lengths, context=context, implementation="scan")[1]


def with_plain_scan(cell, params, xs, source, source_mask, lengths):
    def step(h, inputs):
        x, t = inputs
        new_h, y = cell.step(params, h, x, context=(source, source_mask))
        real = (t < lengths)[:, None]
        return jnp.where(real, new_h, h), jnp.where(real, y, 0)

    _, ys = jax.lax.scan(step, cell.initial_state((B,)), (xs.swapaxes(0, 1), jnp.arange(T)))
    return ys.swapaxes(0, 1)


def megabytes(function, cell):
    arguments = (
        jax.eval_shape(lambda: cell.init(jax.random.key(0), H)),
        jax.ShapeDtypeStruct((B, T, H), jnp.float32),
        jax.ShapeDtypeStruct((B, S, H), jnp.float32),
        jax.ShapeDtypeStruct((B, S), bool),
        jax.ShapeDtypeStruct((B,), jnp.int32),
    )
    sizes = jax.jit(function).lower(*arguments).compile().memory_analysis()
    total = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return total / 1e6


def gradient_of(forward):
    return jax.grad(lambda *arguments: (forward(*arguments) ** 2).sum(), argnums=(0, 1, 2))


def main():
    start_table("attention", "pass", "jrnn.run, MB", "plain scan, MB")
    for scoring in ("dot-product", "additive"):
        cell = AttentionDecoder(scoring)
        forwards = [functools.partial(each, cell) for each in (with_run, with_plain_scan)]
        for name, functions in {
            "forward": forwards,
            "gradient": map(gradient_of, forwards),
        }.items():
            print_row(scoring, name, *(megabytes(function, cell) for function in functions))


if __name__ == "__main__":
    main()
