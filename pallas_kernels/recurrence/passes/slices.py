"""Cuts a row's flat arrays into slices, so that no move is left.

A thread holds the same units of every slice. So an LSTM's `[4·H]` must become four slices of H,
however its gates are laid out, for one thread to have all four gates of a unit.

After `jnp.roll`, each unit needs its neighbour, so the cutting would go on until one thread owned
the whole row. Such a move becomes a *gather*: the threads of a row exchange their entries. This
module chooses those moves, and `slicer.py` does the cutting.
"""

import functools
import itertools
from collections.abc import Callable

from pallas_kernels.recurrence.ir.graph import users
from pallas_kernels.recurrence.ir.index_maps import NotAffineError
from pallas_kernels.recurrence.ir.nodes import Node
from pallas_kernels.recurrence.ir.operations import MAX_OPERATIONS, MOVES, NotFusableError
from pallas_kernels.recurrence.ir.program import Program
from pallas_kernels.recurrence.passes.folds import WIDE, FoldBuilder
from pallas_kernels.recurrence.passes.slicer import Slicer, TooManySlicesError

_FEW_CUTS = 16  # in all, which need no search for fewer
# In operations: an exchange among a row's threads, and one more gather in it.
_EXCHANGE_COST, _GATHER_COST = 64, 12
_MOST_ATTEMPTS = 40


def cut_into_slices(program: Program) -> Program:
    """The program on slices, with as few gathers as are easily found.

    Raises:
        NotFusableError: If it is too long.
    """
    attempt = functools.partial(_attempt, program, FoldBuilder(program))
    plain = attempt(set())
    pieces = [x for node in plain.cuts for x in plain.partitions[node]] if plain else []
    if plain and (plain.cuts.total() <= _FEW_CUTS or min(x.size for x in pieces) >= WIDE):
        return plain.sliced
    if not (found := list(filter(None, [plain, _with_few_gathers(program, attempt)]))):
        raise NotFusableError(f"takes over {MAX_OPERATIONS} operations, the kernel's limit")
    return min(found, key=lambda x: len(x.sliced.nodes) + _EXCHANGE_COST * len(x.gathered)).sliced


def _with_few_gathers(
    program: Program, attempt: Callable[[set[Node]], Slicer | None]
) -> Slicer | None:
    """Makes a gather of every chain of moves, and then finds by bisection which need none."""
    readers, outputs = users(program.nodes), set(program.outputs)
    moves = [
        node
        for node in program.nodes
        if node.operation in MOVES
        and (node in outputs or any(reader.operation not in MOVES for reader in readers[node]))
    ]
    if not (best := attempt(set(moves))):
        return None
    groups = [moves]
    for group in itertools.islice(groups, _MOST_ATTEMPTS):  # the list grows
        other = attempt(best.gathered - set(group))
        saving = min(_GATHER_COST * len(group), _EXCHANGE_COST)
        if other and len(other.sliced.nodes) < len(best.sliced.nodes) + saving:
            best = other
        elif half := len(group) // 2:
            groups += [group[:half], group[half:]]
    return best


def _attempt(program: Program, folds: FoldBuilder, gathered: set[Node]) -> Slicer | None:
    try:
        return Slicer(program, folds, gathered)
    except (TooManySlicesError, NotAffineError):
        return None
