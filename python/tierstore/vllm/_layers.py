"""The decoder layers of a model that is being built, which have memory only one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.dlpack import from_dlpack

from .. import UnsupportedError
from . import _compat
from ._memory import Memory, memories


@dataclass(eq=False)
class Hollow:
    """Memory that a parameter is without. Its tensors show scratch memory, which nothing is to read."""

    memory: Memory
    layer: Layer
    filler: torch.Tensor  # its first element, since some are made of zeros or ones


@dataclass(eq=False)
class Layer:
    module: nn.Module
    writes: list[Callable[[], None]] = field(default_factory=list)  # that loading has yet to do
    hollows: list[Hollow] = field(default_factory=list)
    weights: list[Memory] = field(default_factory=list)  # those that are published, once it is processed
    path: str = ""
    is_processed: bool = False


class Layers:
    """Leaves the layers to vLLM for as long as they fit some room, and else takes the memory of all."""

    def __init__(self, room: int | None, on_hold: Callable[[], None]) -> None:
        self.stacks: list[list[Layer]] = []
        self.hollows: dict[int, Hollow] = {}  # by storage
        self.are_held = False
        self._room, self._on_hold, self._taken = room, on_hold, 0
        self._scratch: torch.Tensor | None = None

    @property
    def all(self) -> list[Layer]:
        return [layer for stack in self.stacks for layer in stack]

    @property
    def may_hold(self) -> bool:
        return self._room is not None

    def build(self, modules: Iterable[nn.Module]) -> list[nn.Module]:
        self.stacks.append(stack := [])
        for module in modules:
            stack.append(layer := Layer(module))
            if self.are_held:
                self._take(layer)
            else:
                self._taken += size_of(module)
                self.hold_if_over(self._taken)
        return [layer.module for layer in stack]

    def hold_if_over(self, nbytes: int) -> None:
        if not self.are_held and self._room is not None and nbytes > self._room:
            self._on_hold()
            self.are_held = True
            for layer in self.all:
                self._take(layer)

    def _take(self, layer: Layer) -> None:
        _load_as_usual(layer.module)
        large = memories(layer.module, layer.module.named_parameters())
        layer.hollows = [self.empty(m, layer) for m in large if m.is_large and m.is_accounted_for()]

    def empty(self, memory: Memory, layer: Layer) -> Hollow:
        parameter = memory.parameter
        filler = memory.data()[: parameter.element_size()].clone()
        if self._scratch is None or len(self._scratch) < memory.nbytes:
            self._scratch = torch.empty(memory.nbytes, dtype=torch.uint8, device=parameter.device)
        memory.move_to(from_dlpack(self._scratch[: memory.nbytes]))  # a storage of its own, to be known by
        self.hollows[memory.id] = hollow = Hollow(memory, layer, filler)
        return hollow

    def fill(self, layer: Layer) -> list[Memory]:
        """Give a layer its memory back, as it was made, and return that."""
        known = {hollow.memory.id: hollow for hollow in layer.hollows}
        for each in layer.hollows:
            each.memory.tensors = []
        filled = []
        for memory in memories(layer.module, layer.module.named_parameters()):
            if hollow := known.get(memory.id):
                self._check_alone(memory, layer)
                del self.hollows[memory.id]
                memory.move_to(hollow.filler.repeat(memory.nbytes // len(hollow.filler)))
                hollow.memory = memory
                filled.append(memory)
        layer.hollows = []
        return filled

    def _check_alone(self, memory: Memory, layer: Layer) -> None:
        if not memory.is_accounted_for():
            raise UnsupportedError(
                f"the model keeps a view of {layer.path}.{memory.name} outside that layer, so tierstore cannot hold "
                "its weights: let it fit with no 'vram', 'connect' or --enable-sleep-mode"
            )

    def forget_scratch(self) -> None:
        self._scratch = None
        self.hollows.clear()


def size_of(module: nn.Module) -> int:
    """What is on the meta device will be quantized as it loads, to about half."""
    return sum(p.nbytes // (2 if p.is_meta else 1) for p in module.parameters() if not nn.parameter.is_lazy(p))


def _load_as_usual(root: nn.Module) -> None:
    """vLLM would quantize a module as soon as its last tensor has come, and so fill the GPU."""
    for module in root.modules():
        if getattr(getattr(module, "quant_method", None), "uses_meta_device", False):
            info: Any = _compat.get("layerwise_info")(module)
            _compat.get("materialize_layer")(module, info)
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if hasattr(tensor, "weight_loader"):
                    tensor.weight_loader = _compat.get("original_loader")(tensor)
            info.reset()
