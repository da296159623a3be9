"""Leases around a module's calls."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from ... import Group, TooLargeError
from .._compat import tree_map_only
from .cleanup import ensure
from .guards import Override
from .lender import Hold, Lender
from .plan import Node, Plan, make_plan
from .swap import Binding, Unit
from .training import bar_backward
from .weight import Weight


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
        self._resident = False  # whether the last call leased the whole model at once
        self._plan = Plan()  # the one that is installed
        self._whole = Unit((), [])
        self.budget = self._planned_for = lender.budget()
        lender.open(make_plan(root, self.budget), experts)
        if lender.model.least_budget > self.budget:
            lender.open(make_plan(root, 0), experts)
        if lender.model.least_budget > self.budget:
            self._refuse_budget()

    def install(self) -> None:
        """Take over the calls of the plan's modules."""
        plan = self._lender.plan()
        units: list[tuple[Node, Unit | None]] = [(node, None) for node in plan.above]
        units += [(node, self._unit(node.weights)) for node in plan.units]
        for node, unit in units:
            if (module := node.module()) is not None:
                vars(module)["_call_impl"] = _Call(module, self._lender, self, unit)
        self._whole = self._unit(self._root.weights, is_whole=True)
        self._plan = plan

    def call(self, module: nn.Module, unit: Unit | None, args: Any, kwargs: Any) -> Any:
        if self._running and self._lender.is_entered():
            return self._run(module, unit, args, kwargs)
        output = self._lender.scoped(self._run_without_grad, module, args, kwargs)
        return tree_map_only(torch.Tensor, bar_backward, output) if torch.is_grad_enabled() else output

    @contextlib.contextmanager
    def keep_resident(self) -> Iterator[None]:
        """Let the calls in a block share one lease, if the last call found that the model fits."""
        lender = self._lender
        if not self._resident or self._experts or lender.is_entered():
            yield
            return
        with lender.lock:
            try:
                lender.release(0)
                if hold := self._hold_whole():
                    lender.show(hold, self._whole)
                yield
                if hold:
                    lender.hide(hold)
                lender.release(0)
            except BaseException:
                lender.release(0)
                raise

    def _run_without_grad(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        had_grad = torch.is_grad_enabled()

        def run() -> Any:
            self._running = True
            if had_grad:
                torch.set_grad_enabled(False)
            return self._run_outermost(module, args, kwargs)

        def leave() -> None:
            self._running = False
            if had_grad:
                torch.set_grad_enabled(True)

        return ensure(run, leave)

    def _run_outermost(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        lender = self._lender
        if self._plan is not lender.plan():  # a change of plan was cut short
            self.install()
        # A lease of all the weights proves that they fit, unless experts are left out of it.
        if self._experts or not self._resident:
            self.budget = lender.budget()
        hold = self._hold_whole() if self._whole.groups and self._nbytes <= self.budget else None
        self._resident = hold is not None
        if hold:
            lender.show(hold, self._whole)
            return lender.hide(hold, _own_call(module, args, kwargs))
        if not lender.depth():
            self._follow_budget()
        return self._run(module, vars(module)["_call_impl"].unit, args, kwargs)

    def _hold_whole(self) -> Hold | None:
        try:
            return self._lender.hold(self._whole.groups)
        except TooLargeError:
            self.budget = self._lender.budget()
            return None

    def _run(self, module: nn.Module, unit: Unit | None, args: Any, kwargs: Any) -> Any:
        if unit is None or not unit.groups:
            return _own_call(module, args, kwargs)
        lender = self._lender
        depth = lender.depth()
        try:
            hold = lender.hold(unit.groups)
            lender.show(hold, unit)
            return lender.hide(hold, _own_call(module, args, kwargs))
        finally:  # if this is cut short, the outermost call finishes it
            lender.release(depth)

    def _unit(self, weights: Iterable[Weight], is_whole: bool = False) -> Unit:
        bindings = [self._bindings[weight] for weight in weights]
        groups = dict.fromkeys(b.weight.group for b in bindings if b.weight.group is not None)
        return Unit(tuple(groups), bindings, is_whole)

    def _follow_budget(self) -> None:
        """Go down to smaller modules if the budget has shrunk below what a layer needs."""
        if self.budget >= self._planned_for:
            return
        largest = max((node.nbytes for node in self._plan.units if node.children), default=0)
        if largest > self.budget // 2 or (largest and self._lender.model.least_budget > self.budget):
            self._lender.open(make_plan(self._root, min(self.budget, largest)), self._experts)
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

    def __init__(self, module: nn.Module, lender: Lender, streamer: Streamer, unit: Unit | None) -> None:
        self._module = weakref.ref(module)
        self._lender, self.unit = lender, unit
        self._call = torch.compiler.disable(streamer.call)  # type: ignore[no-untyped-call]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._lender.shows_whole and self._lender.is_entered():
            return _own_call(self._module(), args, kwargs)
        return self._call(self._module(), self.unit, args, kwargs)


def _own_call(module: Any, args: Any, kwargs: Any) -> Any:
    return type(module)._call_impl(module, *args, **kwargs)
