"""What a store's models, leases and drafts need of it: its device, and a consumer for each stream."""

from __future__ import annotations

import ctypes
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _dlpack
from ._abi import library
from ._calls import Handle, T, aside, call, check, integer, query

if TYPE_CHECKING:
    from typing import TypeAlias

    import torch

    Stream: TypeAlias = int | torch.cuda.Stream | None


class _Consumers(threading.local):
    """Each thread's consumers, by stream. They end with the thread."""

    def __init__(self) -> None:
        self.by_stream: dict[int, Handle] = {}


class _Passes(threading.local):
    """The calls of modules that a thread is inside, each with what is to be told of a request for room."""

    def __init__(self) -> None:
        self.listeners: dict[object, Callable[[object], None]] = {}


class Link:
    """An open store in the library."""

    def __init__(self, handle: Handle, connected: bool) -> None:
        self._handle, self._connected = handle, connected
        info = query(library().tierstore_store_info, handle)
        for warning in info.get("warnings", ()):
            warnings.warn(warning, RuntimeWarning, stacklevel=3)
        self.device: str = info["device"]
        self.devices: tuple[str, ...] = tuple(info["devices"])
        self.closed = False
        self._simulated = self.device.startswith("sim")
        self._gpu = int(self.device.removeprefix("cuda:")) if self.device.startswith("cuda:") else None
        self._dlpack_device = (_dlpack.CPU, 0) if self._gpu is None else (_dlpack.CUDA, self._gpu)
        self._consumers = _Consumers()
        self._passes = _Passes()

    def _need_room(self, model: object = None) -> None:
        """Have this thread's passes let go. A schedule yields only after its pass, so waiting inside would hang."""
        for listener in list(self._passes.listeners.values()):
            listener(model)

    def _top_budget(self) -> int:
        """Return the budget of the memory that leases point into."""
        budget = ctypes.c_int64()
        if self._connected:
            call(library().tierstore_budget, self._handle, out=budget)
        else:
            check(library().tierstore_budget(self._handle, None, budget))
        return budget.value

    def _ask(self, work: Callable[[], T]) -> T:
        """Make a call that is quick, unless it goes to a server that has stopped."""
        return aside(work) if self._connected else work()

    def _stream(self, stream: Stream) -> int:
        if self._gpu is None:
            return 0
        if stream is not None:
            return integer("stream", stream if isinstance(stream, int) else stream.cuda_stream)
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return 0
        # The public call makes an object each time, which a streamed forward pass would feel.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        current: int = raw(self._gpu) if raw else torch.cuda.current_stream(self._gpu).cuda_stream
        return current

    def _consumer(self, stream: int) -> Handle:
        consumers = self._consumers.by_stream
        consumer = consumers.get(stream)
        if consumer is None:
            consumer = Handle()
            check(library().tierstore_consumer_open(self._handle, stream, consumer))
            consumers[stream] = consumer
        return consumer
