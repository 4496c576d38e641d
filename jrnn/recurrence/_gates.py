"""Arranges a step's products for scan's hoisted loop: gate by gate, or an operand's as one."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.recurrence.frontend.trace import call
from pallas_kernels.recurrence.ir.graph import dependents, substitute, users
from pallas_kernels.recurrence.ir.nodes import Node, make_node, with_operands
from pallas_kernels.recurrence.ir.program import Program, nodes_of

_DEEPEST = 4  # sums between a product and its split


def split_by_gate(program: Program) -> Program:
    """Where a step splits a product into gates, after adding to it, each gate gets a product."""
    readers, outputs = users(program.nodes), set(program.outputs)
    new: dict[Node, Node] = {}

    @functools.cache
    def gates(node: Node, sizes: tuple[int, ...], depth: int) -> Sequence[Node]:
        def split(array: jax.Array) -> Sequence[jax.Array]:
            return jax.lax.split(array, sizes, array.ndim - 1)

        if node.operation == "concatenate" and tuple(x.shape[-1] for x in node.operands) == sizes:
            return [new[operand] for operand in node.operands]
        only_split = node not in outputs and len(readers[node]) == (1 if depth else len(sizes))
        if only_split and node.operation == "matmul":
            operand, matrix = new[node].operands
            return [_matmul(node, operand, part) for part in call(split, matrix)]
        is_sum = node.operation == "add" and all(
            x.shape[-1:] == node.shape[-1:] for x in node.operands
        )
        if only_split and is_sum and depth < _DEEPEST:
            terms = zip(
                *(gates(operand, sizes, depth + 1) for operand in node.operands), strict=True
            )
            return [call(jax.lax.add, *pair) for pair in terms]
        return call(split, new[node])

    for node in program.nodes:
        if node.operation == "split" and node.parameter["axis"] == len(node.shape) - 1:
            new[node] = gates(node.operands[0], node.parameter["sizes"], 0)[node.parameter.index]
        else:
            new[node] = with_operands(node, (new[operand] for operand in node.operands))
    return program.with_outputs(new[node] for node in program.outputs)


def join_gates(program: Program) -> Program:
    """The products of one operand on the carry as one, with all that is added to them as one."""
    of_carry = dependents(nodes_of(program.carries), program.nodes)
    stateless = dependents(nodes_of(program.streams), program.nodes) - of_carry
    groups: dict[object, list[Node]] = {}
    for node in program.nodes:
        if node.operation == "matmul" and node in of_carry:
            groups.setdefault((node.operands[0], node.parameter), []).append(node)

    for products in reversed(groups.values()):  # so that those still to come are unchanged
        if len(products) > 1:
            totals = find_totals(program, products, stateless)
            joined = zip(totals, _joined(products, totals), strict=True)
            program = program.with_outputs(substitute(program.outputs, dict(joined)))
    return program


def find_totals(program: Program, products: Sequence[Node], terms: set[Node]) -> list[Node]:
    """For each product, its sum with one of `terms` if that is its only use, and else itself."""
    readers = users(program.nodes)

    def total(product: Node) -> Node:
        first, *others = readers[product] or [product]
        is_sum = first.operation == "add" and not terms.isdisjoint(first.operands)
        fits = all(operand.shape == product.shape for operand in first.operands)
        return (
            first if is_sum and fits and not others and product not in program.outputs else product
        )

    return list(map(total, products))


def _joined(products: Sequence[Node], totals: Sequence[Node]) -> Sequence[Node]:
    matrix = call(lambda *parts: jnp.concatenate(parts, -1), *(x.operands[1] for x in products))
    whole, sizes = (
        _matmul(products[0], products[0].operands[0], matrix),
        [x.shape[-1] for x in products],
    )
    added = {
        index: next(term for term in total.operands if term is not product)
        for index, (product, total) in enumerate(zip(products, totals, strict=True))
        if total is not product
    }

    def gates(whole: jax.Array, *terms: jax.Array) -> Sequence[jax.Array]:
        given = dict(zip(added, terms, strict=True))
        if given:
            zeros = (jnp.zeros_like(terms[0], shape=product.shape) for product in products)
            whole += jnp.concatenate([given.get(*each) for each in enumerate(zeros)], -1)
        return jax.lax.split(whole, sizes, whole.ndim - 1)

    return call(gates, whole, *added.values())


def _matmul(like: Node, operand: Node, matrix: Node) -> Node:
    shape = *like.shape[:-1], matrix.shape[-1]
    return make_node("matmul", like.dtype, shape, [operand, matrix], like.parameter)
