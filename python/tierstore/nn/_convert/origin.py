"""Where a module's weights come from: a checkpoint and its conversions, or a published entry."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch

from ... import ChangedError, DamagedError, Group, Model, NotFoundError, Store
from .recipe import Read, Recipe, is_servable
from .shelf import Shelf, info_of


class Origin(Protocol):
    shelf: Shelf

    def open(self, groups: Sequence[Group]) -> Model:
        """Load the weights in these groups, first making again whatever has been lost."""

    def close(self) -> None:
        """Remove what no later load could use."""


class Checkpoint:
    """A checkpoint, joined by entries in the cache folder for the weights that it lacks."""

    def __init__(self, store: Store, path: str, version: str) -> None:
        self._store, self._path, self._version = store, path, version
        self._conversions: dict[str, Recipe] = {}
        self.shelf = Shelf(store)

    def serve(self, name: str, recipe: Recipe, by_row: bool) -> Recipe:
        """Return a servable recipe for a weight, noting a conversion if it needs one."""
        rows = [recipe.narrow(0, i, i + 1) for i in range(recipe.shape[0])] if by_row else [recipe]
        if all(row and is_servable(row) for row in rows):
            self.shelf.serve(name, (read for row in rows if row for read in row.reads() or ()))
            return recipe
        name = f"converted/{name}"
        self._conversions[name] = recipe
        return Read(recipe.shape, recipe.dtype, name)

    def open(self, groups: Sequence[Group]) -> Model:
        self._check_files()
        with contextlib.ExitStack() as on_failure:
            model = on_failure.enter_context(self._load(groups))
            self._check_files()  # they may have been replaced in between
            on_failure.pop_all()
        self.shelf.close()
        return model

    def close(self) -> None:
        """Conversions stay, for the next load."""
        self.shelf.close()

    @contextlib.contextmanager
    def files(self) -> Iterator[Model]:
        """Yield the checkpoint's own tensors, which must be those that were first loaded."""
        with self._store.load(self._path) as files:
            if files.info.version != self._version:
                raise ChangedError(f"{self._path} has changed since it was loaded: load it again")
            yield files

    def _load(self, groups: Sequence[Group]) -> Model:
        shelved = self.shelf.served()
        if not self._conversions:
            return self._store.load(self._path, groups=groups, published=shelved)
        digest = hashlib.sha256(repr((self._version, self._conversions)).encode())
        key = f"converted/{digest.hexdigest()[:32]}"
        try:
            return self._store.load(self._path, groups=groups, published=[*shelved, key])
        except (NotFoundError, DamagedError):
            return self._convert(key, groups)

    def _convert(self, key: str, groups: Sequence[Group]) -> Model:
        infos = [info_of(name, recipe.meta()) for name, recipe in self._conversions.items()]
        with self._store.draft(key, infos) as draft:
            with self.files() as files:
                for name, recipe in self._conversions.items():
                    offset = 0
                    for piece in recipe.pieces():
                        draft.write(name, piece.make(files), offset)
                        offset += piece.nbytes
            draft.commit()
            return self._store.load(self._path, groups=groups, published=[*self.shelf.served(), key])

    def _check_files(self) -> None:
        with self.files():
            pass


class Published:
    """An entry in the cache folder. Given tensors, it publishes them when it is first opened.

    Nobody could find an entry with no key again, so that one goes when this is closed or dropped, or at exit.
    """

    def __init__(self, store: Store, key: str | None, tensors: Mapping[str, torch.Tensor]) -> None:
        self._store, self._tensors, self._private = store, tensors, key is None
        self._key = f"attached/{uuid.uuid4()}" if key is None else key
        self._version: str | None = None
        self._remove: Callable[[], object] = lambda: None
        self.shelf = Shelf(store)

    def close(self) -> None:
        self.shelf.close()
        self._remove()

    def open(self, groups: Sequence[Group] | None = None) -> Model:
        tensors, self._tensors = self._tensors, {}
        if shelved := self.shelf.served():
            with self._find(None):
                model = self._store.find(self._key, groups=groups, published=shelved) or self._find(groups)
            self.shelf.close()
            return model
        if not tensors:
            return self._find(groups)
        infos = [info_of(name, tensor) for name, tensor in tensors.items()]
        with self._store.draft(self._key, infos) as draft:
            for name, tensor in tensors.items():
                if tensor.nbytes:
                    draft.write(name, tensor)
            draft.commit()
            model = self._find(groups)
        if self._private:
            self._remove = weakref.finalize(self, _remove_entry, model.info.files[0], os.getpid())
        return model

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


def _remove_entry(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child, as it exits
        with contextlib.suppress(OSError):  # then it is left to eviction
            os.unlink(path)
