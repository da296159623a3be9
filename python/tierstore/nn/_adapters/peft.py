"""The adapter for peft, whose layers may be put around a streamed module at any time."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .._runtime.controls import Controls
from .._runtime.placeholder import Placeholder
from .._runtime.weight import Leased
from .patching import override


def find_experts(module: nn.Module, parent: nn.Module) -> None:
    return None


def install(module: nn.Module, controls: Controls) -> None:
    _watch_for_layers()
    if "base_layer" in module._modules:
        _adapt(module)


@functools.cache
def _watch_for_layers() -> None:
    def registered(module: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "base_layer" and child is not None and any(map(Controls.of, child.modules())):
            _adapt(module)

    nn.modules.module.register_module_module_registration_hook(registered)


def _adapt(layer: nn.Module) -> None:
    if not hasattr(layer, "get_base_layer"):
        return
    for name in ("merge", "unmerge"):
        override(layer, name, functools.partial(_rewrite, name))
    if hasattr(layer, "get_param"):  # it adapts a parameter, such as a stack of experts, and not a module
        override(layer, "forward", _forward)


def _rewrite(name: str, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    work = functools.partial(getattr(type(layer), name), layer, *args, **kwargs)
    controls = Controls.of(base := layer.get_base_layer())
    return controls.rewrite(base, work) if controls else work()


def _forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if layer.merged and not layer.disable_adapters:
        return type(layer).forward(layer, *args, **kwargs)
    with _copied(layer.get_base_layer()):
        return type(layer).forward(layer, *args, **kwargs)


@contextmanager
def _copied(module: nn.Module) -> Iterator[None]:
    """peft parametrizes the parameter for each call, which writes to it."""
    parameters = module._parameters
    streamed = {name: each for name, each in parameters.items() if isinstance(each, Placeholder | Leased)}
    try:
        with torch.inference_mode(False):
            parameters.update({name: nn.Parameter(p.detach().clone(), p.requires_grad) for name, p in streamed.items()})
        yield
    finally:
        parameters.update(streamed)
