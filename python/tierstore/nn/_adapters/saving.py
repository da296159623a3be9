"""`save_pretrained`, a shard at a time. Both libraries take weights on the meta device for offloaded ones."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._runtime.controls import Controls
from .._runtime.placeholder import Placeholder
from .._runtime.saving import copying_with, offloaded
from .._slots import is_wrapper

_SHARD = "5GB"


@functools.cache
def save_by_shards(cls: Any) -> None:
    """A method of the instance could not keep it alive, as `from_pretrained(...).save_pretrained(...)` needs."""
    original = cls.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        controls = Controls.of(model)
        return _save(controls, original, model, *args, **kwargs) if controls else original(model, *args, **kwargs)

    cls.save_pretrained = save_pretrained


def _save(controls: Controls, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(save).bind(*args, **kwargs)
    options = given.arguments
    if controls.exceeds_ram():  # transformers' own default is 50 GB
        options.setdefault("max_shard_size", _SHARD)
    is_safetensors = options.get("safe_serialization", True) and not options.get("use_flashpack")
    has_wrappers = any(map(is_wrapper, args[0].parameters()))  # torchao takes only plain tensors apart
    at_once = has_wrappers or not is_safetensors or _overwrites(options.get("save_directory"), controls)
    with copying_with(Placeholder.cpu if at_once else offloaded):
        return controls.exclusively(lambda: save(*given.args, **given.kwargs))


def _overwrites(folder: Any, controls: Controls) -> bool:
    """Tell whether the first shard might replace what the next is read from."""
    there = Path(folder).iterdir() if folder and os.path.isdir(folder) else ()
    return not set(map(os.path.realpath, there)).isdisjoint(map(os.path.realpath, controls.files()))
