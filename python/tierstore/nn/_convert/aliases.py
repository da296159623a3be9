"""Other ways to a parameter than its module's attribute, which must lead to the loaded values too."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ... import UnsupportedError
from .._compat import tree_map_only
from .snapshot import storage_of


class Replaced(nn.Parameter):
    """A parameter that has left its module, and that a closure or a helper object may still use."""

    successor: torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Replaced, lambda old: old.successor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.successor)


def redirect(before: Mapping[str, nn.Parameter], root: nn.Module) -> None:
    """Have the parameters that were replaced stand for the new ones, as if they had been loaded in place."""
    after = dict(root.named_parameters(remove_duplicate=False))
    kept = set(map(id, after.values()))
    for name, old in before.items():
        if name in after and id(old) not in kept:
            with contextlib.suppress(TypeError):  # a subclass with __slots__
                old.__class__ = Replaced
                vars(old)["successor"] = after[name]


class Memories:
    """Where the parameters' values lie, and what stands in for each."""

    def __init__(self) -> None:
        self._parameters: dict[object, list[tuple[str, torch.Tensor, torch.Tensor]]] = {}

    def add(self, name: str, parameter: torch.Tensor, slot: torch.Tensor) -> None:
        if (memory := _memory_of(parameter)) is not None:
            self._parameters.setdefault(memory, []).append((name, parameter, slot))

    def follow(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the same view of a parameter's stand-in, or the tensor itself if it views no parameter."""
        if (sharers := self._parameters.get(_memory_of(tensor))) is None:
            return tensor
        start, end = _span(tensor)
        overlapped = None
        for name, parameter, slot in sharers:
            first, last = _span(parameter)
            if parameter.dtype == tensor.dtype:
                if (first, parameter.shape, parameter.stride()) == (start, tensor.shape, tensor.stride()):
                    return slot.detach()
                if parameter.is_contiguous() and first <= start and end <= last:
                    offset = (start - first) // tensor.itemsize
                    return slot.detach().as_strided(tensor.shape, tensor.stride(), offset)
            if start < last and first < end:
                overlapped = name
        if overlapped is not None:
            raise UnsupportedError(
                f"the module holds a tensor of shape {tuple(tensor.shape)} that shares memory with {overlapped}, and "
                "would miss the checkpoint's values: make that tensor a parameter, or compute it in forward"
            )
        return tensor


def _memory_of(tensor: torch.Tensor) -> object:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided or not tensor.numel():
        return None
    return tensor.untyped_storage() if tensor.is_meta else storage_of(tensor)  # the meta device has no addresses


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the offsets of a tensor's first byte in its memory, and of the one after its last."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize
