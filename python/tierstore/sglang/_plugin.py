"""The hooks. They are in every process of SGLang's, and change nothing under another load format."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from .. import UnsupportedError
from . import _compat, _reading, _settings

NAME = "tierstore"


class _Ours(dict[str, Any]):
    """Marks a load configuration, and its copies. It is empty, since the default loader refuses keys not its own."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings


@dataclasses.dataclass
class _Load:
    settings: dict[str, Any]
    is_read_by_us: bool = False


# SGLang's readers are given only the files, so this tells them whose load it is.
_load: ContextVar[_Load | None] = ContextVar("tierstore_load", default=None)
# An update from disk comes with no settings, and takes those of the start.
_latest_settings: dict[str, Any] = {}


@functools.cache
def register() -> None:
    _hook("configure", _configure)
    _compat.get("add_load_formats")([NAME])
    # SGLang would log the error and carry on. `_configure` raises it, for those who ask for this format.
    with suppress(UnsupportedError):
        _hook("find_files", _find_files)
        _hook("weights", _weights)
        _hook("read", _read)
        _hook("read_in_threads", _read)


def _hook(name: str, hook: Callable[..., Any]) -> None:
    _compat.get(name)
    _compat.get("HookRegistry").register(_compat.NAMES[name], hook, _compat.get("HookType").AROUND)


def _configure(original: Callable[..., None], config: Any) -> None:
    global _latest_settings
    if isinstance(config.load_format, str) and config.load_format.lower() == NAME:
        _compat.check()
        if config.model_loader_extra_config:
            _latest_settings = _settings.parse(config.model_loader_extra_config)
        config.load_format, config.model_loader_extra_config = "auto", _Ours(_latest_settings)
    original(config)


def _find_files(
    original: Callable[..., Any], loader: Any, model_name_or_path: str, revision: str | None, *args: Any, **kwargs: Any
) -> Any:
    """SGLang recognizes Mistral's and GGUF's files only when the flag itself says "auto"."""
    if isinstance(loader.load_config.model_loader_extra_config, _Ours):
        if os.path.isfile(model_name_or_path):
            raise UnsupportedError(
                f"{model_name_or_path} is a file, and in SGLang tierstore loads a folder of safetensors: "
                "give the folder, or for GGUF leave --load-format out"
            )
        if _compat.get("is_mistral")(model_name_or_path, revision):
            loader = copy.copy(loader)
            loader.load_config = dataclasses.replace(loader.load_config, load_format=_compat.get("LoadFormat").MISTRAL)
    return original(loader, model_name_or_path, revision, *args, **kwargs)


def _weights(original: Callable[..., Any], loader: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    extra = loader.load_config.model_loader_extra_config
    if not isinstance(extra, _Ours):
        return original(loader, source, *args, **kwargs)
    token = _load.set(load := _Load(extra.settings))
    try:
        tensors = original(loader, source, *args, **kwargs)
    finally:
        _load.reset(token)
    if not load.is_read_by_us:
        _compat.logger.warning(
            "SGLang reads %s itself, since tierstore is given only safetensors: save it as such", source.model_or_path
        )
    return tensors


def _read(original: Callable[..., Any], hf_weights_files: Sequence[str], *args: Any, **kwargs: Any) -> Any:
    load = _load.get()
    if load is None:
        return original(hf_weights_files, *args, **kwargs)
    load.is_read_by_us = True
    return _reading.read(hf_weights_files, load.settings)
