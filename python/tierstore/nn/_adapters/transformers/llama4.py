"""Llama 4's experts are not told the choices: each gets every token, as zeros unless the router chose it."""

from __future__ import annotations

from typing import Any

import torch

_STACKS = ("gate_up_proj", "down_proj")


def find_experts(module: Any, parent: Any) -> Experts | None:
    own = (type(module).__name__, type(module).__module__, type(parent).__name__)
    if own != ("Llama4TextExperts", "transformers.models.llama4.modeling_llama4", "Llama4TextMoe"):
        return None
    # With a bias or the like, an expert that gets zeros would not give zeros.
    if tuple(dict(module.named_parameters())) != _STACKS or "forward" in vars(module) or not hasattr(parent, "top_k"):
        return None
    return Experts(len(module.gate_up_proj), parent.top_k)


class Experts:
    stacks = _STACKS
    products = (torch.bmm,)

    def __init__(self, count: int, top_k: int) -> None:
        self._count, self._top_k = count, top_k

    def choices(self, module: Any, args: Any, kwargs: Any) -> torch.Tensor:
        hidden = args[0] if args else kwargs["hidden_states"]
        used = hidden.reshape(self._count, -1).ne(0).any(dim=1)
        most = min(self._count, len(hidden) // self._count * self._top_k)
        experts = torch.argsort(used.int(), descending=True, stable=True)[:most]
        return torch.where(used[experts], experts, -1)

    def is_loop(self, module: Any) -> bool:
        return False

    def run(self, module: Any, args: Any, kwargs: Any, may_gather: bool) -> Any:
        return type(module).forward(module, *args, **kwargs)
