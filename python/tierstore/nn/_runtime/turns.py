"""A store's schedule for a pattern, with a table for any experts, and the calls that take its steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from torch import nn

from ... import ClosedError, ExpertTable, Group, Model, Schedule, TooLargeError
from ..._abi import Choices
from .hold import Hold
from .lender import Lender
from .mixture.layers import Layers
from .observer import Pattern
from .plan import Node
from .swap import Binding, Unit
from .weight import Weight, starts

Steps = Sequence[tuple[Node, Sequence[Weight]]]


def make_schedule(
    model: Model, steps: Steps, resident: Iterable[Weight], rows: Mapping[Node, int] | None = None, **options: Any
) -> tuple[Schedule, dict[Weight, int]]:
    """Return a schedule, and each weight's address in it."""
    names = {node: f"step {node.path}" for node, _ in steps}
    order = {names[node]: weights for node, weights in steps}
    fixed: dict[str, list[Weight]] = {}
    for weight in resident:
        fixed.setdefault(f"resident {weight.group or weight.name}", []).append(weight)
    members = {**order, **fixed}
    schedule = model.schedule(
        order or list(fixed)[: 1 if options.get("yields") else 0],  # one that yields is held by a step
        groups=[Group(name, [part for w in weights for part in w.parts()]) for name, weights in members.items()],
        resident=fixed,
        sparse=[name for node, name in names.items() if _is_table(node)],
        rows={names[node]: count for node, count in (rows or {}).items() if count},
        **options,
    )
    addresses: dict[Weight, int] = {}
    for name, weights in members.items():
        parts = [part.address for part in schedule.tensors(name)]
        addresses.update(zip(weights, starts(parts, [len(weight.parts()) for weight in weights]), strict=True))
    return schedule, addresses


def _is_table(node: Node) -> bool:
    module = node.module()
    return isinstance(module, nn.Embedding) and module.max_norm is None and not node.children


class Turns:
    """Only the weights of the step in progress, and the resident ones, are in their modules. Placeholders stand
    for the rest, so a read out of turn gets a copy from the files.
    """

    def __init__(
        self, lender: Lender, pattern: Pattern, bindings: Mapping[Weight, Binding], experts: Layers, yields: bool
    ) -> None:
        self.pattern, self._lender, self._experts = pattern, lender, experts
        self._table: ExpertTable | None = None
        resident = self._open(bindings, yields)
        self._resident = Unit((), [bindings[weight] for weight in resident])
        self._units = [Unit((), [bindings[weight] for weight in weights]) for _, weights in pattern.steps]
        self.steps = {node: step for step, (node, _) in enumerate(pattern.steps)}
        self.spoiled = False  # whether a call has written to its memory
        self._stream = self._taken = self._next = 0
        self._overtime: Hold | None = None  # a turn that has outlasted its call

    def _open(self, bindings: Mapping[Weight, Binding], yields: bool) -> list[Weight]:
        """Make the schedule, and a table unless all experts fit. Return the weights that are always in place."""
        lender, pattern, experts = self._lender, self.pattern, self._experts
        budget, resident = lender.part_of(lender.budget()), [*pattern.resident]
        if experts and sum(weight.nbytes for weight in bindings) <= budget and experts.can_lie_whole():
            with contextlib.suppress(TooLargeError):
                whole = resident + experts.weights
                self._schedule, self._addresses = make_schedule(lender.model, pattern.steps, whole, yields=yields)
                return whole
        limit = budget - experts.room_to_leave(budget) if experts else budget if lender.share else None
        self._schedule, self._addresses = make_schedule(
            lender.model, pattern.steps, resident, pattern.rows, yields=yields, vram=limit
        )
        if experts:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self._schedule.close)
                self._table = experts.open_table(yields)
                on_failure.pop_all()
        return resident

    def _holdings(self) -> list[Schedule | ExpertTable]:
        return [self._schedule, *([self._table] if self._table else [])]

    def sleep(self, to: Literal["ram", "nvme"]) -> None:
        for holding in self._holdings():
            holding.sleep(to)

    def wake(self) -> None:
        for holding in self._holdings():
            holding.wake()

    def close(self) -> None:
        self._experts.forget_table()
        for holding in self._holdings():
            holding.close()

    def _join(self) -> None:
        for holding in self._holdings():
            with contextlib.suppress(ClosedError):  # as when its store was
                holding.join()

    def begin(self) -> Hold:
        """Begin a pass, which lasts until the lender releases what this returns."""
        lender = self._lender
        hold = lender.push(_Turn(self, self._resident, self._join))
        self._stream, self._taken, self._next = lender.store._stream(None), 0, 0
        self._overtime = None
        self._take(0)  # a schedule that yields is held from here on
        if self._table:
            self._table._fetch(0, 0, Choices())  # and so is a table
        lender.show(hold, self._resident, apart=True)
        return hold

    def is_next(self, step: int) -> bool:
        return step == self._next

    def can_reach(self, step: int) -> bool:
        """Tell whether the step lies ahead in this pass."""
        return step >= self._next and self._lender.store._stream(None) == self._stream

    def run(self, step: int, work: Callable[[], Any], is_unit: bool) -> Any:
        """Take the steps up to this one, and do the work in its turn.

        A part of a unit may leave its weights to the rest of the unit, as it can under a lease. The turn then
        lasts until `end_overtime`, and other steps' weights are read out of turn.
        """
        lender, unit = self._lender, self._units[step]
        self._take(step)
        self._next, depth = step + 1, lender.depth()
        try:
            hold = lender.push(_Turn(self, unit, None))
            lender.show(hold, unit, apart=True)
            output = work()
            if is_unit:
                return lender.hide(hold, output)
            if not lender.hide_unless_held(hold):
                self._overtime, depth = hold, depth + 1
            return output
        finally:  # if this is cut short, the outermost call finishes it
            lender.release(depth)

    def end_overtime(self, output: Any) -> Any:
        """Return a unit's output, in memory of its own where it views such a turn's."""
        hold, self._overtime = self._overtime, None
        if hold:
            try:
                return self._lender.hide(hold, output)
            finally:
                self._lender.release(1)
        return output

    def _take(self, last: int) -> None:
        while self._taken <= last < len(self._schedule.order):
            self._schedule.step(self._taken, stream=self._stream)
            self._taken += 1


class _Turn(Hold):
    def __init__(self, turns: Turns, unit: Unit, end: Callable[[], None] | None) -> None:
        self._turns, self._unit, self._end = turns, unit, end

    def addresses(self) -> Iterable[tuple[Weight, int]]:
        return [(binding.weight, self._turns._addresses[binding.weight]) for binding in self._unit.bindings]

    def end(self) -> None:
        if self._end:
            self._end()

    def keeper(self) -> object:
        return None  # a schedule is made only where a kept view can be made to raise

    def mend(self) -> bool:
        self._turns.spoiled = True
        return True
