"""Chosen experts in the slots of an expert table. Nothing here waits for the device, so it can be captured."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .... import ExpertTable
from ...._torch import borrow
from ..lender import Lender
from ..weight import Weight, outside_inference_mode
from .stack import Stack

_MOST_GATHERED = 256 << 20


class Slots:
    """A layer's view of its table."""

    def __init__(self, lender: Lender, table: ExpertTable, layer: int, weights: Sequence[Weight]) -> None:
        self.table, self.layer = table, layer
        with outside_inference_mode():
            self.pools = [
                borrow(lender.store, stack.address, (stack.shape[0], *weight.shape[1:]), weight.dtype)
                for stack, weight in zip(table.stacks(layer), weights, strict=True)
            ]
            slot_map = table.slot_map(layer)
            self.slot_of = borrow(lender.store, slot_map.address, slot_map.shape, torch.int32)
            self.numbers = torch.arange(len(self.pools[0]), dtype=torch.int32, device=lender.device)


class Slotted:
    """A `Supply`."""

    def __init__(self, slots: Slots, choices: torch.Tensor) -> None:
        self._slots, self._choices = slots, choices.reshape(-1)
        self._waves, self._wave = slots.table.waves(slots.layer, choices.numel()), -1
        self._results: dict[int, torch.Tensor] = {}  # by stack, of the waves so far
        self._sorted: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor] | None = None

    def waves(self) -> Iterator[None]:
        while self._next_wave():
            yield

    def _next_wave(self) -> bool:
        if self._wave + 1 == self._waves:
            return False
        self._wave, self._sorted = self._wave + 1, None
        self._slots.table.fetch(self._slots.layer, self._choices, self._wave)
        return True

    def _merged(self, stack: Stack, result: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Fill in the rows that have no slot from the earlier waves."""
        if self._waves == 1:
            return result
        present = (slots >= 0).view(-1, *[1] * (result.ndim - 1))
        self._results[stack.position] = torch.where(present, result, self._results.get(stack.position, 0))
        return self._results[stack.position].clone()  # the caller may change it in place

    def select(self, stack: Stack, expert: int) -> torch.Tensor | None:
        slots = self._slots
        if not 0 <= expert < len(slots.slot_of) or not bool((self._choices == expert).any()):
            return None
        while (slot := int(slots.slot_of[expert])) < 0:  # a loop over experts waits for the device anyway
            if not self._next_wave():
                return None
        return stack.oriented(slots.pools[stack.position][slot]).clone()

    def may_gather(self) -> bool:
        return True

    def gather(self, stack: Stack, experts: torch.Tensor) -> torch.Tensor | None:
        if experts.shape != self._choices.shape:  # then they are not the chosen ones
            return None
        slots = self._slots.slot_of[experts]
        return stack.oriented(self._merged(stack, self._slots.pools[stack.position][slots], slots))

    def grouped(self, func: Any, rows: torch.Tensor, stack: Stack, offs: torch.Tensor) -> torch.Tensor | None:
        layer = self._slots
        if rows.shape[:-1] != self._choices.shape or offs.shape != layer.slot_of.shape:
            return None
        if self._sorted is None or self._sorted[0] is not offs:
            row_numbers = torch.arange(len(rows), dtype=offs.dtype, device=rows.device)
            experts = torch.searchsorted(offs, row_numbers, right=True).clamp_(max=len(offs) - 1)
            slots = layer.slot_of[experts]
            ascending, order = torch.sort(slots.remainder(len(layer.numbers) + 1), stable=True)  # -1 comes last
            self._sorted = offs, slots, order, torch.searchsorted(ascending, layer.numbers, right=True, out_int32=True)
        _, slots, order, ends = self._sorted
        product = func(rows[order], stack.oriented(layer.pools[stack.position]), offs=ends)
        return self._merged(stack, torch.empty_like(product).index_copy_(0, order, product), slots)

    def batched(self, blocks: torch.Tensor, stack: Stack) -> torch.Tensor:
        layer, pool = self._slots, self._slots.pools[stack.position]
        # Padding goes to one more row.
        product = blocks.new_zeros(len(blocks) + 1, blocks.shape[1], stack.oriented(pool).shape[-1])
        for experts in torch.split(self._choices, max(1, _MOST_GATHERED // pool[0].nbytes)):
            product[experts] = torch.bmm(blocks[experts], stack.oriented(pool[layer.slot_of[experts]]))
        return self._merged(stack, product[:-1], layer.slot_of)
