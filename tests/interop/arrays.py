"""Seeded weights and inputs. Every size differs, and no bias is zero, so a mix-up shows."""

import jax
import numpy as np

BATCH, STEPS, INPUTS, UNITS = 2, 5, 3, 4


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.5, shape).astype(np.float32)


def randomized(tree):
    """A tree of the same shapes, with other values in each leaf."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(normal(*leaf.shape, seed=seed) for seed, leaf in enumerate(leaves))


def random_params(layer, input_size=INPUTS):
    return randomized(jax.eval_shape(lambda: layer.init(jax.random.key(0), input_size)))


XS = normal(BATCH, STEPS, INPUTS)
LENGTHS = np.array([3, STEPS], np.int32)
