"""Telling the folders of diffusers from those of transformers."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from .... import ArgumentError, CheckpointError
from ..transformers.repository import find_file
from .compat import is_model, is_pipeline


def find_class(name: str, wanted: type | None, options: Mapping[str, Any]) -> Any:
    """Return the class of diffusers that loads a folder or a repository, or None if it is not that library's."""
    if wanted is not None and wanted.__module__ != "diffusers.models.auto_model":  # which goes by the config too
        is_auto = wanted.__module__.startswith("diffusers.")
        return wanted if is_auto or is_model(wanted) or is_pipeline(wanted) else None
    if options.get("gguf_file") or options.get("config") is not None:
        return None
    if find_file(name, "model_index.json", options):
        if options.get("subfolder"):
            raise ArgumentError(
                f"diffusers loads no pipeline from a subfolder: pass the folder of {name} that holds it"
            )
        return _library(name).DiffusionPipeline
    if (path := find_file(name, "config.json", options)) is None:
        return None
    try:
        config = json.loads(Path(path).read_bytes())
    except ValueError:  # which is reported as it is for any other model
        return None
    if not isinstance(config, dict) or "_class_name" not in config or "model_type" in config:
        return None
    if not is_model(found := getattr(_library(name), str(config["_class_name"]), None)):
        raise CheckpointError(
            f"diffusers has no model {config['_class_name']}, which saved {name}: "
            "upgrade diffusers, or pass the class as model_class="
        )
    return found


def _library(name: str) -> ModuleType:
    try:
        import diffusers
    except ModuleNotFoundError as error:
        if error.name != "diffusers":
            raise
        message = f"{name} was saved by diffusers: pip install 'tierstore[diffusers]'"
        raise ModuleNotFoundError(message, name=error.name) from None
    return diffusers
