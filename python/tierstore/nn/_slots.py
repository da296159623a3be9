"""Where a module keeps its tensors. A quantized one has some in buffers, in other objects, and on its parameters."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ._compat import make_subclass

# A code table or a shape of up to so many bytes stays with its module, since the host may read it.
SMALL = 1 << 10

_SIZES = ("in_features", "num_embeddings", "num_experts")
_OPAQUE = (nn.Module, type, types.ModuleType, types.FunctionType)
_DEEPEST = 4


@dataclass(eq=False)
class Form:
    """What a tensor has beyond its values."""

    kind: type[torch.Tensor]
    attributes: dict[str, Any]  # which every tensor of this form shares
    order: tuple[int, ...]  # the permutation that makes it of contiguous values

    @classmethod
    def split(cls, tensor: torch.Tensor) -> tuple[Form, torch.Tensor] | None:
        """Return a tensor's form and its values as they lie in memory, unless there are gaps between them."""
        dims = range(tensor.ndim)
        outermost_first = list(dims) if tensor.is_contiguous() else sorted(dims, key=tensor.stride, reverse=True)
        values = make_subclass(torch.Tensor, tensor).permute(outermost_first)
        form = cls(type(tensor), vars(tensor), tuple(map(outermost_first.index, dims)))
        return (form, values) if values.is_contiguous() else None

    @property
    def is_plain(self) -> bool:
        return self.kind in (torch.Tensor, nn.Parameter) and list(self.order) == sorted(self.order)

    def dress(self, values: torch.Tensor, base: type[torch.Tensor] = torch.Tensor) -> torch.Tensor:
        tensor: torch.Tensor = make_subclass(_blend(base, self.kind), values.permute(self.order))
        tensor.__dict__ = self.attributes
        return tensor


@functools.cache
def _blend(base: type, kind: type) -> type:
    if issubclass(kind, base) or issubclass(base, kind):
        return kind if issubclass(kind, base) else base
    return type(kind.__name__, (base, kind), {})


def form_of(tensor: torch.Tensor) -> Form | None:
    """Return the form of the tensor that this one stands in for."""
    return vars(tensor).get("stands_for")


class Slot(NamedTuple):
    name: str
    holder: Any  # a dict, or else a sequence, whose tensors cannot be replaced
    key: Any

    @property
    def tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = self.holder[self.key]
        return tensor


def slots_of(module: nn.Module) -> list[Slot]:
    """Return the places of a module's own tensors, the parameters first."""
    rest = {name: value for name, value in vars(module).items() if not name.endswith(("_hooks", "_modules"))}
    seen: set[int] = set()
    found = [*slots_in(module._parameters, "", seen), *slots_in(module._buffers, "", seen)]
    others = slots_in(rest, "", seen)
    return found + [slot._replace(holder=vars(module)) if slot.holder is rest else slot for slot in others]


def weight_slots(module: nn.Module) -> list[Slot]:
    """Return the places of the tensors that may be streamed."""
    if is_quantized(module):
        return slots_of(module)
    return [Slot(name, module._parameters, name) for name, each in module._parameters.items() if each is not None]


def slots_in(holder: Any, prefix: str, seen: set[int], depth: int = 0) -> Iterator[Slot]:
    if id(holder) in seen or depth > _DEEPEST:
        return
    seen.add(id(holder))
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(value, torch.Tensor):
            if not is_wrapper(value):
                yield Slot(f"{prefix}{key}", holder, key)
            value = form.attributes if (form := form_of(value)) else vars(value) if _is_foreign(value) else None
        elif not isinstance(value, dict | list | tuple):
            value = getattr(value, "__dict__", None) if _is_foreign(value) and not isinstance(value, _OPAQUE) else None
        if value:
            yield from slots_in(value, f"{prefix}{key}.", seen, depth + 1)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Tell a tensor that has no memory of its own, but holds other tensors."""
    return hasattr(tensor, "__tensor_flatten__")


def _is_foreign(value: object) -> bool:
    return not type(value).__module__.startswith(__package__)


def is_quantized(module: nn.Module) -> bool:
    """Tell a module with quantized weights that are more than plain parameters."""
    parameters = [parameter for parameter in module._parameters.values() if parameter is not None]
    kinds = {form.kind if (form := form_of(p)) else type(p) for p in parameters if form_of(p) or _is_foreign(p)}
    has_subclass = any(not kind.__module__.startswith("torch.") for kind in kinds)
    if not has_subclass and not any(size in vars(module) or hasattr(type(module), size) for size in _SIZES):
        return False
    slots = [slot for slot in slots_of(module) if not nn.parameter.is_lazy(slot.tensor)]
    if not has_subclass and all(slot.holder is module._parameters for slot in slots):
        return False
    return any(_holds_codes(slot.tensor) for slot in slots)


def is_repacked_for_cpu(module: nn.Module) -> bool:
    """Tell a four-bit bitsandbytes layer whose first call has given it a layout that only its own kernel reads."""
    state = getattr(module._parameters.get("weight"), "quant_state", None)
    return getattr(state, "packing_format_for_cpu", False)


def _holds_codes(tensor: torch.Tensor) -> bool:
    attributes = form.attributes if (form := form_of(tensor)) else vars(tensor)
    if attributes.get("quant_state") is not None:  # bitsandbytes may keep its codes in a tensor of floats
        return True
    narrow = tensor.dtype.itemsize == 1 and tensor.dtype is not torch.bool
    return (narrow or tensor.dtype in (torch.int16, torch.int32)) and (tensor.ndim > 1 or tensor.nbytes > SMALL)
