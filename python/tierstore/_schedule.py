"""A fixed order of steps, which a CUDA graph can capture."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._abi import library
from ._calls import Handle, check, integer, query
from ._errors import NotFoundError
from ._holding import Address, Holding, parse_address

if TYPE_CHECKING:
    from ._link import Link, Stream


class Schedule(Holding):
    """From `Model.schedule`. `order` names the group of each step."""

    def __init__(self, store: Link, model: object, handle: Handle) -> None:
        raw = query(library().tierstore_schedule_info, handle)
        super().__init__(store, model, handle, raw["status"])
        self.order: list[str] = raw["order"]
        self._tensors: dict[str, list[dict[str, Any]]] = {group: [] for group in self.order}
        for tensor in raw["tensors"]:
            self._tensors.setdefault(tensor["group"], []).append(tensor)

    def tensors(self, group: str) -> list[Address]:
        """Return a group's parts, in order. Out of its turn they show other weights, unless the group is resident."""
        if group not in self._tensors:
            raise NotFoundError(f"group {group!r} not found in the schedule; its .order lists the steps")
        return [parse_address(raw, self) for raw in self._tensors[group]]

    def step(self, step: int, *, stream: Stream = None) -> None:
        """Begin a step's turn, for the work that is queued on the stream until the next step. This does not wait.

        Steps come in order, but step 0 is always in turn. The stream is by default PyTorch's current one.
        """
        store, lib = self._store, library()
        check(lib.tierstore_step(self._handle, store._stream(stream), integer("step", step, 32)))
        if store._simulated:  # its tensors are read by the host, which no stream holds up
            check(lib.tierstore_sync(store._consumer(0), None))

    def join(self) -> None:
        """Have the latest step's stream wait for the copies: after a pass, and before a capture ends or begins."""
        check(library().tierstore_join(self._handle))

    def close(self) -> None:
        """Wait for all work on the device, and free the schedule. No graph of it may be replayed afterwards."""
        self._close(library().tierstore_schedule_close)
