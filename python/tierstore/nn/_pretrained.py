"""Streaming for a model that transformers builds."""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import Any

import torch

from .. import Store
from .._calls import encode_path, is_url
from .._torch import torch_device
from ._adapters.transformers.experts import IMPLEMENTATION
from ._adapters.transformers.loading import Loading
from ._adapters.transformers.remote import stand_in
from ._adapters.transformers.repository import find_class, find_weights, quantizer_options, read_config
from ._bind import bind, opened
from ._convert.state import settle


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    vram: int | str | None = None,
    ram: int | str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    pack: bool = False,
    graphs: bool = False,
    socket: str | os.PathLike[str] | bool | None = None,
    store: Store | None = None,
    dtype: str | torch.dtype | None = None,
    model_class: type | None = None,
    **options: Any,
) -> Any:
    """Return a transformers model whose weights are leased from a store around their use.

    `path` is a folder, a hub id, or an hf:// or s3:// URL, whose weights are fetched as they are used.
    Without `store`, one is opened from `device`, `vram`, `ram`, `cache_dir`, `pack` and `socket`, and
    closed with the model. `model_class` is a model's class or an auto class; the default is the class
    that saved the checkpoint. Other options go to transformers. The model's `tierstore` attribute is a
    `Handle`. With `store`, `device` chooses among the store's devices.

    With `graphs`, the model can be captured in CUDA graphs, and keeps its memory until it sleeps or is closed.
    """
    name = os.path.expanduser(os.fsdecode(encode_path(path)))
    route = options.get("experts_implementation") in (None, IMPLEMENTATION)
    if route:
        options.pop("experts_implementation", None)

    owned = store is None
    with (
        opened(
            store, device=device, vram=vram, ram=ram, cache_dir=cache_dir, pack=pack or None, socket=socket or None
        ) as store,
        stand_in(name, store, options) if is_url(name) else nullcontext((name, None)) as (folder, version),
        torch.inference_mode(False),
    ):
        config = read_config(folder, options)
        cls = find_class(folder, config, model_class, options)
        options.pop("code_revision", None)  # an auto class's option, which a model's class would refuse
        loading = Loading(store, name if version else find_weights(name, config, options), version)
        try:
            with quantizer_options(name, config, options, torch_device(store)) as more:
                result = loading.run(cls, folder, dtype=dtype, **options | more)
            model = result[0] if isinstance(result, tuple) else result
            recipes, origin = settle(model), loading.origin
        finally:
            loading.close()
        if version:
            model.name_or_path = model.config.name_or_path = name
        bind(model, recipes, store, origin, origin.serve, owns_store=owned, route=route, graphs=graphs)
    return result
