"""What an equation of `lax.scan` says of its loop."""

import dataclasses
import itertools
import re
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import jaxprs_in_params

from pallas_kernels.recurrence.frontend.trace import count_operands

_PACKAGE = Path(__file__).parents[1]
_STANDARD_LIBRARY = str(Path(traceback.__file__).parent)
_OWN_FOLDERS = tuple(f"{folder}/" for folder in (_PACKAGE, _PACKAGE.with_name("pallas_kernels")))


@dataclasses.dataclass(frozen=True)
class Loop:
    """One scan. Its operands are its constants, its carries and its streams, in that order.

    Attributes:
        body: The jaxpr of its step.
        constants, carries: How many it has.
        parameters: All those of its equation, with which JAX itself can run it.
    """

    body: Any
    constants: int
    carries: int
    length: int
    reverse: bool
    parameters: dict[str, Any] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, equation: Any) -> "Loop":
        options, counts = equation.params, count_operands(equation)
        return cls(options["jaxpr"], *counts, options["length"], options["reverse"], options)

    def split(self, operands: Sequence[Any]) -> list[list[Any]]:
        """The constants, the carries and the streams."""
        bounds = 0, self.constants, self.constants + self.carries, len(operands)
        return [list(operands[start:end]) for start, end in itertools.pairwise(bounds)]

    @property
    def shape(self) -> tuple[int, ...]:
        """Its length, and the shape of the carry with the most axes."""
        shapes = [getattr(aval, "shape", ()) for aval in self.split(self.body.in_avals)[1]]
        return self.length, *max(shapes, key=len, default=())


@dataclasses.dataclass(frozen=True, repr=False)
class StepName:
    """How messages name a scan's step."""

    text: str

    @classmethod
    def of(cls, equation: Any) -> "StepName":
        """Its function, where that is defined. A library's is known by the user's nearest line."""
        info = equation.params["jaxpr"].jaxpr.debug_info
        name, _, place = (getattr(info, "func_src_info", None) or "a step").partition(" at ")
        frames = source_info_util.summarize(equation.source_info, num_frames=50).splitlines()
        places = [place, *(re.sub(r":\d+ \(.*", "", frame) for frame in reversed(frames))]
        places += [f"{x.f_code.co_filename}:{line}" for x, line in traceback.walk_stack(None)]
        own = [each for each in places if each and not _is_in_a_library(each)]
        return cls(f"{name} ({Path(next(iter(own), place)).name or 'an unknown line'})")

    def __repr__(self) -> str:
        return self.text


def is_jrnns_own(equation: Any) -> bool:
    """Whether one of jrnn's functions made this equation, and not its user."""
    return source_info_util.summarize(equation.source_info).startswith(_OWN_FOLDERS)


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """Those of a jaxpr, and of all that it calls."""
    jaxprs, seen = [getattr(jaxpr, "jaxpr", jaxpr)], set()
    for each in jaxprs:  # the list grows
        for equation in each.eqns if id(each) not in seen else ():
            yield equation
            jaxprs += jaxprs_in_params(equation.params)
        seen.add(id(each))


def _is_in_a_library(place: str) -> bool:
    return "-packages" in place or place.startswith((*_OWN_FOLDERS, _STANDARD_LIBRARY))
