"""Publishing piece by piece."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from ._abi import library
from ._calls import Handle, call, check, encode, encode_json, integer
from ._errors import ClosedError

if TYPE_CHECKING:
    import torch

    from ._info import TensorInfo
    from ._link import Link


class Draft:
    """Weights on their way to the cache folder, from `Store.draft`. Closing it before `commit` discards them."""

    def __init__(self, store: Link, key: str, infos: Iterable[TensorInfo], stream: int) -> None:
        self._handle = Handle()
        self._store, self._stream = store, stream
        self._consumer = store._consumer(stream)  # which must outlive this thread if the draft does
        tensors = [{"name": i.name, "dtype": i.dtype, "shape": list(i.shape), "bytes": i.nbytes} for i in infos]
        call(library().tierstore_draft_begin, self._consumer, encode(key), encode_json(tensors), out=self._handle)

    def write(self, name: str, tensor: torch.Tensor, offset: int = 0) -> None:
        """Write a CPU or CUDA tensor's bytes into the named tensor, from a byte offset on."""
        from . import _torch

        tensor = _torch.plain(name, tensor)
        piece = _torch.buffer(self._store, name, tensor)
        if tensor.is_cuda and self._store._stream(None) != self._stream:
            _torch.wait_for_current_stream(tensor.device)
        call(library().tierstore_draft_write, self._handle, encode(name), integer("offset", offset), piece)

    def commit(self) -> None:
        """Make the entry appear, for `Store.find`. It is safe from eviction until the draft is closed."""
        call(library().tierstore_draft_commit, self._handle)

    def close(self) -> None:
        with suppress(ClosedError):
            check(library().tierstore_draft_close(self._handle))

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
