"""Where published weights lie while the engine runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from .. import ExpertTable, Group, Lease, Model, NotFoundError, Part, Schedule, Store, TooLargeError
from .._torch import borrow
from . import _compat, _experts, _turns
from ._layers import Layer
from ._memory import Weights
from ._turns import Turn


@dataclass
class Published:
    """A model whose weights are all in the cache folder."""

    store: Store
    keys: list[str]
    root: nn.Module
    layers: list[Layer]  # that may stream, in order
    fixed: dict[str, Weights]  # groups that are used outside those layers
    tables: list[str] = field(default_factory=list)  # the fixed groups that are read a few rows at a time

    def groups(self) -> dict[str, Weights]:
        return {**{layer.path: weights_of(layer) for layer in self.layers}, **self.fixed}

    def open(self, name: str) -> Model:
        model = self.store.find(self.keys[0], name=name, groups=_defined(self.groups()), published=self.keys[1:])
        if model is None:
            raise NotFoundError("weights that were just published have gone from the cache folder: start again")
        return model


def weights_of(layer: Layer) -> Weights:
    return {f"{layer.path}.{memory.name}": memory for memory in layer.weights}


def _defined(groups: dict[str, Weights]) -> list[Group]:
    return [Group(name, list(weights)) for name, weights in groups.items()]


def _point(store: Store, weights: Weights, addresses: Iterable[int]) -> None:
    for memory, address in zip(weights.values(), addresses, strict=True):
        memory.move_to(borrow(store, address, (memory.nbytes,), torch.uint8))


class Placement:
    """What is common to all: nothing to do."""

    summary: str
    shape: object = "resident"  # all that compiled graphs depend on
    allows_graphs = True

    def __init__(self, model: Model) -> None:
        self.model = model

    def join(self) -> None:
        """A graph's capture is about to begin or to end."""

    def sleep(self, to: Literal["ram", "nvme"]) -> None:
        raise NotImplementedError

    def wake(self) -> None:
        raise NotImplementedError


class Whole(Placement):
    """One lease of everything, whose addresses are the same each time. Pinning first refuses where that would wait."""

    def __init__(self, published: Published, model: Model) -> None:
        super().__init__(model)
        self._groups = published.groups()
        self._lease: Lease | None = None
        self.summary = "all under one lease"
        lease = self._hold()
        _point(model.store, {n: m for g in self._groups.values() for n, m in g.items()}, lease.addresses())

    def _hold(self) -> Lease:
        self.model.pin()
        self._lease = self.model.acquire(*self._groups)
        return self._lease

    def sleep(self, to: Literal["ram", "nvme"]) -> None:
        """The weights stay until another model needs the room, and a replica may be using them."""
        if self._lease:
            self._lease.release()
            self._lease = None
            self.model.unpin()

    def wake(self) -> None:
        if self._lease is None:
            self._hold()


class Connected(Whole):
    """The budget is a server's, so the room that a start or a wake lacks may be another engine's."""

    def _hold(self) -> Lease:
        try:
            return super()._hold()
        except TooLargeError as error:
            raise TooLargeError(
                f"an engine that is connected holds its whole model while it is awake, and {error}. "
                "Put another engine to sleep first, or leave 'connect' out to stream",
                error.needed,
            ) from None


