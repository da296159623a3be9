"""A model that fits, for compilers and graphs: ordinary parameters over memory that stays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import torch
from torch import nn

from ..._torch import borrow
from .._compat import forbid_access, storage_id
from .lender import Lender
from .swap import Binding
from .turns import make_schedule
from .weight import Weight, outside_inference_mode, written


class Resident:
    """The parameters stay the same objects through sleep and wake, so nothing is compiled again."""

    def __init__(self, lender: Lender, bindings: Iterable[Binding]) -> None:
        self._store, self._bindings = lender.store, {binding.weight: binding for binding in bindings}
        self._schedule, self._addresses = make_schedule(lender.model, (), self._bindings)
        self._memory = self._view()  # empty while it sleeps
        self._sums = self._sum()
        self._parameters: dict[Weight, nn.Parameter] = {}
        with outside_inference_mode():
            for weight, memory in self._memory.items():
                self._parameters[weight] = weight.parameter(memory, nn.Parameter)
                vars(self._parameters[weight]).update(weight_name=weight.name, _is_hf_initialized=True)

    def show(self) -> None:
        if not self._memory:
            self._schedule.wake()
            views = self._view()
            for weight, parameter in self._parameters.items():
                parameter.data = weight.arranged(views[weight])
            self._memory = views
        for weight, parameter in self._parameters.items():
            self._bindings[weight].replace(self._bindings[weight].placeholder, parameter)

    def sleep(self, to: Literal["ram", "nvme"]) -> None:
        # No hook sees a write to an ordinary parameter, and this is where it would be lost.
        for weight, total in self._sum().items():
            if total != self._sums[weight]:
                raise written(weight.name)
        self._hide("has been put to sleep: wake the model, and take it from its module again")
        self._schedule.sleep(to)

    def close(self) -> None:
        self._hide("was closed: load the model again")
        self._schedule.close()

    def _view(self) -> dict[Weight, torch.Tensor]:
        with outside_inference_mode():
            views = {w: borrow(self._store, address, w.shape, w.dtype) for w, address in self._addresses.items()}
        for view in views.values():
            vars(view.untyped_storage())["holds"] = self._schedule
        return views

    def _hide(self, why: str) -> None:
        assert forbid_access is not None
        while self._memory:
            weight, memory = self._memory.popitem()
            parameter, binding = self._parameters.get(weight), self._bindings[weight]
            if parameter is not None and storage_id(parameter) == storage_id(memory):
                binding.replace(parameter, binding.placeholder)
            else:  # it has been given memory of its own
                self._parameters.pop(weight, None)
            forbid_access(storage_id(memory), f"{weight.name} {why}")

    def _sum(self) -> dict[Weight, int]:
        sums = []
        for memory in self._memory.values():
            data = memory.reshape(-1).view(torch.uint8)
            whole = len(data) // 8 * 8
            sums.append(data[:whole].view(torch.int64).sum() + data[whole:].sum())
        return dict(zip(self._memory, torch.stack(sums).tolist() if sums else (), strict=True))
