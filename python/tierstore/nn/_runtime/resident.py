"""A model that fits, for compilers and graphs: ordinary parameters over memory that stays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import torch
from torch import nn

from ..._torch import borrow
from .. import _compat
from .lender import Lender
from .swap import Binding
from .turns import make_schedule
from .weight import outside_inference_mode, written


class Resident:
    """The parameters stay the same objects through sleep and wake, so nothing is compiled again."""

    def __init__(self, lender: Lender, bindings: Iterable[Binding]) -> None:
        by_weight = {binding.weight: binding for binding in bindings}
        self._schedule, addresses = make_schedule(lender.model, (), by_weight)
        self.is_awake = False
        self._shown: list[tuple[Binding, nn.Parameter, torch.Tensor]] = []
        with outside_inference_mode():
            for weight, address in addresses.items():
                memory = borrow(lender.store, address, weight.shape, weight.dtype)
                vars(memory.untyped_storage())["holds"] = self._schedule
                parameter = nn.Parameter(memory, weight.requires_grad)
                vars(parameter).update(weight_name=weight.name, _is_hf_initialized=True)
                self._shown.append((by_weight[weight], parameter, memory))
        self._sums = self._sum()

    def show(self) -> None:
        self._schedule.wake()
        for binding, parameter, memory in self._shown:
            _compat.allow_access(_compat.storage_id(memory))
            binding.replace(binding.placeholder, parameter)
        self.is_awake = True

    def sleep(self, to: Literal["ram", "nvme"]) -> None:
        # No hook sees a write to an ordinary parameter, and this is where it would be lost.
        if self.is_awake:
            for (binding, _, _), then, now in zip(self._shown, self._sums, self._sum(), strict=True):
                if then != now:
                    raise written(binding.weight.name)
        self._hide("is asleep: wake the model first")
        self._schedule.sleep(to)

    def close(self) -> None:
        self._hide("was closed: load the model again")
        self._schedule.close()

    def _hide(self, why: str) -> None:
        assert _compat.forbid_access is not None
        self.is_awake = False
        for binding, parameter, memory in self._shown:
            storage = _compat.storage_id(memory)
            if _compat.storage_id(parameter) == storage:  # or else it has been given memory of its own
                binding.replace(parameter, binding.placeholder)
            _compat.forbid_access(storage, f"{binding.weight.name} {why}")

    def _sum(self) -> list[int]:
        sums = []
        for _, _, memory in self._shown:
            data = memory.reshape(-1).view(torch.uint8)
            whole = len(data) // 8 * 8
            sums.append(data[:whole].view(torch.int64).sum() + data[whole:].sum())
        return torch.stack(sums).tolist()
