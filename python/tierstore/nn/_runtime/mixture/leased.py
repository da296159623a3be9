"""Chosen experts under leases. The host reads the choices, which is the layer's one wait for the device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch

from .... import Lease, UnsupportedError
from ...._torch import borrow
from ..hold import LeaseHold
from ..lender import NO_ROOM, Lender
from ..weight import Weight, outside_inference_mode, starts
from .stack import Stack

_MOST_VIEWS = 1 << 14
# Up to this, copying a wave's matrices together for one grouped call costs less than a call for each.
_MOST_GATHERED = 256 << 20

# Matrices, by their address, shape and dtype.
Views = dict[tuple[int, tuple[int, ...], torch.dtype], torch.Tensor]


class Leases:
    """What stays the same from one call of a layer to the next."""

    def __init__(self, lender: Lender, names: Sequence[str], weights: Sequence[Weight], views: Views) -> None:
        self.lender, self.names, self.weights, self._views = lender, names, weights, views
        self.expert_bytes = sum(weight.nbytes for weight in weights) // len(names)
        self.offsets_checked = self.order_checked = False
        self.count_parts()

    def count_parts(self) -> None:
        self.part_counts = [[len(weight.parts(expert)) for weight in self.weights] for expert in range(len(self.names))]

    def view(self, position: int, address: int) -> torch.Tensor:
        weight = self.weights[position]
        key = (address, weight.shape[1:], weight.dtype)
        if (view := self._views.get(key)) is None:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            with outside_inference_mode():
                view = self._views[key] = borrow(self.lender.store, address, weight.shape[1:], weight.dtype)
        return view


class Leased:
    """A `Supply`. Whoever makes it releases its leases."""

    def __init__(self, layer: Leases, choices: torch.Tensor, padded: bool) -> None:
        self._choices: list[int] = choices.reshape(-1).tolist()
        chosen = Counter(self._choices)
        if padded:
            del chosen[-1]
        if not all(0 <= expert < len(layer.names) for expert in chosen):
            raise UnsupportedError(
                f"the router chose among {sorted(chosen)}, but {layer.weights[0].name} has only "
                f"{len(layer.names)} experts: expert parallelism is not supported"
            )
        self._layer, self._depth = layer, layer.lender.depth()
        self._counts = dict(sorted(chosen.items()))  # each chosen expert's rows, in the experts' order
        self._products: dict[int, torch.Tensor] = {}  # by stack, with the rows of the waves so far
        self._wave: list[int] = []
        self._hold: LeaseHold | None = None
        self._located: tuple[Lease, dict[int, list[int]]] | None = None

    def waves(self) -> Iterator[None]:
        rest = list(self._counts)
        if not rest:
            yield
        while rest:
            self._hold_wave(rest[0])
            rest = rest[len(self._wave) :]
            yield

    def _hold_wave(self, first: int) -> None:
        """Lease an expert, and as many of the chosen ones after it as fit, in place of the last wave."""
        layer = self._layer
        self._wave, self._hold, self._located = [], None, None
        layer.lender.release(self._depth)
        # A third of the budget leaves room for the layer, and for the next wave to be fetched.
        size = max(1, layer.lender.last_budget // 3 // layer.expert_bytes)
        wave = [first, *(expert for expert in self._counts if expert > first)][:size]
        while self._hold is None:
            try:
                self._hold = layer.lender.hold(tuple(layer.names[expert] for expert in wave), experts=True)
            except NO_ROOM:
                if len(wave) == 1:
                    raise
                wave = wave[: len(wave) // 2]
        self._wave = wave

    def _matrix(self, stack: Stack, expert: int) -> torch.Tensor:
        """Return a view of a matrix in the wave, as it lies. It must not be kept."""
        assert self._hold is not None
        layer, lease = self._layer, self._hold.lease  # a new one, if the lender has had to step aside
        if self._located is None or self._located[0] is not lease:
            addresses = starts(lease.addresses(), [count for e in self._wave for count in layer.part_counts[e]])
            self._located = lease, {e: [next(addresses) for _ in layer.weights] for e in self._wave}
        return layer.view(stack.position, self._located[1][expert][stack.position])

    def select(self, stack: Stack, expert: int) -> torch.Tensor | None:
        if expert not in self._wave:
            # Leases end in order, so the wave stays while a later one is held.
            if expert not in self._counts or self._layer.lender.depth() != self._depth + 1:
                return None
            self._hold_wave(expert)
        return stack.oriented(self._matrix(stack, expert)).clone()

    def may_gather(self) -> bool:
        small = len(self._choices) * self._layer.expert_bytes <= _MOST_GATHERED
        return small and len(self._wave) == len(self._counts)

    def gather(self, stack: Stack, experts: torch.Tensor) -> torch.Tensor | None:
        if not self.may_gather() or experts.shape != (len(self._choices),):
            return None
        if not self._layer.order_checked:  # only once, since it waits for the device
            if experts.tolist() != self._choices:
                return None
            self._layer.order_checked = True
        return stack.oriented(torch.stack([self._matrix(stack, expert) for expert in self._choices]))

    def grouped(self, func: Any, rows: torch.Tensor, stack: Stack, offs: torch.Tensor) -> torch.Tensor | None:
        layer, sizes = self._layer, list(self._counts.values())
        if not sizes or rows.shape[:-1] != (sum(sizes),):
            return None
        if not layer.offsets_checked:  # only once, since it waits for the device
            if offs.tolist() != list(accumulate(self._counts.get(e, 0) for e in range(len(layer.names)))):
                return None
            layer.offsets_checked = True
        matrices = [self._matrix(stack, expert) for expert in self._wave]
        in_waves = len(sizes) > len(matrices)
        if rows.is_cuda and not in_waves and len(matrices) * matrices[0].nbytes <= _MOST_GATHERED:
            ends = torch.tensor(list(accumulate(sizes)), dtype=offs.dtype).to(rows.device, non_blocking=True)
            whole: torch.Tensor = func(rows, stack.oriented(torch.stack(matrices)), offs=ends)
            return whole
        if (product := self._products.get(stack.position)) is None:
            product = rows.new_empty(rows.shape[0], stack.oriented(matrices[0]).shape[1])
        first = list(self._counts).index(self._wave[0])
        runs = rows.split_with_sizes(sizes)[first:], product.split_with_sizes(sizes)[first:]
        for matrix, own, out in zip(matrices, *runs, strict=False):
            torch.mm(own, stack.oriented(matrix), out=out)
        if in_waves:
            self._products[stack.position] = product
        return product.clone() if in_waves else product  # the caller may change it in place

    def batched(self, blocks: torch.Tensor, stack: Stack) -> torch.Tensor:
        width = stack.oriented(stack.placeholder).shape[-1]
        if (product := self._products.get(stack.position)) is None:
            product = self._products[stack.position] = blocks.new_zeros(*blocks.shape[:2], width)
        for expert in self._wave:
            torch.mm(blocks[expert], stack.oriented(self._matrix(stack, expert)), out=product[expert])
        return product.clone() if len(self._counts) > len(self._wave) else product
