"""Copying a model's tensors into PyTorch's memory, a batch at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from threading import Thread

import torch

from . import _torch
from ._abi import Wait, library
from ._calls import cancel, finish
from ._info import TensorInfo
from ._model import Model

BATCH_BYTES = 256 << 20
_TORCH_ALIGNMENT = 512


@contextmanager
def cleaning_up(clean_up: Callable[[], None]) -> Iterator[None]:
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


def copies(model: Model, batch_bytes: int, ahead: int | None) -> Generator[tuple[str, torch.Tensor], None, None]:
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
