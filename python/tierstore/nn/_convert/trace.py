"""Tensors that record what is done to them.

A module loads these in place of a checkpoint's. Its own code, or its library's, so does the renaming,
fusing, casting and tying, and each parameter ends up holding its recipe. A weight is read only where
that code needs its values.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ... import Model, UnsupportedError
from ..._torch import layout, torch_dtype
from .._compat import disabled_torch_function, make_wrapper_subclass, schema, tree_leaves, tree_map_only
from .._writes import written_by
from .memory import OVERWRITES, Held, Step, through, written
from .operators import equal, recipe_for
from .recipe import Read, Recipe, cast

aten = torch.ops.aten

# A longer recipe is made at once: an iteration's would double at every turn.
_MOST_STEPS = 32


class Trace:
    """The loading of one checkpoint."""

    def __init__(self, files: Model, device: str = "cpu") -> None:
        self.info = files.info
        self.device = torch.device(device)  # where its tensors claim to be. Moving one off "meta" gives its values
        self.open: Callable[[], AbstractContextManager[Model]] = lambda: nullcontext(files)
        self.recording = True
        # A weight keeps the checkpoint's values whatever an initialiser writes to it.
        self.initialising = False
        self.spared = False  # whether one tried

    def finish(self, reopen: Callable[[], AbstractContextManager[Model]]) -> None:
        """Stop recording. A tensor that the loading code has kept somewhere is made at each use."""
        self.open, self.recording = reopen, False

    def read(self, name: str) -> Read:
        info = self.info.tensors[name]
        _, shape = layout(info)
        return Read(shape, torch_dtype(info.dtype), name)

    def tensor(self, recipe: Recipe) -> Traced:
        return Traced(self, _Memory(recipe), recipe.meta())

    def make(self, recipe: Recipe) -> torch.Tensor:
        with self.open() as files, torch.no_grad():
            return recipe.make(files)


@dataclass(eq=False)
class _Memory:
    """What a tensor shares with its views. A write replaces the recipe."""

    recipe: Recipe


class Traced(torch.Tensor):
    trace_of: Trace
    memory: _Memory
    views: tuple[Step, ...]
    views_weight = False

    __torch_function__ = disabled_torch_function

    def __new__(cls, trace: Trace, memory: _Memory, like: torch.Tensor, views: tuple[Step, ...] = ()) -> Traced:
        with torch.inference_mode(False):
            self: Traced = make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=trace.device
            )
        return self

    def __init__(self, trace: Trace, memory: _Memory, like: torch.Tensor, views: tuple[Step, ...] = ()) -> None:
        self.trace_of, self.memory, self.views = trace, memory, views

    @property
    def recipe(self) -> Recipe:
        recipe: Any = self.memory.recipe
        for operator, args, kwargs, pick in self.views:
            recipe = recipe_for(operator, (recipe, *args), kwargs)
            recipe = recipe if pick is None else recipe[pick]
        return recipe  # type: ignore[no-any-return]

    def make(self) -> torch.Tensor:
        return self.trace_of.make(self.recipe)

    def is_weight(self) -> bool:
        """Tell a parameter, or a view of one, from a value that was computed from it."""
        return self.views_weight or isinstance(self, torch.nn.Parameter)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, Traced):
            value = self.trace_of.tensor(Held.of(value))
        if value.recipe is self.recipe or not self._may_change():
            return
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.memory, self.views = value.memory, value.views

    def numpy(self, *, force: bool = False) -> Any:
        array = self.make().numpy()
        array.flags.writeable = False  # a write would be lost
        return array

    def tolist(self) -> Any:
        return self.make().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"loading({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        trace = next(tensor.trace_of for tensor in tensors if isinstance(tensor, Traced))
        targets = list(written_by(func, args, kwargs))
        if traced := [target for target in targets if isinstance(target, Traced)]:
            if not all(target._may_change() for target in traced):
                return traced[0]
            if len(targets) == 1 and traced[0] is args[0] and not _is_random(func):
                return traced[0]._write(func, args[1:], kwargs)
            return _run(func, args, kwargs, traced)
        if func.is_view and trace.recording and isinstance(args[0], Traced):
            return args[0]._view(func, args[1:], kwargs)
        if func is aten.equal.default and all(isinstance(arg, Traced) for arg in args):
            with trace.open() as files:
                return equal(args[0].recipe, args[1].recipe, files)
        leaves_meta = trace.device.type == "meta" and kwargs.get("device", trace.device) != trace.device
        if trace.recording and not targets and not leaves_meta and (made := _record(func, args, kwargs, tensors)):
            return tree_map_only(Recipe, trace.tensor, made)
        return _run(func, args, kwargs, [])

    def _may_change(self) -> bool:
        trace = self.trace_of
        if not trace.recording and self.is_weight():
            raise UnsupportedError("writing to a streamed weight is not supported: change it before it is attached")
        spared = trace.initialising and self.is_weight()
        trace.spared |= spared
        return not spared

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def view(like: torch.Tensor, pick: int | None) -> Traced:
            steps = (*self.views, Step(func, args, kwargs, pick))
            if func.overloadpacket in (aten.alias, aten.detach):
                steps = self.views
            elif func.overloadpacket is aten.as_strided:  # which counts from the start of the memory
                steps = (Step(func, (tuple(like.shape), like.stride(), like.storage_offset()), {}),)
            tensor = Traced(self.trace_of, self.memory, like, steps)
            tensor.views_weight = self.is_weight()
            return tensor

        result = func(through(self.memory.recipe.meta(), self.views), *args, **kwargs)
        if isinstance(result, torch.Tensor):
            return view(result, None)
        return [view(like, pick) for pick, like in enumerate(result)]

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Traced:
        if torch.Tag.inplace_view in func.tags:  # such as `squeeze_`, which changes the shape and not the memory
            self.data = getattr(aten, func.overloadpacket.__name__.removesuffix("_"))(self, *args, **kwargs)
            return self
        args, kwargs = tree_map_only(torch.Tensor, _recipe_of, (args, kwargs))
        if func is aten.copy_.default and not self.views and getattr(args[0], "shape", None) == self.shape:
            recipe = cast(args[0], self.dtype)
        else:
            recipe = written(self.memory.recipe, (*self.views, Step(func, args, kwargs)))
        self.memory.recipe = recipe if recipe.steps <= _MOST_STEPS else Held.of(self.trace_of.make(recipe))
        return self


def _recipe_of(tensor: torch.Tensor) -> Recipe:
    return tensor.recipe if isinstance(tensor, Traced) else Held.of(tensor.detach().to("cpu", copy=True))


def _is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _ignores_values(func: Any) -> bool:
    name: str = func.overloadpacket.__name__
    return name.endswith("_like") or name.startswith("new_")


def _record(func: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
    """Return the recipes of an operator's results, or None if it has to run now."""
    gives_tensors = all("Tensor" in str(result.type) for result in schema(func).returns)
    if not gives_tensors or _is_random(func) or _ignores_values(func):
        return None
    # A recipe keeps its other operands, which must cost less than the result would.
    others = [tensor for tensor in tensors if not isinstance(tensor, Traced)]
    if any(tensor.device.type != "cpu" or tensor.layout is not torch.strided for tensor in others):
        return None
    if 2 * sum(tensor.nbytes for tensor in others) > sum(tensor.nbytes for tensor in tensors):
        return None
    try:
        made = recipe_for(func, *tree_map_only(torch.Tensor, _recipe_of, (args, kwargs)))
    except RuntimeError:  # the result's shape depends on values, or else running it fails as well
        return None
    return made if all(recipe.steps <= _MOST_STEPS for recipe in tree_leaves(made)) else None


def _run(func: Any, args: Any, kwargs: dict[str, Any], targets: list[Traced]) -> Any:
    """Run an operator on values, and keep what it writes to the targets."""
    others = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
    device = next((tensor.device for tensor in others if tensor.is_cuda), torch.device("cpu"))
    changed: dict[_Memory, torch.Tensor] = {}
    for target in targets:
        recipe = target.memory.recipe
        if not target.views and func.overloadpacket in OVERWRITES:
            changed[target.memory] = torch.empty(recipe.shape, dtype=recipe.dtype, device=device)
        else:
            changed[target.memory] = target.trace_of.make(recipe).to(device)
    stands_for: dict[int, Traced] = {}

    def values(tensor: Traced) -> torch.Tensor:
        if _ignores_values(func):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        if not any(tensor is target for target in targets):
            return tensor.make().to(device)
        view = through(changed[tensor.memory], tensor.views)
        stands_for[id(view)] = tensor
        return view

    args, kwargs = tree_map_only(Traced, values, (args, kwargs))
    result = func(*args, **kwargs)
    for memory, tensor in changed.items():
        memory.recipe = Held.of(tensor)
    return tree_map_only(torch.Tensor, lambda tensor: stands_for.get(id(tensor), tensor), result)
