"""What a module with streamed weights refuses, or must do another way."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from ... import UnsupportedError
from .._slots import is_wrapper, slots_in
from .caller import caller
from .placeholder import Placeholder
from .saving import save_to_state_dict
from .training import no_training


class Override:
    """A method set on one module. It refers to the module weakly, so that dropping the
    module frees its memory at once.
    """

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise _no_copies()


def _no_copies() -> UnsupportedError:
    return UnsupportedError(
        "pickling or copying a module with streamed weights is not supported: load it again, or save its state_dict()"
    )


class Method(Override):
    """Calls a function with the module as its first argument."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)


def guard(root: nn.Module) -> None:
    """Guard every module that has placeholders in or under it."""
    for module in root.modules():
        if not any(isinstance(tensor, Placeholder) for tensor in _tensors(module)):
            continue
        methods: dict[str, Callable[..., Any]] = {
            "train": _train,
            "_apply": apply_if_unchanged,
            "_save_to_state_dict": save_to_state_dict,
            "__deepcopy__": _deepcopy,
        }
        if isinstance(module, nn.RNNBase):
            methods["flatten_parameters"] = lambda _: None  # cuDNN would move the weights
        vars(module).update({name: Method(method, module) for name, method in methods.items()})


def _tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        yield from (slot.tensor for slot in slots_in(vars(tensor), "", set())) if is_wrapper(tensor) else (tensor,)


def _train(module: nn.Module, mode: bool = True) -> nn.Module:
    if mode:
        raise no_training("train() was called")
    return type(module).train(module, mode)


def apply_if_unchanged(
    module: nn.Module, change: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any
) -> Any:
    """Let `to` and its like through only where they would change nothing."""
    kinds = {(p.dtype, p.device) for p in _tensors(module) if isinstance(p, Placeholder) or "weight_name" in vars(p)}
    # PyTorch makes a wrapper anew even so, and no lease would reach the tensors in that one.
    wrappers = {name: p for name, p in module._parameters.items() if p is not None and is_wrapper(p)}
    for dtype, device in kinds | {(p.dtype, p.device) for p in wrappers.values()}:
        probe = torch.empty(0, dtype=dtype, device=device)
        if (changed := change(probe)) is not probe:
            raise UnsupportedError(
                f"moving or casting streamed weights ({dtype} on {device}, to {changed.dtype} on "
                f"{changed.device}) is not supported: pass device= and dtype= when you load them"
            )
    try:
        module._parameters.update(dict.fromkeys(wrappers))
        return type(module)._apply(module, change, *args, **kwargs)  # type: ignore[no-untyped-call]
    finally:
        module._parameters.update(wrappers)


def _deepcopy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """peft trains, or loads over, a copy of some modules. It gets an ordinary one."""
    if caller() != "peft":
        raise _no_copies()
    twin = memo[id(module)] = type(module).__new__(type(module))
    vars(twin).update(copy.deepcopy({k: v for k, v in vars(module).items() if not isinstance(v, Override)}, memo))
    return twin
