"""Tensors that record what is done to them.

transformers loads these in place of a checkpoint's. Its own code so does the renaming, fusing,
casting and tying, no weight is read, and each parameter ends up holding its recipe.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ... import Model, UnsupportedError
from ..._torch import layout, torch_dtype
from .._runtime.placeholder import written_by
from .recipe import Call, Read, Recipe, Stack, Transpose, cast, concat

aten = torch.ops.aten

_COPIES = (aten.alias, aten.detach, aten.clone, aten._to_copy)


@dataclass
class Trace:
    """The loading of one checkpoint."""

    files: Model
    # A weight keeps the checkpoint's values whatever an initialiser writes to it. No one else may write.
    initialising: bool = False
    spared: bool = False  # whether one tried

    def note_write(self, target: Traced, how: object) -> None:
        if not self.initialising:
            raise UnsupportedError(
                f"changing a weight in place while it loads ({how}) is not supported: load the model "
                "with transformers, and pass it to tierstore.attach"
            )
        self.spared |= target.is_weight()

    def state_dict(self) -> dict[str, Any]:
        return {name: _Entry(self, name) for name in self.files.info.tensors}

    def read(self, name: str) -> Read:
        info = self.files.info.tensors[name]
        _, shape = layout(info)
        return Read(shape, torch_dtype(info.dtype), name)


@dataclass
class _Entry:
    """Stands for a safetensors slice, so that an unused tensor may have any dtype."""

    trace: Trace
    name: str

    def __getitem__(self, _: object) -> Traced:
        return Traced(self.trace, self.trace.read(self.name))


class Traced(torch.Tensor):
    trace_of: Trace
    recipe: Recipe
    views_weight: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, trace: Trace, recipe: Recipe, views_weight: bool = False) -> Traced:
        with torch.inference_mode(False):
            return cls._make_wrapper_subclass(cls, recipe.shape, dtype=recipe.dtype, device=torch.device("cpu"))

    def __init__(self, trace: Trace, recipe: Recipe, views_weight: bool = False) -> None:
        self.trace_of, self.recipe, self.views_weight = trace, recipe, views_weight

    def make(self) -> torch.Tensor:
        return self.recipe.make(self.trace_of.files)

    def is_weight(self) -> bool:
        """Tell a parameter, or a view of one, from a value that was computed from it."""
        return self.views_weight or isinstance(self, torch.nn.Parameter)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not (isinstance(value, Traced) and value.recipe is self.recipe):
            self.trace_of.note_write(self, "assigning its data")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        arguments = (args, kwargs or {})
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        trace = next(tensor.trace_of for tensor in tensors if isinstance(tensor, Traced))

        for target in written_by(func, *arguments):
            if isinstance(target, Traced):
                trace.note_write(target, func)
                return target
        if not all(isinstance(tensor, Traced) for tensor in tensors) or _needs_running(func):
            if func is aten.equal.default and all(isinstance(arg, Traced) for arg in args):
                return _equal(args[0].recipe, args[1].recipe, trace.files)
            args, kwargs = tree_map_only(Traced, Traced.make, arguments)
            return func(*args, **kwargs)

        views_weight = func.is_view and args[0].is_weight()
        args, kwargs = tree_map_only(Traced, lambda tensor: tensor.recipe, arguments)
        made = _recognise(func, args, kwargs) or _record(func, args, kwargs)
        return tree_map_only(Recipe, lambda recipe: Traced(trace, recipe, views_weight), made)


def _needs_running(func: Any) -> bool:
    """Tell whether an operator gives a plain value, or new memory for its caller to fill."""
    name = func.overloadpacket.__name__
    gives_tensors = all("Tensor" in str(result.type) for result in func._schema.returns)
    return not gives_tensors or name.endswith("_like") or name.startswith("new_")


def _equal(left: Recipe, right: Recipe, files: Model) -> bool:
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
    if operator is aten.transpose:
        first, second = (dim % len(source.shape) for dim in args[1:])
        shape = list(source.shape)
        shape[first], shape[second] = shape[second], shape[first]
        return Transpose(tuple(shape), source.dtype, source, (first, second))
    if func is aten.split.Tensor:
        return _split(source, *args[1:], **kwargs)
    if operator in (aten.stack, aten.cat):
        return _join(operator is aten.stack, *args, **kwargs)
    return None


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
