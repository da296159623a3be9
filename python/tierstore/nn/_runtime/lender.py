"""A module's dealings with the store: leases, and loading again when that is needed."""

from __future__ import annotations

import contextlib
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ... import BusyError, ClosedError, DamagedError, Group, Lease, Model, Selection, Store, TooLargeError
from ..._torch import torch_device
from .._convert.origin import Origin
from .cleanup import ensure
from .hold import Hold, LeaseHold
from .plan import Plan
from .swap import Swap, Unit
from .weight import Loan, Weight

T = TypeVar("T")

NO_ROOM = (TooLargeError, BusyError)


class Lender:
    """Leases groups of one model. Whoever calls it holds `lock`, best through `scoped`, and keeps no lease beyond that.

    Ctrl-C can strike between any two steps. So all that must be undone is on the one stack of
    holds, where it stays until it has been, and undoing it twice is harmless.
    """

    def __init__(self, store: Store, origin: Origin) -> None:
        self.store, self.device = store, torch_device(store)
        self.lock = threading.RLock()
        # Whether this thread holds the lock. Unlike a flag of our own, no interrupt leaves it wrong.
        self.is_entered: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        self._holds: list[Hold] = []
        self.shows_whole = False  # whether the modules have all their weights
        self.last_budget = 0
        self.misuses = 0  # how many calls have kept a weight, written to one, or asked the store for other room
        self.out_of_turn = 0  # how often a placeholder was read in a schedule's pass
        self.on_read: Callable[[Weight], None] | None = None
        self.share: Callable[[int], int] | None = None  # its part of a budget, if others run between its calls
        self._origin = origin
        self._layout: tuple[Plan, Sequence[Group]] = (Plan(), ())
        self._selections: dict[Sequence[str], Selection] = {}
        self._prepared: weakref.WeakSet[Unit] = weakref.WeakSet()  # the units that keep a swap
        # The last is in use. Any before it wait for their leases to end.
        self._models: list[Model] = []
        self._stale = False  # whether the model's memory was written to, or its loading was cut short
        self.is_closed = False

    @property
    def model(self) -> Model:
        return self._models[-1]

    def budget(self) -> int:
        """Return the budget of the memory that leases point into."""
        self.last_budget = self.store._top_budget()
        return self.last_budget

    def part_of(self, budget: int) -> int:
        return self.share(budget) if self.share else budget

    def amend(self, values: Mapping[Weight, torch.Tensor], experts: Callable[[], Sequence[Group]]) -> None:
        """Give weights other values, as they lie in memory. The model is loaded again when it is next needed."""
        shelf = self._origin.shelf
        reads = shelf.keep({weight.name: tensor for weight, tensor in values.items()})
        self._stale = True
        for weight in values:
            shelf.serve(weight.name, [reads[weight.name]])
            weight.recipe, weight.loan = reads[weight.name], None
        if any(weight.group is None for weight in values):
            self._layout = self._layout[0], experts()

    def close(self) -> None:
        for model in self._models:
            model.unload()
        self.is_closed = True
        self._origin.close()

    def abandon(self) -> None:
        """Close, but leave what kept views hold to be freed when they have gone."""
        for model in self._models:
            model.__exit__()
        self.close()

    def open(self, plan: Plan, experts: Sequence[Group]) -> None:
        """Load the model in the plan's groups and the experts'."""
        if self.is_closed:
            raise ClosedError("the module's weights were closed: load it again")
        model = self._origin.open([*plan.groups(), *experts])
        self._stale = True
        self._layout = (plan, experts)
        self._models.append(model)
        self._selections.clear()
        self._forget_swaps()
        for name, weights in plan.members.items():
            for weight in weights:
                weight.group = name
        self._stale = False
        self._retire()

    def plan(self) -> Plan:
        """Return the plan whose groups can be held."""
        self._refresh()
        return self._layout[0]

    def scoped(self, work: Callable[..., T], *args: Any) -> T:
        """Do some work under the lock, and end every lease that it took, however it ends."""
        if self.is_entered():
            depth = len(self._holds)
            return ensure(lambda: work(*args), lambda: self.release(depth))
        try:
            with self.lock:
                if self._holds:  # one interrupt came hard upon another
                    self.release(0)
                return ensure(lambda: work(*args), lambda: self.release(0))
        except BaseException:
            while self.is_entered():  # even `with` has a gap, just before it exits
                self.lock.release()
            raise

    def depth(self) -> int:
        """Return what to give `release`, to end the leases that are taken from now on."""
        return len(self._holds)

    def in_pass(self) -> bool:
        """Tell whether a schedule's pass is under way."""
        return bool(self._holds) and not isinstance(self._holds[0], LeaseHold)

    def push(self, hold: Hold) -> Hold:
        """Keep a hold until `release`."""
        self._holds.append(hold)
        return hold

    def hold(self, groups: tuple[str, ...], experts: bool = False) -> LeaseHold:
        """Lease groups until `release`, rebuilding a damaged entry if one is in the way."""
        if self.in_pass():
            self.out_of_turn += 1
            raise BusyError("the pass of a schedule has the room")  # and a lease would wait for it to end
        self._refresh()
        try:
            return self.despite_damage(lambda: self._lease(groups, experts))
        except BaseException as error:
            # A lease on its way to the stack would live as long as the traceback, which a notebook keeps.
            traceback.clear_frames(error.__traceback__)
            raise

    def _lease(self, groups: tuple[str, ...], experts: bool) -> LeaseHold:
        hold = LeaseHold(groups, self._acquire(groups, experts), self.model, self._layout[0].members)
        self._holds.append(hold)
        return hold

    def release(self, depth: int) -> None:
        """End all leases but the first `depth`."""
        while len(self._holds) > depth:
            hold = self._holds[-1]
            if hold.swap:
                self._end_swap(hold, hold.swap, hold.swap.end())
            hold.end()
            self._holds.pop()
        self._retire()

    def show(self, hold: Hold, unit: Unit, apart: bool = False) -> None:
        """Put a hold's tensors in place of the unit's placeholders, until `hide` or `release`.

        A unit that is `apart` shares no weight with any that is shown.
        """
        if not apart and any(
            other.swap for other in self._holds
        ):  # one unit calls another, and may share weights with it
            self._lend(hold)
            hold.swap = Swap([binding for binding in unit.bindings if not self.is_shown(binding.weight)])
        else:
            if unit.swap is None:
                self._lend(hold)
                self._prepared.add(unit)
                unit.swap = Swap(unit.bindings)
            hold.swap = unit.swap
        hold.swap.begin()
        self.shows_whole = unit.is_whole

    def hide(self, hold: Hold, output: Any = None) -> Any:
        """Put the placeholders back, and return an output that needs no lease."""
        if swap := hold.swap:
            if misused := swap.end():
                output = swap.rescue(output, misused)
            self._end_swap(hold, swap, misused)
        return output

    def hide_unless_held(self, hold: Hold) -> bool:
        """Put the placeholders back, unless a weight is still held and none was written to. Report which."""
        if swap := hold.swap:
            misused = swap.end()
            if misused and not any(swap.loans[weight].was_written() for weight in misused):
                swap.resume()
                return False
            if misused:
                swap.rescue(None, misused)  # which raises
            self._end_swap(hold, swap, misused)
        return True

    def is_in_use(self) -> bool:
        """Tell whether any code holds a weight that is shown."""
        return any(hold.swap and hold.swap.is_in_use() for hold in self._holds)

    def read(self, weight: Weight) -> torch.Tensor:
        """Return a weight's values, good until `release`. They are a copy, if there is no room to lease them."""
        if self.on_read:
            self.on_read(weight)
        loan = self.shown_loan(weight)
        if loan is None:
            self._refresh()  # which may rename its group
            if weight.group is not None:
                with contextlib.suppress(*NO_ROOM):
                    self._lend(self.hold((weight.group,)))
                    loan = weight.loan
        return loan.alias.detach() if loan else self.copy(weight, self.device)

    def copy(self, weight: Weight, device: torch.device) -> torch.Tensor:
        """Read a weight from its files into memory of its own."""
        return weight.arranged(self.copy_as_stored(weight, device))

    def copy_as_stored(self, weight: Weight, device: torch.device) -> torch.Tensor:
        tensor = torch.empty(weight.shape, dtype=weight.dtype, device=device)
        reads = weight.reads()
        if reads[0].tensor not in self.model.info.tensors:  # it has been amended
            self._refresh()
        runs = tensor.view(-1).split_with_sizes([read.nbytes // weight.dtype.itemsize for read in reads])
        targets = [(read.part, run.view(read.shape)) for read, run in zip(reads, runs, strict=True)]
        self.despite_damage(lambda: self.model.copy(targets))
        return tensor

    def despite_damage(self, work: Callable[[], T]) -> T:
        """Do some work that reads `model`, and again after rebuilding a damaged entry if one is in the way."""
        try:
            return work()
        except DamagedError:
            self.open(*self._layout)
            return work()

    def _refresh(self) -> None:
        if self._stale:
            self.open(*self._layout)

    def is_shown(self, weight: Weight) -> bool:
        return self.shown_loan(weight) is not None

    def shown_loan(self, weight: Weight) -> Loan | None:
        for hold in self._holds:
            if hold.swap and (loan := hold.swap.loans.get(weight)):
                return loan
        return None

    def _lend(self, hold: Hold) -> None:
        """Point the loans of a hold's weights at its memory."""
        for weight, address in hold.addresses():
            if (weight.loan is None or weight.loan.address != address) and not self.is_shown(weight):
                weight.loan = Loan(weight, self.store, address)

    def _end_swap(self, hold: Hold, swap: Swap, misused: list[Weight]) -> None:
        """End the loans that were misused. Memory that was written to is never leased again."""
        self.shows_whole = False
        if misused:
            self.misuses += 1
            self._forget_swaps()
        for weight in misused:
            loan = swap.loans[weight]
            self._stale |= loan.was_written() and not hold.mend()
            weight.loan = None
            loan.revoke(hold.keeper)
        hold.swap = None

    def _forget_swaps(self) -> None:
        for unit in list(self._prepared):
            unit.swap = None
        self._prepared.clear()

    def _acquire(self, groups: tuple[str, ...], experts: bool) -> Lease:
        try:
            if experts:  # too many combinations to remember
                return self.model.acquire(*groups)
            selection = self._selections.get(groups)
            if selection is None:
                selection = self._selections[groups] = self.model.select(*groups)
            return selection.acquire()
        except BusyError:
            holds = [hold for hold in self._holds if isinstance(hold, LeaseHold) and hold.model is self.model]
            if not holds or len(holds) < len(self._holds):
                raise
            return self._step_aside(holds, groups)

    def _step_aside(self, holds: list[LeaseHold], groups: tuple[str, ...]) -> Lease:
        """Let go of what is held and ask for everything at once, which cannot deadlock.

        Only dense groups are held while more is asked for, and they come back where they were.
        """
        everything = dict.fromkeys([*(g for hold in holds for g in hold.groups), *groups])
        for hold in holds:
            hold.lease.release()
        with contextlib.ExitStack() as together:
            try:
                together.enter_context(self.model.acquire(*everything))
            finally:
                for hold in holds:
                    hold.lease = self.model.acquire(*hold.groups)
            return self.model.acquire(*groups)

    def _retire(self) -> None:
        while len(self._models) > 1 and not self._holds:
            self._models[0].__exit__()  # a kept view may still hold it
            del self._models[0]
