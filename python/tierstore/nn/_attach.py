"""Streaming for a module that the caller has built."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import nn

from .. import ArgumentError, Model, Store
from .._calls import encode_path, is_url
from ._bind import bind, opened, unbound
from ._adapters.transformers.loading import load_built, recipes_of
from ._convert.origin import Checkpoint, Published
from ._runtime.placeholder import Placeholder
from ._convert.recipe import Read, Recipe, cast
from ._convert.trace import Trace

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
) -> M:
    """Stream a module's parameters through a store, and return the module.

    With a checkpoint, they come from there, and the module may be on the meta device. With none,
    the module's own weights are published to the cache folder, under `key` if one is given. A
    module on the meta device takes what was published under `key` before.

    Without `store`, one is opened from the other arguments, and closed with the module.
    A module that is refused is left as it was.
    """
    if checkpoint is not None and key is not None:
        raise ArgumentError("key= names published weights: pass a checkpoint or a key, not both")
    if any(isinstance(parameter, Placeholder) for parameter in module.parameters()):
        raise ArgumentError(f"{type(module).__name__} is attached already: build another")
    owned = store is None
    with (
        opened(store, device=device, vram=vram, ram=ram, cache_dir=cache_dir) as store,
        _restored_on_failure(module),
        torch.inference_mode(False),
    ):
        if checkpoint is not None:
            path = os.fsdecode(encode_path(checkpoint))
            _attach_checkpoint(module, path if is_url(path) else os.path.abspath(path), store, owned)
        elif key is not None and all(parameter.is_meta for parameter in module.parameters()):
            _attach_published(module, key, store, owned)
        else:
            _publish(module, key, store, owned)
    return module


def _attach_checkpoint(module: nn.Module, path: str, store: Store, owned: bool) -> None:
    transformers = sys.modules.get("transformers")
    with store.load(path) as files:
        if transformers is not None and isinstance(module, transformers.PreTrainedModel):
            load_built(module, Trace(files), path)
            recipes = recipes_of(module)
        else:
            recipes = _match(module, files, path)
        origin = Checkpoint(store, path, files.info.version)
    bind(module, recipes, store, origin, origin.serve, owns_store=owned)


def _attach_published(module: nn.Module, key: str, store: Store, owned: bool) -> None:
    origin = Published(store, key, {})
    with origin.open() as files:
        recipes = _match(module, files, f"the entry {key!r}")

    def serve(name: str, recipe: Recipe, by_row: bool) -> Recipe:
        if not isinstance(recipe, Read):
            raise unbound(f"the entry {key!r}", [f"{name} is not {recipe.dtype} there"])
        return recipe

    bind(module, recipes, store, origin, serve, owns_store=owned)


def _publish(module: nn.Module, key: str | None, store: Store, owned: bool) -> None:
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    if empty := next((name for name, tensor in tensors.items() if tensor.is_meta), None):
        raise ArgumentError(
            f"{empty} is on the meta device, so there is nothing to publish: pass a checkpoint, "
            "or the key that the weights were published under"
        )
    recipes: dict[int, Recipe] = {
        id(parameter): Read(tuple(parameter.shape), parameter.dtype, name)
        for name, parameter in module.named_parameters()
        if parameter.nbytes
    }
    origin = Published(store, key, tensors)
    bind(module, recipes, store, origin, lambda _, recipe, __: recipe, owns_store=owned)


def _match(root: nn.Module, files: Model, source: str) -> dict[int, Recipe]:
    """Find the parameters' recipes by name, as `load_state_dict` would, and load the buffers."""
    parameters = list(root.named_parameters(remove_duplicate=False))
    tensors = [*parameters, *root.named_buffers(remove_duplicate=False)]
    trace, faults = Trace(files), []
    recipes: dict[int, Recipe] = {}
    for name, tensor in tensors:
        if name in files.info.tensors:
            read = trace.read(name)
            recipes[id(tensor)] = cast(read, tensor.dtype)
            if read.shape != tensor.shape:
                faults.append(f"{name} is {read.shape} there, and {tuple(tensor.shape)} here")
    for name, tensor in tensors:
        if id(tensor) not in recipes and (tensor.is_meta or isinstance(tensor, nn.Parameter)):
            faults.append(f"{name} is missing")
    if faults:
        raise unbound(source, faults)

    kept: dict[int, torch.Tensor] = {}
    for name, tensor in tensors:
        recipe = recipes.get(id(tensor))
        is_parameter = isinstance(tensor, nn.Parameter)
        if recipe is None or (is_parameter and recipe.nbytes):
            continue
        if id(tensor) not in kept:
            value = recipe.make(files)
            kept[id(tensor)] = nn.Parameter(value, tensor.requires_grad) if is_parameter else value
        path, _, attribute = name.rpartition(".")
        setattr(root.get_submodule(path), attribute, kept[id(tensor)])
    return {key: recipe for key, recipe in recipes.items() if key not in kept}


@contextlib.contextmanager
def _restored_on_failure(root: nn.Module) -> Iterator[None]:
    saved = [(m, dict(m._parameters), dict(m._buffers)) for m in root.modules()]
    try:
        yield
    except BaseException:
        for module, parameters, buffers in saved:
            module._parameters.update(parameters)
            module._buffers.update(buffers)
        raise
