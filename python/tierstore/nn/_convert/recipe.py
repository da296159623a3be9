"""How a weight is made from a checkpoint's tensors.

A recipe can be narrowed without being run. That is what lets a conversion go a piece at a
time, and one expert be cut from a layer's stack.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch

from ... import Model, Part
from ..._torch import file_dtype
from .._compat import tree_leaves, tree_map_only

Shape = tuple[int, ...]

ALIGNMENT = 256
PIECE_BYTES = 32 << 20


@dataclass(frozen=True)
class Recipe(ABC):
    """A tensor that has not been made. Its repr says all that decides its bytes."""

    shape: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def inputs(self) -> list[Recipe]:
        """The recipes that this one is made from."""
        leaves = tree_leaves([getattr(self, field.name) for field in fields(self)])
        return [leaf for leaf in leaves if isinstance(leaf, Recipe)]

    @cached_property
    def steps(self) -> int:
        """How many operators it takes to make a part of the tensor."""
        return max((recipe.steps for recipe in self.inputs), default=0)

    def is_from_files(self) -> bool:
        return any(recipe.is_from_files() for recipe in self.inputs)

    def is_blank(self) -> bool:
        """Tell whether the tensor depends on memory that nothing has filled."""
        return any(recipe.is_blank() for recipe in self.inputs)

    def meta(self) -> torch.Tensor:
        """Return a tensor of this shape and dtype, with no memory."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    @abstractmethod
    def make(self, files: Model) -> torch.Tensor:
        """Return the tensor, contiguous and on the CPU."""

    def narrow(self, dim: int, start: int, stop: int) -> Recipe | None:
        """Return the recipe of a slice, or None if that would take making the whole."""
        if (start, stop) == (0, self.shape[dim]):
            return self
        return self._narrow((*self.shape[:dim], stop - start, *self.shape[dim + 1 :]), dim, start)

    def _narrow(self, shape: Shape, dim: int, start: int) -> Recipe | None:
        return None

    def reads(self) -> list[Read] | None:
        """Return the runs of file bytes that are this tensor when joined, if there are any."""
        return None

    def pieces(self) -> Iterator[Recipe]:
        """Yield runs of rows, in order, each small enough to hold in memory."""
        rows = self.shape[0] if self.shape else 1
        step = max(1, PIECE_BYTES * rows // max(1, self.nbytes))
        if step >= rows:
            yield self
            return
        pieces = [self.narrow(0, at, min(at + step, rows)) for at in range(0, rows, step)]
        yield from _all(pieces) or [self]


@dataclass(frozen=True)
class Read(Recipe):
    """A tensor of the files, or a slice of one that begins at `start` in dimension `dim`."""

    tensor: str
    dim: int | None = None
    start: int = 0

    @property
    def part(self) -> Part:
        if self.dim is None:
            return Part(self.tensor)
        return Part(self.tensor, self.dim, self.start, self.start + self.shape[self.dim])

    def is_from_files(self) -> bool:
        return True

    def make(self, files: Model) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if self.nbytes:
            files.copy([(self.part, tensor)])
        return tensor

    def _narrow(self, shape: Shape, dim: int, start: int) -> Recipe | None:
        paired = dim == len(shape) - 1 and file_dtype(self.dtype) == "F4"  # the files count these indices twice
        if paired or self.dim not in (None, dim):
            return None
        return replace(self, shape=shape, dim=dim, start=self.start + start)

    def reads(self) -> list[Read] | None:
        return None if self.dim else [self]


@dataclass(frozen=True)
class Cast(Recipe):
    source: Recipe

    def make(self, files: Model) -> torch.Tensor:
        return self.source.make(files).to(self.dtype)

    def _narrow(self, shape: Shape, dim: int, start: int) -> Recipe | None:
        source = self.source.narrow(dim, start, start + shape[dim])
        return source and Cast(shape, self.dtype, source)


@dataclass(frozen=True)
class Transpose(Recipe):
    source: Recipe
    dims: tuple[int, int]

    def make(self, files: Model) -> torch.Tensor:
        return self.source.make(files).transpose(*self.dims).contiguous()

    def _narrow(self, shape: Shape, dim: int, start: int) -> Recipe | None:
        first, second = self.dims
        there = {first: second, second: first}.get(dim, dim)
        source = self.source.narrow(there, start, start + shape[dim])
        return source and Transpose(shape, self.dtype, source, self.dims)


@dataclass(frozen=True)
class Stack(Recipe):
    """Tensors joined along a new first dimension."""

    rows: tuple[Recipe, ...]

    def make(self, files: Model) -> torch.Tensor:
        return torch.stack([row.make(files) for row in self.rows])

    def _narrow(self, shape: Shape, dim: int, start: int) -> Recipe | None:
        stop = start + shape[dim]
        if dim == 0:
            return Stack(shape, self.dtype, self.rows[start:stop])
        rows = _all([row.narrow(dim - 1, start, stop) for row in self.rows])
        return Stack(shape, self.dtype, rows) if rows else None

    def reads(self) -> list[Read] | None:
        return _joined(self.rows)


@dataclass(frozen=True)
class Concat(Recipe):
    sources: tuple[Recipe, ...]
    dim: int

    def make(self, files: Model) -> torch.Tensor:
        return torch.cat([source.make(files) for source in self.sources], self.dim)

    def _narrow(self, shape: Shape, dim: int, start: int) -> Recipe | None:
        stop = start + shape[dim]
        slices = []
        for source in self.sources:
            size = source.shape[dim]
            if start < size and stop > 0:
                slices.append(source.narrow(dim, max(start, 0), min(stop, size)))
            if dim == self.dim:
                start, stop = start - size, stop - size
        sources = _all(slices)
        return Concat(shape, self.dtype, sources, self.dim) if sources else None

    def reads(self) -> list[Read] | None:
        return _joined(self.sources) if math.prod(self.shape[: self.dim]) == 1 else None


@dataclass(frozen=True)
class Call(Recipe):
    """Any other operator. Of several results, it is the one at `index`."""

    operator: Callable[..., Any]
    arguments: tuple[Sequence[Any], dict[str, Any]]
    index: int | None

    @cached_property
    def steps(self) -> int:
        return 1 + sum(recipe.steps for recipe in self.inputs)

    def make(self, files: Model) -> torch.Tensor:
        args, kwargs = tree_map_only(Recipe, lambda r: r.make(files), self.arguments)
        result = self.operator(*args, **kwargs)
        tensor: torch.Tensor = result if self.index is None else result[self.index]
        return tensor.contiguous()


def cast(source: Recipe, dtype: torch.dtype) -> Recipe:
    return source if source.dtype == dtype else Cast(source.shape, dtype, source)


def concat(sources: Sequence[Recipe], dim: int) -> Recipe:
    """Join tensors. Stacks are joined row by row, which keeps an expert's halves together."""
    first = sources[0]
    size = sum(source.shape[dim] for source in sources)
    shape = (*first.shape[:dim], size, *first.shape[dim + 1 :])
    stacks = [source.rows for source in sources if isinstance(source, Stack)]
    if dim > 0 and len(stacks) == len(sources):
        rows = tuple(concat(row, dim - 1) for row in zip(*stacks, strict=True))
        return Stack(shape, first.dtype, rows)
    return Concat(shape, first.dtype, tuple(sources), dim)


def is_servable(recipe: Recipe) -> bool:
    """Tell whether a lease can hold the tensor as it lies in the files, with no gaps."""
    reads = recipe.reads()
    if reads is None:
        return False
    return len(reads) == 1 or all(read.nbytes % ALIGNMENT == 0 for read in reads)


def _all(recipes: Sequence[Recipe | None]) -> tuple[Recipe, ...] | None:
    present = tuple(recipe for recipe in recipes if recipe is not None)
    return present if len(present) == len(recipes) else None


def _joined(recipes: Sequence[Recipe]) -> list[Read] | None:
    joined: list[Read] = []
    for recipe in recipes:
        reads = recipe.reads()
        if reads is None:
            return None
        joined += reads
    return joined
