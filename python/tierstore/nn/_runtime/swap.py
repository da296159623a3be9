"""Leased tensors in place of placeholders, and the check of what a call did with them.

This runs for every weight at every call, with cold caches. So it walks flat lists, and leaves
to `map` what it can.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._compat import storage_users, tree_map_only, write_count
from .weight import Loan, Weight, shares, written


@dataclass(eq=False)
class Binding:
    """A weight's placeholder, and each place in a module's `_parameters` that it fills."""

    weight: Weight
    placeholder: nn.Parameter
    slots: list[tuple[dict[str, Any], str]]

    def replace(self, old: torch.Tensor, new: torch.Tensor) -> None:
        for parameters, name in self.slots:
            if parameters.get(name) is old:
                parameters[name] = new


@dataclass(eq=False)
class Unit:
    """What one lease covers."""

    groups: tuple[str, ...]
    bindings: list[Binding]
    is_whole: bool = False  # whether it is all of the model
    swap: Swap | None = None  # kept from the last call


class Swap:
    """Some weights and their loans. It serves call after call, until any of the loans changes."""

    def __init__(self, bindings: Sequence[Binding]) -> None:
        loans = [(binding, loan) for binding in bindings if (loan := binding.weight.loan)]
        self.loans: dict[Weight, Loan] = {binding.weight: loan for binding, loan in loans}
        self._slots = [(*slot, b.placeholder, loan.tensor) for b, loan in loans for slot in b.slots]
        self._tensors = [loan.tensor for _, loan in loans]
        self._aliases = [loan.alias for _, loan in loans]
        self._storages = [loan.storage_id for _, loan in loans]
        self._viewers = list(map(storage_users, self._storages))
        self._holders: list[int] = []

    def begin(self) -> None:
        self._holders = list(map(sys.getrefcount, self._tensors))
        self.resume()

    def is_in_use(self) -> bool:
        """Tell whether `end` would find a weight that is still held."""
        misused = self.end()
        self.resume()
        return bool(misused)

    def end(self) -> list[Weight]:
        """Put the placeholders back. Return the weights that were written to, or are still held."""
        self._restore()
        versions = list(map(write_count, self._aliases))
        viewers = list(map(storage_users, self._storages))
        holders = list(map(sys.getrefcount, self._tensors))
        if viewers == self._viewers and holders == self._holders and not any(versions):
            return []
        before = zip(self._viewers, self._holders, strict=False)
        after = zip(viewers, holders, strict=True)
        states = zip(self.loans, versions, before, after, strict=False)
        return [weight for weight, version, then, now in states if version or then != now]

    def rescue(self, output: Any, misused: list[Weight]) -> Any:
        """Report a write, or else give the views in a call's output memory of their own."""
        for weight in misused:
            if self.loans[weight].was_written():
                raise written(weight.name)
        memory = {self.loans[weight].storage_id for weight in misused}
        return tree_map_only(torch.Tensor, lambda t: t.clone() if shares(t, memory) else t, output)

    def resume(self) -> None:
        """Undo `end`."""
        for parameters, name, placeholder, tensor in self._slots:
            if parameters.get(name) is placeholder:
                parameters[name] = tensor

    def _restore(self) -> None:
        for parameters, name, placeholder, tensor in self._slots:
            if parameters.get(name) is tensor:
                parameters[name] = placeholder
