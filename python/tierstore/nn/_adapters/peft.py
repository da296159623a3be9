"""The adapter for peft, whose layers may be put around a streamed module at any time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from .._runtime.caller import caller
from .._runtime.controls import Controls
from .._runtime.guards import Method
from .._runtime.placeholder import Placeholder
from .._runtime.weight import Leased
from . import bitsandbytes
from .patching import override


def find_experts(module: nn.Module, parent: nn.Module) -> None:
    return None


def install(module: nn.Module, controls: Controls) -> None:
    _watch_for_layers()
    if Controls.of(module) and module._parameters:
        vars(module)["_load_from_state_dict"] = Method(partial(_load, controls), module)
    if "base_layer" in module._modules:
        _adapt(module, module.get_submodule("base_layer"))


def _load(controls: Controls, module: Any, /, state: Mapping[str, Any], prefix: str, *args: Any) -> Any:
    """An adapter may bring weights of its base: embeddings, biases or norms."""
    work = partial(type(module)._load_from_state_dict, module, state, prefix, *args)
    streamed = (name for name, each in module._parameters.items() if isinstance(each, Placeholder))
    if any(prefix + name in state for name in streamed) and caller() in ("peft", "diffusers"):
        return controls.rewrite([module], work)
    return work()


@cache
def _watch_for_layers() -> None:
    def registered(module: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "base_layer" and child is not None and any(map(Controls.of, child.modules())):
            _adapt(module, child)

    nn.modules.module.register_module_module_registration_hook(registered)


def _adapt(layer: nn.Module, base: nn.Module) -> None:
    if not hasattr(layer, "get_base_layer"):
        return
    for name in ("merge", "unmerge", "enable_adapters"):
        override(layer, name, partial(_change, name))
    # The first adapts a parameter, such as a stack of experts, and not a module.
    if hasattr(layer, "get_param") or isinstance(base, nn.MultiheadAttention):
        override(layer, "forward", _forward)
    bitsandbytes.guard(layer, base)


def _change(name: str, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    work = partial(getattr(type(layer), name), layer, *args, **kwargs)
    if (controls := Controls.of(base := layer.get_base_layer())) is None:
        return work()
    if name == "merge" or (name == "unmerge" and layer.merged):
        bitsandbytes.refuse_merging_into_codes(layer, base)
        bitsandbytes.refuse_if_repacked(base, "merging or unmerging")
    result = work() if name == "enable_adapters" else controls.rewrite(list(base.modules()), work)
    if _is_to_unmerge(layer):
        controls.before_next_call(_unmerge_disabled)
    return result


def _is_to_unmerge(module: Any) -> bool:
    return "unmerge" in vars(module) and module.merged and module.disable_adapters


def _unmerge_disabled(root: nn.Module) -> None:
    """peft would do so inside the call, which holds the weights."""
    layer: Any
    for layer in filter(_is_to_unmerge, list(root.modules())):
        layer.unmerge()


def _forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as copies:
        for module in () if layer.merged or layer.disable_adapters else layer.get_base_layer().modules():
            copies.enter_context(_copied(module))
        return type(layer).forward(layer, *args, **kwargs)


@contextmanager
def _copied(module: nn.Module) -> Iterator[None]:
    """peft writes to the parameters for the length of each call."""
    parameters = module._parameters
    streamed = {name: each for name, each in parameters.items() if isinstance(each, Placeholder | Leased)}
    try:
        with torch.inference_mode(False):
            parameters.update({name: nn.Parameter(p.detach().clone(), p.requires_grad) for name, p in streamed.items()})
        yield
    finally:
        parameters.update(streamed)
