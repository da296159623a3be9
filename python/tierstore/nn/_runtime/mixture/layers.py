"""All the layers of experts in a model."""

from __future__ import annotations

from collections.abc import Sequence

from .... import ExpertTable, Group
from ..._convert.recipe import ALIGNMENT
from ..lender import Lender
from .layer import Layer
from .slotted import Slots


class Layers:
    def __init__(self, lender: Lender, layers: Sequence[Layer]) -> None:
        self._lender, self._layers = lender, layers
        self._hooked = False
        self.weights = [weight for layer in layers for weight in layer.weights]

    def __bool__(self) -> bool:
        return bool(self._layers)

    def groups(self) -> list[Group]:
        return [group for layer in self._layers for group in layer.groups()]

    def follow_recipes(self) -> None:
        for layer in self._layers:
            layer.follow_recipes()

    def hook(self, hooked: bool) -> None:
        if hooked != self._hooked:  # or a wrapper that the program has put around `forward` would be lost
            for layer in self._layers:
                layer.hook(hooked)
            self._hooked = hooked

    def are_running(self) -> bool:
        return any(layer.is_running() for layer in self._layers)

    def can_lie_whole(self) -> bool:
        """Tell whether a store can lay out each stack with no gap between its experts."""
        return all(len(reads := w.reads()) == 1 or not any(r.nbytes % ALIGNMENT for r in reads) for w in self.weights)

    def room_to_leave(self, budget: int) -> int:
        """Return what a table needs beside dense weights that do not fit: about a layer's experts."""
        largest = max(sum(weight.nbytes for weight in layer.weights) for layer in self._layers)
        return min(largest + budget // 16, budget // 3)

    def open_table(self, yields: bool) -> ExpertTable:
        """Take all the VRAM that is left."""
        lender, layers = self._lender, self._layers
        table = lender.model.expert_table(
            [layer.names for layer in layers], joined=[layer.joined() for layer in layers], yields=yields
        )
        for number, layer in enumerate(self._layers):
            layer.slots = Slots(lender, table, number, layer.weights)
        return table

    def forget_table(self) -> None:
        for layer in self._layers:
            layer.slots = None
