"""When a streamed module moves from leases to a schedule, and back."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from ... import BusyError, ClosedError, DamagedError, DeviceError, Error, LeasedError, TooLargeError, UnsupportedError
from ..._calls import is_url
from .cleanup import ensure
from .hold import Hold
from .lender import Lender
from .mixture.layers import Layers
from .observer import Observer, Pattern
from .plan import Node
from .swap import Binding
from .turns import Turns
from .weight import Weight

# A schedule that has served so many passes was worth making.
_WORTHWHILE = 32
_FIRST_PAUSE, _LONGEST_PAUSE = 4, 4096
# So many passes are watched for two alike, before a pause.
_LOOKS = 4
# No weights pack to less.
_LEAST_PACKED = 0.6


def is_capturing(lender: Lender) -> bool:
    return lender.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Scheduler:
    """By itself, it makes a schedule that yields, once two passes have been alike.

    For graphs, it makes one that stays from the first pass. Once that has been captured it is never
    replaced: a call that it does not suit puts it to sleep, runs under leases, and wakes it.

    For a module that `loops`, it makes one from the first pass that stays until it is told to `rest`.
    """

    def __init__(
        self, lender: Lender, root: Node, bindings: Mapping[Weight, Binding], experts: Layers, graphs: bool
    ) -> None:
        self._lender, self._root, self._bindings, self._graphs = lender, root, bindings, graphs
        self._experts = experts
        self.loops = False
        self.turns: Turns | None = None
        self.observer: Observer | None = None  # of the call in progress
        self.is_steady = False  # whether the last call took the steps as they come
        self._pass: Hold | None = None
        self._last: Pattern | None = None
        self._last_budget = 0  # a pattern suits the budget that it was seen under
        self._repeated = self._captured = self._asleep = False
        self._rested = False  # whether it is known to be asleep: Ctrl-C may have cut that short, or its waking
        self._looks = self._served = self._pause = 0
        self._next_pause = _FIRST_PAUSE

    @property
    def in_pass(self) -> bool:
        return self._pass is not None and self._lender.depth() > 0

    @property
    def _yields(self) -> bool:
        return not (self._graphs or self.loops)

    def prepare(self) -> None:
        """Make, wake or drop the schedule, ahead of an outermost call."""
        if is_capturing(self._lender):
            if not self._graphs:
                raise DeviceError(
                    "the stream is capturing a graph, which would replay with no leases: pass graphs=True"
                )
            if self.turns is None or self._asleep:
                raise UnsupportedError(
                    "the weights are not in place for a capture: call the model once before it, as a warm-up"
                )
            self._captured = True
        elif self._graphs and self.turns and not (self.is_steady or self._captured or self._pause):
            self.drop()
        elif self._graphs or self._asleep:
            self.wake()
        elif self._repeated and self._last and self._lender.budget() == self._last_budget:
            try:
                self._make(self._last)
            except Error:  # leases serve, and raise what still matters
                self._back_off()

    def run_pass(self, node: Node, work: Callable[[], Any]) -> tuple[bool, Any]:
        """Do an outermost call under the schedule. Report False, having done nothing, if there is none for it."""
        lender, turns = self._lender, self.turns
        if turns is None:
            return False, None
        if not self._graphs and node is not turns.pattern.outermost:
            self.drop()
            return False, None

        def run() -> tuple[bool, Any]:
            try:
                self._pass = hold = turns.begin()
            except ClosedError:
                if self._graphs:
                    raise
                self.is_steady = False  # it has made way
                return False, None
            self.is_steady, lender.out_of_turn = True, 0
            if not self._graphs:
                lender.store._passes.listeners[self] = self._make_way
            output = turns.end_overtime(work())
            self.is_steady &= not lender.out_of_turn
            return True, lender.hide(hold, output)

        return ensure(run, lambda: self._end_pass(turns))

    def _end_pass(self, turns: Turns) -> None:
        self._pass = None
        self._lender.store._passes.listeners.pop(self, None)
        self._lender.release(0)
        self._served, self._pause = self._served + 1, max(self._pause - 1, 0)
        if not self._graphs and (turns.spoiled or not self.is_steady):
            self.drop()
        elif self._graphs and not is_capturing(self._lender):
            if turns.spoiled:
                self.sleep("nvme")
                turns.spoiled = False
            self.wake()

    def take_turn(self, node: Node, work: Callable[[], Any], is_unit: bool) -> tuple[bool, Any]:
        """Do a call within a pass. Report False, having done nothing, if the rest of the pass is to take leases."""
        turns = self.turns
        assert turns is not None
        step = turns.steps.get(node)
        if self._lender.depth() > 1:
            return True, work()
        if step is None and node in turns.pattern.called:
            return True, turns.end_overtime(work()) if is_unit else work()
        if step is not None and (self._graphs or turns.is_next(step)) and turns.can_reach(step):
            self.is_steady &= turns.is_next(step)
            return True, turns.run(step, work, is_unit)
        self.is_steady = False
        if is_capturing(self._lender):
            raise UnsupportedError(
                f"{node.path or 'the module'} is called out of the order, or off the stream, that the model has "
                "learned: warm it up twice with the very call that is to be captured, before any other capture"
            )
        return (False, None) if self._leave_pass(turns) else (True, work())

    def _make_way(self, _: object) -> None:
        """Go on under leases, since code inside the pass is about to ask the store for room."""
        if self.in_pass and self.turns:
            self.is_steady = False
            if not self._leave_pass(self.turns):
                raise BusyError(
                    "a module's call holds one of its weights, and so its schedule's memory, while it asks the same "
                    "store for more: make the call again, which then runs under leases"
                )

    def _leave_pass(self, turns: Turns) -> bool:
        if self._lender.is_in_use() or self._experts.are_running():
            return False
        self._pass = None
        self._lender.release(0)
        if not self._graphs:
            turns.close()
            return True
        if self._captured:
            warnings.warn(
                "this call takes the weights in another order than the captured one, so it runs under leases and "
                "reloads what the graphs need afterwards",
                stacklevel=2,
            )
        self.sleep("ram")
        return True

    def wants_to_look(self) -> bool:
        """Count a call under leases, and tell whether it should be watched."""
        if self._graphs:
            return True
        if self._pause:
            self._pause -= 1
        elif self._experts and not self._suits_experts():
            self._back_off()
        else:
            return True
        return False

    def _suits_experts(self) -> bool:
        """A table reads every expert, which is not to be done unasked from far away, or tried with no hope."""
        lender, nbytes = self._lender, sum(weight.nbytes for weight in self._experts.weights)
        if any(map(is_url, lender.model.info.files)):
            return False
        return nbytes <= lender.budget() or nbytes * _LEAST_PACKED <= lender.store.stats()["ram_budget_bytes"]

    def look(self, work: Callable[[], Any], budget: int) -> Any:
        """Do an outermost call under leases, and learn from it."""
        lender, observer = self._lender, Observer(self._root, self._lender.shown_loan)
        misuses, listeners = lender.misuses, lender.store._passes.listeners

        def note_request(model: object) -> None:
            lender.misuses += model is not lender.model  # a schedule would be in the way of it

        def run() -> Any:
            listeners[self] = note_request
            self.observer, lender.on_read = observer, observer.note
            return observer.watch(work)

        def leave() -> None:
            self.observer = lender.on_read = None
            listeners.pop(self, None)

        output = ensure(run, leave)
        pattern = observer.pattern(budget)
        if self._graphs and (pattern.steps or pattern.resident):
            self._make(pattern)
        elif (
            (pattern.steps or (self._experts and pattern.resident))
            and (self.loops or pattern == self._last)
            and lender.misuses == misuses
        ):
            self._last, self._repeated, self._last_budget = pattern, True, lender.last_budget
        else:
            self._last, self._repeated, self._looks = pattern, False, self._looks + 1
            if self._looks >= _LOOKS:
                self._back_off()
        return output

    def _make(self, pattern: Pattern) -> None:
        self._repeated, self._served = False, 0
        lender, yields = self._lender, self._yields
        lender.plan()  # loads the model again, if that is due
        try:
            self.turns = lender.despite_damage(lambda: Turns(lender, pattern, self._bindings, self._experts, yields))
        except BaseException as error:
            # What was half made would hold the budget as long as the traceback, which a notebook keeps.
            self._experts.forget_table()
            traceback.clear_frames(error.__traceback__)
            raise
        self.is_steady, self._asleep = True, False

    def _back_off(self) -> None:
        """Pause for longer each time, so that a program whose order keeps changing pays for few schedules."""
        if self._served >= _WORTHWHILE:
            self._next_pause = _FIRST_PAUSE
        self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause, _LONGEST_PAUSE)
        self._last, self._repeated, self._looks, self._served = None, False, 0, 0

    def drop(self) -> None:
        if self.in_pass:
            raise LeasedError("the module is inside a call, which holds its weights: do this after the call")
        if self.turns:
            self.turns.close()
            self.turns, self._asleep = None, False
            self._back_off()

    def forget(self) -> None:
        """Drop the schedule for no fault of its own, so that the next is made with no pause."""
        self.drop()
        self._last, self._repeated, self._pause = None, False, 0

    def rest(self, keep_ram: bool) -> None:
        """Give back the VRAM of a loop's schedule, until the next call."""
        if self.turns is None or not self.loops or self.in_pass:
            return
        if not keep_ram:
            self.forget()
        elif not (self._asleep and self._rested):
            self._rested, self._asleep = False, True
            self.turns.sleep("ram")
            self._rested = True

    def sleep(self, to: Literal["ram", "nvme"]) -> None:
        if not self._graphs:
            self._make_way(None)
            self._served = _WORTHWHILE
            self.drop()
        elif self.turns:
            self._asleep = True
            self.turns.sleep(to)

    def wake(self) -> None:
        """Wake the schedule, or drop one that has made way, or that cannot come back and no graph needs."""
        if self.turns is None or self.in_pass or not (self._yields or self._asleep):
            return
        try:
            self._rested = False
            self.turns.wake()
            self._asleep = False
        except (ClosedError, TooLargeError, DamagedError, BusyError) as error:
            if self._captured or (self._graphs and isinstance(error, BusyError)):
                raise
            self.drop()
