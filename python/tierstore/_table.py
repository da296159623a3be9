"""Slots for experts, which the device fills itself."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

from ._abi import Choices, library
from ._calls import Handle, check, integer, query
from ._errors import ArgumentError
from ._holding import Address, Holding, parse_address

if TYPE_CHECKING:
    import torch

    from ._link import Link, Stream


class ExpertTable(Holding):
    """From `Model.expert_table`. Its calls, and the kernels that read its slots, go on one stream between two joins."""

    def __init__(self, store: Link, model: object, handle: Handle) -> None:
        raw = query(library().tierstore_table_info, handle)
        super().__init__(store, model, handle, raw["status"])
        self._layers: list[dict[str, Any]] = raw["layers"]

    def _layer(self, layer: int) -> dict[str, Any]:
        if not 0 <= (layer := integer("layer", layer, 32)) < len(self._layers):
            raise ArgumentError(f"the table has {len(self._layers)} layers, numbered from 0, and no layer {layer}")
        return self._layers[layer]

    def stacks(self, layer: int) -> list[Address]:
        """Return a layer's tensors, whose first dimension is the slots. Layers share them."""
        return [parse_address(raw, self) for raw in self._layer(layer)["stacks"]]

    def slot_map(self, layer: int) -> Address:
        """Return where `fetch` leaves the slot of each of the layer's experts, or -1 if it gave that one none."""
        raw = self._layer(layer)
        return Address("slots", "I32", (raw["experts"],), 4 * raw["experts"], raw["map"], self)

    def waves(self, layer: int, choices: int) -> int:
        """Return how many fetches so many choices take: one, unless they could name more experts than have slots."""
        waves = ctypes.c_int32()
        check(library().tierstore_waves(self._handle, integer("layer", layer, 32), integer("choices", choices), waves))
        return waves.value

    def fetch(self, layer: int, choices: torch.Tensor, wave: int = 0, *, stream: Stream = None) -> torch.Tensor:
        """Queue what brings in the chosen experts of a wave, and return the slot of each. This does not wait.

        The choices are int32 or int64, and may be padded with -1. That is also the slot of what is not in the wave.
        """
        import torch

        from . import _torch

        device = _torch.torch_device(self._store)
        if not isinstance(choices, torch.Tensor):
            raise ArgumentError(f"the choices are a {type(choices).__name__}: pass a tensor on {device}")
        if choices.dtype not in (torch.int32, torch.int64) or choices.device != device:
            raise ArgumentError(f"the choices are {choices.dtype} on {choices.device}: pass int32 or int64 on {device}")
        if stream is not None and not choices.is_contiguous():  # PyTorch would copy them on another stream
            raise ArgumentError("with stream=, the choices must be contiguous: call contiguous() on that stream")
        choices = choices.contiguous()
        slots = torch.empty_like(choices)
        given = Choices(choices.data_ptr(), slots.data_ptr(), choices.numel(), choices.dtype == torch.int64)
        self._fetch(layer, wave, given, stream)
        return slots

    def _fetch(self, layer: int, wave: int, choices: Choices, stream: Stream = None) -> None:
        store, lib = self._store, library()
        layer, wave = integer("layer", layer, 32), integer("wave", wave, 32)
        check(lib.tierstore_fetch(self._handle, store._stream(stream), layer, wave, choices))
        if store._simulated:  # its tensors are read by the host, which no stream holds up
            check(lib.tierstore_sync(store._consumer(0), None))

    def join(self) -> None:
        """End a pass, once its kernels are queued. The stream may then change, and a table that yields may go."""
        check(library().tierstore_join(self._handle))

    def close(self) -> None:
        """Wait for all work on the device, and free the table. No graph of it may be replayed afterwards."""
        self._close(library().tierstore_table_close)
