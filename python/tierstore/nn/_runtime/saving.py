"""What `state_dict` gives for a streamed weight: a copy on the CPU, made as late as is safe."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from .._compat import disabled_torch_function, make_wrapper_subclass, tree_map_only
from .._convert.trace import Trace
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
    own: dict[str, Any] = {}
    type(module)._save_to_state_dict(module, own, prefix, keep_vars)
    for key, value in own.items():
        if isinstance(value, Placeholder) and not keep_vars:
            earlier_key, earlier = value.weight.saved_as
            copy = earlier()
            if copy is None or saved.get(earlier_key) is not copy:
                copy = (_copier.get() or (Deferred if caller() in _LIBRARIES else Placeholder.cpu))(value)
            value.weight.saved_as, value = (key, weakref.ref(copy)), copy
        saved[key] = value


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
