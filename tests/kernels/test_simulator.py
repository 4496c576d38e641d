"""The simulator follows `Machine`'s contract, and stops each kind of faulty kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pallas_kernels
from pallas_kernels import simt
from pallas_kernels.simt import Grid, Shared, launch, split_index
from pallas_kernels.simt.across_blocks import grid_barrier
from pallas_kernels.target import TARGETS, pin_target

BLOCKS, THREADS, WORDS = 2, 128, 256
THREAD = np.tile(np.arange(THREADS, dtype=np.int32), (BLOCKS, 1))
NUMBERS = np.arange(BLOCKS * THREADS, dtype=np.int32).reshape(BLOCKS, THREADS)
BARRIER = Shared(offset=WORDS - 2)


def simulate(kernel, numbers=NUMBERS, gpu="H100"):
    """Each thread's `kernel(gpu, numbers, counter)`, in one cluster if the GPU has clusters."""

    def body(gpu, numbers, out, counter):
        if (word := kernel(gpu, numbers, counter)) is not None:
            gpu.store(out.at(gpu.block, gpu.thread), [word])

    grid = Grid("example", BLOCKS, THREADS, WORDS, min(BLOCKS, TARGETS[gpu].max_cluster))
    with pallas_kernels.simulate(), pin_target(TARGETS[gpu]), jax.default_device("cpu"):
        out, counter = jax.eval_shape(lambda: NUMBERS), np.zeros((1, 4), np.int32)
        return np.asarray(launch(body, grid, inputs=numbers, outputs=out, updated=counter)[0])


def assert_fault(kernel, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        simulate(kernel)


def test_memory_starts_as_nan():
    assert np.isnan(simulate(lambda *_: None).view(np.float32)).all()
    assert np.isnan(simulate(lambda gpu, *_: gpu.load(Shared(gpu.thread))[0]).view("f")).all()


def test_threads_take_their_own_branches_and_warps_their_own_loops():
    def kernel(gpu, *_):
        total = gpu.loop(gpu.thread >> 5, lambda step, total: total + step + 1, 0)
        never = gpu.when(gpu.thread < 0, lambda: gpu.load(Shared(-1))[0])
        return gpu.when(gpu.has_bit(gpu.thread, 1), lambda: total + never, -1)

    assert_array_equal(
        simulate(kernel), np.where(THREAD % 2, np.take([0, 1, 3, 6], THREAD // 32), -1)
    )


def divide_as_in_c(x, y):
    return jax.lax.div(x, y), jax.lax.rem(x, y)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _, divide: divide(x - 99, 7)[0] * 10 + divide(x - 99, 7)[1],
        lambda x, *_: (x * 123456789 >> 3) ^ (x << 28) ^ ~abs(9 - x) & -x | 1 << (x & 7),
        lambda x, *_: ((x - 99).astype("f4") * 3.7e7).astype("i4"),
        lambda x, array, _: array.where(x > 9, np.nan, -2.5).astype("i4"),
        lambda x, array, _: array.clip(x, 5, 9) + (x.astype(bool) > (x > 9)).astype("i4"),
        lambda x, *_: (-abs(2 - x.astype("f4") / 4)).view("i4"),
    ],
    ids=["negative division", "overflow", "saturation", "nan", "bools", "bits"],
)
def test_arithmetic_is_jax_s(kernels, function):
    def body(gpu, numbers, out, _):
        [x] = gpu.load(numbers.at(gpu.block, gpu.thread))
        gpu.store(out.at(gpu.block, gpu.thread), [function(x, simt, split_index)])

    grid, out = Grid("arithmetic", BLOCKS, THREADS, 0), jax.eval_shape(lambda: NUMBERS)
    found, _ = launch(body, grid, inputs=NUMBERS, outputs=out)
    assert_array_equal(found, jax.jit(lambda x: function(x, jnp, divide_as_in_c))(NUMBERS))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda gpu, *_: gpu.thread * 0.5, "combines int32 with float32"),
        (lambda gpu, *_: gpu.thread + (gpu.thread > 0), "combines int32 with bool"),
        (lambda gpu, *_: 1 if gpu.thread > 0 else 0, "Only the running kernel"),
        (lambda gpu, *_: gpu.loop(2, lambda step, _: step, 0.0), "carries have the types"),
        (lambda gpu, *_: gpu.when(gpu.thread > 0, lambda: 1, 0.0), "results have the types"),
    ],
)
def test_a_program_that_is_badly_typed_is_refused(kernel, message):
    with pytest.raises(TypeError, match=message):
        simulate(kernel)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda gpu, *_: gpu.multiply_add(simt.float32(1), gpu.thread, 0.0),
        lambda gpu, *_: gpu.multiply_add(simt.float32(1), 2, 0.0),
        lambda gpu, *_: gpu.function("exp", gpu.thread),
        lambda gpu, *_: gpu.pack([gpu.thread] * 2, "bfloat16")[0],
        lambda gpu, *_: gpu.store(Shared(), [simt.float32(1)]),
        lambda gpu, *_: gpu.store(Shared(), [gpu.thread > 0]),
    ],
)
def test_an_operand_of_the_wrong_type_is_refused(kernel):
    with pytest.raises(TypeError, match=r"gives \w+ to \w+, which takes"):
        simulate(kernel)


