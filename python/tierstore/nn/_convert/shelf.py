"""Weights that a library's code makes while a model loads. Each goes to the cache folder at once."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch

from ... import Model, NotFoundError, Store, TensorInfo
from ..._torch import file_dtype, file_shape, layout
from .recipe import Read

_KEY_LENGTH = 32
_TRIM_EVERY = 4 << 20


def info_of(name: str, tensor: torch.Tensor) -> TensorInfo:
    return TensorInfo(name, file_dtype(tensor.dtype), file_shape(tensor), tensor.nbytes)


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:_KEY_LENGTH]


def fingerprint(tensor: torch.Tensor) -> str:
    data = torch.frombuffer(memory := bytearray(tensor.nbytes + 1), dtype=torch.uint8)
    data[:-1].copy_(tensor.reshape(-1).view(torch.uint8))
    return digest(tuple(tensor.shape), tensor.dtype, hashlib.sha256(memory).digest())


@dataclass(frozen=True)
class Shelved(Read):
    key: str = ""
    shelf: Shelf | None = field(default=None, repr=False, compare=False)

    def make(self, files: Model) -> torch.Tensor:
        assert self.shelf is not None
        with self.shelf.entry(self.key) as entry:
            return super().make(entry)


class Shelf:
    """It keeps the entries open, and so safe from eviction, until it is closed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._open: dict[str, Model] = {}
        self._served: dict[str, list[str]] = {}  # for each weight, the keys of the entries that it is read from
        self._untrimmed = 0

    def note_work(self, nbytes: int) -> None:
        """glibc seldom reuses what a tensor has freed, so work on one after another would grow with the model."""
        self._untrimmed += nbytes
        if self._untrimmed >= _TRIM_EVERY:
            self._untrimmed = 0
            trim_heap()

    def serve(self, weight: str, reads: Iterable[Read]) -> None:
        self._served[weight] = [read.key for read in reads if isinstance(read, Shelved)]

    def served(self) -> list[str]:
        """Return the keys of the entries that a model needs. They must all be there, as only loading makes them."""
        keys = list(dict.fromkeys(key for keys in self._served.values() for key in keys))
        for key in keys:
            with self.entry(key):
                pass
        return keys

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].unload()

    def entry(self, key: str) -> contextlib.AbstractContextManager[Model]:
        if key in self._open:
            return contextlib.nullcontext(self._open[key])
        if entry := self._store.find(key):
            return entry
        raise _lost()

    def get(self, label: str) -> dict[str, Shelved] | None:
        """Return what was put under a label, in its order."""
        key = f"converted/{label}"
        if (entry := self._open.get(key) or self._store.find(key)) is None:
            return None
        self._open[key] = entry
        found = {}
        for name, info in sorted(entry.info.tensors.items()):
            dtype, shape = layout(info)
            found[name.split("/", 2)[2]] = Shelved(shape, dtype, name, key=key, shelf=self)
        return found

    def keep(self, tensors: Mapping[str, torch.Tensor], *facts: object) -> dict[str, Shelved]:
        """Publish tensors under a digest of their bytes."""
        return self.put(digest(*facts, [(name, fingerprint(values)) for name, values in tensors.items()]), tensors)

    def put(self, label: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, Shelved]:
        """Publish tensors, unless the label has its own already. It must be a digest of all that decides them."""
        if (found := self.get(label)) is not None:
            return found
        named = {f"{label}/{number:06}/{name}": tensor for number, (name, tensor) in enumerate(tensors.items())}
        with self._store.draft(f"converted/{label}", [info_of(*each) for each in named.items()]) as draft:
            for name, tensor in named.items():
                if tensor.nbytes:
                    draft.write(name, tensor)
            draft.commit()
            if (found := self.get(label)) is None:
                raise _lost()
        self.note_work(sum(tensor.nbytes for tensor in tensors.values()))
        return found


def _lost() -> NotFoundError:
    return NotFoundError("weights that were converted for this model are evicted or damaged: load the model again")
