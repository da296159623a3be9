"""Watches a call that runs under leases, to learn which call of which module needs each weight."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import nn

from .cleanup import ensure
from .plan import Node
from .weight import Leased, Loan, Weight

# Together, the smallest weights may keep so much of the budget. A step would cost each more than it saves.
_SMALL_SHARE = 1 / 100


@dataclass(frozen=True)
class Pattern:
    """What a pass does. A step is a call that has its weights to itself, and the other weights stay in VRAM."""

    outermost: Node
    steps: tuple[tuple[Node, tuple[Weight, ...]], ...]
    resident: tuple[Weight, ...]
    called: frozenset[Node]
    rows: Mapping[Node, int] = field(compare=False)  # that each step multiplied with its weights


@dataclass(eq=False)
class _Frame:
    """One call of a module."""

    node: Node
    callers: list[_Frame]  # from the outermost on
    is_leased: bool

    @property
    def path(self) -> list[_Frame]:
        return [*self.callers, self]


class Observer:
    """Serves for one outermost call."""

    def __init__(self, root: Node, shown_loan: Callable[[Weight], Loan | None]) -> None:
        self._root, self._shown_loan = root, shown_loan
        self._by_name = {weight.name: weight for weight in root.weights}
        self._frames: list[_Frame] = []
        self._stack: list[_Frame] = []
        self._scopes: dict[Weight, _Frame] = {}  # the innermost call around all the uses of each
        self._rows: Counter[Node] = Counter()
        self._generates = hasattr(root.module(), "generate")  # a prompt says nothing of the passes that follow it

    def watch(self, work: Callable[[], Any]) -> Any:
        """Do some work, and see every parameter that it takes from a module."""
        modules = [module for node in self._root.walk() if node.own and (module := node.module()) is not None]
        originals = [(vars(module), module._parameters) for module in modules]

        def run() -> Any:
            for attributes, parameters in originals:
                attributes["_parameters"] = _Watched(parameters, self._took)
            return work()

        def restore() -> None:
            for attributes, parameters in originals:
                attributes["_parameters"] = parameters

        return ensure(run, restore)

    def call(self, node: Node, is_unit: bool, work: Callable[[], Any]) -> Any:
        callers = list(self._stack)
        frame = _Frame(node, callers, is_unit or any(caller.is_leased for caller in callers))
        self._frames.append(frame)
        loans = [(weight, loan, loan.holders()) for weight in node.weights if (loan := self._shown_loan(weight))]
        self._stack = frame.path
        try:
            if frame.is_leased:
                for weight in node.own:  # another input may need those that this one leaves
                    self.note(weight)
            output = work()
        finally:
            self._stack = callers
        for weight, loan, holders in loans:
            if loan.holders() > holders:  # the caller has been left with it, or with a view of it
                self.note(weight)
        return output

    def count_rows(self, module: nn.Module, node: Node, args: Sequence[object]) -> None:
        """Hear of a call's arguments, which tell how long it computes."""
        if not self._generates and args and isinstance(args[0], torch.Tensor) and (width := _inputs_per_row(module)):
            self._rows[node] += args[0].numel() // width

    def note(self, weight: Weight) -> None:
        """Hear that the present call needs a weight's values."""
        if not self._stack or weight.group is None:
            return
        earlier = self._scopes.get(weight, self._stack[-1]).path
        self._scopes[weight] = [a for a, b in zip(earlier, self._stack, strict=False) if a is b][-1]

    def _took(self, parameter: object) -> None:
        if isinstance(parameter, Leased) and (weight := self._by_name.get(parameter.weight_name)):
            self.note(weight)

    def pattern(self, budget: int) -> Pattern:
        small = _smallest(list(self._scopes), int(budget * _SMALL_SHARE))
        scopes = {scope for weight, scope in self._scopes.items() if scope.is_leased and weight not in small}
        calls = Counter(frame.node for frame in self._frames)
        steps: dict[_Frame, list[Weight]] = {frame: [] for frame in self._frames if frame in scopes}
        resident: list[Weight] = []
        for weight, scope in self._scopes.items():
            step = next((frame for frame in scope.path if frame in steps), None)
            (steps[step] if step and calls[step.node] == 1 else resident).append(weight)
        taken = tuple((frame.node, tuple(weights)) for frame, weights in steps.items() if weights)
        rows = {node: max(self._rows[each] for each in node.walk()) for node, _ in taken}
        return Pattern(self._frames[0].node, taken, tuple(resident), frozenset(calls), rows)


def _inputs_per_row(module: nn.Module) -> int:
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return module.in_channels * math.prod(module.stride)
    return module.in_features if isinstance(module, nn.Linear) else 0


def _smallest(weights: list[Weight], room: int) -> set[Weight]:
    """Return the smallest weights that fit the room together, with all or none of each size."""
    small: set[Weight] = set()
    for size, alike in groupby(sorted(weights, key=lambda weight: weight.nbytes), lambda weight: weight.nbytes):
        equals = set(alike)
        if (room := room - size * len(equals)) < 0:
            break
        small |= equals
    return small


class _Watched(MutableMapping[str, Any]):
    def __init__(self, parameters: dict[str, Any], took: Callable[[object], None]) -> None:
        self._parameters, self._took = parameters, took

    def __getitem__(self, name: str) -> Any:
        self._took(parameter := self._parameters[name])
        return parameter

    def __contains__(self, name: object) -> bool:
        return name in self._parameters

    def __setitem__(self, name: str, value: Any) -> None:
        self._parameters[name] = value

    def __delitem__(self, name: str) -> None:
        del self._parameters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)
