"""Every name outside the public interface of diffusers that loading leans on. `replacing` checks each."""

from __future__ import annotations

import sys
from typing import Any

_MODELS = "diffusers.models.modeling_utils"

READ_FILE = f"{_MODELS}:load_state_dict"
FIND_SHARDS = f"{_MODELS}:_get_checkpoint_shard_files"
LOAD_SHARD = f"{_MODELS}:_load_shard_file"
LOAD_SHARDS = f"{_MODELS}:_load_shard_files_with_threadpool"
PLACE = f"{_MODELS}:_determine_device_map"
FIND_CLASS = "diffusers.pipelines.pipeline_loading_utils:get_class_obj_and_candidates"


def _base(module: str, name: str) -> tuple[type, ...]:
    """Both modules are slow to import, and there if one of their objects is."""
    return (getattr(sys.modules[module], name),) if module in sys.modules else ()


def _is(thing: object, base: tuple[type, ...]) -> bool:
    return issubclass(thing if isinstance(thing, type) else type(thing), base)


def is_model(thing: object) -> bool:
    return _is(thing, _base(_MODELS, "ModelMixin"))


def is_pipeline(thing: object) -> bool:
    return _is(thing, _base("diffusers.pipelines.pipeline_utils", "DiffusionPipeline"))


def rename_old_tensors(model: Any, state: dict[str, Any]) -> None:
    if is_model(model):
        model._fix_state_dict_keys_on_load(state)
