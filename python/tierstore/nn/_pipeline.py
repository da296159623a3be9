"""Streaming for the components of a diffusers pipeline, under one budget."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import ArgumentError, UnsupportedError
from .._torch import torch_device
from ._adapters.diffusers.pipelines import components_of
from ._bind import How
from ._built import attaching, is_attached
from ._runtime.handle import Handle
from ._runtime.relay import Relay, Role
from ._runtime.streamer import Streamer


def refuse_graphs(how: How) -> None:
    if how.graphs:
        raise UnsupportedError(
            "graphs=True does not apply to a pipeline, whose components take turns with the budget: "
            "load the denoiser alone with it, and pass that to the pipeline"
        )


def attach_pipeline(pipe: Any, path: str | None, key: str | None, how: How) -> None:
    """Attach the components that are not yet, and have all those of this store take turns."""
    refuse_graphs(how)
    if "tierstore" in vars(pipe):
        raise ArgumentError(f"{type(pipe).__name__} is attached already: build another")
    components = components_of(pipe)
    if offloaded := next((name for name, (module, _) in components.items() if _is_offloaded(module)), None):
        raise ArgumentError(f"{offloaded} is offloaded by diffusers or accelerate: attach a pipeline that is not")
    roles: dict[Streamer, Role] = {}
    with contextlib.ExitStack() as all_or_none:
        for component, (root, role) in components.items():
            for name, module in _parts(component, root):
                if "tierstore" not in vars(module):
                    own = path and f"{path.rstrip('/')}/{name}", key and f"{key}/{name}"
                    all_or_none.enter_context(attaching(module, *own, How(how.store)))
                if (handle := vars(module)["tierstore"]).store is how.store:
                    roles |= dict.fromkeys(handle._streamers, role)
    for module, _ in components.values():
        if next(module.parameters(), None) is None:
            module.to(torch_device(how.store))
    Relay(roles, how.owns_store)
    vars(pipe)["tierstore"] = Handle(how.store, list(roles), how.owns_store)


def _is_offloaded(component: nn.Module) -> bool:
    from diffusers.hooks.group_offloading import _is_group_offload_enabled

    return hasattr(component, "_hf_hook") or _is_group_offload_enabled(component)


def _parts(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that are attached each as one. A list of ControlNets may have some that are already."""
    if "tierstore" in vars(module) or not is_attached(module):
        if next(module.parameters(), None) is not None:
            yield name, module
        return
    for child_name, child in module.named_children():
        yield from _parts(f"{name}/{child_name}", child)
