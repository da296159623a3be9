"""The ways in which a module that is built gets its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from .. import ArgumentError
from .._torch import torch_device
from ._adapters import timm
from ._adapters.diffusers.compat import rename_old_tensors
from ._adapters.transformers import loading as transformers
from ._bind import How, bind
from ._convert.aliases import redirect
from ._convert.fit import unbound
from ._convert.origin import Checkpoint, Published
from ._convert.published import load_published, tensors_of, weights_of
from ._convert.recipe import Read, Recipe
from ._convert.rehearsal import rehearse_all
from ._convert.snapshot import restored_on_failure
from ._convert.state import State, load_module, settle
from ._convert.trace import Trace
from ._runtime.placeholder import Placeholder


def is_attached(module: nn.Module) -> bool:
    return any(isinstance(parameter, Placeholder) for parameter in module.parameters())


@contextlib.contextmanager
def attaching(module: nn.Module, path: str | None, key: str | None, how: How) -> Iterator[None]:
    """Attach a module, and leave it as it was if that fails, or the block does."""
    if is_attached(module):
        raise ArgumentError(f"{type(module).__name__} is attached already: build another")
    before = dict(module.named_parameters())
    publishes = path is None and not (key is not None and all(p.is_meta for p in before.values()))
    if publishes:
        _finish_loading(module, how)
    with restored_on_failure(module):
        if path is not None:
            _attach_checkpoint(module, path, how)
        elif key is not None and not publishes:
            _attach_published(module, key, how)
        else:
            tensors, recipes, forms = weights_of(module)
            bind(module, recipes, how, Published(how.store, key, tensors), lambda _, recipe, __: recipe, forms)
        with contextlib.ExitStack() as on_failure:
            on_failure.push(vars(module)["tierstore"])
            yield
            on_failure.pop_all()
    if not publishes:  # or the old parameters have the right values
        redirect(before, module)


def _prepare(module: nn.Module, state: State) -> None:
    timm.compute_buffers(module)
    rename_old_tensors(module, state)


def _attach_checkpoint(module: nn.Module, path: str, how: How) -> None:
    with how.store.load(path) as files:
        trace, origin = Trace(files), Checkpoint(how.store, path, files.info.version)
        if transformers.owns(module):
            transformers.load_built(module, trace, path)
        else:
            load_module(module, trace, path, _prepare)
        recipes = settle(module)
        trace.finish(origin.files)
    bind(module, recipes, how, origin, origin.serve)


def _attach_published(module: nn.Module, key: str, how: How) -> None:
    origin = Published(how.store, key, {})
    with origin.open() as files:
        trace = Trace(files)
        load_published(module, trace, f"the entry {key!r}")
        recipes = settle(module)
        trace.finish(origin.open)

    def serve(name: str, recipe: Recipe, by_row: bool) -> Recipe:
        if not isinstance(recipe, Read):
            raise unbound(f"the entry {key!r}", [f"{name} is not {recipe.dtype} there"])
        return recipe

    bind(module, recipes, how, origin, serve)


def _finish_loading(module: nn.Module, how: How) -> None:
    if empty := next((name for name, tensor in tensors_of(module).items() if tensor.is_meta), None):
        raise ArgumentError(
            f"{empty} is on the meta device, so there is nothing to publish: pass a checkpoint, "
            "or the key that the weights were published under"
        )
    transformers.decompress(module)
    rehearse_all(module, torch_device(how.store))
