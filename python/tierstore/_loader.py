"""Loading tensors that the caller owns."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from threading import Thread
from uuid import uuid4

import torch

from . import _torch
from ._abi import Wait, library
from ._calls import Path, cancel, encode_path, finish
from ._errors import ArgumentError
from ._info import TensorInfo
from ._model import Model
from ._store import Store

_BATCH_BYTES = 256 << 20
_TORCH_ALIGNMENT = 512


def load_file(
    filename: Path, device: str | int | torch.device = "cpu", *, pack: bool = False
) -> dict[str, torch.Tensor]:
    """Load the tensors of one file, as `safetensors.torch.load_file` does.

    With `pack`, a GPU is sent what `tierctl pack` has left in the cache folder.
    """
    return dict(_load(filename, _resolve(device), _BATCH_BYTES, alone=True, ahead=None, pack=pack))


def load_file_through(store: Store, filename: Path) -> dict[str, torch.Tensor]:
    # The model outlasts this call, and must not take a name that the caller may want next.
    model = _open(store, filename, alone=True, name=f"load_file-{uuid4().hex}")
    with _finally(model._handle.drop):
        return dict(_copies(model, _BATCH_BYTES, ahead=None))


def iter_tensors(
    path: Path, device: str | int | torch.device = "cpu", *, batch_bytes: int = _BATCH_BYTES, pack: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the name and tensor of each weight in a checkpoint, in the order of its files.

    The tensors are the caller's to keep. While it works through one batch, the next is being read. A batch has at most
    batch_bytes, or is one tensor.
    """
    return _load(path, _resolve(device), batch_bytes, alone=False, ahead=1, pack=pack)


def _resolve(device: str | int | torch.device) -> torch.device:
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"the device {device!r} is invalid: {error}") from None


def _load(
    path: Path, device: torch.device, batch_bytes: int, *, alone: bool, ahead: int | None, pack: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """Load through a store that lasts for this one checkpoint."""
    on_gpu = device.type == "cuda"
    pack = pack and on_gpu
    # Copies take no VRAM of the store's, but for the share of its budget that decoding gets.
    store = Store(device if on_gpu else "cpu", vram=2 << 30 if pack else 1, pack=pack)
    try:
        model = _open(store, path, alone)
    except BaseException:
        store.close()
        raise
    with _finally(lambda: model.store.close()), closing(_copies(model, batch_bytes, ahead)) as tensors:
        for name, tensor in tensors:
            yield name, tensor if on_gpu else tensor.to(device)


def _open(store: Store, path: Path, alone: bool, name: str | None = None) -> Model:
    return store._model(library().tierstore_load, encode_path(path), {"alone": alone, "name": name}, None)


@contextmanager
def _finally(clean_up: Callable[[], None]) -> Iterator[None]:
    """Unmapping the files and unpinning the staging memory take a fifth of a load's time, so a thread does that.

    clean_up must refer to the model: were it dropped here, it would be unmapped here.
    """
    try:
        yield
    except BaseException:
        clean_up()
        raise
    try:
        Thread(target=clean_up, name="tierstore-close", daemon=False).start()
    except RuntimeError:  # the interpreter is ending
        clean_up()


def _copies(model: Model, batch_bytes: int, ahead: int | None) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Each batch is allocated while those before it are being filled: on a GPU, allocating is slow."""
    batches: deque[_Batch] = deque()

    def deliver(keep: int) -> Iterator[tuple[str, torch.Tensor]]:
        while len(batches) > keep:
            tensors = batches[0].wait()
            while tensors:
                yield tensors.popleft()
            batches.popleft()

    try:
        for infos in _split(model.info.tensors.values(), batch_bytes):
            batches.append(_Batch(infos, _torch.torch_device(model.store)))
            batches[-1].start(model)
            if ahead is not None:
                yield from deliver(keep=ahead)
        yield from deliver(keep=0)
    finally:
        for batch in reversed(batches):
            batch.cancel()


def _split(infos: Iterable[TensorInfo], most: int) -> Iterator[list[TensorInfo]]:
    batch: list[TensorInfo] = []
    size = 0
    for info in infos:
        if batch and size + info.nbytes > most:
            yield batch
            batch, size = [], 0
        batch.append(info)
        size += info.nbytes
    if batch:
        yield batch


def _grow_pool(device: torch.device, nbytes: int) -> None:
    """Have PyTorch ask the driver once, and not for each tensor: every such call holds up the queueing of copies."""
    with suppress(torch.cuda.OutOfMemoryError):  # the tensors may still fit one by one
        torch.empty(nbytes, dtype=torch.uint8, device=device)


class _Batch:
    """New tensors, and the copy that fills them in the background."""

    def __init__(self, infos: list[TensorInfo], device: torch.device) -> None:
        self._wait = Wait(timeout_ms=0)
        self._tensors: deque[tuple[str, torch.Tensor]] = deque()
        if device.type == "cuda" and len(infos) > 1:
            _grow_pool(device, sum(info.nbytes + _TORCH_ALIGNMENT for info in infos))
        for info in infos:
            dtype, shape = _torch.layout(info)
            self._tensors.append((info.name, torch.empty(shape, dtype=dtype, device=device)))

    def start(self, model: Model) -> None:
        self._arguments = model._copy_arguments(self._tensors, None)
        self._status = library().tierstore_copy(*self._arguments, self._wait)
        if not self._wait.pending:
            finish(self._status, self._wait)  # raises now, while the message is this call's

    def wait(self) -> deque[tuple[str, torch.Tensor]]:
        finish(self._status, self._wait)
        return self._tensors

    def cancel(self) -> None:
        cancel(self._wait)

    # If a second Ctrl-C cuts the clean-up short, the copy must still end before its tensors do.
    __del__ = cancel
