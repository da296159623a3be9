"""The rival that an expert would write: pinned layers, two slots and a copy stream."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch

_ALIGNMENT = 256


def _layers(model: Any) -> Any:
    return model.get_decoder().layers


def _span(parameter: torch.Tensor) -> int:
    return -(-parameter.nbytes // _ALIGNMENT) * _ALIGNMENT


def _views(layer: torch.nn.Module, flat: torch.Tensor) -> list[torch.Tensor]:
    """Lay the layer's parameters out in a buffer."""
    views, offset = [], 0
    for parameter in layer.parameters():
        views.append(flat[offset : offset + parameter.nbytes].view(parameter.dtype).view(parameter.shape))
        offset += _span(parameter)
    return views


def pin_layers(model: Any) -> list[torch.Tensor]:
    """Return each layer as one pinned buffer, so that it moves in one copy."""
    buffers = []
    for layer in _layers(model):
        size = sum(map(_span, layer.parameters()))
        buffers.append(torch.empty(size, dtype=torch.uint8, pin_memory=model.device.type == "cuda"))
        for view, parameter in zip(_views(layer, buffers[-1]), layer.parameters(), strict=True):
            view.copy_(parameter.data)
    return buffers


class Overlap:
    """A copy of a model that keeps as many layers as the budget allows, spread evenly, and streams the others.

    As soon as a layer has run, its slot is refilled for the streamed layer after next, across the end of a pass too.
    """

    def __init__(self, plain: Any, pinned: list[torch.Tensor], budget: int) -> None:
        count, slot = len(pinned), max(map(len, pinned))
        outside = sum(p.nbytes for p in plain.parameters()) - sum(p.nbytes for p in _layers(plain).parameters())
        moving = count - min((budget - outside) // slot - 2, count - 2)
        if moving > count:
            raise RuntimeError("the budget does not hold two layers beside the embeddings and the head")
        streamed = [i for i in range(count) if (i + 1) * moving // count > i * moving // count]
        self.model = copy.deepcopy(plain)
        self.vram = outside + (count - moving + 2) * slot
        self._sources = [pinned[i] for i in streamed]
        self.uploaded_a_token = sum(map(len, self._sources))
        self._slots = [torch.empty(slot, dtype=torch.uint8, device=plain.device) for _ in range(2)]
        self._stream = torch.cuda.Stream() if plain.device.type == "cuda" else None
        self._filled = [torch.cuda.Event() for _ in self._slots] if self._stream else []
        self._turn = 0
        for layer in (_layers(self.model)[i] for i in streamed):
            bindings = [list(zip(layer.parameters(), _views(layer, slot), strict=True)) for slot in self._slots]
            for parameter, view in bindings[0]:
                parameter.data = view  # frees the copy's own
            layer.register_forward_pre_hook(partial(self._before, bindings))
            layer.register_forward_hook(self._after)
        self._fill(0)
        self._fill(1)

    def _fill(self, turn: int) -> None:
        source = self._sources[turn % len(self._sources)]
        target = self._slots[turn % 2][: len(source)]
        if self._stream is None:
            target.copy_(source)
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        self._filled[turn % 2].record(self._stream)

    def _before(self, bindings: list[list[tuple[torch.Tensor, torch.Tensor]]], *_: object) -> None:
        if self._stream is not None:
            self._filled[self._turn % 2].wait()
        for parameter, view in bindings[self._turn % 2]:
            parameter.data = view

    def _after(self, *_: object) -> None:
        self._fill(self._turn + 2)
        self._turn += 1
