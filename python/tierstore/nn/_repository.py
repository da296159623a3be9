"""What a model's folder, or its repository on the hub, holds."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from .. import ArgumentError, CheckpointError, UnsupportedError

LOCATING = ("revision", "subfolder", "token", "proxies", "local_files_only", "force_download")
_PLACING = ("device_map", "max_memory", "offload_folder", "tp_plan", "distributed_config", "state_dict")


def read_config(name: str, options: Mapping[str, Any]) -> Any:
    """Return the model's config, having refused what cannot be streamed."""
    from transformers import AutoConfig, PreTrainedConfig

    for option in _PLACING:
        if options.get(option) is not None:
            raise ArgumentError(
                f"{option}= does not apply, since the store places the weights: use device=, vram= and ram="
            )
    for option in ("quantization_config", "gguf_file"):
        if options.get(option) is not None:
            raise _quantized(f"{option}=")
    if os.path.isfile(name):
        raise ArgumentError(f"{name} is a file: pass the folder that holds it and config.json, or use attach")
    if name.startswith((os.sep, ".")) and not os.path.exists(name):
        raise FileNotFoundError(f"{name} does not exist: pass a model's folder, or its hub id")

    config = options.get("config")
    if not isinstance(config, PreTrainedConfig):
        trust = options.get("trust_remote_code")
        config = AutoConfig.from_pretrained(config or name, trust_remote_code=trust, **_locating(options))
    for part in (config, config.get_text_config(decoder=True)):
        if method := getattr(part, "quantization_config", None):
            method = method.get("quant_method") if isinstance(method, dict) else method.quant_method
            raise _quantized(f"{name} uses {method}")
    return config


def find_class(name: str, config: Any, wanted: Any, options: Mapping[str, Any]) -> Any:
    """Return the class that was asked for, or else the one that saved the checkpoint."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if isinstance(wanted, type) and issubclass(wanted, transformers.PreTrainedModel):
        return wanted
    saved_by = [] if wanted else config.architectures or []
    if options.get("trust_remote_code"):
        for auto, reference in getattr(config, "auto_map", {}).items():
            if auto == getattr(wanted, "__name__", None) or str(reference).split(".")[-1] in saved_by:
                return get_class_from_dynamic_module(reference, name, **_locating(options))
    for architecture in saved_by:
        if found := getattr(transformers, architecture, None):
            return found
    autos = (
        transformers.AutoModelForSeq2SeqLM,
        transformers.AutoModelForCausalLM,
        transformers.AutoModel,
    )
    for auto in [wanted] if wanted else autos:
        if type(config) in getattr(auto, "_model_mapping", ()):
            found = auto._model_mapping[type(config)]
            return found[0] if isinstance(found, tuple | list) else found
    raise ArgumentError(f"found no class for {name}, a {config.model_type} model: pass one as model_class=")


def find_weights(name: str, config: Any, options: Mapping[str, Any]) -> str:
    """Return the path of the safetensors file or index, downloading it if need be."""
    from transformers.utils.hub import cached_file

    variant = f".{options['variant']}" if options.get("variant") else ""
    files = [f"model{variant}.safetensors", f"model.safetensors.index{variant}.json"]
    if explicit := getattr(config, "transformers_weights", None):
        files = [explicit]
    for file in files:
        path = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **_locating(options))
        if path is not None:
            return os.path.abspath(path)
    raise CheckpointError(
        f"{name} has no {' or '.join(files)}, and pickles such as pytorch_model.bin are not "
        "supported: load the model with transformers, and save_pretrained it as safetensors"
    )


def _locating(options: Mapping[str, Any]) -> dict[str, Any]:
    return {option: options[option] for option in LOCATING if option in options}


def _quantized(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"quantized checkpoints that transformers must convert are not supported ({what}): "
        "use the unquantized model, or publish the converted weights with Store.publish"
    )
