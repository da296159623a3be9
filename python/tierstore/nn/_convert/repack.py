"""A quantizer's own code, run on one module at a time.

It needs real tensors on the device. What it leaves there gives way to recording tensors again: with the recipe that
they had, if their bytes are the same, and else with one that reads them from the cache folder.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import nn

from ... import UnsupportedError
from .._compat import make_subclass, storage_id
from .._slots import SMALL, Form, Slot, form_of, slots_of
from .recipe import Recipe
from .shelf import Shelf
from .trace import Trace, Traced

T = TypeVar("T")


def stored_recipe(tensor: Traced) -> Recipe:
    """Return the recipe of a tensor's values as they lie in memory."""
    return tensor.memory.recipe if form_of(tensor) else tensor.recipe


class Bench:
    """Serves for one piece of work."""

    def __init__(self, trace: Trace, shelf: Shelf, device: torch.device) -> None:
        self._trace, self._shelf, self.device = trace, shelf, device
        self._given: list[tuple[Recipe, torch.Tensor]] = []
        self._real: dict[int, tuple[Traced, torch.Tensor]] = {}

    def real(self, tensor: Traced) -> torch.Tensor:
        if id(tensor) not in self._real:
            recipe = stored_recipe(tensor)
            self._shelf.note_work(recipe.nbytes)
            values = self._trace.make(recipe)
            self._given.append((recipe, values))  # native code may write to the copy unseen
            self._real[id(tensor)] = tensor, _like(tensor, values.to(self.device, copy=True))
        return self._real[id(tensor)][1]

    def fill(self, module: nn.Module) -> None:
        for slot in slots_of(module):
            if isinstance(slot.tensor, Traced) and isinstance(slot.holder, dict):
                slot.holder[slot.key] = self.real(slot.tensor)
            elif slot.holder is module._buffers and not slot.tensor.is_meta:
                slot.holder[slot.key] = slot.tensor.to(self.device)

    def recipe_of(self, values: torch.Tensor) -> Recipe | None:
        """Return the recipe of a tensor that was handed out, if these are its bytes."""
        for recipe, given in self._given:
            if (given.shape, given.dtype) == (values.shape, values.dtype) and same_bytes(values, given):
                return recipe
        return None

    def empty(self, path: str, slots: Sequence[Slot], label: str | None = None) -> None:
        """Take the memory of the real tensors in some slots. The label is by default a digest of the new bytes."""
        recipes: dict[str, Recipe] = {}
        new: dict[str, torch.Tensor] = {}
        weights = weights_in(path, [slot for slot in slots if not isinstance(slot.tensor, Traced)])
        for places, _, values in weights:
            if not label and (recipe := self.recipe_of(values)):
                recipes[places[0].name] = recipe
            elif label or values.nbytes > SMALL:
                new[places[0].name] = values
        if new:
            recipes |= self._shelf.put(label, new) if label else self._shelf.keep(new, path)
        for places, form, _ in weights:
            if recipe := recipes.get(places[0].name):
                stand_in(places, form, self._trace.tensor(recipe))

    def work(self, path: str, module: nn.Module, step: Callable[[], T], label: str | None = None) -> T:
        self.fill(module)
        with torch.no_grad():
            result = step()
        self.empty(path, slots_of(module), label)
        return result


def weights_in(path: str, slots: Iterable[Slot]) -> list[tuple[list[Slot], Form, torch.Tensor]]:
    """Return each tensor that is to be streamed, once: its places, its form and its values."""
    places: dict[object, list[Slot]] = {}
    for slot in slots:
        if (tensor := slot.tensor).nbytes and not tensor.is_meta and tensor.layout is torch.strided:
            plain = make_subclass(torch.Tensor, tensor)
            view = storage_id(plain), plain.storage_offset(), plain.shape, plain.stride(), plain.dtype
            places.setdefault(view, []).append(slot)
    weights = []
    for slots in places.values():
        tensor = slots[0].tensor
        if tensor.nbytes <= SMALL and not isinstance(tensor, nn.Parameter):
            continue
        if (split := Form.split(tensor)) is None or not all(isinstance(slot.holder, dict) for slot in slots):
            raise UnsupportedError(
                f"{path}.{slots[-1].name} is kept in a list, or with gaps, so it would stay outside the budgets: "
                "choose another kernel or another quantization"
            )
        weights.append((slots, *split))
    return weights


def stand_in(places: Sequence[Slot], form: Form, stored: Traced) -> None:
    tensor = stored if form.order == tuple(range(stored.ndim)) else stored.permute(form.order)
    if issubclass(form.kind, nn.Parameter):
        tensor = nn.Parameter(tensor, places[0].tensor.requires_grad)
    vars(tensor).update(form.attributes | vars(tensor), views_weight=True, _is_hf_initialized=True)
    if not form.is_plain:
        vars(tensor)["stands_for"] = form
    for slot in places:
        slot.holder[slot.key] = tensor


def _like(traced: Traced, values: torch.Tensor) -> torch.Tensor:
    if form := form_of(traced):
        return form.dress(values)
    return nn.Parameter(values, traced.requires_grad) if isinstance(traced, nn.Parameter) else values


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one.reshape(-1).view(torch.uint8).to(other.device), other.reshape(-1).view(torch.uint8))
