"""Modules that use transformers' `ExpertsInterface`, and which of its own code runs them."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch

# As `experts_implementation`, this asks for what is the default.
IMPLEMENTATION = "tierstore"

_LOOP = (None, "eager")
_GROUPED = ("auto", "grouped_mm", "batched_mm")  # these differ only in speed


def find_experts(module: Any) -> Experts | None:
    """Describe a module whose `forward` is the interface's own, set to an implementation that we know."""
    moe = sys.modules.get("transformers.integrations.moe")
    forward = getattr(module.forward, "__func__", None)
    if moe is None or getattr(forward, "__globals__", None) is not vars(moe) or not hasattr(forward, "__wrapped__"):
        return None
    if getattr(getattr(module, "config", None), "_experts_implementation", "unknown") not in (*_LOOP, *_GROUPED):
        return None
    own = dict(module.named_parameters(recurse=False))
    stacks = [name for name in ("gate_up_proj", "up_proj", "down_proj") if name in own and own[name].ndim == 3]
    if len({own[name].shape[0] for name in stacks}) != 1 or len(inspect.signature(module.forward).parameters) != 3:
        return None
    if scales := [name for stack in stacks if (name := f"{stack}_scale_inv") in own and own[name].ndim == 3]:
        return Experts(module, stacks + scales, None)  # only its own loop knows them
    return Experts(module, stacks, moe.ALL_EXPERTS_FUNCTIONS.get("grouped_mm"))


class Experts:
    """Runs an implementation of transformers' that takes all experts at once, or else the model's own loop."""

    def __init__(self, module: Any, stacks: list[str], grouped: Any) -> None:
        self.stacks = stacks
        spellings = [
            (torch.nn.functional, "grouped_mm"),
            (torch, "_grouped_mm"),
            (torch.ops.transformers, "grouped_mm_fallback"),
        ]
        self.products = [getattr(owner, name) for owner, name in spellings if hasattr(owner, name)]
        self._loop = type(module).forward.__wrapped__
        self._signature = inspect.signature(module.forward)
        # Only the model's own loop is sure to use a tensor that the interface has no name for.
        known = {*stacks, *(f"{name}_bias" for name in stacks)}
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        self._grouped = grouped if all(name in known for name, _ in tensors) else None

    def choices(self, module: Any, args: Any, kwargs: Any) -> torch.Tensor:
        chosen: torch.Tensor = self._positional(args, kwargs)[1]
        return chosen

    def is_loop(self, module: Any) -> bool:
        return self._grouped is None or module.config._experts_implementation not in _GROUPED

    def run(self, module: Any, args: Any, kwargs: Any, may_gather: bool) -> Any:
        if self._grouped is None or self.is_loop(module) or not self.choices(module, args, kwargs).numel():
            return self._loop(module, *args, **kwargs)
        if may_gather:  # transformers chooses, as it would for a resident model
            return type(module).forward(module, *args, **kwargs)
        return self._grouped(module, *self._positional(args, kwargs))

    def _positional(self, args: Any, kwargs: Any) -> Any:
        return self._signature.bind(*args, **kwargs).args if kwargs else args
