"""Where a module's weights come from: a checkpoint and its conversions, or a published entry."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from .. import ChangedError, DamagedError, Group, Model, NotFoundError, Store, TensorInfo
from .._torch import file_dtype
from ._recipe import Read, Recipe, is_servable


class Origin(Protocol):
    def open(self, groups: Sequence[Group]) -> Model:
        """Load the weights in these groups, first making again whatever has been lost."""


class Checkpoint:
    """A checkpoint, joined by an entry in the cache folder for the weights that it lacks."""

    def __init__(self, store: Store, path: str, version: str) -> None:
        self._store, self._path, self._version = store, path, version
        self._conversions: dict[str, Recipe] = {}

    def serve(self, name: str, recipe: Recipe, by_row: bool) -> Recipe:
        """Return a servable recipe for a weight, noting a conversion if it needs one."""
        rows = (recipe.narrow(0, i, i + 1) for i in range(recipe.shape[0])) if by_row else [recipe]
        if all(row and is_servable(row) for row in rows):
            return recipe
        name = f"converted/{name}"
        self._conversions[name] = recipe
        return Read(recipe.shape, recipe.dtype, name)

    def open(self, groups: Sequence[Group]) -> Model:
        with self._store.load(self._path) as files:
            self._check(files.info.version)
        if not self._conversions:
            return self._store.load(self._path, groups=groups)
        digest = hashlib.sha256(repr((self._version, self._conversions)).encode())
        key = f"converted/{digest.hexdigest()[:32]}"
        try:
            return self._store.load(self._path, groups=groups, published=[key])
        except (NotFoundError, DamagedError):
            return self._convert(key, groups)

    def _convert(self, key: str, groups: Sequence[Group]) -> Model:
        infos = [_info(name, r.shape, r.dtype, r.nbytes) for name, r in self._conversions.items()]
        with self._store.draft(key, infos) as draft:
            with self._store.load(self._path) as files:
                self._check(files.info.version)
                for name, recipe in self._conversions.items():
                    offset = 0
                    for piece in recipe.pieces():
                        draft.write(name, piece.make(files), offset)
                        offset += piece.nbytes
            draft.commit()
            return self._store.load(self._path, groups=groups, published=[key])

    def _check(self, version: str) -> None:
        if version != self._version:
            raise ChangedError(f"{self._path} has changed since it was loaded: load it again")


class Published:
    """An entry in the cache folder. Given tensors, it publishes them when it is first opened."""

    def __init__(self, store: Store, key: str, tensors: Mapping[str, torch.Tensor]) -> None:
        self._store, self._key, self._tensors = store, key, tensors
        self._version: str | None = None

    def open(self, groups: Sequence[Group] | None = None) -> Model:
        tensors, self._tensors = self._tensors, {}
        if not tensors:
            return self._find(groups)
        infos = [_info(name, t.shape, t.dtype, t.nbytes) for name, t in tensors.items()]
        with self._store.draft(self._key, infos) as draft:
            for name, tensor in tensors.items():
                if tensor.nbytes:
                    draft.write(name, tensor.detach().contiguous())
            draft.commit()
            return self._find(groups)

    def _find(self, groups: Sequence[Group] | None) -> Model:
        model = self._store.find(self._key, groups=groups)
        if model is None:
            raise NotFoundError(
                f"the weights published as {self._key!r} are absent, evicted or damaged: "
                "build the module with its weights, and attach it again"
            )
        self._version = self._version or model.info.version
        if model.info.version != self._version:
            model.unload()
            raise ChangedError(f"other weights have been published as {self._key!r}: attach the module again")
        return model


def _info(name: str, shape: Sequence[int], dtype: torch.dtype, nbytes: int) -> TensorInfo:
    return TensorInfo(name, file_dtype(dtype), tuple(shape), nbytes)
