"""Routed experts through a table: vLLM's own kernel runs on the slots, and takes them for experts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import ArgumentError, ExpertTable, Store
from .._torch import borrow
from . import _compat
from ._memory import Memory, View

# These take the number of experts from their arguments alone. Others keep tables of that size.
_KERNELS = ("TritonExperts",)


def stacks_of(layer: nn.Module) -> dict[nn.Module, list[torch.Tensor]]:
    """Return the parameters that have a row for each expert, for each module of routed experts."""
    return {
        module: [
            parameter
            for name, parameter in module.named_parameters(recurse=False)
            if name.startswith(("w13_", "w2_")) and _has_rows(parameter, module.local_num_experts)
        ]
        for module in layer.modules()
        if isinstance(module, _compat.get("RoutedExperts"))
    }


def _has_rows(parameter: torch.Tensor, experts: int) -> bool:
    if parameter.shape[:1] != (experts,) or parameter.storage_offset():
        return False
    return experts * parameter.stride(0) * parameter.element_size() == parameter.untyped_storage().nbytes() > 0


def obstacle(module: Any, stacks: list[Memory], config: Any) -> str | None:
    """Say why a module's experts cannot come through a table, if they cannot."""
    method = module.quant_method
    kernel = getattr(getattr(method, "moe_kernel", None), "fused_experts", None)
    rows = {id(memory.parameter) for memory in stacks}
    others = [p for name, p in module.named_parameters(recurse=False) if id(p) not in rows and "correction" not in name]
    if config.lora_config is not None:
        return "LoRA needs the experts' own numbers"
    if module.expert_map is not None or config.parallel_config.data_parallel_size > 1:
        return "the experts are divided among ranks"
    if method.is_monolithic or type(kernel).__name__ not in _KERNELS:
        return f"{type(kernel or method).__name__} is not known to take slots; on a GPU, try --moe-backend triton"
    if not stacks or not hasattr(module, "w13_weight") or any(p.numel() > 1 for p in others):
        return f"{type(method).__name__} has parameters that are not one row an expert"
    return None


def install(module: Any, stacks: list[Memory], store: Store, table: ExpertTable, layer: int) -> None:
    for memory, stack in zip(stacks, table.stacks(layer), strict=True):
        slots, data = stack.shape[0], borrow(store, stack.address, (stack.nbytes,), torch.uint8)
        for tensor in memory.tensors:
            view = View.of(tensor)
            tensor.data = view._replace(shape=(slots, *view.shape[1:])).over(data)
    module.forward_modular = functools.partial(_forward, module, table, layer, slots)


def _forward(
    module: Any, table: ExpertTable, layer: int, slots: int, *, topk_ids: torch.Tensor, **arguments: Any
) -> torch.Tensor:
    """This runs inside an operator of vLLM's, so no compiler sees it."""
    choices = topk_ids.view(torch.int32) if topk_ids.dtype == torch.uint32 else topk_ids
    try:
        chosen = table.fetch(layer, choices)
    except ArgumentError as error:  # the padding of a captured batch holds garbage, which vLLM routes like the rest
        _compat.logger.warning_once("tierstore: %s", str(error).partition("; ")[0])
        chosen = table.fetch(layer, choices)
    with _as_experts(module, slots, arguments["x"].dtype, *topk_ids.shape):
        output: torch.Tensor = type(module).forward_modular(module, topk_ids=chosen.view(topk_ids.dtype), **arguments)
    return output


@contextlib.contextmanager
def _as_experts(module: Any, slots: int, dtype: torch.dtype, tokens: int, chosen: int) -> Iterator[None]:
    """The kernel is tuned by the number of experts. With the true number's tiles it rounds as it would have."""
    experts, kernel = module.global_num_experts, module.quant_method.moe_kernel.fused_experts
    shapes = ((experts, *weight.shape[1:]) for weight in (module.w13_weight, module.w2_weight))
    tiles = _compat.get("moe_tiles")(
        *shapes, chosen, kernel.quant_config.config_name(dtype), tokens, kernel.block_shape
    )
    module.global_num_experts = slots
    try:
        with _compat.get("with_moe_tiles")(tiles):
            yield
    finally:
        module.global_num_experts = experts
