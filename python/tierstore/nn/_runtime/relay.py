"""The modules of a pipeline, which take turns with one budget."""

from __future__ import annotations

import contextlib
import enum
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ... import Error, Model
from .streamer import Streamer

# What is fetched ahead leaves the rest of the budget for the gaps between blocks.
_FULL = 0.9
# Leases need room for so many of their largest group.
_LEASED_GROUPS = 3


class Role(enum.Enum):
    ONCE = enum.auto()  # an encoder or a decoder
    LOOP = enum.auto()  # a denoiser
    GUIDE = enum.auto()  # called at each of a denoiser's steps, as a ControlNet is


@dataclass(eq=False)
class _Seat:
    relay: Relay
    streamer: weakref.ref[Streamer]
    role: Role
    nbytes: int

    def run(self, work: Callable[[], Any]) -> Any:
        return self.relay.run(self, work)

    def pause(self) -> None:
        self.relay.stop()


class Relay:
    """Fetches the next module while one runs. It keeps none of them alive.

    With the store to itself, it lets each loop keep its schedule, which sleeps while the others run.
    """

    def __init__(self, roles: Mapping[Streamer, Role], owns_store: bool) -> None:
        self._seats = [_Seat(self, weakref.ref(each), role, each.nbytes) for each, role in roles.items()]
        self._owns_store = owns_store
        self._lock = threading.RLock()
        self._running: _Seat | None = None
        self._fetch: _Fetch | None = None
        for seat, streamer in self._present():
            streamer.seat = seat
            if self._beside(seat):
                streamer.lender.share = partial(self._share, seat)
            if streamer.scheduler and owns_store:
                streamer.scheduler.loops = seat.role is not Role.ONCE

    def stop(self) -> None:
        """End the fetching. When this returns, it holds no lease."""
        fetch, self._fetch, self._running = self._fetch, None, None
        if fetch:
            fetch.stop()

    def _present(self, seats: Sequence[_Seat] | None = None) -> Iterator[tuple[_Seat, Streamer]]:
        for seat in self._seats if seats is None else seats:
            if (streamer := seat.streamer()) and not streamer.lender.is_closed:
                yield seat, streamer

    def _beside(self, seat: _Seat) -> list[_Seat]:
        """Return those that are called between two of its calls."""
        if seat.role is Role.ONCE:
            return []
        guides = [other for other in self._seats if other.role is Role.GUIDE and other is not seat]
        loops = [other for other in self._seats if other.role is Role.LOOP and seat.role is Role.GUIDE]
        return guides + sorted(loops, key=lambda other: other.nbytes)[-1:]

    def _share(self, seat: _Seat, budget: int) -> int:
        others = [streamer for _, streamer in self._present(self._beside(seat))]
        total = seat.nbytes + sum(other.nbytes for other in others)
        theirs = (
            max(budget * other.nbytes // total, _LEASED_GROUPS * other.lender.model.least_budget) for other in others
        )
        return max(budget - sum(theirs), 1)

    def run(self, seat: _Seat, work: Callable[[], Any]) -> Any:
        with self._lock:
            for _, streamer in self._present([seat]):
                if self._owns_store:
                    streamer.lender.store._passes.listeners[self] = self._make_way
                if seat is not self._running and (seat.role is not Role.GUIDE or not self._is_looping()):
                    self._hand_over(seat, streamer)
            return work()

    def _is_looping(self) -> bool:
        return self._running is not None and self._running.role is not Role.ONCE

    def _hand_over(self, seat: _Seat, streamer: Streamer) -> None:
        self.stop()
        store, together = streamer.lender.store, [seat, *self._beside(seat)]
        loops = sum(other.nbytes for other in self._seats if other.role is not Role.ONCE)
        for other, resting in self._present():
            if not _take_turns(seat, other):  # a second denoiser needs the RAM of the first, unless both fit
                _rest(resting, keep_ram=seat.role is Role.ONCE or loops <= store.stats()["ram_budget_bytes"])
        later = [each for each in self._seats[self._seats.index(seat) + 1 :] if each.role is not Role.GUIDE]
        if seat.role is not Role.GUIDE and not store._connected:  # a server's memory is not ours to arrange
            for _, following in itertools.islice(self._present(later), 1):
                spare = int(streamer.lender.budget() * _FULL) - sum(other.nbytes for other in together)
                self._fetch = _Fetch(following, spare)
        self._running = seat

    def _make_way(self, model: object) -> None:
        """Hear that this thread is about to ask the store for room, for a model or else for any purpose."""
        asking = next((seat for seat, streamer in self._present() if streamer.lender.model is model), None)
        for seat, streamer in self._present():
            if asking is None or not _take_turns(asking, seat):
                _rest(streamer, keep_ram=asking is not None)


def _take_turns(one: _Seat, other: _Seat) -> bool:
    roles = {one.role, other.role}
    return one is other or (Role.GUIDE in roles and Role.ONCE not in roles)


def _rest(streamer: Streamer, keep_ram: bool) -> None:
    scheduler, lock = streamer.scheduler, streamer.lender.lock
    if scheduler and scheduler.turns and lock.acquire(blocking=False):
        try:
            scheduler.rest(keep_ram)
        finally:
            lock.release()


class _Fetch:
    """Brings a module to RAM in the background, and as much of it to the top tier as there is room to spare."""

    def __init__(self, streamer: Streamer, spare: int) -> None:
        self._leasing, self._stopped = threading.Lock(), False
        if streamer.scheduler and streamer.scheduler.turns:  # which has its own copy
            return
        model, device = streamer.lender.model, streamer.lender.device
        groups = [group for group in model.info.groups if not group.expert]
        sizes = itertools.accumulate(group.nbytes for group in groups)
        names = [group.name for group, size in zip(groups, sizes, strict=True) if size <= spare]
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        work = partial(self._run, model, names, len(names) < len(groups), stream)
        threading.Thread(target=work, name="tierstore-fetch", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        with self._leasing:
            pass

    def _run(self, model: Model, groups: Sequence[str], park: bool, stream: torch.cuda.Stream | None) -> None:
        with contextlib.suppress(Error):  # the module's own call raises what still matters
            if park and not self._stopped:
                model.sleep("ram")
            for group in groups:
                with self._leasing:
                    if self._stopped:
                        return
                    model.acquire(group, stream=stream).release()
