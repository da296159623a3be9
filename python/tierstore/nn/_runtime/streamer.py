"""Leases around a module's calls."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any, NoReturn

import torch
from torch import nn

from ... import Group, TooLargeError
from .._compat import tree_map_only
from .guards import Override
from .lender import Lender, top_budget
from .placeholder import shares
from .plan import Node, Plan, make_plan
from .swap import Binding, Swap
from .training import bar_backward
from .weight import Loan, Weight, written


@dataclass(eq=False)
class Unit:
    """What one lease covers."""

    groups: tuple[str, ...]
    bindings: list[Binding]
    swap: Swap | None = None
    epoch: int = 0  # the lender's, when the swap was made


class Streamer:
    """Shows a module its weights while it runs.

    The modules' parameters are shared state, so one thread is inside the model at a time.
    """

    def __init__(
        self, lender: Lender, root: Node, bindings: Mapping[Weight, Binding], experts: Sequence[Group]
    ) -> None:
        self._lender, self._root, self._bindings, self._experts = lender, root, bindings, experts
        self._nbytes = sum(weight.nbytes for weight in bindings)
        self._running = False
        self.unhindered: int | None = None  # the thread that is inside a lease of the whole model
        self._resident = False  # whether the last call leased the whole model at once
        self._plan = Plan()
        self._whole = Unit((), [])
        self._units: list[Unit] = []
        self.budget = top_budget(lender.store)
        self._adopt(make_plan(root, self.budget))
        if lender.model.least_budget > self.budget:
            self._adopt(make_plan(root, 0))
        if lender.model.least_budget > self.budget:
            self._refuse_budget()

    def install(self) -> None:
        """Take over the calls of the plan's modules."""
        units: list[tuple[Node, Unit | None]] = [(node, None) for node in self._plan.above]
        units += [(node, self._unit(node.weights)) for node in self._plan.units]
        self._units = [unit for _, unit in units if unit]
        for node, unit in units:
            if (module := node.module()) is not None:
                vars(module)["_call_impl"] = _Call(module, self, unit)

    def call(self, module: nn.Module, unit: Unit | None, args: Any, kwargs: Any) -> Any:
        with self._lender.lock:
            if self._running:
                return self._run(module, unit, args, kwargs)
            try:
                self._running = True
                if not torch.is_grad_enabled():
                    return self._run_outermost(module, args, kwargs)
                with torch.no_grad():
                    output = self._run_outermost(module, args, kwargs)
            finally:
                self._running = False
        return tree_map_only(torch.Tensor, bar_backward, output)

    @contextlib.contextmanager
    def keep_resident(self) -> Iterator[None]:
        """Let the calls in a block share one lease, if the last call found that the model fits."""
        lender = self._lender
        with contextlib.ExitStack() as stack:
            if self._resident and not self._experts:
                stack.enter_context(lender.lock)
                stack.callback(lender.release, len(lender.holds))
                if self.unhindered is None and not self._running and self._hold_whole():
                    swap = self._swap(self._whole)
                    lender.shown.append(swap)
                    stack.callback(self._hide, swap)
                    swap.begin()
                    stack.callback(setattr, self, "unhindered", None)
                    self.unhindered = get_ident()
            yield

    def _run_outermost(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        lender = self._lender
        depth = len(lender.holds)
        try:
            # A lease of all the weights proves that they fit, unless experts are left out of it.
            if self._experts or not self._resident:
                self.budget = top_budget(lender.store)
            self._resident = bool(self._whole.groups) and self._nbytes <= self.budget and self._hold_whole()
            if self._resident:
                self.unhindered = get_ident()
                return self._show(module, self._whole, args, kwargs)
            if not depth:
                self._follow_budget()
            return self._run(module, vars(module)["_call_impl"].unit, args, kwargs)
        finally:
            self.unhindered = None
            lender.release(depth)

    def _hold_whole(self) -> bool:
        try:
            self._lender.hold(self._whole.groups)
        except TooLargeError:
            self.budget = top_budget(self._lender.store)
            return False
        return True

    def _run(self, module: nn.Module, unit: Unit | None, args: Any, kwargs: Any) -> Any:
        if unit is None or not unit.groups:
            return _own_call(module, args, kwargs)
        lender = self._lender
        depth = len(lender.holds)
        try:
            lender.hold(unit.groups)
            return self._show(module, unit, args, kwargs)
        finally:
            lender.release(depth)

    def _show(self, module: nn.Module, unit: Unit, args: Any, kwargs: Any) -> Any:
        """Call the module with the newest lease's tensors in place of the placeholders."""
        swap = self._swap(unit)
        try:
            self._lender.shown.append(swap)
            swap.begin()
            output = _own_call(module, args, kwargs)
        except BaseException:
            self._hide(swap)
            raise
        return self._hide(swap, output)

    def _hide(self, swap: Swap, output: Any = None) -> Any:
        """Put the placeholders back, and return an output that needs no lease."""
        misused: list[Weight] = []
        try:
            try:
                misused = swap.end()
            except BaseException:  # Ctrl-C must leave no module with a tensor
                misused = swap.end()
                raise
            return _rescue(output, [swap.loans[weight] for weight in misused]) if misused else output
        finally:
            self._lender.shown.remove(swap)
            for weight in misused:
                self._lender.revoke(weight)
            if misused:
                self._forget_swaps(misused)

    def _forget_swaps(self, revoked: list[Weight]) -> None:
        """Let go of revoked loans, whose leases would otherwise outlast their views."""
        for unit in (self._whole, *self._units):
            if unit.swap and not unit.swap.loans.keys().isdisjoint(revoked):
                unit.swap = None

    def _swap(self, unit: Unit) -> Swap:
        lender = self._lender
        if lender.shown:  # one unit calls another, and may share weights with it
            lender.lend(lender.holds[-1])
            return Swap([binding for binding in unit.bindings if not lender.is_shown(binding.weight)])
        if unit.swap is None or unit.epoch != lender.epoch:
            lender.lend(lender.holds[-1])
            unit.swap, unit.epoch = Swap(unit.bindings), lender.epoch
        return unit.swap

    def _unit(self, weights: Iterable[Weight]) -> Unit:
        bindings = [self._bindings[weight] for weight in weights]
        groups = dict.fromkeys(b.weight.group for b in bindings if b.weight.group is not None)
        return Unit(tuple(groups), bindings)

    def _adopt(self, plan: Plan) -> None:
        self._lender.open([*plan.groups(), *self._experts], plan.members)
        self._plan, self._planned_for = plan, self.budget
        self._whole = self._unit(self._root.weights)

    def _follow_budget(self) -> None:
        """Go down to smaller modules if the budget has shrunk below what a layer needs."""
        if self.budget >= self._planned_for:
            return
        largest = max((node.nbytes for node in self._plan.units if node.children), default=0)
        if largest > self.budget // 2 or (largest and self._lender.model.least_budget > self.budget):
            self._adopt(make_plan(self._root, min(self.budget, largest)))
            self.install()
        self._planned_for = self.budget

    def _refuse_budget(self) -> NoReturn:
        model = self._lender.model
        largest = max(model.info.groups, key=lambda group: group.nbytes)
        option = "ram" if self._lender.store.device == "none" else "vram"
        enough = model.least_budget * (2 if self._experts else 1)  # an expert is held beside its router
        raise TooLargeError(
            f"a budget of {self.budget} bytes is too small for the largest weights, those of {largest.name}: "
            f"pass {option}={enough} or more",
            enough,
        )


class _Call(Override):
    """Stands in for `Module._call_impl`.

    Forward hooks would miss Ctrl-C, and could not keep a compiler from tracing through a lease.
    """

    def __init__(self, module: nn.Module, streamer: Streamer, unit: Unit | None) -> None:
        self._module = weakref.ref(module)
        self._streamer, self.unit = streamer, unit
        self._call = torch.compiler.disable(streamer.call)  # type: ignore[no-untyped-call]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._streamer.unhindered is not None and self._streamer.unhindered == get_ident():
            return _own_call(self._module(), args, kwargs)
        return self._call(self._module(), self.unit, args, kwargs)


def _own_call(module: Any, args: Any, kwargs: Any) -> Any:
    return type(module)._call_impl(module, *args, **kwargs)


def _rescue(output: Any, misused: list[Loan]) -> Any:
    """Report a write, or else give the views in a call's output memory of their own."""
    for loan in misused:
        if loan.was_written():
            raise written(loan.tensor.weight_name)
    memory = {loan.storage_id for loan in misused}
    return tree_map_only(torch.Tensor, lambda t: t.clone() if shares(t, memory) else t, output)
