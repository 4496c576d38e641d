"""The options that the decoders share."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jrnn import _checks
from jrnn._logits._arguments import check_blank
from jrnn.decoding._arguments import check_scorers, check_weight
from jrnn.decoding._scoring import Scoring

_LEAVES = ("scorers", "label_bonus")


class DecoderOptions:
    """The base of a dataclass with these fields. As a pytree, all but the last two are static."""

    num_classes: int
    beam_width: int | None
    blank_id: int
    scorers: Any
    label_bonus: Any

    def __post_init__(self) -> None:
        classes, width = _checks.size("num_classes", self.num_classes), self.beam_width
        vars(self).update(
            num_classes=classes,
            beam_width=None if width is None else _checks.integer("beam_width", width, minimum=1),
            blank_id=check_blank(self.blank_id, classes),
            scorers=check_scorers(self.scorers, classes),
            label_bonus=check_weight("label_bonus", self.label_bonus),
        )
        if self.scorers and width is None:
            raise ValueError("scorers need a beam, but beam_width is None. Pass beam_width=16.")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        return leaves, tuple(getattr(self, name) for name in self._static_fields())

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Iterable[Any]) -> Self:
        decoder = object.__new__(cls)  # unchecked, since JAX puts placeholders in the leaves
        names = *cls._static_fields(), *_LEAVES
        vars(decoder).update(zip(names, (*static, *leaves), strict=True))
        return decoder

    @classmethod
    def _static_fields(cls) -> list[str]:
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        return [field.name for field in fields if field.name not in _LEAVES]

    def _scoring(self, dtype: DTypeLike) -> Scoring:
        scorers = tuple((scorer, jnp.asarray(weight, dtype)) for scorer, weight in self.scorers)
        return Scoring(scorers, jnp.asarray(self.label_bonus, dtype))