def test_a_bit_test_that_ptxas_may_miscompile_is_refused():
    assert_fault(lambda gpu, *_: simt.where(gpu.thread & 2 != 0, 1, 0), "constant mask")


def test_mma_multiplies_the_fragments_that_it_documents():
    def kernel(gpu, numbers, _):
        def entry(matrix, row, column):
            return gpu.load(numbers.at(matrix, 8 * row + column))[0]

        g, q = split_index(gpu.thread & 31, 4)
        a = [entry(0, g + row, q + column) for column in (0, 4) for row in (0, 8)]
        c = gpu.mma("float32", a, [entry(1, q, g), entry(1, q + 4, g)], [simt.float32(1)] * 4)
        return sum(simt.where(gpu.thread >> 5 == warp, c[warp], 0) for warp in range(4)).astype(
            "i4"
        )

    a, b = matrices = np.random.default_rng(0).integers(-9, 9, (2, 16, 8)).astype(np.float32)
    warp, g, q = THREAD // 32, THREAD % 32 // 4, THREAD % 4
    expected = (a @ b[:8] + 1)[g + 8 * (warp // 2), 2 * q + warp % 2]
    assert_array_equal(simulate(kernel, matrices.reshape(2, -1)), expected)


def test_warpgroup_mma_multiplies_each_warp_s_rows_by_the_shared_matrix():
    def kernel(gpu, numbers, _):
        gpu.init_barrier(BARRIER, gpu.thread == 0)
        gpu.sync_block()
        gpu.expect_tx(BARRIER, 64, gpu.thread == 0)
        gpu.bulk_copy(Shared(), numbers.at(1), 64, BARRIER, gpu.thread == 0)
        gpu.wait(BARRIER, 0)
        warp, lane = split_index(gpu.thread, 32)
        g, q = split_index(lane, 4)
        corners = [8 * (16 * warp + g + row) + q + column for column in (0, 4) for row in (0, 8)]
        a = [gpu.load(numbers.at(0, corner))[0] for corner in corners]
        c = gpu.warpgroup_mma("float32", [a], Shared(), [simt.float32(1)] * 4)
        return sum(simt.where(warp == part, c[part], 0) for part in range(4)).astype("i4")

    a, b = np.random.default_rng(0).integers(-9, 9, (2, 64, 8)).astype(np.float32)
    stored_b = b.reshape(16, 4, 8).transpose(0, 2, 1)
    warp, g, q = THREAD // 32, THREAD % 32 // 4, THREAD % 4
    expected = (a @ b[:8] + 1)[16 * warp + g + 8 * (warp // 2), 2 * q + warp % 2]
    assert_array_equal(simulate(kernel, np.stack([a.ravel(), stored_b.ravel()])), expected)


def test_a_warpgroup_that_multiplies_in_two_copies_of_the_code_is_a_fault():
    def kernel(gpu, *_):
        a, c = [[np.int32(0)] * 4], [np.float32(0)] * 4
        gpu.specialized(gpu.thread < 64, lambda _: gpu.warpgroup_mma("float32", a, Shared(), c))

    assert_fault(kernel, "thread 64 of .* has another copy of the code")


def test_tickets_are_distinct_but_not_in_the_order_of_the_blocks():
    tickets = simulate(lambda gpu, _, counter: gpu.atomic_add(counter.at(0), 1, True))
    assert sorted(tickets.flat) == list(NUMBERS.flat) != list(tickets.flat)


@pytest.mark.parametrize(
    ("access", "message"),
    [
        (
            lambda gpu, x: gpu.load(x.at(gpu.block, gpu.thread) + 1),
            r"In example, thread 127 of block 0 reads 4 bytes at row 0, column 128 "
            r"of int32\[2, 128\], out of bounds",
        ),
        (lambda gpu, x: gpu.load(x.at(gpu.block + 1)), "block 1 .* row 2, .* out of bounds"),
        (lambda gpu, x: gpu.load(x.at(-1)), "row -1, .* out of bounds"),
        (lambda gpu, x: gpu.load(x.at(1, gpu.thread - 1) + 1), "thread 0 .* out of bounds"),
        (lambda gpu, x: gpu.load(x.at(0, 2), 4), "16 bytes .* misaligned"),
        (lambda gpu, x: gpu.store(x.at(0), [gpu.thread]), "writes .* read-only"),
        (lambda gpu, x: gpu.store_half(x.at(0), gpu.thread), "writes 2 bytes .* read-only"),
        (lambda gpu, x: gpu.atomic_add(x.at(0), 1, True), "read-only"),
        (lambda gpu, _: gpu.load(Shared(WORDS)), "shared word 256 of 256, out of bounds"),
        (lambda gpu, _: gpu.load(Shared(gpu.thread - 1)), "shared word -1 .* out of bounds"),
        (lambda gpu, _: gpu.load(Shared(gpu.thread), 2), "thread 1 .* misaligned"),
        (
            lambda gpu, _: gpu.st_async(BLOCKS, Shared(), [gpu.thread], BARRIER),
            "block 2, out of bounds",
        ),
        (lambda gpu, x: gpu.bulk_copy(Shared(), x.at(0), 6, BARRIER, True), "not a multiple of 4"),
    ],
)
def test_a_bad_address_is_a_fault(access, message):
    def kernel(gpu, numbers, _):
        access(gpu, numbers)

    assert_fault(kernel, message)


@pytest.mark.parametrize(
    ("name", "present", "arguments"),
    [
        ("sync_warp", 31, []),
        ("shuffle", 31, [np.int32(0), 0]),
        ("mma", 31, ["float32", [np.int32(0)] * 4, [np.int32(0)] * 2, [np.float32(0)] * 4]),
        ("sync_block", 96, []),
        ("sync_cluster", THREADS, []),
    ],
)
def test_a_divergent_meeting_is_a_fault(name, present, arguments):
    def kernel(gpu, *_):
        gpu.when(gpu.block * THREADS + gpu.thread < present, lambda: getattr(gpu, name)(*arguments))

    assert_fault(kernel, f"thread {present % THREADS} of .* diverges .* in {name}")


def test_a_warp_must_agree_on_the_length_of_a_loop():
    assert_fault(lambda gpu, *_: gpu.loop(gpu.thread & 1, lambda *_: None, None), "loops 1 times")


def test_a_count_that_is_never_reached_is_a_fault():
    def kernel(gpu, _, counter):
        grid_barrier(gpu, counter.at(0), BLOCKS + 1)

    assert_fault(kernel, "waits for a count of 3, and gets 2")


@pytest.mark.parametrize(("passes", "message"), [(1, "as many turns"), (2, "twice in a row")])
def test_a_turn_that_is_never_taken_is_a_fault(passes, message):
    def kernel(gpu, *_):
        for _ in range(passes):
            gpu.pass_turn(simt.int32(1), gpu.thread < 128)
        return gpu.thread

    assert_fault(kernel, message)


def test_a_packet_that_is_never_sent_is_a_fault():
    def kernel(gpu, _, packets):
        gpu.poll_packets([packets.at(0)], simt.int32(1))

    assert_fault(kernel, "waits for a packet that was never sent")


@pytest.mark.parametrize(
    ("name", "instruction", "arguments"),
    [
        ("A100", "sync_cluster", lambda _: []),
        ("L4", "init_barrier", lambda _: [BARRIER, True]),
        ("RTX5090", "bulk_copy", lambda x: [Shared(), x.at(0), 4, BARRIER, True]),
        ("B200", "warpgroup_mma", lambda _: ["float16", [[0] * 4], Shared(), [0.0] * 4]),
        ("T4", "mma", lambda _: ["bfloat16", [0] * 4, [0] * 2, [0.0] * 4]),
        ("T4", "round_to_tf32", lambda _: [[0]]),
    ],
)
def test_an_instruction_that_the_target_lacks_is_refused(name, instruction, arguments):
    with pytest.raises(ValueError, match=f"uses {instruction}.* lacks"):
        simulate(lambda gpu, x, _: getattr(gpu, instruction)(*arguments(x)), gpu=name)


def copy_twice(*, commit=True, pending=1, reader=lambda thread: thread):
    """A kernel that starts two groups of copies, and reads the first."""

    def kernel(gpu, numbers, _):
        for start in (0, THREADS):
            gpu.copy_async(Shared(gpu.thread) + start, numbers.at(gpu.block, gpu.thread))
            if commit:
                gpu.commit_copies()
        gpu.wait_for_copies(pending)
        return gpu.load(Shared(reader(gpu.thread)))[0]

    return kernel


def test_a_copy_may_be_read_only_after_its_group_was_waited_for():
    assert_array_equal(simulate(copy_twice()), NUMBERS)
    assert_fault(copy_twice(pending=2), "reads shared word 0 before waiting for the copy")
    assert_fault(copy_twice(commit=False, pending=0), "before waiting for the copy")


def test_reading_another_warp_s_copy_is_a_race():
    assert_fault(copy_twice(reader=lambda thread: thread ^ 32), "races to read")


def swap(*, announce=True, expects=1, words=THREADS, phase=0, rounds=1):
    """A kernel whose two blocks send each other their numbers, always to the same place."""

    def kernel(gpu, numbers, _):
        gpu.init_barrier(BARRIER, gpu.thread == 0)
        if announce:
            gpu.sync_cluster()
        for turn in range(rounds):
            own = gpu.load(numbers.at(gpu.block, gpu.thread))
            gpu.st_async(gpu.block ^ 1, Shared(gpu.thread), own, BARRIER)
            gpu.expect_tx(BARRIER, words, gpu.thread < expects)
            if phase is not None:
                gpu.wait(BARRIER, phase + turn)
            [received] = gpu.load(Shared(gpu.thread))
        return received

    return kernel


def test_a_barrier_hands_words_from_block_to_block():
    assert_array_equal(simulate(swap()), NUMBERS[::-1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"words": THREADS + 2}, "got 2 words too few"),
        ({"words": THREADS - 3}, "got 3 words too many"),
        ({"expects": 0}, "had 0 calls of expect"),
        ({"expects": 2, "words": THREADS // 2}, "had 2 calls of expect"),
        ({"phase": 1}, "waits for phase 1 of a barrier that is in phase 0"),
        ({"phase": None}, "before waiting for the copy"),
        ({"announce": False}, "as a barrier before it knows it to be one"),
        ({"rounds": 2}, "races to write shared word 0, which another warp reads"),
    ],
    ids=str,
)
def test_a_misused_barrier_is_a_fault(mistake, message):
    assert_fault(swap(**mistake), message)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("write", "read", "races to read shared word 32, which another warp writes"),
        ("read", "write", "races to write shared word 32, which another warp reads"),
        ("write", "write", "races to write shared word 32, which another warp writes"),
        ("write", "add", "races to read"),
    ],
)
def test_warps_that_share_a_word_must_meet_in_between(first, second, message):
    def accesses_around(meeting):
        def kernel(gpu, *_):
            accesses = {
                "read": gpu.load,
                "write": lambda word: gpu.store(word, [gpu.thread]),
                "add": lambda word: gpu.accumulate(word, gpu.thread),
            }
            gpu.sync_block()
            accesses[first](Shared(gpu.thread))
            getattr(gpu, meeting)()
            accesses[second](Shared(gpu.thread ^ 32))

        return kernel

    simulate(accesses_around("sync_block"))
    assert_fault(accesses_around("sync_warp"), message)


def test_warps_that_write_one_word_at_once_race():
    assert_fault(lambda gpu, *_: gpu.store(Shared(), [gpu.thread]), "which another warp writes")


def test_atomic_additions_do_not_race():
    def kernel(gpu, *_):
        gpu.store(Shared(), [simt.int32(0)], gpu.thread == 0)
        gpu.sync_block()
        gpu.accumulate(Shared(), gpu.thread)
        gpu.sync_block()
        return gpu.load(Shared())[0]

    assert_array_equal(simulate(kernel), sum(range(THREADS)))
