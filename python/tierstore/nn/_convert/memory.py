"""Recipes for memory that a module's loading code starts from, and writes to."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from ... import CheckpointError, Model
from .._compat import tree_leaves, tree_map_only
from .recipe import Recipe

aten = torch.ops.aten

# What these leave in a tensor does not depend on what was there.
OVERWRITES = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_)


class Step(NamedTuple):
    """An operator with all its arguments but the first. Of several results, it gives the one at `pick`."""

    operator: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    pick: int | None = None


def through(tensor: torch.Tensor, steps: Sequence[Step]) -> torch.Tensor:
    for operator, args, kwargs, pick in steps:
        result = operator(tensor, *args, **kwargs)
        tensor = result if pick is None else result[pick]
    return tensor


@dataclass(frozen=True)
class Blank(Recipe):
    """What a tensor on the meta device holds."""

    name: str

    def is_blank(self) -> bool:
        return self.nbytes > 0

    def make(self, files: Model) -> torch.Tensor:
        if self.nbytes:
            raise CheckpointError(
                f"{self.name} is on the meta device, and the module's loading reads it before anything fills it: "
                "build the module on the CPU"
            )
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")


@dataclass(frozen=True, eq=False, repr=False)
class Held(Recipe):
    """Values in memory, which nobody changes."""

    values: torch.Tensor

    @classmethod
    def of(cls, values: torch.Tensor) -> Held:
        return cls(tuple(values.shape), values.dtype, values.detach())  # a parameter gives way to its successor

    def make(self, files: Model) -> torch.Tensor:
        return self._copy()

    def _copy(self) -> torch.Tensor:
        return self.values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    def __repr__(self) -> str:
        data = bytearray(self.nbytes)
        if data:
            torch.frombuffer(data, dtype=self.dtype).copy_(self._copy().view(-1))
        return f"Held({self.shape}, {self.dtype}, {hashlib.sha256(data).hexdigest()})"


@dataclass(frozen=True)
class Written(Recipe):
    """A tensor after writes. Each is the steps that lead to a view, and last the one that writes to it."""

    source: Recipe
    writes: tuple[tuple[Step, ...], ...]

    @cached_property
    def steps(self) -> int:
        return 1 + sum(recipe.steps for recipe in self.inputs)

    @cached_property
    def _covers_source(self) -> bool:
        covered = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
        for *views, _ in takewhile(lambda write: write[-1].operator.overloadpacket in OVERWRITES, self.writes):
            if any(view.operator is aten.view.dtype for view in views):
                return False
            through(covered, views).fill_(True)
        return bool(covered.all())

    def is_blank(self) -> bool:
        if self.source.is_blank() and not self._covers_source:
            return True
        return any(leaf.is_blank() for leaf in tree_leaves(self.writes) if isinstance(leaf, Recipe))

    def trimmed(self, name: str) -> Written:
        """Let go of a source of which nothing shows."""
        return replace(self, source=Blank(self.shape, self.dtype, name)) if self._covers_source else self

    def make(self, files: Model) -> torch.Tensor:
        if self.source.is_blank() and self._covers_source:
            tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        else:
            tensor = self.source.make(files)
        for write in self.writes:
            through(tensor, tree_map_only(Recipe, lambda recipe: recipe.make(files), write))
        return tensor


def written(source: Recipe, write: tuple[Step, ...]) -> Written:
    if isinstance(source, Written):
        return replace(source, writes=(*source.writes, write))
    return Written(source.shape, source.dtype, source, (write,))
