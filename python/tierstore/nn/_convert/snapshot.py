"""What a module holds, so that it can be put back."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .._slots import is_quantized, slots_of

Container = dict[Any, Any] | list[Any] | set[Any]


def containers(root: nn.Module) -> list[Container]:
    """Return each module's attributes, and the dicts, lists, sets and records among them, at any depth."""
    found: dict[int, Container] = {}
    pending: list[Any] = [vars(module) for module in root.modules()]
    while pending:
        value = pending.pop()
        if isinstance(value, tuple):
            pending += value
        elif isinstance(value, dict | list | set):
            if id(value) not in found:
                found[id(value)] = value
                pending += (item for _, item in entries(value))
        elif isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
            pending.append(getattr(value, "__dict__", None))
    return list(found.values())


def entries(container: Container) -> list[tuple[Any, Any]]:
    if isinstance(container, set):
        return []
    return list(container.items() if isinstance(container, dict) else enumerate(container))


class Snapshot:
    """A module's attributes, and the values of its tensors other than parameters, which loading never writes to."""

    def __init__(self, root: nn.Module) -> None:
        self._contents = [(c, dict(c) if isinstance(c, dict) else list(c)) for c in containers(root)]
        tensors = {id(v): v for c, _ in self._contents for _, v in entries(c) if type(v) is torch.Tensor}
        weights = {storage_of(parameter) for parameter in root.parameters()} | {None}
        weights |= {storage_of(slot.tensor) for m in filter(is_quantized, root.modules()) for slot in slots_of(m)}
        self._values = [(t, t.detach().clone()) for t in tensors.values() if storage_of(t) not in weights]

    def restore(self) -> None:
        for container, contents in self._contents:
            if isinstance(container, list):
                container[:] = contents
            elif not _is_unchanged(container, contents):  # a frozen one could not be restored
                container.clear()
                container.update(contents)
        for tensor, values in self._values:
            if tensor.shape == values.shape and tensor.dtype == values.dtype and 0 not in tensor.stride():
                with torch.inference_mode():  # in which any tensor can be written to
                    tensor.copy_(values)
            else:
                tensor.data = values


def _is_unchanged(container: Container, contents: Any) -> bool:
    if not isinstance(container, dict):
        return not (container or contents)
    return list(container) == list(contents) and all(map(operator.is_, container.values(), contents.values()))


def storage_of(tensor: torch.Tensor) -> int | None:
    """Return the address of an ordinary tensor's memory, if it has any."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_meta or tensor.layout is not torch.strided:
        return None
    return tensor.untyped_storage().data_ptr() or None


@contextlib.contextmanager
def restored_on_failure(root: nn.Module) -> Iterator[None]:
    snapshot = Snapshot(root)
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise
