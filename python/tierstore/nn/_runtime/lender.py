"""A module's dealings with the store: leases, and loading again when that is needed."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ... import BusyError, ClosedError, DamagedError, Group, Lease, Model, Selection, Store, TooLargeError
from ..._torch import torch_device
from .._convert.origin import Origin
from .swap import Swap
from .weight import Loan, Weight, starts

NO_ROOM = (TooLargeError, BusyError)


def top_budget(store: Store) -> int:
    """Return the budget of the memory that leases point into."""
    return int(store.stats()["ram_budget_bytes" if store.device == "none" else "vram_budget_bytes"])


@dataclass
class Hold:
    """A lease, and what it takes to get it again."""

    groups: Sequence[str]
    model: Model
    lease: Lease


class Lender:
    """Leases groups of one model. Whoever calls it holds `lock`."""

    def __init__(self, store: Store, origin: Origin) -> None:
        self.store, self.device = store, torch_device(store)
        self.lock = threading.RLock()
        self.holds: list[Hold] = []
        self.shown: list[Swap] = []  # whose loans the modules have now
        self.epoch = 0  # moves on whenever loans may have changed
        self._origin = origin
        self._groups: Sequence[Group] = ()
        self._members: Mapping[str, Sequence[Weight]] = {}
        self._selections: dict[Sequence[str], Selection] = {}
        # The last is in use. Any before it wait for their leases to end.
        self._models: list[Model] = []
        self._stale = False  # whether the model's memory was written to
        self._closed = False

    @property
    def model(self) -> Model:
        return self._models[-1]

    def close(self) -> None:
        for model in self._models:
            model.unload()
        self._closed = True
        self._origin.close()

    def abandon(self) -> None:
        """Close, but leave what kept views hold to be freed when they have gone."""
        for model in self._models:
            model._handle.drop()
        self.close()

    def open(self, groups: Sequence[Group], members: Mapping[str, Sequence[Weight]]) -> None:
        """Load the model in these groups. `members` has the weights of each dense one."""
        if self._closed:
            raise ClosedError("the module's weights were closed: load it again")
        self._models.append(self._origin.open(groups))
        self._groups, self._members = groups, members
        self._selections.clear()
        self.epoch += 1
        self._stale = False
        for name, weights in members.items():
            for weight in weights:
                weight.group = name
        self._retire()

    def is_shown(self, weight: Weight) -> bool:
        return any(weight in swap.loans for swap in self.shown)

    def revoke(self, weight: Weight) -> None:
        """End a loan that was misused. Memory that was written to is never leased again."""
        if loan := weight.loan:
            self._stale |= loan.was_written()
            self.epoch += 1
            weight.loan = None
            loan.revoke(self.holds[-1].lease)

    def hold(self, groups: tuple[str, ...], experts: bool = False) -> Hold:
        """Lease groups until `release`, rebuilding a damaged entry if one is in the way."""
        if self._stale:
            self.open(self._groups, self._members)
        try:
            lease = self._acquire(groups, experts)
        except DamagedError:
            self.open(self._groups, self._members)
            lease = self._acquire(groups, experts)
        hold = Hold(groups, self.model, lease)
        self.holds.append(hold)
        return hold

    def release(self, depth: int) -> None:
        """End all leases but the first `depth`."""
        while len(self.holds) > depth:
            self.holds[-1].lease.release()
            self.holds.pop()
        self._retire()

    def lend(self, hold: Hold) -> None:
        """Point the loans of a lease's weights at its memory."""
        weights = [weight for group in hold.groups for weight in self._members[group]]
        counts = [len(weight.parts()) for weight in weights]
        for weight, address in zip(weights, starts(hold.lease.addresses(), counts), strict=True):
            if (weight.loan is None or weight.loan.address != address) and not self.is_shown(weight):
                weight.loan = Loan(weight, self.store, address)

    def copy(self, weight: Weight, device: torch.device) -> torch.Tensor:
        """Read a weight from its files into memory of its own."""
        tensor = torch.empty(weight.shape, dtype=weight.dtype, device=device)
        reads = weight.reads()
        runs = tensor.view(-1).split_with_sizes([read.nbytes // weight.dtype.itemsize for read in reads])
        targets = [(read.part, run.view(read.shape)) for read, run in zip(reads, runs, strict=True)]
        try:
            self.model.copy(targets)
        except DamagedError:
            self.open(self._groups, self._members)
            self.model.copy(targets)
        return tensor

    def _acquire(self, groups: tuple[str, ...], experts: bool) -> Lease:
        try:
            if experts:  # too many combinations to remember
                return self.model.acquire(*groups)
            selection = self._selections.get(groups)
            if selection is None:
                selection = self._selections[groups] = self.model.select(*groups)
            return selection.acquire()
        except BusyError:
            if not self.holds or any(hold.model is not self.model for hold in self.holds):
                raise
            return self._step_aside(groups)

    def _step_aside(self, groups: tuple[str, ...]) -> Lease:
        """Let go of what is held and ask for everything at once, which cannot deadlock.

        Only dense groups are held while more is asked for, and they come back where they were.
        """
        everything = dict.fromkeys([*(g for hold in self.holds for g in hold.groups), *groups])
        for hold in self.holds:
            hold.lease.release()
        with contextlib.ExitStack() as together:
            try:
                together.enter_context(self.model.acquire(*everything))
            finally:
                for hold in self.holds:
                    hold.lease = self.model.acquire(*hold.groups)
            return self.model.acquire(*groups)

    def _retire(self) -> None:
        while len(self._models) > 1 and not self.holds:
            self._models.pop(0)._handle.drop()  # a kept view may still hold it
