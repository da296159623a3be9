"""A checkpoint in a store."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from ._abi import Target, library
from ._calls import Handle, Path, call, check, encode, encode_json, encode_names, encode_path, integer, listed, query
from ._errors import ArgumentError, ClosedError
from ._info import Group, Part, bounds, define, parse_info
from ._lease import Lease, Selection
from ._schedule import Schedule
from ._table import ExpertTable

if TYPE_CHECKING:
    import torch

    from ._link import Stream
    from ._store import Store


class Model:
    """A checkpoint in a store, from `Store.load`, `find` or `publish`. It is safe for use from many threads.

    `least_budget` is the least budget of the top tier under which each group can be acquired by itself.
    """

    def __init__(self, store: Store, handle: Handle) -> None:
        self._handle = handle
        self.store = store
        raw = query(library().tierstore_model_info, handle)
        self.info = parse_info(raw)
        self.name = self.info.name
        self.least_budget: int = raw["least_budget"]

    def acquire(self, *groups: str, stream: Stream = None) -> Lease:
        """Lease the groups, all or none, waiting for room if need be.

        The lease is for work on the stream, which by default is PyTorch's current one.
        """
        return Selection(self, groups).acquire(stream=stream)

    def select(self, *groups: str) -> Selection:
        """Prepare groups for acquiring many times."""
        return Selection(self, groups)

    def prefetch(self, *groups: str, stream: Stream = None) -> None:
        """Hint that this thread will soon acquire the groups. A steady order of layers needs no hint."""
        consumer = self.store._consumer(self.store._stream(stream))
        self.store._ask(lambda: check(library().tierstore_prefetch(consumer, self._handle, *encode_names(groups))))

    def copy(self, targets: Iterable[tuple[Part | str, torch.Tensor]], *, stream: Stream = None) -> None:
        """Fill contiguous tensors with the parts' bytes, uncast, and keep nothing. One call for many is fastest."""
        targets = list(targets)  # keeps the tensors alive
        call(library().tierstore_copy, *self._copy_arguments(targets, stream))

    def schedule(
        self,
        order: Iterable[str] = (),
        *,
        groups: Iterable[Group] = (),
        resident: Iterable[str] = (),
        sparse: Iterable[str] = (),
        rows: Mapping[str, int] | None = None,
        vram: int | str | None = None,
        yields: bool = False,
    ) -> Schedule:
        """Decide what stays in VRAM and what streams from pinned RAM, and return once all of it has been read.

        The default order is the one that this thread has been seen to repeat, and else the dense groups' own.
        `groups` replace the model's. `resident` groups stay raw in VRAM, and `sparse` ones may be read in RAM.
        `rows` says how many rows are multiplied with a group, so that copies run beside the steps that compute
        for long. `vram` is the most that it may take. One that `yields` closes itself as soon as anything else
        needs room, and cannot be captured.
        """
        if not isinstance(rows, Mapping | None):
            raise ArgumentError("rows must map the names of groups to counts, such as {'layers.0': 4096}")
        options = {
            "order": listed("order", order),
            "groups": [define(group, lambda: self.info) for group in groups],
            "resident": listed("resident", resident),
            "sparse": listed("sparse", sparse),
            "rows": dict(rows or {}),
            "vram": vram,
            "yield": bool(yields),
        }
        handle, consumer = Handle(), self.store._consumer(self.store._stream(None))
        self.store._need_room(self)
        call(library().tierstore_schedule_open, consumer, self._handle, encode_json(options), out=handle)
        return Schedule(self.store, self, handle)

    def expert_table(
        self,
        layers: Iterable[Sequence[str]] = (),
        *,
        groups: Iterable[Group] = (),
        joined: Iterable[Sequence[int]] | None = None,
        vram: int | str | None = None,
        slots: int = 0,
        yields: bool = False,
    ) -> ExpertTable:
        """Read a mixture's experts into pinned RAM, and take VRAM for slots that the device fills itself.

        Each layer names a group for each of its experts; the default is all expert groups. For each layer,
        `joined` says how many consecutive parts make each stack. `slots` is how many experts are to lie raw
        before any lies packed in VRAM. The other options are those of `schedule`.
        """
        described: list[dict[str, object]] = [{"experts": listed("a layer", layer)} for layer in layers]
        if joined is not None:
            if len(joined := list(joined)) != len(described):
                raise ArgumentError(f"joined has {len(joined)} entries, and needs one for each of the layers")
            described = [layer | {"joined": list(counts)} for layer, counts in zip(described, joined, strict=True)]
        defined = [define(group, lambda: self.info) for group in groups]
        options = {"layers": described, "groups": defined, "vram": vram, "slots": slots, "yield": bool(yields)}
        handle, consumer = Handle(), self.store._consumer(self.store._stream(None))
        self.store._need_room(self)
        call(library().tierstore_table_open, consumer, self._handle, encode_json(options), out=handle)
        return ExpertTable(self.store, self, handle)

    def pin(self, *groups: str) -> None:
        """Load the groups, or with none named the whole model, and keep them in the top tier."""
        self.store._need_room()
        call(library().tierstore_pin, self._handle, *encode_names(groups))

    def unpin(self, *groups: str) -> None:
        """Let the groups, or with none named the whole model, be evicted again."""
        self.store._ask(lambda: check(library().tierstore_unpin(self._handle, *encode_names(groups))))

    def sleep(self, to: Literal["ram", "nvme"] = "ram") -> None:
        """Move the model down a tier or two, and return its device memory to the driver."""
        self.store._need_room()
        call(library().tierstore_sleep, self._handle, encode(to))

    def wake(self) -> None:
        """Bring back as much as fits, dense groups at their old addresses."""
        self.store._need_room()
        call(library().tierstore_wake, self._handle)

    def pack(self) -> None:
        """Pack now what a store with pack=True would pack in the background."""
        call(library().tierstore_pack, self._handle)

    def pull(self) -> None:
        """Fetch an hf:// or s3:// model into the cache folder, ahead of need."""
        call(library().tierstore_pull, self._handle)

    def save_files(self, folder: Path, *patterns: str) -> None:
        """Copy into a folder those of an hf:// or s3:// model's files that match a pattern, such as "tokenizer*"."""
        call(library().tierstore_save_files, self._handle, encode_path(folder), *encode_names(patterns))

    def set_priority(self, priority: int) -> None:
        """Weights of lower priority are evicted first."""
        priority = integer("priority", priority, 32)
        self.store._ask(lambda: check(library().tierstore_set_priority(self._handle, priority)))

    def unload(self) -> None:
        """Free the model, or raise LeasedError while a lease or an exported tensor holds it."""
        with suppress(ClosedError):
            call(library().tierstore_unload, self._handle)

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        """Free the model, at once or when its last lease and exported tensor have gone."""
        self._handle.drop()

    def __repr__(self) -> str:
        return f"<Model {self.name} on {self.store.device}>"

    def _copy_arguments(
        self, targets: Sequence[tuple[Part | str, torch.Tensor]], stream: Stream
    ) -> tuple[Handle, Handle, ctypes.Array[Target], int]:
        from . import _torch

        array = (Target * len(targets))()
        for target, (part, tensor) in zip(array, targets, strict=True):
            name, span = bounds(part, lambda: self.info)
            target.tensor, target.buffer = encode(name), _torch.buffer(self.store, name, tensor)
            if not _torch.is_plain(tensor):
                raise ArgumentError(f"the target of {name!r} is not contiguous")
            if span:
                target.sliced, target.dim = 1, integer("dim", span[0], 32)
                target.start, target.stop = integer("start", span[1]), integer("stop", span[2])
        return self.store._consumer(self.store._stream(stream)), self._handle, array, len(array)
