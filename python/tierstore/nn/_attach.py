"""Streaming for a module or a pipeline that the caller has built."""

from __future__ import annotations

import os
from typing import TypeVar

import torch
from torch import nn

from .. import ArgumentError, Store
from .._calls import encode_path, is_url
from ._adapters.diffusers.compat import is_pipeline
from ._bind import How, opened
from ._built import attaching
from ._pipeline import attach_pipeline

M = TypeVar("M")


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

    A diffusers pipeline has each of its components attached, with its subfolder of the checkpoint.

    Without `store`, one is opened from the other arguments, and closed with the module.
    With it, `device` chooses among the store's devices.
    With `graphs`, the module can be captured in CUDA graphs, and keeps its memory until it sleeps or is closed.
    A module that is refused is left as it was.
    """
    if checkpoint is not None and key is not None:
        raise ArgumentError("key= names published weights: pass a checkpoint or a key, not both")
    path = None if checkpoint is None else os.fsdecode(encode_path(checkpoint))
    path = path if path is None or is_url(path) else os.path.abspath(path)
    if not (isinstance(module, nn.Module) or is_pipeline(module)):
        raise ArgumentError(f"attach takes a module or a diffusers pipeline, not {type(module).__name__}")
    with (
        opened(
            store, device=device, vram=vram, ram=ram, cache_dir=cache_dir, pack=pack or None, socket=socket or None
        ) as chosen,
        torch.inference_mode(False),
    ):
        how = How(chosen, store is None, graphs)
        if isinstance(module, nn.Module):
            with attaching(module, path, key, how):
                pass
        else:
            attach_pipeline(module, path, key, how)
    return module
