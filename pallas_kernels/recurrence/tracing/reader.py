"""Reads the equations that depend on the state, and leaves the others to be hoisted.

One exception keeps XLA from writing and reading each step's inputs twice: elementwise work on a
projection, such as adding a bias, is left to the kernel. So is its norm, in a step whose threads
meet for reductions anyway.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from pallas_kernels.recurrence.expression import BOOL, FLOAT, INTEGER, Node, NotFusableError
from pallas_kernels.recurrence.tracing import elementwise
from pallas_kernels.recurrence.tracing.dots import Dot, is_exact
from pallas_kernels.recurrence.tracing.elementwise import Elementwise, node_type
from pallas_kernels.recurrence.tracing.entries import (
    Entries,
    Hoisted,
    Matmul,
    Matrix,
    Output,
    Reduction,
    State,
)
from pallas_kernels.recurrence.tracing.jaxprs import CUSTOM_CALLS, FlatJaxpr, Varies, variables
from pallas_kernels.recurrence.tracing.moves import MOVES, move
from pallas_kernels.recurrence.tracing.reductions import Fold

# The most entries that one thread takes in turn, and the most values that a row shares at once.
_FEW = 16
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_MOST_TO_NUMBER = 2**20  # of a hoisted array's entries
_MOST_TO_SHUFFLE = 2**12  # as the identity matrix has the square of that


def read_step(jaxpr: FlatJaxpr, *, shuffle: bool = False) -> Entries:
    """The operations of a jaxpr from some parts of a state to their new values and some outputs.

    With `shuffle`, each entry that has been moved passes through an exact product with the identity
    matrix before it is used. That is slow, but leaves nothing tied to the unit that it came from.

    Raises:
        NotFusableError: If an equation that needs the state has no rule.
    """
    return _Reader(jaxpr, shuffle).read()


class _Reader:
    def __init__(self, jaxpr: FlatJaxpr, shuffle: bool) -> None:
        self.jaxpr, self.shuffle, self.entries = jaxpr, shuffle, Entries()
        self.arrays: dict[Var, np.ndarray] = {}
        self.matmuls: dict[Any, Matmul] = {}
        self.shared_entries: dict[int, int] = {}
        self.moving = jaxpr.differentiable
        own = [v for v in jaxpr.inputs if Varies.NEVER < jaxpr.varies(v) < Varies.BY_STEP]
        self.differ_by_direction = jaxpr.reached_from(own)
        self.projected: set[Var] = set()
        self.of_whole_rows: set[Var] = set()  # the projected values that come from reductions
        self.reduces_state = any(
            _reduces_a_row(each) and jaxpr.varies(each.outvars[0]) == Varies.BY_STATE
            for each in jaxpr.equations
        )

    def read(self) -> Entries:
        jaxpr = self.jaxpr
        state = [var for var in jaxpr.inputs if jaxpr.varies(var) == Varies.BY_STATE]
        for part, var in enumerate(state):
            size, dtype = _size(var), node_type(var.aval.dtype)
            numbers = self.entries.add(State(part), size, dtype, places=np.arange(size))
            self.arrays[var] = numbers.reshape(var.aval.shape)
        self._find_projected()
        for equation in jaxpr.equations:
            if jaxpr.varies(equation.outvars[0]) == Varies.BY_STATE:
                self._read_equation(equation)
        for part, (var, new) in enumerate(zip(state, jaxpr.outputs, strict=False)):
            self._write(State(part), self._array(new), new, beside=[self.arrays[var].ravel()])
        for index, output in enumerate(jaxpr.outputs[len(state) :]):
            self._write(Output(index), self._array(self._before_casts(output)), output)
        return self.entries

    # What needs no state

    def _find_projected(self) -> None:
        """Notes the arrays that need no state, and that the kernel computes all the same."""
        for equation in self.jaxpr.equations:
            by_step = self.jaxpr.varies(equation.outvars[0]) == Varies.BY_STEP
            if by_step and self._follows_projection(equation):
                sources = self.projected.intersection(variables(equation.invars))
                self.projected.update(equation.outvars)
                if _reduces_a_row(equation) or (sources and sources <= self.of_whole_rows):
                    self.of_whole_rows.update(equation.outvars)

    def _follows_projection(self, equation: Any) -> bool:
        name, jaxpr = equation.primitive.name, self.jaxpr
        if name == "dot_general":
            dot = self._dot(equation)
            return (
                dot is not None
                and dot.operand not in self.differ_by_direction
                and dot.matrix(dot.weights).blocks == 1
            )
        by_step = [atom for atom in equation.invars if jaxpr.varies(atom) == Varies.BY_STEP]
        if not self.projected.issuperset(by_step):
            return False
        if name in _REDUCTIONS:
            return self.reduces_state and _reduces_a_row(equation)
        size = _size(equation.outvars[0])
        fits = all(_size(atom) == size or atom in self.of_whole_rows for atom in by_step)
        if name in MOVES:
            return name != "broadcast_in_dim" or fits
        try:
            self._functions(equation)
        except NotFusableError:
            return False
        return fits

    def _array(self, atom: Any) -> np.ndarray:
        """The numbers of an array's entries."""
        if (node := self._constant(atom)) is not None:
            number = self.entries.add(node, 1, node_type(node.dtype), per_row=True)
            return np.full(atom.aval.shape, number[0])
        if atom not in self.arrays:
            equation = self.jaxpr.producers.get(atom)
            if atom in self.projected or (equation and _is_small_move(equation)):
                self._read_equation(equation)
            else:
                dtype = node_type(atom.aval.dtype)
                numbers = self.entries.add_ahead(Hoisted(atom), _size(atom), dtype)
                self.arrays[atom] = numbers.reshape(atom.aval.shape)
        return self.arrays[atom]

    def _constant(self, atom: Any) -> Node | None:
        """The one value of all of an array's entries, if it is a literal, cast or not."""
        dtype = atom.aval.dtype
        if isinstance(atom, Literal):
            return elementwise.literal(atom.val, dtype)
        equation = self.jaxpr.producers.get(atom)
        if equation and equation.primitive.name == "convert_element_type":
            node = self._constant(equation.invars[0])
            return node and elementwise.cast_constant(node, dtype)
        return None

    def _before_casts(self, atom: Any, dtype: Any = None) -> Any:
        """An array before any casts that a cast to `dtype`, by default its own, makes needless."""
        dtype = dtype or atom.aval.dtype
        while not isinstance(atom, Literal) and (equation := self.jaxpr.producers.get(atom)):
            if equation.primitive.name != "convert_element_type":
                break
            before, after = equation.invars[0].aval.dtype, atom.aval.dtype
            if not (_is_float32_or_less(before) and _is_float32_or_less(dtype)):
                break
            if after not in (dtype, FLOAT):
                break
            atom = equation.invars[0]
        return atom

    # Equations

    def _read_equation(self, equation: Any) -> None:
        name = equation.primitive.name
        if name in MOVES:
            results = move(equation, list(map(self._array, equation.invars)))
            if self.shuffle and name in ("concatenate", "pad", "rev", "slice", "split"):
                results = list(map(self._shuffled, results, equation.outvars))
        elif name == "dot_general":
            results = [self._read_dot(equation)]
        elif name in _REDUCTIONS:
            terms, axes = self._array(equation.invars[0]), equation.params["axes"]
            terms = np.moveaxis(terms, axes, range(-len(axes), 0))
            dtype = node_type(equation.outvars[0].aval.dtype)
            results = [self._reduce(name, terms.reshape(_size(equation.outvars[0]), -1), dtype)]
        else:
            shape = equation.outvars[0].aval.shape
            functions, arrays = self._functions(equation), map(self._array, equation.invars)
            operands = [_spread(array, shape).ravel() for array in arrays]
            results = [self._apply(each, operands, each.value.dtype) for each in functions]
        for var, numbers in zip(equation.outvars, results, strict=True):
            self.arrays[var] = numbers.reshape(var.aval.shape)

    def _functions(self, equation: Any) -> list[Elementwise]:
        """Each result of an elementwise equation, as a function of its operands."""
        name, atoms = equation.primitive.name, equation.invars
        moving = tuple(not isinstance(atom, Literal) and atom in self.moving for atom in atoms)
        if name in elementwise.PRIMITIVES:
            options, dtypes = tuple(equation.params.items()), tuple(a.aval.dtype for a in atoms)
            return [elementwise.of_primitive(equation.primitive, options, dtypes, moving)]
        if name not in CUSTOM_CALLS:
            raise NotFusableError(f"uses `{name}`, which has no kernel rule")
        call = self.jaxpr.equation_function(equation)
        types = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]
        try:
            if len({var.aval.shape for var in equation.outvars}) > 1:
                raise NotFusableError("mixes units")
            return [
                Elementwise.of(functools.partial(_result, call, index), types, moving)
                for index in range(len(equation.outvars))
            ]
        except NotFusableError as error:
            raise NotFusableError(f"calls a `{name[:-5]}` that {error}") from None

    def _apply(self, function: Any, operands: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
        entries, operands = self.entries, list(map(self._without_broadcasts, operands))
        per_row = not any(entries.are_per_unit(each).any() for each in operands) and any(
            each.min() >= 0 and len(np.unique(each)) == len(each) for each in operands
        )
        operands = [entries.load(each, per_row=per_row) for each in operands]
        return entries.add(function, len(operands[0]), dtype, operands=operands, per_row=per_row)

    def _write(
        self, sink: Any, numbers: np.ndarray, like: Any, beside: Sequence[np.ndarray] = ()
    ) -> None:
        dtype = node_type(like if isinstance(like, np.dtype) else like.aval.dtype)
        blocks, places = None, np.arange(numbers.size)
        if isinstance(sink, Matmul):
            blocks, places = np.divmod(places, numbers.shape[1])
        operands = [self.entries.load(self._without_broadcasts(numbers.ravel())), *beside]
        self.entries.add(sink, numbers.size, dtype, operands=operands, places=places, blocks=blocks)

    # Reductions and broadcasts

    def _reduce(self, operation: str, terms: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Reduces each line of `terms`."""
        lines, length = terms.shape
        if dtype == BOOL:
            raise NotFusableError(f"takes `{operation}` of booleans")
        if length == 1:
            return terms
        if lines > 1 and length <= _FEW:
            return self._apply(Fold(operation), list(terms.T), dtype)
        if lines > _FEW:
            raise NotFusableError(f"takes `{operation}` over {lines} parts of a row")
        return np.concatenate([self._reduce_line(operation, line, dtype) for line in terms])

    def _reduce_line(self, operation: str, terms: np.ndarray, dtype: np.dtype) -> np.ndarray:
        reduction = Reduction(operation)
        self._write(reduction, terms, dtype)
        return self.entries.add(reduction, 1, dtype, per_row=True)

    def _without_broadcasts(self, numbers: np.ndarray) -> np.ndarray:
        """Turns an entry that many units read into one that the whole row has: a sum of one."""
        distinct, uses = np.unique(numbers[self.entries.are_per_unit(numbers)], return_counts=True)
        common = distinct[uses > (2 if len(distinct) == 1 else _FEW)]
        if len(common) > _FEW:
            raise NotFusableError(f"broadcasts {len(common)} values within a row")
        for number in common:
            if number not in self.shared_entries:
                self.shared_entries[number] = self._share(np.array([number]))[0]
            numbers = np.where(numbers == number, self.shared_entries[number], numbers)
        return numbers

    def _share(self, entry: np.ndarray) -> np.ndarray:
        [owner] = self.entries.owners(entry)
        if owner.dtype != BOOL:
            return self._reduce_line("reduce_sum", entry, owner.dtype)
        as_integer = self._apply(elementwise.cast(BOOL, INTEGER), [entry], INTEGER)
        return self._apply(elementwise.cast(INTEGER, BOOL), [self._share(as_integer)], BOOL)

    # Products

    def _dot(self, equation: Any) -> Dot | None:
        """The equation as a product with weights, if it is one."""
        for side in (0, 1):
            dot = Dot(equation, side)
            if self.jaxpr.varies(dot.weights) <= Varies.BY_WEIGHTS:
                floats = all(_is_float32_or_less(atom.aval.dtype) for atom in equation.invars)
                return dot if floats and _is_float32_or_less(dot.result_dtype) else None
        return None

    def _read_dot(self, equation: Any) -> np.ndarray:
        if (dot := self._dot(equation)) is None:
            return self._read_inner_product(equation)
        dtype, exact = dot.dtype, is_exact(equation)
        operand = self._before_casts(dot.operand, dtype)
        matrix = dot.matrix(self._before_casts(dot.weights, dtype))
        if equation.outvars[0] in self.projected:
            places = dot.by_block(np.arange(_size(operand)).reshape(operand.aval.shape))[0]
            projection = self._project(Hoisted(operand), places, matrix, dtype, exact)
            if self.of_whole_rows:  # loaded once, so that a norm's terms lie in the units it scales
                projection = self.entries.load(projection)
            return dot.result(projection)

        numbers, terms = dot.by_block(self._array(operand)), []
        # In `concatenate([x, h]) @ W`, the rows of W that meet x make a projection.
        inside = np.ones(numbers.shape[1], bool)
        for source, _, rows, places in self.entries.find_ahead(numbers[0]):
            if len(numbers) == 1 and self._can_project(source) and inside.sum() > len(rows):
                terms.append(self._project(source, places, matrix.with_rows(rows), dtype, exact))
                inside[rows] = False
        matrix = matrix.with_rows(np.flatnonzero(inside))
        product = self._multiply(numbers[:, inside], matrix, dtype, exact)
        if terms:
            product = self._apply(Fold("reduce_sum"), [*terms, product], FLOAT)
        return dot.result(product)

    def _read_inner_product(self, equation: Any) -> np.ndarray:
        """A `dot_general` of two vectors that both vary by row is a sum over the row."""
        left, right = (Dot(equation, side) for side in (0, 1))
        if not _is_float32_or_less(left.result_dtype):
            raise NotFusableError(f"multiplies matrices in {left.result_dtype}")
        operands = [dot.by_block(self._array(dot.operand)) for dot in (left, right)]
        if any(len(each) != _size(equation.outvars[0]) for each in operands):
            raise NotFusableError("uses `dot_general` with a matrix that differs from row to row")
        types = [node_type(atom.aval.dtype) for atom in equation.invars]
        terms = self._apply(elementwise.product(types), [x.ravel() for x in operands], FLOAT)
        return self._reduce("reduce_sum", terms.reshape(operands[0].shape), FLOAT)

    def _can_project(self, source: Any) -> bool:
        return (
            isinstance(source, Hoisted)
            and self.jaxpr.varies(source.var) == Varies.BY_STEP
            and source.var not in self.differ_by_direction
        )

    def _project(
        self, operand: Hoisted, places: np.ndarray, matrix: Matrix, dtype: np.dtype, exact: bool
    ) -> np.ndarray:
        key = operand, places.tobytes(), dtype, exact
        matmul = self.matmuls.setdefault(key, Matmul(dtype, exact, operand, places))
        matmul.matrices.append(matrix)
        columns = matrix.shape[2]
        return self.entries.add_ahead(matmul, columns, FLOAT, matmul.shape[2] - columns)

    def _multiply(
        self, operand: np.ndarray, matrix: Matrix, dtype: np.dtype, exact: bool
    ) -> np.ndarray:
        """Products of one operand become one product, by their matrices side by side."""
        key = operand.shape, operand.tobytes(), dtype, exact
        if key not in self.matmuls:
            self.matmuls[key] = Matmul(dtype, exact)
            self._write(self.matmuls[key], operand, FLOAT)
        matmul, columns = self.matmuls[key], matrix.shape[2]
        matmul.matrices.append(matrix)
        blocks, places = np.divmod(np.arange(len(operand) * columns), columns)
        places += matmul.shape[2] - columns
        return self.entries.add(matmul, len(places), FLOAT, places=places, blocks=blocks)

    def _shuffled(self, numbers: np.ndarray, var: Any) -> np.ndarray:
        size = numbers.size
        is_float = node_type(var.aval.dtype) == FLOAT
        if self.jaxpr.varies(var) != Varies.BY_STATE or not is_float or size > _MOST_TO_SHUFFLE:
            return numbers
        identity = self.jaxpr.add_constant(np.eye(size, dtype=FLOAT))
        matrix = Matrix(identity, (0, 1), (1, size, size), 1, np.arange(size))
        return self._multiply(numbers.reshape(1, size), matrix, FLOAT, exact=True)


def _size(atom: Any) -> int:
    return math.prod(atom.aval.shape)


def _is_float32_or_less(dtype: Any) -> bool:
    return dtype in (jnp.float32, jnp.bfloat16, jnp.float16)


def _reduces_a_row(equation: Any) -> bool:
    """Whether it takes many floats to one."""
    return (
        equation.primitive.name in _REDUCTIONS
        and _size(equation.outvars[0]) == 1 < _size(equation.invars[0])
        and _is_float32_or_less(equation.outvars[0].aval.dtype)
    )


def _is_small_move(equation: Any) -> bool:
    sizes = map(_size, [*equation.invars, *equation.outvars])
    return equation.primitive.name in MOVES and max(sizes) <= _MOST_TO_NUMBER


def _spread(numbers: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """An operand in the result's shape. That of a custom rule may have lost or gained axes of 1."""
    if numbers.size == math.prod(shape):
        return numbers
    return np.broadcast_to(numbers.reshape(()) if numbers.size == 1 else numbers, shape)


def _result(function: Any, index: int, *arrays: jax.Array) -> jax.Array:
    return function(*arrays)[index]
