"""Changing streamed weights for good, one module at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from .._convert.rehearsal import rehearse_all
from .._convert.repack import same_bytes, weights_in
from .._slots import Form, Slot, is_quantized, slots_of, weight_slots
from .placeholder import Placeholder
from .streamer import Streamer
from .swap import Binding
from .weight import Weight


class _Copy(NamedTuple):
    binding: Binding
    tensor: torch.Tensor
    values: torch.Tensor  # as they lie in memory
    before: torch.Tensor


_Copies = dict[tuple[nn.Module, str], _Copy]


@contextlib.contextmanager
def rewriting(modules: Sequence[nn.Module], streamer: Streamer, bindings: Mapping[Weight, Binding]) -> Iterator[None]:
    """Give modules ordinary weights for a block. Those that change are then streamed from the cache folder.

    If they cannot be published, they stay ordinary, so that no change is lost.
    """
    if streamer.scheduler:
        streamer.scheduler.forget()
    copies: _Copies = {}
    try:
        for module in modules:
            # A parameter's copy shows further slots, such as those of its scales.
            while found := _next_streamed(module, bindings):
                copies[module, found[0].name] = _copy(streamer, *found)
        yield
        for module in filter(is_quantized, modules):
            rehearse_all(module, streamer.lender.device)
    finally:
        _publish(streamer, modules, copies)


def _next_streamed(module: nn.Module, bindings: Mapping[Weight, Binding]) -> tuple[Slot, Binding] | None:
    for slot in slots_of(module):
        binding = bindings.get(slot.tensor.weight) if isinstance(slot.tensor, Placeholder) else None
        if binding and binding.placeholder is slot.tensor and isinstance(slot.holder, dict):
            return slot, binding
    return None


def _copy(streamer: Streamer, slot: Slot, binding: Binding) -> _Copy:
    weight = binding.weight
    values = streamer.lender.copy_as_stored(weight, streamer.lender.device)
    tensor = weight.parameter(values, nn.Parameter)
    vars(tensor).pop("weight_name", None)  # a quantizer passes a parameter's attributes to the next one's constructor
    binding.replace(binding.placeholder, tensor)
    slot.holder[slot.key] = tensor
    return _Copy(binding, tensor, values, values.clone())


def _publish(streamer: Streamer, modules: Sequence[nn.Module], copies: _Copies) -> None:
    found = [each for module in modules for each in _successors(module, copies)]
    changed = {copy.binding.weight: values for copy, _, _, values in found if not same_bytes(values, copy.before)}
    if changed:
        streamer.amend(changed)
    for (binding, *_), places, form, _ in found:
        if binding.weight.form:
            binding.weight.form, binding.weight.loan = form, None
        for _, holder, key in places:
            holder[key] = binding.placeholder
            if not any(holder is other and key == name for other, name in binding.slots):
                binding.slots.append((holder, key))
    for binding, tensor, values, before in copies.values():
        if binding.weight in changed or same_bytes(values, before):  # where it is tied
            binding.replace(tensor, binding.placeholder)
            vars(tensor)["weight_name"] = binding.weight.name  # loans that live on share the copy's attributes


def _successors(module: nn.Module, copies: _Copies) -> Iterator[tuple[_Copy, list[Slot], Form, torch.Tensor]]:
    """Yield what now stands where each copy did, if it can be streamed as that weight."""
    quantized = is_quantized(module)
    for places, form, values in weights_in(
        "", [slot for slot in weight_slots(module) if not isinstance(slot.tensor, Placeholder)]
    ):
        if copy := next((copies[module, slot.name] for slot in places if (module, slot.name) in copies), None):
            weight = copy.binding.weight
            untied = not quantized and places[0].tensor is not copy.tensor and len(copy.binding.slots) > 1
            alike = (values.shape, values.dtype) == (weight.shape, weight.dtype) and (weight.form or form.is_plain)
            if alike and not untied:
                yield copy, places, form, values
