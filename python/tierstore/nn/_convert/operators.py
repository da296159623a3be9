"""The recipe of what an operator makes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ... import Model
from .._compat import tree_map_only
from .recipe import Call, Recipe, Stack, Transpose, cast, concat

aten = torch.ops.aten

_COPIES = (aten.alias, aten.detach, aten.clone, aten._to_copy)


def recipe_for(func: Any, args: Any, kwargs: dict[str, Any]) -> Recipe | Sequence[Recipe]:
    """Return what an operator makes of arguments in which recipes stand for the tensors."""
    return _recognise(func, args, kwargs) or _record(func, args, kwargs)


def equal(left: Recipe, right: Recipe, files: Model) -> bool:
    """Compare two tensors a piece at a time."""
    if left is right:
        return True
    if left.shape != right.shape:
        return False
    pieces = [list(left.pieces()), list(right.pieces())]
    if len(pieces[0]) != len(pieces[1]) or left.dtype != right.dtype:
        pieces = [[left], [right]]
    return all(torch.equal(a.make(files), b.make(files)) for a, b in zip(*pieces, strict=True))


def _recognise(func: Any, args: Any, kwargs: dict[str, Any]) -> Recipe | Sequence[Recipe] | None:
    """Return what an operator makes, if it is one whose result can be narrowed."""
    operator, source = func.overloadpacket, args[0]
    if operator in _COPIES:
        return cast(source, kwargs.get("dtype") or source.dtype)
    if operator is aten.constant_pad_nd and not any(args[1]):
        return cast(source, source.dtype)
    if operator is aten.transpose or (operator is aten.t and len(source.shape) == 2):
        first, second = (dim % len(source.shape) for dim in args[1:] or (0, 1))
        shape = list(source.shape)
        shape[first], shape[second] = shape[second], shape[first]
        return Transpose(tuple(shape), source.dtype, source, (first, second))
    if func is aten.slice.Tensor:
        return _slice(source, *args[1:], **kwargs)
    if func is aten.select.int and (row := _slice(source, args[1], args[2], args[2] + 1 or None)):
        return _record(func, (row, args[1], 0), {})  # so that only the one row is read
    if func is aten.split.Tensor:
        return _split(source, *args[1:], **kwargs)
    if operator in (aten.stack, aten.cat):
        return _join(operator is aten.stack, *args, **kwargs)
    return None


def _slice(
    source: Recipe, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Recipe | None:
    dim %= len(source.shape)
    first, stop, _ = slice(start, end).indices(source.shape[dim])
    return source.narrow(dim, first, stop) if step == 1 and first < stop else None


def _split(source: Recipe, step: int, dim: int = 0) -> list[Recipe] | None:
    dim %= len(source.shape)
    size = source.shape[dim]
    chunks = [source.narrow(dim, at, min(at + step, size)) for at in range(0, size, step)]
    return None if None in chunks else [chunk for chunk in chunks if chunk]


def _join(stack: bool, sources: Sequence[Recipe], dim: int = 0) -> Recipe | None:
    first = sources[0]
    if stack:
        if dim == 0 and all((s.shape, s.dtype) == (first.shape, first.dtype) for s in sources):
            return Stack((len(sources), *first.shape), first.dtype, tuple(sources))
        return None
    dim %= len(first.shape)
    kinds = {(s.dtype, len(s.shape), s.shape[:dim], s.shape[dim + 1 :]) for s in sources}
    return concat(sources, dim) if len(kinds) == 1 else None


def _record(func: Any, args: Any, kwargs: dict[str, Any]) -> Recipe | Sequence[Recipe]:
    def call(result: torch.Tensor, index: int | None) -> Recipe:
        return Call(tuple(result.shape), result.dtype, func, (args, kwargs), index)

    meta_args, meta_kwargs = tree_map_only(Recipe, Recipe.meta, (args, kwargs))
    results = func(*meta_args, **meta_kwargs)
    if isinstance(results, torch.Tensor):
        return call(results, None)
    return tuple(call(result, index) for index, result in enumerate(results))
