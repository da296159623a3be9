"""The memory behind a module's parameters, and the tensors that show it."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..nn._compat import storage_id, storage_users

# Less than this is not worth moving, and stays vLLM's.
_LARGE = 16 << 10
# A wide model's norms must stay too: vLLM reads their `.data`, which cannot be traced once a step has written to them.
_LARGE_VECTOR = 1 << 20

_HOLDERS = ("vllm.model_executor.", "vllm.models.", "vllm.v1.attention.", "vllm.attention.")


class View(NamedTuple):
    """How a tensor lies in its memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> View:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def over(self, data: torch.Tensor) -> torch.Tensor:
        return _over(data.untyped_storage(), self)


def _over(storage: torch.UntypedStorage, view: View) -> torch.Tensor:
    empty = torch.empty(0, dtype=view.dtype, device=storage.device)
    return empty.set_(storage, view.offset, view.shape, view.stride)


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return _over(storage, View(torch.uint8, (storage.nbytes(),), (1,), 0))


class Memory:
    """One storage. Kernels keep views of their weights here and there, and all of them move with it."""

    def __init__(self, name: str, parameter: torch.Tensor, tensors: list[torch.Tensor]) -> None:
        self.name, self.parameter, self.tensors = name, parameter, tensors
        self.nbytes: int = parameter.untyped_storage().nbytes()

    @property
    def id(self) -> int:
        return storage_id(self.parameter)

    @property
    def is_large(self) -> bool:
        return self.nbytes >= (_LARGE if self.parameter.ndim > 1 else _LARGE_VECTOR)

    def data(self) -> torch.Tensor:
        return bytes_of(self.parameter.untyped_storage())[: self.nbytes]

    def is_accounted_for(self) -> bool:
        """Tell whether `tensors` are all that show the memory."""
        return storage_users(self.id) == len(self.tensors) + 1  # and the storage's own object

    def move_to(self, data: torch.Tensor) -> None:
        """Have every tensor show other memory, which begins a storage of its own."""
        for tensor in self.tensors:
            tensor.data = View.of(tensor).over(data)


# Published names, and their memory.
Weights = dict[str, Memory]


def memories(root: nn.Module, parameters: Iterable[tuple[str, torch.Tensor]]) -> list[Memory]:
    """Return the memory of each of some parameters, once, with every tensor under the root that shows it."""
    found: dict[int, Memory] = {}
    for name, parameter in parameters:
        if _has_memory(parameter):
            found.setdefault(storage_id(parameter), Memory(name, parameter, []))
    for tensor in _tensors(root):
        if _has_memory(tensor) and (memory := found.get(storage_id(tensor))):
            memory.tensors.append(tensor)
    return list(found.values())


def _has_memory(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout is not torch.strided:
        return False
    return not hasattr(tensor, "__tensor_flatten__") and tensor.untyped_storage().nbytes() > 0


def _tensors(root: nn.Module) -> Iterator[torch.Tensor]:
    own = set(map(id, root.modules()))
    pending: list[Any] = [root]
    seen: set[int] = set()
    while pending:
        if (value := pending.pop()) is None or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield value
            pending.append(value._base)
        elif isinstance(value, nn.Module):
            pending += vars(value).values() if id(value) in own else ()
        else:
            pending += _members(value)


def _members(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, functools.partial):
        return value.args, value.keywords
    if isinstance(value, types.FunctionType):
        return (value.__defaults__,)
    return getattr(value, "__dict__", {}).values() if type(value).__module__.startswith(_HOLDERS) else ()
