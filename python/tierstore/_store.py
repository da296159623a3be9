"""The store."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, Literal
from uuid import uuid4

from ._abi import Weight, library
from ._calls import Handle, Path, aside, call, check, encode, encode_json, encode_path, listed, query
from ._draft import Draft
from ._errors import ArgumentError, ClosedError, LeasedError, NotFoundError
from ._info import Group, Info, TensorInfo, define
from ._link import Link
from ._model import Model

if TYPE_CHECKING:
    import torch

    from ._link import Stream

Size = int | str


class Store(Link):
    """Holds models under a VRAM budget for each of its devices, and one for RAM. It is safe for use from many threads.

    The device is "auto", "cuda", "cuda:N", "cpu" (or "none") or "sim". Sizes are bytes, or text such as "8GiB" or
    "50%". Memory is taken only as weights are acquired. `trace` names a file to record for `tierctl simulate`.
    With `pack`, floats move in a smaller, lossless form, which is kept in the cache folder.
    `socket` lets `tierctl` inspect and steer the store: a path, or True for where it looks by default.
    `client_vram` is the most that one client of that socket may lease and pin.
    `metrics` is a HOST:PORT at which Prometheus can read the figures.

    Several devices are a list, "cuda:0,cuda:1" or "all". `devices` names them, and `device` is the first, where
    leases point. For another, see `on`.
    """

    _whole: Store | None = None  # of which this is a view

    def __init__(
        self,
        device: str | int | torch.device | Sequence[str | int | torch.device] = "auto",
        vram: Size | None = None,
        ram: Size | None = None,
        cache_dir: Path | None = None,
        cache_size: Size | None = None,
        trace: Path | None = None,
        *,
        pack: bool = False,
        socket: Path | bool | None = None,
        reads: Literal["nomap", "auto", "buffered"] = "auto",
        client_vram: Size | None = None,
        metrics: str | None = None,
    ) -> None:
        options = {
            "device": _device_list(device),
            "vram": vram,
            "ram": ram,
            # Go reads the environment once, as it is loaded, and would miss a later change.
            "cache_dir": _absolute(cache_dir or os.environ.get("TIERSTORE_CACHE_DIR") or None),
            "cache_size": cache_size,
            "trace": _absolute(trace),
            "pack": bool(pack),
            "socket": _socket(socket),
            "reads": reads,
            "client_vram": client_vram,
            "metrics": metrics,
        }
        handle = Handle()
        check(library().tierstore_open(encode_json(options), handle))
        super().__init__(handle, connected=False)
        self._views: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()
        if trace is not None:
            atexit.register(_end_trace, weakref.ref(self))

    def on(self, device: str | int | torch.device) -> Store:
        """Return the store as one of its `devices` sees it.

        The view's models are placed and leased on that device alone, and its VRAM budget and figures are that
        device's. Closing it closes the store.
        """
        name, whole = _device_name(device), self._whole or self
        if name == "auto":
            name = self.devices[0]
        if self.devices == (name,):
            return self
        view = whole._views.get(name)
        if view is None:
            handle = Handle()
            check(library().tierstore_on(whole._handle, encode(name), handle))
            view = _adopt(handle, whole._connected)
            view._whole, view.closed, view._passes = whole, whole.closed, whole._passes
            view = whole._views.setdefault(name, view)
        return view

    def load(
        self,
        path: Path,
        *,
        name: str | None = None,
        groups: Iterable[Group] | None = None,
        published: Iterable[str] = (),
        priority: int = 0,
    ) -> Model:
        """Read a checkpoint's headers; weights move when they are acquired.

        `groups` replace those derived from tensor names. The tensors under the `published` keys join the checkpoint's.
        """
        keys = [published] if isinstance(published, str) else list(published)
        options = {"name": name, "priority": priority, "with": keys}
        return self._model(library().tierstore_load, encode_path(path), options, groups)

    def load_file(self, filename: Path) -> dict[str, torch.Tensor]:
        """Do as `tierstore.load_file` does, to the store's device. The tensors are the caller's, outside the budgets.

        The staging memory stays pinned and the decoder loaded, so each later file starts sooner.
        """
        from . import _batches

        # The model outlasts this call, and must not take a name that the caller may want next.
        model = self._open(filename, alone=True, name=f"load_file-{uuid4().hex}")
        with _batches.cleaning_up(model._handle.drop):
            return dict(_batches.copies(model, _batches.BATCH_BYTES, ahead=None))

    def find(
        self, key: str, *, name: str | None = None, groups: Iterable[Group] | None = None, published: Iterable[str] = ()
    ) -> Model | None:
        """Load what was published under the key, and under further keys, or return None if any must be made again."""
        find, groups = library().tierstore_find, list(groups or ())
        options = {"name": name, "with": listed("published", published)}
        with suppress(NotFoundError):
            return self._model(find, encode(key), options, groups)
        if not groups:
            return None
        entry = self.find(key, published=options["with"] or ())
        if entry is None:
            return None
        with entry:  # so what was missing is one of the groups' tensors, which this raises
            return self._model(find, encode(key), options, groups)

    def publish(self, key: str, tensors: Mapping[str, torch.Tensor], *, stream: Stream = None) -> Model:
        """Write CPU or CUDA tensors to the cache folder under the key, all or nothing, and load them as a model."""
        from . import _torch

        plain = {name: _torch.plain(name, tensor) for name, tensor in tensors.items()}
        weights = (Weight * len(plain))()
        for weight, (name, tensor) in zip(weights, plain.items(), strict=True):
            shape = _torch.file_shape(tensor)
            weight.name, weight.dtype = encode(name), encode(_torch.file_dtype(tensor.dtype))
            weight.shape, weight.rank = (ctypes.c_int64 * len(shape))(*shape), len(shape)
            weight.buffer = _torch.buffer(self, name, tensor)
        handle, consumer = Handle(), self._consumer(self._stream(stream))
        call(library().tierstore_publish, consumer, encode(key), weights, len(weights), out=handle)
        return Model(self, handle)

    def draft(self, key: str, infos: Iterable[TensorInfo], *, stream: Stream = None) -> Draft:
        """Begin to publish piece by piece."""
        return Draft(self, key, infos, self._stream(stream))

    def stats(self) -> dict[str, Any]:
        """Return the counters and gauges."""
        snapshot: dict[str, Any] = self._ask(lambda: query(library().tierstore_stats, self._handle))
        return snapshot

    def set_budget(self, vram: Size | None = None, ram: Size | None = None) -> None:
        """Change either budget. When this returns, what was over it has been given back."""
        self._need_room()
        call(library().tierstore_set_budget, self._handle, encode_json({"vram": vram, "ram": ram}))

    def close(self) -> None:
        """Free everything. While a lease or an exported tensor is out, refuse new work and raise LeasedError."""
        whole = self._whole or self
        for store in (whole, *whole._views.values()):
            store.closed = True
        try:
            with suppress(ClosedError):
                self._ask(lambda: check(library().tierstore_close(self._handle)))
        except LeasedError as error:
            raise LeasedError(f"{error} (a tensor taken from a lease holds it until that is deleted)") from None

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        """Free everything, at once or when the last lease and exported tensor have gone."""
        try:
            self.close()
        except LeasedError:
            (self._whole or self)._handle.drop()

    def __repr__(self) -> str:
        return f"<Store on {','.join(self.devices)}{', closed' if self.closed else ''}>"

    def _open(self, path: Path, alone: bool, name: str | None = None) -> Model:
        return self._model(library().tierstore_load, encode_path(path), {"alone": alone, "name": name}, None)

    def _model(
        self, load: Callable[..., int], source: bytes, options: Mapping[str, object], groups: Iterable[Group] | None
    ) -> Model:
        @cache
        def info() -> Info:
            with self._model(load, source, {**options, "name": None}, None) as whole:
                return whole.info

        handle = Handle()
        defined = [define(group, info) for group in groups or ()]
        call(load, self._handle, source, encode_json({**options, "groups": defined}), out=handle)
        return Model(self, handle)


def _adopt(handle: Handle, connected: bool) -> Store:
    store = Store.__new__(Store)
    Link.__init__(store, handle, connected)
    store._views = weakref.WeakValueDictionary()
    return store


def _device_list(devices: str | int | torch.device | Sequence[str | int | torch.device]) -> str:
    if isinstance(devices, str):
        devices = [name.strip() for name in devices.split(",")]
    elif not isinstance(devices, Sequence):
        devices = [devices]
    if not devices:
        raise ArgumentError("the list of devices is empty; name one at least, or use 'auto'")
    return ",".join("all" if device == "all" else _device_name(device) for device in devices)


def _device_name(device: str | int | torch.device) -> str:
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if "," in name or name == "all":
        raise ArgumentError(f"{name!r} stands for several devices; name one, such as 'cuda:1'")
    kind = name.partition("#")[0].partition(":")[0]
    if kind == "cpu":
        return "none"
    if name == "cuda":
        torch = sys.modules.get("torch")
        return f"cuda:{torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0}"
    if kind not in ("cuda", "sim") and name not in ("auto", "none"):
        raise ArgumentError(f"the device is {name!r}; use 'auto', 'cuda', 'cuda:N', 'cpu' or 'sim'")
    return name


def _absolute(path: Path | None) -> str | None:
    return None if path is None else os.path.abspath(os.path.expanduser(os.fsdecode(path)))


def connect(socket: Path | None = None, device: str | int | torch.device = "auto") -> Store:
    """Return a store whose weights belong to `tierctl serve`, at the socket or where tierctl looks by default.

    Processes that load the same model share one copy, which outlasts them. Its memory is mapped read-only.
    `device` chooses among the server's, where the default is its first. A GPU is named as this process numbers it.
    """
    path = _absolute(socket or os.environ.get("TIERSTORE_SOCKET") or None)
    name, handle = encode(_device_name(device)), Handle()
    aside(lambda: check(library().tierstore_connect_to(path and encode_path(path), name, handle)))
    return _adopt(handle, connected=True)


def _socket(socket: Path | bool | None) -> str | bool:
    if socket is True:
        return _absolute(os.environ.get("TIERSTORE_SOCKET") or None) or True
    return _absolute(socket or None) or False


def _end_trace(reference: weakref.ref[Store]) -> None:
    """Stores are otherwise left to the system at exit, which would cut a trace short."""
    if store := reference():
        store._handle.drop()
