"""Leases, or the turns of a schedule, around a module's calls."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NoReturn, Protocol

import torch
from torch import nn

from ... import BusyError, TooLargeError, UnsupportedError
from .._compat import forbid_access, tree_map_only
from .cleanup import ensure
from .guards import Override
from .hold import Hold
from .lender import NO_ROOM, Lender, T
from .mixture.layers import Layers
from .plan import Node, Plan, make_plan
from .resident import Resident
from .scheduler import Scheduler
from .swap import Binding, Unit
from .training import bar_backward
from .weight import Weight


class Seat(Protocol):
    """A module's place in a pipeline."""

    def run(self, work: Callable[[], Any]) -> Any:
        """Do an outermost call."""

    def pause(self) -> None:
        """End what the pipeline does in the background."""


class Streamer:
    """Shows a module its weights while it runs.

    The modules' parameters are shared state, so one thread is inside the model at a time.
    """

    def __init__(
        self, lender: Lender, root: Node, bindings: Mapping[Weight, Binding], experts: Layers, graphs: bool
    ) -> None:
        self.lender, self._root, self._bindings, self._experts = lender, root, bindings, experts
        self.nbytes = sum(weight.nbytes for weight in bindings)
        self._dense_bytes = root.nbytes
        self.seat: Seat | None = None
        self.chores: set[Callable[[nn.Module], None]] = set()  # for before the next call
        self._running = False
        self._fits = False  # whether the last call leased the whole model at once
        self._plan = Plan()  # the one that is installed
        self._units: dict[Node, Unit | None] = {}  # of the plan
        self._hooked: set[Node] = set()
        self._whole = Unit((), [])
        self.budget = self._planned_for = lender.budget()
        lender.open(make_plan(root, self.budget), self._experts.groups())
        if lender.model.least_budget > self.budget:
            lender.open(make_plan(root, 0), self._experts.groups())
        if lender.model.least_budget > self.budget:
            self._refuse_budget()

        self.graphs = graphs
        self.resident = self._make_resident() if graphs else None
        # Out of its turn, a kept view would show other weights, so it must be possible to make one raise.
        can_schedule = forbid_access and lender.store.device != "none" and not lender.store._connected
        self.scheduler = (
            Scheduler(lender, root, bindings, experts, graphs) if can_schedule and not self.resident else None
        )

    def _make_resident(self) -> Resident | None:
        if forbid_access is None:
            raise UnsupportedError(f"graphs=True needs a CUDA build of PyTorch 2.6 or later, not {torch.__version__}")
        if not self._experts.can_lie_whole() and self.lender.store.device != "none":
            return None
        try:
            return self.lender.despite_damage(lambda: Resident(self.lender, self._bindings.values()))
        except TooLargeError:
            if self.lender.store.device == "none":
                raise
            return None

    def install(self) -> None:
        """Take over the calls of the plan's modules."""
        plan = self.lender.plan()
        self._units = {**dict.fromkeys(plan.above), **{node: self._unit(node.weights) for node in plan.units}}
        self._whole = self._unit(self._root.weights, is_whole=True)
        self._plan = plan
        self._hook(self._units)
        if self.resident:
            self.wake()

    def _hook(self, nodes: Iterable[Node]) -> None:
        """Take over the calls of these modules, and of no others."""
        wanted = set(nodes)
        unwanted, self._hooked = self._hooked - wanted, self._hooked | wanted
        for node in unwanted:
            if (module := node.module()) is not None:
                vars(module).pop("_call_impl", None)
        for node in wanted:
            if (module := node.module()) is not None and getattr(module._call_impl, "node", None) is not node:
                vars(module)["_call_impl"] = _Call(module, self.lender, self, node)
        self._hooked = wanted
        self._experts.hook(bool(wanted))

    def alone(self, work: Callable[..., T], *args: Any) -> T:
        """Do some work while nothing else uses the weights."""
        if self.seat:
            self.seat.pause()
        return self.lender.scoped(work, *args)

    def sleep(self, to: Literal["ram", "nvme"]) -> None:
        if self.resident:
            self.resident.sleep(to)
            self._hook(self._units)  # so that a call wakes it
            return
        if self.scheduler:
            self.scheduler.sleep(to)
        if not (self.scheduler and self.scheduler.turns):
            self.lender.model.sleep(to)

    def wake(self) -> None:
        if self.resident:
            self.resident.show()
            self._hook(())
            return
        if self.scheduler:
            self.scheduler.wake()
        if not (self.scheduler and self.scheduler.turns):
            self.lender.model.wake()

    def amend(self, values: Mapping[Weight, torch.Tensor]) -> None:
        self.lender.amend(values, self._experts.groups)
        self._experts.follow_recipes()

    def close(self) -> None:
        if self.resident:
            self.resident.close()
            self.resident = None
            self._hook(self._units)
        if self.scheduler:
            self.scheduler.drop()
            self.scheduler = None

    def is_calling(self) -> bool:
        return self._running and self.lender.is_entered()

    def _do_chores(self) -> None:
        for chore in list(self.chores):
            if (root := self._root.module()) is not None:
                chore(root)
            self.chores.discard(chore)

    def call(self, module: nn.Module, node: Node, args: Any, kwargs: Any) -> Any:
        work = partial(type(module)._call_impl, module, *args, **kwargs)
        if self._running and self.lender.is_entered():
            if self.scheduler and self.scheduler.observer:
                self.scheduler.observer.count_rows(module, node, args)
            return self._run(node, work)
        if self.chores:
            self.alone(self._do_chores)
        if self.resident:
            self.lender.scoped(self.wake)
            return work()
        if self.seat:
            output = self.seat.run(partial(self.lender.scoped, self._run_without_grad, node, work))
        else:
            output = self.lender.scoped(self._run_without_grad, node, work)
        return tree_map_only(torch.Tensor, bar_backward, output) if torch.is_grad_enabled() else output

    @contextlib.contextmanager
    def keep_resident(self) -> Iterator[None]:
        """Let the calls in a block share one lease, if the last call found that the model fits."""
        lender = self.lender
        if not self._fits or self._experts or self.chores or lender.is_entered():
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

    def _run_without_grad(self, node: Node, work: Callable[[], Any]) -> Any:
        had_grad = torch.is_grad_enabled()

        def run() -> Any:
            self._running = True
            if had_grad:
                torch.set_grad_enabled(False)
            return self._run_outermost(node, work)

        def leave() -> None:
            self._running = False
            if had_grad:
                torch.set_grad_enabled(True)

        return ensure(run, leave)

    def _run_outermost(self, node: Node, work: Callable[[], Any]) -> Any:
        lender, scheduler = self.lender, None if self.lender.depth() else self.scheduler
        if self._plan is not lender.plan():  # a change of plan was cut short
            self.install()
        if scheduler and (self._experts or not self._fits):
            scheduler.prepare()
            done, output = scheduler.run_pass(node, partial(self._run, node, work))
            if done:
                return output
        # A lease of all the weights proves that they fit, unless experts are left out of it.
        if self._experts or not self._fits:
            self.budget = lender.budget()
        # Even if a mixture fits, its leases wait for the device in every layer.
        looks = bool(scheduler and self._experts and scheduler.wants_to_look())
        room = lender.part_of(self.budget)
        fits = self.nbytes <= room or (self._experts and self._dense_bytes <= room // 2)
        may_fit = self._whole.groups and fits and not (self.graphs or looks)
        hold = self._hold_whole() if may_fit else None
        self._fits = hold is not None
        if hold:
            lender.show(hold, self._whole)
            return lender.hide(hold, work())
        if not lender.depth():
            self._follow_budget()
        if scheduler and (looks or (not self._experts and scheduler.wants_to_look())):
            self._hook(self._root.walk())
            return scheduler.look(partial(self._run, node, work), lender.part_of(self.budget))
        if len(self._hooked) > len(self._units):
            self._hook(self._units)
        return self._run(node, work)

    def _hold_whole(self) -> Hold | None:
        try:
            return self.lender.hold(self._whole.groups)
        except NO_ROOM as error:
            if isinstance(error, BusyError) and not self.lender.share:
                raise
            self.budget = self.lender.budget()
            return None

    def _run(self, node: Node, work: Callable[[], Any]) -> Any:
        lender, scheduler = self.lender, self.scheduler
        if scheduler and scheduler.in_pass:
            done, output = scheduler.take_turn(node, work, self._units.get(node) is not None)
            if done:
                return output
        if node in self._units:
            unit = self._units[node]
        else:  # a part of a unit, which is called by itself, or after a pass was left
            unit = None if all(map(lender.is_shown, node.weights)) else self._unit(node.weights)
        if scheduler and scheduler.observer:
            work = partial(scheduler.observer.call, node, unit is not None, work)
        if unit is None or not unit.groups:
            return work()
        depth = lender.depth()
        try:
            hold = lender.hold(unit.groups)
            lender.show(hold, unit)
            return lender.hide(hold, work())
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
        if largest > self.budget // 2 or (largest and self.lender.model.least_budget > self.budget):
            self.lender.open(make_plan(self._root, min(self.budget, largest)), self._experts.groups())
            self.install()
        self._planned_for = self.budget

    def _refuse_budget(self) -> NoReturn:
        model = self.lender.model
        largest = max(model.info.groups, key=lambda group: group.nbytes)
        option = "ram" if self.lender.store.device == "none" else "vram"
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

    def __init__(self, module: nn.Module, lender: Lender, streamer: Streamer, node: Node) -> None:
        self._module = weakref.ref(module)
        self._lender, self.node = lender, node
        self._call = torch.compiler.disable(streamer.call)  # type: ignore[no-untyped-call]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if self._lender.shows_whole and self._lender.is_entered():
            return type(module)._call_impl(module, *args, **kwargs)
        return self._call(module, self.node, args, kwargs)
