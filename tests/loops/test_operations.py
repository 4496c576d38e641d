"""Each kind of operation on the carry, against `lax.scan`.

A row of 4 is written out for one thread. A row of 19 is spread over several, which exchange it.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.scipy.linalg import solve_triangular

import jrnn
from jrnn.loops import _compiled
from tests.loops.helpers import check, on_kernel
from tests.promotion import default_promotion
from tests.recurrence.helpers import normal
from tests.support import assert_close, tolerance

T, B = 3, 3
SIZES = [4, pytest.param(19, marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def outputs_in_the_kernel(monkeypatch):
    """Or XLA would compute an output after the loop, and so hide a rule that is missing."""
    ways = _compiled._ways_to_give_outputs
    monkeypatch.setattr(_compiled, "_ways_to_give_outputs", lambda loop: ways(loop)[:1])


def index(x, spread=1):
    """One that the carry decides. With a spread of 3, many are out of range."""
    return (spread * len(x) / 3 * x[0]).astype(int) + len(x) // 2


def indices(x):
    return (len(x) * x[:3]).astype(jnp.int32)


def square(x, size=3):
    """A matrix that needs pivoting."""
    return jnp.resize(x, (size, size)) / 3 + 2 * jnp.eye(size)[::-1]


def definite(x, size=3):
    return square(x, size) @ square(x, size).T


def key(x):
    return random.fold_in(random.key(7), x.argmax())


def whole(x, dtype):
    return (x * 90).astype(jnp.int32).astype(dtype) * dtype(77)


def integer_arithmetic(dtype):
    def function(x, w):
        a, b = whole(x, dtype), whole(x[::-1], dtype)
        few = b & 63
        results = [a + b, a * b, -a, ~a, lax.div(a, b), lax.rem(a, b), a % 4, a << few, a >> few]
        results += [lax.shift_right_logical(a, few), jnp.maximum(a, b), a < b, a.max(), a.argmin()]
        return results, a.sum(dtype=dtype), a.astype("f4"), (x * 200).astype(dtype), jnp.sign(a)

    return function


def complex_arithmetic(x, w):
    z, other = x + 1j * w[0], lax.complex(x[::-1], x * x + 1)
    results = [z * other, z / other, jnp.exp(z), jnp.log(other), z.conj() ** 3, z @ (w * 1j + 1)]
    results += [jnp.where(x > 0, z, 2j).sum(), jnp.roll(z, 1)[index(x)], z * jnp.abs(z)]
    return [part for each in results for part in (each.real, each.imag)], jnp.angle(other)


def inner_loop(x, w):
    return lax.scan(lambda h, row: (jnp.tanh(h @ w + row), h.sum()), x, w[:3], reverse=True)


def stencils(x, w):
    image, window = jnp.stack([x, x * x]).reshape(1, 2, -1, 1), w[:2, :4].reshape(2, 2, 1, 2)
    options = (1, 2), [(1, 0), (2, -1)], (1, 2), (1, 2), ("NHWC", "HWIO", "NHWC")
    spread = lax.conv_general_dilated(image, window, *options, precision="highest")
    return jnp.convolve(x, w[0, :3], "same"), jnp.correlate(x, x[:2]), spread


def in_groups(x, w):
    """Groups of half a tile, of one and of two, which need no exchange."""
    groups = [jnp.resize(x * w[0], (5, size)) + jnp.arange(size) / 9 for size in (8, 16, 32)]
    return [(jax.nn.softmax(y), jax.nn.one_hot(y.argmax(-1), y.shape[-1])) for y in groups]


# From one row `[n]`, and weights `[n, n]`
OPERATIONS = {
    "argmax": lambda x, w: (x.argmax(), (x[:, None] * w).argmin(0), jax.nn.one_hot(x.argmax(), 5)),
    "sort": lambda x, w: (jnp.sort(x), lax.sort((x > 0, -x, w[0]), num_keys=2), jnp.median(x)),
    "casts out of range": lambda x, w: [
        jnp.where(x > 0, vast, -2.5).astype(dtype)
        for vast in (np.nan, 1e30, -np.inf)
        for dtype in (int, "uint32", "int8")
    ],
    "top_k": lambda x, w: lax.top_k(x, 3),
    "logsumexp": lambda x, w: jax.nn.logsumexp(x[:, None] + w, axis=0),
    "pairs of sines": lambda x, w: (w * jnp.sin(x[:, None] - x)).sum(1),
    "max-plus": lambda x, w: (x[:, None] + w).max(0),
    "running": lambda x, w: (x.cumsum(), lax.cummax(x, reverse=True), lax.cumlogsumexp(x)),
    "products": lambda x, w: (
        (x / 4 + 1).prod(),
        (x / 4 + 1).cumprod(),
        (x[:, None] * w / 9 + 1).prod(1),
    ),
    "logic": lambda x, w: ((x > 1).any(), (x[:, None] > w - 2).all(0), (w > 0)[index(x)]),
    "elementwise": lambda x, w: (x % w[0], jnp.arctan2(x, w[0]), jnp.arcsin(x / 9), jnp.cbrt(x)),
    "own entries": lambda x, w: (
        x[index(x, 3)],
        x[indices(x)],
        jnp.take(x, indices(x), fill_value=2),
    ),
    "a table": lambda x, w: (
        w[index(x)],
        w[indices(x), index(x)],
        w.at[:, indices(x)].get(mode="clip"),
    ),
    "dynamic slices": lambda x, w: (
        lax.dynamic_slice(w, (index(x, 3), 1), (2, 3)),
        lax.dynamic_update_slice(x, x[:2] * w[0, :2], (index(x, 3),)),
    ),
    "scatters": lambda x, w: (
        x.at[index(x, 3)].set(w[0, 0]),
        x.at[indices(x)].add(w[0, :3] * x[0]),
        x.at[indices(x)].max(x[1:4] / 2, mode="clip"),
        w.at[index(x)].mul(x, unique_indices=True),
    ),
    "interp": lambda x, w: (
        jnp.interp(x, jnp.sort(w[0]), w[1]),
        jnp.searchsorted(jnp.sort(x), 0.3),
    ),
    "own matrices": lambda x, w: jnp.tanh(jnp.outer(x, x) + w) @ (jnp.outer(x, w[0]) / len(x)) @ x,
    "solve": lambda x, w: (jnp.linalg.solve(square(x), w[:3, :2]), jnp.linalg.inv(square(x, 2))),
    "determinants": lambda x, w: (jnp.linalg.slogdet(square(x)), jnp.linalg.det(square(x, 4))),
    "cholesky": lambda x, w: jnp.linalg.cholesky(definite(x)),
    "triangles": lambda x, w: [
        solve_triangular(definite(x), w[:3, :3], trans=1, lower=True),
        lax.linalg.triangular_solve(definite(x), w[:2, :3], unit_diagonal=True),
    ],
    "bits": lambda x, w: (random.bits(key(x), (5,)), random.key_data(random.split(key(x), 3))),
    "samples": lambda x, w: (
        random.categorical(key(x), x),
        x * random.normal(key(x), x.shape),
        random.randint(key(x), (2,), -3, 1000),
    ),
    "truncated samples": lambda x, w: random.truncated_normal(key(x), -1 - x * x, 1 + w[0] ** 2),
    "branches": lambda x, w: (
        lax.cond(x[0] > 0, lambda: x @ w, lambda: -x),
        lax.switch(index(x), [jnp.sin, jnp.cos, jnp.negative], x),
    ),
    "stencils": stencils,
    "groups": in_groups,
    "an inner loop": inner_loop,
    "complex": complex_arithmetic,
    **{t.__name__: integer_arithmetic(t) for t in (jnp.int8, jnp.uint16, jnp.int32, jnp.uint32)},
}
QUICK = ["argmax", "logsumexp", "a table", "solve"]


def on_the_carry(function, scan, w, xs):
    """The carry is a factor of 1, so the function gets `xs` as they are."""

    def step(one, x):
        return one * one, jax.vmap(function, (0, None))(x * one, w)

    return scan(step, jnp.ones((xs.shape[1], 1), xs.dtype), xs)[1]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in OPERATIONS]
)
def test_values_and_gradients(name, size, kernels):
    program = functools.partial(on_the_carry, OPERATIONS[name])
    check(program, normal(size, size), normal(T, B, size), limit=10 * tolerance())


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 19])
@pytest.mark.parametrize("name", ["argmax", "sort", "top_k", "logsumexp", "own entries", "running"])
def test_ties_infinities_and_nan(name, size, kernels):
    values = np.float32([0.0, -0.0, 1, 1, -np.inf, -np.inf, np.inf, np.nan])
    xs = np.random.default_rng(0).choice(values, (T, 9, size), p=[0.16] * 6 + [0.02] * 2)
    xs[0, 0] = -np.inf
    assert_equal(functools.partial(on_the_carry, OPERATIONS[name]), normal(size, size), xs)


def long_arithmetic(dtype):
    def function(x, w):
        a, b = (whole(each, dtype) * dtype(0x9E3779B97F4A7) for each in (x, x[::-1]))
        few, narrow = b >> 20 & 127, [jnp.uint32, jnp.int32, jnp.int8]
        results = [a + b, a * b, -a, ~a, lax.div(a, b >> 9), lax.rem(a, b), a % 4, a << few]
        results += [a >> few, lax.shift_right_logical(a, few), lax.population_count(a), a < b]
        results += [a.max(), a.argmin(), a.sum(), jnp.sort(a), jnp.roll(a, 1), x[a], jnp.sign(a)]
        results += [(x * 1e19).astype(dtype), jnp.log(x).astype(dtype), a.astype("f8").view(dtype)]
        return results, [a.astype(each).astype(dtype) for each in narrow]

    return function


def functions(x, w):
    """All that have instructions of their own."""
    names = "tanh logistic sin cos tan atan sinh cosh asinh erf erfc exp exp2 expm1 log log1p sqrt"
    names += " rsqrt asin acos atanh erf_inv floor ceil round"
    small = 0.01 + jnp.sin(x) ** 2 / 1.1
    results = [getattr(lax, name)(small) for name in names.split()]
    return results, small ** w[0], jnp.arccosh(1 + small), (x * 1e40).astype("f4") > 0


IN_64_BITS = OPERATIONS | {t.__name__: long_arithmetic(t) for t in (jnp.int64, jnp.uint64)}
IN_64_BITS["functions"] = functions


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x == "logsumexp" else pytest.mark.slow) for x in IN_64_BITS],
)
def test_values_and_gradients_in_64_bits(name, size, kernels):
    w, xs = (np.float64(each) / 1.1 for each in (normal(size, size), normal(T, B, size)))
    with jax.enable_x64():
        check(functools.partial(on_the_carry, IN_64_BITS[name]), w, xs, limit=1e-12)


def assert_equal(program, *arguments):
    with default_promotion():
        found, expected = (
            jax.jit(functools.partial(program, scan))(*arguments) for scan in (on_kernel, lax.scan)
        )
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
    jax.tree.map(close, found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_remainders_are_exact(dtype, kernels):
    sizes = np.array([0, 1e-30, 0.1, 1, 3, 7.7, 2**24, np.finfo(dtype).max, np.inf, np.nan])
    xs = np.stack(np.meshgrid([*sizes, *-sizes], [*sizes, -0.3]), -1).astype(dtype)
    with jax.enable_x64(dtype == "f8"):
        found = on_the_carry(lambda x, _: lax.rem(x[0], x[1]), on_kernel, None, xs)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, np.fmod(xs[..., 0], xs[..., 1]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_next_float_is_exact(dtype, kernels):
    limits = np.finfo(dtype)
    sizes = np.array([0, limits.tiny, 0.1, 1, 2, limits.max, np.inf, np.nan], float)
    xs = np.stack(np.meshgrid([*sizes, *-sizes], [*sizes, *-sizes]), -1).astype(dtype)
    with jax.enable_x64(dtype == "f8"):
        found = on_the_carry(lambda x, _: lax.nextafter(*lax.stop_gradient(x)), on_kernel, None, xs)
    with np.errstate(all="ignore"):
        expected = np.nextafter(xs[..., 0], xs[..., 1])
    np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_singular_matrices(kernels):
    def function(x, _):
        matrix = x.reshape(2, 2)
        solution = jnp.linalg.solve(matrix, jnp.ones(2))
        return jnp.isfinite(solution).all(), jnp.linalg.slogdet(matrix), jnp.linalg.cholesky(matrix)

    xs = np.float32([[[1, 2, 2, 4], [0, 0, 0, 0], [0, 1, 1, 0], [1e-20, 1, 1, 1], [1, 2, 2, 1]]])
    assert_equal(functools.partial(on_the_carry, function), None, xs)


@pytest.mark.gpu
def test_the_largest_factorisations(kernels):
    def function(x, w):
        return jnp.linalg.solve(square(x, 8), w[0]), jnp.linalg.cholesky(definite(x, 8))

    check(functools.partial(on_the_carry, function), normal(8, 8), normal(T, B, 21), limit=1e-2)


@pytest.mark.slow
def test_a_branch_that_is_not_taken_gives_no_nan_to_a_gradient(kernels):
    def program(scan, w, h):
        def step(h, x):
            def update():
                return jnp.tanh(jnp.log(x) @ w + h @ w + w[0])

            return lax.cond((x > 0).all() & (h[0, 0] < 9), update, lambda: h / 2), h

        return scan(step, h, jnp.exp(normal(5, B, 20)).at[1::2, 0, 0].set(-1))

    check(program, normal(20, 20) / 5, normal(B, 20))


def carrying_a_key(scan, w, xs):
    def step(carry, x):
        h, key = carry
        key, now = random.split(key)
        token = random.categorical(now, h + x)
        return (jnp.tanh(w[token] + h), key), (token, random.bits(now, (2,)))

    (h, last), drawn = scan(step, (xs[0], random.key(3)), xs)
    return h, random.key_data(last), drawn


def carrying_keys_of_other_kinds(scan, w, xs):
    """One is raw and takes in a counter, and the other takes in the state."""

    def step(carry, x):
        h, count, raw, mixed = carry
        raw, mixed = random.fold_in(raw, count), random.fold_in(mixed, h.argmax())
        noise = random.normal(raw, h.shape, h.dtype) * random.uniform(mixed, (), h.dtype)
        return (jnp.tanh(h @ w + x + noise), count + 1, raw, mixed), raw

    (h, _, raw, mixed), raws = scan(
        step, (xs[0], 0, random.PRNGKey(3), random.key(4)), xs, reverse=True
    )
    return h, raw, random.key_data(mixed), raws


def reading_its_samples(scan, w, xs):
    """Tokens out of range are clipped in one table, and wrap around in another."""

    def step(carry, x):
        h, token, key = carry
        key, now = random.split(key)
        joined = jnp.concatenate([x, w[token, :3], w[:, :2][token + 1], h], -1)
        one = jax.vmap(lambda i: lax.dynamic_index_in_dim(w, i, keepdims=False))(token)
        h = joined @ jnp.resize(w, (2 * len(w) + 5, len(w))) + w[token - 2] @ w
        h = jnp.tanh(h + one @ w.T + jnp.take(w, token - 1, 0) @ w)
        return (h, random.categorical(now, h), key), h

    w = jnp.asarray(w)
    return scan(step, (xs[0], xs[0].argmax(-1), random.key(0)), xs)[1]


def sampling_in_groups(scan, w, xs):
    def step(z, x):
        logits = (jnp.tanh(z[:, : len(w)] @ w + x) @ jnp.resize(w, (len(w), 96))).reshape(B, 3, 32)
        z = jax.nn.one_hot(logits.argmax(-1), 32, dtype=z.dtype) + jax.nn.softmax(logits)
        return z.reshape(B, -1), z

    return scan(step, jnp.zeros((B, 96), xs.dtype), xs)


def carrying_a_complex_state(scan, w, xs):
    last, zs = scan(lambda z, x: (jnp.exp(w[0] * 1j - 0.1) * z + x,) * 2, xs[0] * 1j, xs)
    return last.real, zs.imag


def a_backtrace(scan, w, xs):
    def forward(best, x):
        paths = best[:, :, None] + w
        return paths.max(1) + x, paths.argmax(1)

    best, pointers = scan(forward, xs[0], xs)
    return best, scan(
        lambda at, p: (p[jnp.arange(B), at], at), best.argmax(-1), pointers, reverse=True
    )


def attending(scan, w, xs):
    source = jnp.sin(xs[0, :, None] * jnp.arange(23.0)[:, None])

    def step(h, x):
        weights = jax.nn.softmax(jnp.einsum("bh,bsh->bs", h @ w, source) / 4)
        return jnp.tanh(jnp.einsum("bs,bsh->bh", weights, source) + x), weights

    return scan(step, xs[0], xs)


def attending_additively(scan, w, xs):
    source = jnp.sin(xs[0, :, None] * jnp.arange(23.0)[:, None])

    def step(h, x):
        weights = jax.nn.softmax(jnp.tanh(source + (h @ w)[:, None]) @ w[0])
        return jnp.tanh((weights[..., None] * source).sum(1) + x), weights

    return scan(step, xs[0], xs)


def a_matrix_as_the_state(scan, w, xs):
    def step(memory, x):
        k = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
        memory += k[:, :, None] * (x @ w - jnp.einsum("bk,bkv->bv", k, memory))[:, None]
        return memory, jnp.einsum("bkv,bv->bk", memory, x)

    return scan(step, jnp.zeros((B, *w.shape)), xs)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("size", [4, 19])
@pytest.mark.parametrize(
    "program",
    [
        carrying_a_key,
        carrying_keys_of_other_kinds,
        sampling_in_groups,
        reading_its_samples,
        carrying_a_complex_state,
        a_backtrace,
        attending,
        attending_additively,
        a_matrix_as_the_state,
    ],
)
def test_whole_loops(program, size, x64, kernels):
    """The products are exact where a rounding could change a choice."""
    chooses = program in (sampling_in_groups, reading_its_samples, carrying_keys_of_other_kinds)
    dtype = np.dtype("f8" if x64 else "f4")
    w, xs = normal(size, size).astype(dtype) / 3, normal(5, B, size).astype(dtype)
    with jax.enable_x64(x64), jax.default_matmul_precision("highest" if chooses else None):
        check(program, w, xs, limit=1e-12 if x64 else 10 * tolerance())


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 19])
def test_looked_up_products_without_a_gradient(size, kernels):
    program = functools.partial(
        reading_its_samples, w=normal(size, size) / 3, xs=normal(5, B, size)
    )
    with default_promotion(), jax.default_matmul_precision("highest"):
        assert "custom_jvp_call" in str(jax.make_jaxpr(lambda: program(on_kernel))())
        assert_close(jax.jit(lambda: program(on_kernel))(), program(lax.scan), 10 * tolerance())


@pytest.mark.slow
@pytest.mark.parametrize("function", [jnp.sin, jnp.cos])
def test_sines_in_a_fold_at_any_angle(function, kernels):
    """One term of each sum counts, so each sine is seen by itself."""
    scales = np.float32([1e-20, 1, 30, 3e4, 1e6, 1e30])[:, None, None]
    xs, picks = normal(6, B, 19) * scales, np.eye(19, dtype="f4")
    xs[1, 0], xs[1, 1, 0] = np.arange(-9, 10) * np.pi / 2, np.inf

    def sums(x, w):
        return (w * function(x[:, None] * (1 + 0 * w))).sum(0)

    with default_promotion():
        found = on_the_carry(sums, on_kernel, picks, xs)
    with np.errstate(invalid="ignore"):
        exact = getattr(np, function.__name__)(np.float64(xs))
    np.testing.assert_allclose(found, exact + 0 * exact.sum(-1, keepdims=True), rtol=3e-7)


@pytest.mark.slow
@pytest.mark.parametrize("size", [24, 29])
def test_a_matrix_in_bands(size, kernels):
    """They are equal if their number can divide its rows."""
    check(a_matrix_as_the_state, normal(size, size) / 5, normal(4, B, size), limit=10 * tolerance())


@pytest.mark.slow
@pytest.mark.parametrize("program", [carrying_a_key, a_backtrace])
def test_a_float32_step_with_64_bit_indices(program, kernels):
    with jax.enable_x64():
        check(program, normal(19, 19) / 3, normal(5, B, 19), limit=10 * tolerance())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *itertools.product(["a table", "solve"], ["vmap", "shard_map", "auto"]),
        ("logsumexp", "explicit"),
    ],
)
def test_under_transforms(name, mode, kernels):
    kind = jax.sharding.AxisType.Explicit if mode == "explicit" else jax.sharding.AxisType.Auto
    mesh, rows = jax.make_mesh((jax.device_count(),), ("rows",), (kind,)), jax.P(None, "rows")

    def program(scan, w, xs):
        def run(w, xs):
            def step(h, x):
                found = jax.tree.leaves(jax.vmap(OPERATIONS[name], (0, None))(h + x, w))
                return h / 2 + jnp.sin(sum(y.reshape(len(h), -1).sum(1) for y in found))[:, None], h

            return scan(step, xs[0], xs)[1]

        if mode == "vmap":
            return jax.vmap(run)(jnp.stack([w, w.T]), jnp.stack([xs, -xs]))
        if mode == "shard_map":
            return jax.shard_map(run, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)(w, xs)
        return run(w, xs)

    xs = jax.device_put(normal(T, 8, 11), jax.NamedSharding(mesh, rows))
    with jax.set_mesh(mesh):
        check(program, normal(11, 11), xs, limit=10 * tolerance())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["vmap", "shard_map", "checkpoint"])
def test_sampling_under_transforms(mode, kernels):
    mesh, rows = jax.make_mesh((jax.device_count(),), ("rows",)), jax.P(None, "rows")

    def program(scan, w, xs):
        run = functools.partial(reading_its_samples, scan)
        if mode == "vmap":
            return jax.vmap(run)(jnp.stack([w, w.T]), jnp.stack([xs, -xs]))
        if mode == "shard_map":
            run = jax.shard_map(run, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
            return run(w, jax.reshard(xs, jax.NamedSharding(mesh, rows)))
        return jax.checkpoint(run)(w, xs)

    with jax.default_matmul_precision("highest"), jax.set_mesh(mesh):
        check(program, normal(11, 11) / 3, normal(T, 8, 11), limit=10 * tolerance())


@pytest.mark.parametrize(("units", "expected"), [(64, "pallas"), (512, "scan")])
def test_large_float64_products_are_left_to_scan(units, expected):
    cell, xs = jrnn.LSTMCell(units), jax.ShapeDtypeStruct((32, 50, 8), np.float64)
    with jax.enable_x64(), jrnn.assume_gpu("H100"):
        params = jax.eval_shape(lambda: cell.init(jax.random.key(0), 8, dtype=np.float64))
        [decision] = jrnn.explain(functools.partial(jrnn.run, cell), params, xs)
    assert decision.implementation == expected


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: jnp.linalg.eigh(definite(x)), r"`eigh` \(test_operations.py:\d+\)"),
        (lambda x, w: jnp.linalg.cholesky(jnp.diag(x)), "`cholesky`.* larger than 16 × 16"),
        (lambda x, w: lax.fori_loop(0, 9999, lambda _, x: x / 2, x), "inner loop of 9999 steps"),
        (lambda x, w: jnp.convolve(jnp.tile(x, 3), jnp.tile(x, 2)), "over 32 weights"),
        (lambda x, w: jnp.tanh(x * 1j), "`tanh`.* on complex64"),
    ],
)
def test_a_limit_is_named(function, reason, kernels):
    with pytest.raises(jrnn.UnsupportedError, match=reason), default_promotion():
        on_the_carry(function, on_kernel, None, normal(T, B, 19))
