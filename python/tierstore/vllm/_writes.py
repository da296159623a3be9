"""vLLM's own loading, run while the layers have no memory: what it writes to them is noted for later."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import Model, Part, UnsupportedError
from ..nn._compat import DispatchMode, storage_id, tree_leaves, tree_map_only
from ..nn._convert.recipe import Read
from ..nn._convert.trace import Traced
from ..nn._writes import written_by
from ._layers import Hollow, Layer, Layers
from ._memory import View

aten = torch.ops.aten


def is_ordinary(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or isinstance(value, Traced) or hasattr(value, "__tensor_flatten__"):
        return False
    return value.layout is torch.strided


def needs_no_values(func: Any) -> bool:
    name = func.overloadpacket.__name__
    return bool(func.is_view or name.endswith("_like") or name.startswith("new_"))


@dataclass
class _Target:
    hollow: Hollow
    view: View

    def tensor(self) -> torch.Tensor:
        return self.view.over(self.hollow.memory.data())


class Reads:
    """Copies straight from the files into parameters, many to a call."""

    def __init__(self) -> None:
        self._pending: dict[Model, dict[int, tuple[Part, torch.Tensor]]] = {}

    def copy(self, target: torch.Tensor, source: Traced) -> None:
        recipe = source.recipe
        if (recipe.shape, recipe.dtype) != (target.shape, target.dtype) or not isinstance(recipe, Read):
            self.flush()
            target.copy_(source.make())
            return
        with source.trace_of.open() as files:
            if not target.is_contiguous() or target.data_ptr() in self._pending.get(files, ()):
                self.flush()
                target.copy_(source.make())
            elif target.nbytes:
                self._pending.setdefault(files, {})[target.data_ptr()] = recipe.part, target

    def flush(self) -> None:
        while self._pending:
            files, targets = self._pending.popitem()
            files.copy(targets.values())


class Recorder(DispatchMode):  # type: ignore[misc]
    """While it is entered, no operator sees the scratch memory behind a hollow parameter."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self._layers, self._reads = layers, Reads()

    def load(self, layer: Layer, for_real: bool = True) -> list[int]:
        """Give a layer its memory and do its writes. Return the storages that were hollow."""
        filled = [memory.id for memory in self._layers.fill(layer)]
        writes, layer.writes = layer.writes, []
        for write in writes if for_real else ():
            write()
        self._reads.flush()
        return filled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if needs_no_values(func):
            return func(*args, **kwargs)
        touched = [hollow for leaf in tree_leaves((args, kwargs)) if (hollow := self._hollow(leaf))]
        if not touched:
            if func is aten.copy_.default and is_ordinary(args[0]) and isinstance(args[1], Traced):
                self._reads.copy(*args[:2])
                self._reads.flush()
                return args[0]
            return func(*args, **kwargs)
        targets, layer = list(written_by(func, args, kwargs)), touched[0].layer
        if (
            not layer.is_processed
            and len(touched) == len(targets) == 1
            and targets[0] is args[0]
            and self._hollow(args[0])
        ):
            layer.writes.append(self._note(func, _Target(touched[0], View.of(args[0])), args[1:], kwargs))
            return args[0]
        raise UnsupportedError(
            f"the model's loading runs {func} on {layer.path}.{touched[0].memory.name} while that has no memory, so "
            "tierstore cannot hold its weights: let it fit with no 'vram', 'connect' or --enable-sleep-mode"
        )

    def _hollow(self, value: Any) -> Hollow | None:
        return self._layers.hollows.get(storage_id(value)) if is_ordinary(value) else None

    def _note(self, func: Any, target: _Target, args: Any, kwargs: Any) -> Callable[[], None]:
        def as_it_is_now(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.trace_of.tensor(tensor.recipe) if isinstance(tensor, Traced) else tensor.clone()

        args, kwargs = tree_map_only(torch.Tensor, as_it_is_now, (args, kwargs))

        def write() -> None:
            if func is aten.copy_.default and isinstance(args[0], Traced):
                self._reads.copy(target.tensor(), args[0])
            else:
                self._reads.flush()
                func(target.tensor(), *args, **kwargs)

        return write
