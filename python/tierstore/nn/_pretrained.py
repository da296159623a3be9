"""Streaming for a model or a pipeline that its library builds."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch

from .. import ArgumentError, Store
from .._calls import encode_path, is_url
from .._torch import torch_device
from ._adapters.diffusers.compat import is_model, is_pipeline
from ._adapters.diffusers.loading import Loading as DiffusersLoading
from ._adapters.diffusers.pipelines import components_loaded_by
from ._adapters.diffusers.repository import find_class as find_diffusers_class
from ._adapters.transformers.adapter_folder import find_adapter
from ._adapters.transformers.experts import IMPLEMENTATION
from ._adapters.transformers.loading import Loading
from ._adapters.transformers.remote import stand_in
from ._adapters.transformers.repository import (
    check_arguments,
    explaining_bad_json,
    find_class,
    find_weights,
    quantizer_options,
    read_config,
)
from ._bind import How, bind, opened
from ._convert.state import settle
from ._pipeline import attach_pipeline, refuse_graphs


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
    """Return a model of transformers or diffusers, or a pipeline, whose weights are leased around their use.

    `path` is a folder, a hub id, or an hf:// or s3:// URL, whose weights are fetched as they are used.
    Without `store`, one is opened from `device`, `vram`, `ram`, `cache_dir`, `pack` and `socket`, and
    closed with the model. `model_class` is a model's class or an auto class; the default is the class
    that saved the checkpoint. Other options go to the library. The model's `tierstore` attribute is a
    `Handle`. With `store`, `device` chooses among the store's devices.

    A folder that holds only an adapter gives its base with the adapter loaded.
    With `graphs`, the model can be captured in CUDA graphs, and keeps its memory until it sleeps or is closed.
    """
    name = os.path.expanduser(os.fsdecode(encode_path(path)))
    check_arguments(name, options)
    diffusers_class = None if is_url(name) else find_diffusers_class(name, model_class, options)
    with (
        opened(
            store, device=device, vram=vram, ram=ram, cache_dir=cache_dir, pack=pack or None, socket=socket or None
        ) as chosen,
        torch.inference_mode(False),
    ):
        how = How(chosen, store is None, graphs)
        if diffusers_class is None:
            return _load_with_adapter(how, model_class, name, dtype=dtype, **options)
        if dtype is not None:
            options["dtype"] = _torch_dtype(dtype)
        load = (
            _load_pipeline
            if "Pipeline" in diffusers_class.__name__ or is_pipeline(diffusers_class)
            else _load_diffusers
        )
        with explaining_bad_json():
            return load(how, diffusers_class, name, **options)


def _torch_dtype(dtype: Any) -> Any:
    """diffusers would take a dtype's name for float32."""
    if isinstance(dtype, dict):
        return {component: _torch_dtype(each) for component, each in dtype.items()}
    if not isinstance(found := getattr(torch, dtype, None) if isinstance(dtype, str) else dtype, torch.dtype):
        raise ArgumentError(f"diffusers has no dtype {dtype!r}: pass one such as torch.bfloat16")
    return found


def _load_pipeline(how: How, cls: Any, name: str, /, **options: Any) -> Any:
    refuse_graphs(how)
    with ExitStack() as on_failure:

        def load(cls: Any, folder: str, /, **given: Any) -> Any:
            model = (_load_diffusers if is_model(cls) else _load_transformers)(How(how.store), cls, folder, **given)
            on_failure.push(model.tierstore)
            return model

        with components_loaded_by(load):
            pipe = cls.from_pretrained(name, **options)
        attach_pipeline(pipe, None, None, how)
        on_failure.pop_all()
    return pipe


def _load_diffusers(how: How, cls: Any, name: str, /, **options: Any) -> Any:
    with closing(DiffusersLoading(how.store)) as loading:
        result = loading.run(cls, name, **options)
        recipes = settle(_model_in(result))
    bind(_model_in(result), recipes, how, loading.origin, loading.origin.serve)
    return result


def _load_with_adapter(how: How, model_class: Any, name: str, /, **options: Any) -> Any:
    if is_url(name) or (adapter := find_adapter(name, options)) is None:
        return _load_transformers(how, model_class, name, **options)
    check_arguments(adapter.base, options)
    result = _load_transformers(how, model_class or adapter.auto_class, adapter.base, **adapter.base_options)
    with ExitStack() as on_failure:
        on_failure.push(_model_in(result).tierstore)
        model = adapter.adapt(_model_in(result))
        on_failure.pop_all()
    return (model, *result[1:]) if isinstance(result, tuple) else model


def _load_transformers(how: How, model_class: Any, name: str, /, **options: Any) -> Any:
    store, route = how.store, options.get("experts_implementation") in (None, IMPLEMENTATION)
    if route:
        options.pop("experts_implementation", None)
    with stand_in(name, store, options) if is_url(name) else nullcontext((name, None)) as (folder, version):
        config = read_config(folder, options)
        cls = find_class(folder, config, model_class, options)
        options.pop("code_revision", None)  # an auto class's option, which a model's class would refuse
        with closing(Loading(store, name if version else find_weights(name, config, options), version)) as loading:
            with quantizer_options(name, config, options, torch_device(store)) as more:
                result = loading.run(cls, folder, **options | more)
            model = _model_in(result)
            recipes, origin = settle(model), loading.origin
        if version:
            model.name_or_path = model.config.name_or_path = name
        bind(model, recipes, how, origin, origin.serve, route=route)
    return result


def _model_in(result: Any) -> Any:
    """With `output_loading_info`, a report comes with it."""
    return result[0] if isinstance(result, tuple) else result
