"""Streaming for a module that the caller has built."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from .. import ArgumentError, Store
from .._calls import encode_path, is_url
from .._torch import torch_device
from ._adapters import timm
from ._adapters.transformers import loading as transformers
from ._bind import bind, opened
from ._convert.aliases import redirect
from ._convert.fit import unbound
from ._convert.origin import Checkpoint, Published
from ._convert.published import load_published, tensors_of, weights_of
from ._convert.recipe import Read, Recipe
from ._convert.rehearsal import rehearse_all
from ._convert.snapshot import restored_on_failure
from ._convert.state import load_module, settle
from ._convert.trace import Trace
from ._runtime.placeholder import Placeholder

M = TypeVar("M", bound=nn.Module)


def attach(
    module: M,
    checkpoint: str | os.PathLike[str] | None = None,
    store: Store | None = None,
    key: str | None = None,
    *,
    device: str | torch.device | None = None,
    vram: int | str | None = None,
    ram: int | str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    pack: bool = False,
    socket: str | os.PathLike[str] | bool | None = None,
    graphs: bool = False,
) -> M:
    """Stream a module's parameters through a store, and return the module.

    With a checkpoint, they are what the module's `load_state_dict` makes of it, and the module may be
    on the meta device. With none, the module's own weights are published to the cache folder, under
    `key` if one is given. A module on the meta device takes what was published under `key` before.

    Without `store`, one is opened from the other arguments, and closed with the module.
    With it, `device` chooses among the store's devices.
    With `graphs`, the module can be captured in CUDA graphs, and keeps its memory until it sleeps or is closed.
    A module that is refused is left as it was.
    """
    if checkpoint is not None and key is not None:
        raise ArgumentError("key= names published weights: pass a checkpoint or a key, not both")
    if any(isinstance(parameter, Placeholder) for parameter in module.parameters()):
        raise ArgumentError(f"{type(module).__name__} is attached already: build another")
    before = dict(module.named_parameters())
    how = {"owns_store": store is None, "graphs": graphs}
    with (
        opened(
            store, device=device, vram=vram, ram=ram, cache_dir=cache_dir, pack=pack or None, socket=socket or None
        ) as store,
        torch.inference_mode(False),
    ):
        if checkpoint is None and not (key is not None and all(p.is_meta for p in module.parameters())):
            _publish(module, key, store, how)
            return module  # the old parameters have the right values
        with restored_on_failure(module):
            if checkpoint is not None:
                path = os.fsdecode(encode_path(checkpoint))
                _attach_checkpoint(module, path if is_url(path) else os.path.abspath(path), store, how)
            elif key is not None:
                _attach_published(module, key, store, how)
    redirect(before, module)
    return module


def _attach_checkpoint(module: nn.Module, path: str, store: Store, how: Mapping[str, bool]) -> None:
    with store.load(path) as files:
        trace, origin = Trace(files), Checkpoint(store, path, files.info.version)
        if transformers.owns(module):
            transformers.load_built(module, trace, path)
        else:
            load_module(module, trace, path, timm.compute_buffers)
        recipes = settle(module)
        trace.finish(origin.files)
    bind(module, recipes, store, origin, origin.serve, **how)


def _attach_published(module: nn.Module, key: str, store: Store, how: Mapping[str, bool]) -> None:
    origin = Published(store, key, {})
    with origin.open() as files:
        trace = Trace(files)
        load_published(module, trace, f"the entry {key!r}")
        recipes = settle(module)
        trace.finish(origin.open)

    def serve(name: str, recipe: Recipe, by_row: bool) -> Recipe:
        if not isinstance(recipe, Read):
            raise unbound(f"the entry {key!r}", [f"{name} is not {recipe.dtype} there"])
        return recipe

    bind(module, recipes, store, origin, serve, **how)


def _publish(module: nn.Module, key: str | None, store: Store, how: Mapping[str, bool]) -> None:
    if empty := next((name for name, tensor in tensors_of(module).items() if tensor.is_meta), None):
        raise ArgumentError(
            f"{empty} is on the meta device, so there is nothing to publish: pass a checkpoint, "
            "or the key that the weights were published under"
        )
    transformers.decompress(module)
    rehearse_all(module, torch_device(store))
    with restored_on_failure(module):
        tensors, recipes, forms = weights_of(module)
        bind(module, recipes, store, Published(store, key, tensors), lambda _, recipe, __: recipe, forms, **how)