class Scheduled(Placement):
    """A schedule, with a table for the experts unless everything fits."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._schedule: Schedule
        self._table: ExpertTable | None = None

    @classmethod
    def resident(cls, published: Published, model: Model) -> Scheduled:
        self, groups = cls(model), published.groups()
        self._schedule = model.schedule(resident=groups)
        self._point(groups)
        self.summary = "all in place"
        return self

    @classmethod
    def streamed(cls, published: Published, model: Model, config: Any) -> Scheduled:
        self, routed = cls(model), _routed(published.layers, config)
        in_table = {id(memory) for _, stacks in routed for memory in stacks.values()}
        turns: list[Turn] = []
        for layer in published.layers:
            dense = {name: memory for name, memory in weights_of(layer).items() if id(memory) not in in_table}
            turns += _turns.turns_in(layer, dense, config)
        groups = {**{turn.name: turn.weights for turn in turns}, **published.fixed}
        largest = max((sum(m.nbytes for m in stacks.values()) for _, stacks in routed), default=0)
        with contextlib.ExitStack() as on_failure:
            self._schedule = on_failure.enter_context(
                model.schedule(
                    [turn.name for turn in turns],
                    groups=_defined(groups),
                    resident=published.fixed,
                    sparse=published.tables,
                    vram=_beside_experts(model.store, largest),
                )
            )
            if routed:
                self._table = on_failure.enter_context(_open_table(model, routed))
            on_failure.pop_all()
        self._point(groups)
        for number, (module, stacks) in enumerate(routed):
            assert self._table is not None
            _experts.install(module, list(stacks.values()), model.store, self._table, number)

        held = self._schedule.status
        takes_steps = held["packed_bytes"] > 0 or held["link_bytes"] > 0
        if takes_steps:
            _turns.install(published.root, turns, self)
        self.shape = takes_steps and [list(turn.weights) for turn in turns], len(routed)
        self.summary = f"{held['link_bytes'] >> 20} MiB of dense weights cross the link in each pass"
        if self._table:
            table = self._table.status
            share = 1 - table["streamed_bytes"] / sum(table[f"{k}_bytes"] for k in ("raw", "packed", "streamed"))
            self.summary += f", and a table has room for {share:.0%} of the experts"
        return self

    def _point(self, groups: dict[str, Weights]) -> None:
        for name, weights in groups.items():
            _point(self.model.store, weights, [part.address for part in self._schedule.tensors(name)])

    def step(self, step: int) -> None:
        self._schedule.step(step)

    def join(self) -> None:
        self._schedule.join()

    end = join

    def sleep(self, to: Literal["ram", "nvme"]) -> None:
        self.join()
        for holding in filter(None, (self._schedule, self._table)):
            holding.sleep(to)

    def wake(self) -> None:
        for holding in filter(None, (self._schedule, self._table)):
            holding.wake()


def _routed(layers: Sequence[Layer], config: Any) -> list[tuple[nn.Module, Weights]]:
    """Return the modules whose experts can come through a table, and their stacks."""
    routed = []
    for layer in layers:
        for module, parameters in _experts.stacks_of(layer.module).items():
            rows = set(map(id, parameters))
            stacks = {name: memory for name, memory in weights_of(layer).items() if id(memory.parameter) in rows}
            if obstacle := _experts.obstacle(module, list(stacks.values()), config):
                _compat.logger.warning_once("tierstore streams all experts of a layer, chosen or not: %s", obstacle)
            else:
                routed.append((module, stacks))
    return routed


def _beside_experts(store: Store, layer_bytes: int) -> int | None:
    """Return what dense weights may take, if a table is to have a slot for each expert of a layer."""
    budget = store._top_budget()
    return max(budget - layer_bytes - layer_bytes // 16 - budget // 24, 1) if layer_bytes else None


def _open_table(model: Model, routed: list[tuple[nn.Module, Weights]]) -> ExpertTable:
    layers = [
        [
            Group(f"{number}.{expert}", [Part(name, 0, expert, expert + 1) for name in stacks], expert=True)
            for expert in range(module.local_num_experts)  # type: ignore[arg-type]
        ]
        for number, (module, stacks) in enumerate(routed)
    ]
    table = model.expert_table([[g.name for g in layer] for layer in layers], groups=[g for e in layers for g in e])
    if any(table.waves(number, len(experts)) > 1 for number, experts in enumerate(layers)):
        table.close()
        raise TooLargeError("the VRAM budget has no room for one layer's experts beside the dense weights: raise it")
    return table


class Leased(Placement):
    """A lease for each layer in its turn, which can come from disk. A graph would replay without them."""

    allows_graphs = False

    def __init__(self, published: Published, model: Model) -> None:
        super().__init__(model)
        self._fixed, layers = list(published.fixed), [layer for layer in published.layers if layer.weights]
        self._selections = [model.select(layer.path) for layer in layers]
        self._always: Lease | None = None
        self._turn: Lease | None = None
        self.wake()
        for name, weights in published.groups().items():
            with model.acquire(name) as lease:  # for its addresses, which every later lease has too
                _point(model.store, weights, lease.addresses())
        _turns.install(published.root, [Turn(layer.path, weights_of(layer), layer.module) for layer in layers], self)
        self.shape = [list(weights_of(layer)) for layer in layers], 0
        self.summary = "each layer is leased in its turn"

    def step(self, step: int) -> None:
        self.end()
        self._turn = self._selections[step].acquire()

    def end(self) -> None:
        if self._turn:
            self._turn.release()
            self._turn = None

    def sleep(self, to: Literal["ram", "nvme"]) -> None:
        self.end()
        if self._always:
            self._always.release()
            self._always = None
            self.model.unpin()
        self.model.sleep(to)

    def wake(self) -> None:
        if self._fixed and self._always is None:
            self.model.pin(*self._fixed)
            self._always = self.model.acquire(*self._fixed)


def place(published: Published, name: str, config: Any, packs: bool) -> Placement:
    """Choose the fastest placement that the budgets allow."""
    store, model = published.store, published.open(name)
    if store._connected:
        return Connected(published, model)
    if packs:
        model.pack()
    with contextlib.suppress(TooLargeError):
        return Whole(published, model) if store.device == "none" else Scheduled.resident(published, model)
    if store.device == "none":
        return Leased(published, model)
    try:
        return Scheduled.streamed(published, model, config)
    except TooLargeError as error:
        placement = Leased(published, model)
        _compat.logger.warning("tierstore streams from disk, with CUDA graphs off, because %s", error)
        return placement
