"""Leases, and the tensors in them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from . import _dlpack
from ._abi import CLOSED, library
from ._calls import Handle, call, check, encode_names, integer, query
from ._errors import ArgumentError, ClosedError, NotFoundError
from ._info import TensorInfo, parse_tensor

if TYPE_CHECKING:
    import torch

    from ._link import Stream
    from ._model import Model


class Selection:
    """Groups of a model, made ready for acquiring many times. `Model.select` makes one."""

    __slots__ = ("_index", "_names", "_parts", "groups", "model")

    def __init__(self, model: Model, groups: Sequence[str]) -> None:
        self.model = model
        self.groups = tuple(groups)
        self._names = encode_names(groups)
        # Learned from the first lease that needs them.
        self._parts: list[tuple[TensorInfo, str]] | None = None
        self._index: dict[str, list[int]] = {}

    def acquire(self, *, stream: Stream = None) -> Lease:
        """Lease the groups, all or none, waiting for room if need be. See `Model.acquire`."""
        store, lib = self.model.store, library()
        stream = store._stream(stream)
        consumer = store._consumer(stream)
        if store._passes.listeners:
            store._need_room(self.model)
        lease = Lease(self, stream)
        call(lib.tierstore_acquire, consumer, self.model._handle, *self._names, out=lease._handle)
        if store._simulated:  # its tensors are read by the host, which no stream holds up
            check(lib.tierstore_sync(consumer, None))
        return lease

    def _describe(self, lease: Handle) -> list[tuple[TensorInfo, str]]:
        if self._parts is None:
            parts = [(parse_tensor(raw), raw["group"]) for raw in query(library().tierstore_lease_info, lease)]
            index: dict[str, list[int]] = {}
            for i, (info, _) in enumerate(parts):
                index.setdefault(info.name, []).append(i)
            self._index, self._parts = index, parts
        return self._parts


class Lease:
    """Groups held in place for work on one stream. Their memory is read-only."""

    __slots__ = ("_addresses", "_handle", "_selection", "_stream")

    def __init__(self, selection: Selection, stream: int) -> None:
        self._handle = Handle()
        self._selection = selection
        self._stream = stream
        self._addresses: list[int] | None = None

    def addresses(self) -> list[int]:
        """Return the address of every part of every group, in order."""
        handle, count, capacity = self._live(), ctypes.c_size_t(), 64
        while True:
            addresses = (ctypes.c_size_t * capacity)()
            check(library().tierstore_addresses(handle, addresses, capacity, count))
            if count.value <= capacity:
                return addresses[: count.value]
            capacity = count.value

    @property
    def tensors(self) -> list[Tensor]:
        """Every part of every group, in order."""
        return [self._tensor(i) for i in range(len(self._selection._describe(self._live())))]

    def __getitem__(self, name: str) -> Tensor:
        self._selection._describe(self._live())
        found = [self._tensor(i) for i in self._selection._index.get(name, ())]
        if not found:
            raise NotFoundError(f"tensor {name!r} not found in {self}; its .tensors lists what it has")
        if any((t.address, t.shape) != (found[0].address, found[0].shape) for t in found):
            raise ArgumentError(f"{self} holds {name!r} more than once; use its .tensors")
        return found[0]

    def __iter__(self) -> Iterator[str]:
        """Yield the tensors' names."""
        self._selection._describe(self._live())
        return iter(self._selection._index)

    def release(self) -> None:
        """End the lease, without waiting: the memory is reused only after the work queued so far.

        A tensor that was exported from the lease keeps the memory held until it is dropped.
        """
        if self._handle.value:
            status = library().tierstore_release(self._handle)
            if status != CLOSED:  # by another thread, or just before an interrupt
                check(status)
            self._handle.value = 0

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *_: object) -> None:
        self._handle.drop()
        self._handle.value = 0

    def __repr__(self) -> str:
        return f"<Lease of {', '.join(self._selection.groups)} in {self._selection.model.name}>"

    def _live(self) -> Handle:
        if not self._handle.value:
            raise ClosedError(f"{self} was released; take its tensors before that, or acquire it again")
        return self._handle

    def _share(self, stream: int) -> Handle:
        share = Handle()
        check(library().tierstore_share(self._live(), integer("stream", stream), share))
        return share

    def _tensor(self, i: int) -> Tensor:
        if self._addresses is None:
            self._addresses = self.addresses()
        return Tensor(self, *self._selection._describe(self._handle)[i], self._addresses[i])


class Tensor:
    """A leased tensor, which `torch.from_dlpack`, `numpy.from_dlpack` and the like take without a copy."""

    __slots__ = ("_info", "_lease", "address", "dtype", "group", "name", "nbytes", "shape")

    def __init__(self, lease: Lease, info: TensorInfo, group: str, address: int) -> None:
        self._lease, self._info = lease, info
        self.name, self.dtype, self.shape, self.nbytes = info.name, info.dtype, info.shape, info.nbytes
        self.group, self.address = group, address

    def torch(self) -> torch.Tensor:
        """Return a view for PyTorch's current stream."""
        from . import _torch

        dtype, shape = _torch.layout(self._info)
        stream = self._lease._selection.model.store._stream(None)
        return _torch.wrap(self._lease._share(stream), self.address, self.__dlpack_device__(), shape, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._lease._selection.model.store._dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"{self.name!r} is lent where it lies; take it first, and then copy it")
        if device[0] == _dlpack.CPU or stream == -1:  # DLPack's way to ask for no ordering
            stream = self._lease._stream
        dtype, shape = _dlpack.layout(self._info)
        versioned = max_version is not None and max_version[0] >= 1
        return _dlpack.capsule(self._lease._share(stream or 0), self.address, device, dtype, shape, versioned)

    def __repr__(self) -> str:
        return f"<Tensor {self.name} {self.dtype}{list(self.shape)}>"
