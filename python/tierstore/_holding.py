"""What schedules and expert tables have in common: memory at fixed addresses, held until they sleep or close."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ._abi import library
from ._calls import Handle, call, check, encode
from ._errors import ClosedError, LeasedError
from ._info import TensorInfo

if TYPE_CHECKING:
    import torch

    from ._link import Link

H = TypeVar("H", bound="Holding")


class Holding:
    """`status` says what it holds while it is awake."""

    def __init__(self, store: Link, model: object, handle: Handle, status: dict[str, Any]) -> None:
        self._handle, self._store, self._model = handle, store, model
        self.status = status
        self._closed = False
        self._viewed: list[weakref.ref[torch.UntypedStorage]] = []

    def sleep(self, to: Literal["ram", "nvme"] = "ram") -> None:
        """Wait for all work on the device, and give the VRAM back. Replay no graph until `wake`."""
        call(library().tierstore_sleep, self._handle, encode(to))

    def wake(self) -> None:
        """Undo `sleep`. The addresses are the same, and the same graphs replay."""
        self._store._need_room(self._model)
        call(library().tierstore_wake, self._handle)

    def _close(self, close: Callable[[Handle], int]) -> None:
        if any(storage() is not None for storage in self._viewed):
            raise LeasedError(f"a tensor that was taken from this {self.status['kind']} still holds it: delete that")
        with suppress(ClosedError):
            check(close(self._handle))
        self._closed = True

    def __enter__(self: H) -> H:
        return self

    def __exit__(self, *_: object) -> None:
        """Close, or leave that until this and the tensors that were taken from it have gone."""
        if all(storage() is None for storage in self._viewed):
            self._handle.drop()
            self._closed = True


@dataclass(frozen=True)
class Address(TensorInfo):
    """A tensor at an address that never changes."""

    address: int
    _holding: Holding = field(repr=False, compare=False)

    def torch(self) -> torch.Tensor:
        """Return a view of the address, which shows whatever lies there when it is read."""
        from . import _torch

        holding = self._holding
        if holding._closed:
            raise ClosedError(f"the {holding.status['kind']} of {self.name!r} is closed")
        dtype, shape = _torch.layout(self)
        tensor = _torch.borrow(holding._store, self.address, shape, dtype)
        storage = tensor.untyped_storage()
        vars(storage)["holds"] = holding._handle, holding._model
        holding._viewed = [*(ref for ref in holding._viewed if ref() is not None), weakref.ref(storage)]
        return tensor


def parse_address(raw: dict[str, Any], holding: Holding) -> Address:
    return Address(raw["name"], raw["dtype"], tuple(raw["shape"] or ()), raw["bytes"], raw["address"], holding)
