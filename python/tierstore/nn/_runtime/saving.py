"""What `state_dict` gives for a streamed weight: a copy on the CPU, made as late as is safe."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from .._compat import disabled_torch_function, make_wrapper_subclass, storage_id, transform_subclass, tree_map_only
from .._convert.trace import Trace
from .._slots import is_repacked_for_cpu, is_wrapper
from .caller import caller
from .placeholder import Placeholder

# These call `state_dict` for its names, or for a few of its tensors.
_LIBRARIES = ("accelerate", "diffusers", "peft", "transformers")

Copier = Callable[[Placeholder], torch.Tensor]
_copier: ContextVar[Copier | None] = ContextVar("copier", default=None)


@contextlib.contextmanager
def copying_with(copier: Copier) -> Iterator[None]:
    token = _copier.set(copier)
    try:
        yield
    finally:
        _copier.reset(token)


def save_to_state_dict(module: nn.Module, saved: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """Save copies, since the device may not hold all the weights. Tied weights share one."""
    if is_repacked_for_cpu(module):
        own: dict[str, Any] | None = _out_of_cpu_layout(module, prefix, keep_vars)
    else:
        own = _taken_apart_unread(module, prefix) if not keep_vars else None
    if own is None:
        type(module)._save_to_state_dict(_safe_to_save(module), own := {}, prefix, keep_vars)
    for key, value in own.items():
        if isinstance(value, Placeholder) and not keep_vars:
            earlier_key, earlier = value.weight.saved_as
            copy = earlier()
            if copy is None or saved.get(earlier_key) is not copy:
                copier = _copier.get() or (Deferred if caller() in _LIBRARIES else Placeholder.cpu)
                # transformers looks up what is on the meta device by its name, which a quantizer's scales lack.
                has_name = key.removeprefix(prefix) in (*module._parameters, *module._buffers)
                copy = value.cpu() if copier is offloaded and not has_name else copier(value)
            value.weight.saved_as, value = (key, weakref.ref(copy)), copy
        saved[key] = value


def _saves_itself(module: nn.Module) -> bool:
    return type(module)._save_to_state_dict is not nn.Module._save_to_state_dict


def _taken_apart_unread(module: nn.Module, prefix: str) -> dict[str, Any] | None:
    """Let a layer take its weight apart over blank tensors, if it only hands those on, as Quanto's do."""
    weight: Any = module._parameters.get("weight")
    if not (is_wrapper(weight) and _saves_itself(module)) or _copier.get() or caller() not in _LIBRARIES:
        return None
    stand_ins: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}

    def stand_in(_: str, inner: Any) -> Any:
        if is_wrapper(inner):
            return transform_subclass(inner, stand_in)
        blank = torch.empty_strided(inner.shape, inner.stride(), dtype=inner.dtype, device="meta")
        stand_ins[_view(blank)] = blank, inner
        return blank

    own: dict[str, Any] = {}
    try:
        type(module)._save_to_state_dict(_twin(module, stand_in("", weight)), own, prefix, False)
        return {key: stand_ins[_view(value)][1] if value.is_meta else value for key, value in own.items()}
    except Exception:  # it computes with them, and so needs their values
        return None


def _view(tensor: torch.Tensor) -> object:
    return storage_id(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _safe_to_save(module: nn.Module) -> nn.Module:
    """Return a twin with a copy of the weight, if a quantizer's saving could not do with a placeholder."""
    weight: Any = module._parameters.get("weight")
    if is_wrapper(weight) and (_saves_itself(module) or _copier.get()):  # Quanto and torchao want plain tensors inside
        return _twin(module, transform_subclass(weight, lambda _, inner: inner.cpu()))
    return module


def _out_of_cpu_layout(module: nn.Module, prefix: str, keep_vars: bool) -> dict[str, Any]:
    """Save a copy of the layer, since bitsandbytes undoes its repacking in place."""
    if _copier.get() or caller() not in _LIBRARIES:
        warnings.warn(
            "bitsandbytes has rounded this model's scales for this CPU, so its four-bit weights, if they are saved, "
            "differ a little from those that were loaded: keep the checkpoint. An adapter is saved exactly",
            stacklevel=1,  # one place, so that it is shown once
        )
    weight: Any = module._parameters["weight"]
    ordinary = nn.Parameter(weight.cpu() if isinstance(weight, Placeholder) else weight.detach().clone(), False)
    vars(ordinary)["quant_state"] = deepcopy(weight.quant_state)
    own: dict[str, Any] = {}
    type(module)._save_to_state_dict(_twin(module, ordinary), own, prefix, keep_vars)
    # Without double quantization it leaves the scales transposed, and would load them as if they were not.
    if (scales := own[key := f"{prefix}weight.absmax"]).ndim == 2:
        own[key] = scales.T.flatten().float()
    return own


def _twin(module: nn.Module, weight: Any) -> nn.Module:
    twin = type(module).__new__(type(module))
    vars(twin).update(vars(module), _parameters=module._parameters | {"weight": weight})
    return twin


def offloaded(placeholder: Placeholder) -> torch.Tensor:
    """Return a tensor on the meta device, which records what is done to it, and is read when it is moved to the CPU."""
    lender, weight = placeholder.lender, placeholder.weight
    lender.scoped(lender.plan)
    trace = Trace(lender.model, "meta")
    return placeholder.through_views(weight.arranged(trace.tensor(weight.recipe)))


class Deferred(torch.Tensor):
    """A weight's copy, which is made when its values or its memory are first asked for."""

    _source: torch.Tensor

    __torch_function__ = disabled_torch_function

    def __new__(cls, source: Placeholder) -> Deferred:
        self: Deferred = make_wrapper_subclass(
            cls, source.shape, source.stride(), source.storage_offset(), dtype=source.dtype, device="cpu"
        )
        self._source = source
        return self

    def _copy(self) -> torch.Tensor:
        self._source = self._source.cpu()
        return self._source

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, Deferred._copy, (args, kwargs or {}))
        return func(*args, **kwargs)


def _on_the_copy(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._copy(), name)(*args, **kwargs)


# These reach no dispatcher.
for _name in (
    "data_ptr",
    "untyped_storage",
    "numpy",
    "tolist",
    "__dlpack__",
    "__deepcopy__",
    "__reduce_ex__",
    "__repr__",
):
    setattr(Deferred, _name, _on_the_copy(_name))
