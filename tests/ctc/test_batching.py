"""What all the CTC functions share: batch axes, empty axes, sharding, and rows kept apart."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jrnn
from tests.ctc.batches import Batch, random_batch
from tests.support import assert_close


def greedy(batch):
    return jrnn.ctc_greedy_decode(batch.logits, logit_lengths=batch.logit_lengths)


def beam_search(batch):
    return jrnn.ctc_beam_search(batch.logits, logit_lengths=batch.logit_lengths, beam_width=3)


def align(batch):
    return batch.call(jrnn.ctc_align, implementation="scan")


def label_scores(batch):
    return jrnn.ctc_label_scores(batch.logits, align(batch))


def edit_distance(batch):
    lengths = {"a_lengths": batch.logit_lengths, "b_lengths": batch.label_lengths}
    return jrnn.edit_distance(batch.logits.argmax(axis=-1), batch.labels, **lengths)


def loss_and_gradient(batch):
    def loss(logits):
        losses = batch._replace(logits=logits).call(jrnn.ctc_loss, implementation="scan")
        return losses.sum(), losses

    return jax.grad(loss, has_aux=True)(batch.logits)


SEARCHES = [greedy, beam_search, align]


@jax.jit
def everything(batch):
    return [
        function(batch) for function in (*SEARCHES, label_scores, edit_distance, loss_and_gradient)
    ]


@functools.cache
def plain():
    return jax.device_get(everything(random_batch()))


def squared(tree):
    return jax.tree.map(lambda array: array.reshape(2, 2, *array.shape[1:]), tree)


def small_mesh():
    devices = jax.devices()[:2]
    return jax.make_mesh((len(devices),), ("data",), devices=devices)


def shapes(tree):
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


@pytest.mark.slow
def test_a_second_batch_axis_sharded_in_the_logits_alone_needs_no_communication():
    batch = squared(random_batch())
    logits = jax.device_put(batch.logits, NamedSharding(small_mesh(), P(None, "data")))
    batch = batch._replace(logits=logits)
    compiled = everything.lower(batch).compile()
    assert_close(compiled(batch), squared(plain()), 1e-5)
    assert not re.search("all-gather|all-reduce|all-to-all", compiled.as_text())


@pytest.mark.parametrize("function", [everything, jax.vmap(everything)], ids=["batch", "vmap"])
def test_results_are_sharded_like_the_batch(function):
    with jax.set_mesh(small_mesh()):
        results = jax.eval_shape(function, jax.device_put(random_batch(), P("data")))
    assert shapes(results) == shapes(plain())
    assert {leaf.sharding.spec[0] for leaf in jax.tree.leaves(results)} == {"data"}


@pytest.mark.parametrize("field", Batch._fields)
def test_shard_map_traces_when_one_argument_alone_varies(field):
    def function(varying):
        return everything(random_batch()._replace(**{field: varying}))

    mesh = small_mesh()
    mapped = jax.shard_map(function, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    tiled = np.concatenate([getattr(random_batch(), field)] * mesh.size)
    results = jax.eval_shape(mapped, jax.device_put(tiled, NamedSharding(mesh, P("data"))))
    assert {shape[0] for shape in shapes(results)} == {len(tiled)}


@pytest.mark.slow
def test_exports_for_any_batch_size():
    [rows] = jax.export.symbolic_shape("rows")
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), random_batch()
    )
    assert {shape[0] for shape in shapes(jax.export.export(everything)(batch).out_avals)} == {rows}


def assert_only_first_row_spoiled(results, clean):
    for leaf, clean_leaf in zip(jax.tree.leaves(results), jax.tree.leaves(clean), strict=True):
        assert_array_equal(leaf[0], -1 if leaf.dtype == np.int32 else np.nan)
        assert_array_equal(leaf[1:], clean_leaf[1:])


@pytest.mark.parametrize("length", [-1, 6, 2**31 - 1])
def test_a_bad_traced_length_spoils_its_row(length):
    batch = random_batch()
    batch.logit_lengths[0] = length
    assert_only_first_row_spoiled(everything(batch)[:5], plain()[:5])


@pytest.mark.parametrize("label", [-1, 0, 3])
def test_a_bad_traced_label_spoils_its_alignment(label):
    batch = random_batch()
    batch.labels[0, 0] = label
    assert_only_first_row_spoiled(everything(batch)[2:4], plain()[2:4])


@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf])
def test_a_poisoned_frame_spoils_its_row(poison):
    batch = random_batch()
    batch.logits[0, 1, 2] = poison
    assert_only_first_row_spoiled(everything(batch)[:4], plain()[:4])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 1)], ids=str)
@pytest.mark.parametrize("search", SEARCHES)
def test_with_no_rows_frames_or_labels_the_empty_sequence_is_certain(search, shape):
    batch = Batch(np.zeros(shape, jnp.bfloat16), np.zeros((shape[0], 0), int), None, None)
    result = jax.device_get(jax.jit(search)(batch))
    assert result.scores.dtype == np.float32
    assert_array_equal(
        result.scores[:, 0] if search is beam_search else result.scores, [0] * shape[0]
    )
    assert result[0].shape[-1] == shape[1]
    assert_array_equal(result[0], 0 if search is align else -1)


def test_float64_scores_and_int32_integers():
    batch = jax.tree.map(lambda array: array * np.int64(1), random_batch())
    with jax.enable_x64():
        results = jax.eval_shape(everything, batch)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(results)} == {"float64", "int32"}


@pytest.mark.slow
def test_time_major_logits_give_batch_major_results():
    def turned(batch):
        logits, options = batch.logits.swapaxes(0, 1), {"logit_lengths": batch.logit_lengths}
        alignment = batch._replace(logits=logits).call(jrnn.ctc_align, time_major=True)
        return [
            jrnn.ctc_greedy_decode(logits, **options, time_major=True),
            jrnn.ctc_beam_search(logits, **options, beam_width=3, time_major=True),
            alignment,
            jrnn.ctc_label_scores(logits, alignment, time_major=True),
        ]

    assert_close(jax.jit(turned)(random_batch()), plain()[:4])
