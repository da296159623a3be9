"""What a model's folder, or its repository on the hub, holds."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .... import ArgumentError, CheckpointError, Info, UnsupportedError
from ...._errors import PathNotFoundError
from ..._convert.quantized import cannot_run
from . import compat

LOCATING = ("revision", "subfolder", "token", "proxies", "local_files_only", "force_download")
_OF_A_STORE = ("cache_size", "client_vram", "metrics", "reads", "trace")
_PLACING = ("device_map", "max_memory", "offload_folder", "tp_plan", "tp_size", "distributed_config", "state_dict")


def check_arguments(name: str, options: Mapping[str, Any]) -> None:
    for option in _PLACING:
        if options.get(option) is not None:
            raise ArgumentError(
                f"{option}= does not apply, since the store places the weights: use device=, vram= and ram="
            )
    for option in options.keys() & _OF_A_STORE:
        raise ArgumentError(f"{option}= is a store's setting: pass it to tierstore.Store, and that as store=")
    if os.path.isfile(name):
        raise ArgumentError(f"{name} is a file: pass the folder that holds it and config.json, or use attach")
    if name.startswith((os.sep, ".")) and not os.path.exists(name):
        raise PathNotFoundError(f"{name} does not exist: pass a model's folder, or its hub id")


def find_file(name: str, file: str, options: Mapping[str, Any]) -> str | None:
    """Return the path of a file that may be absent. Whoever reads a repository that cannot be reached says so."""
    try:
        return compat.find_file(name, file, **_locating(options))
    except OSError:
        return None


@contextlib.contextmanager
def explaining_bad_json(what: str | None = None) -> Iterator[None]:
    """Both libraries say only that a file is not valid."""
    try:
        yield
    except OSError as error:
        if not isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):
            raise
        raise CheckpointError(
            f"{what or str(error).rstrip('.')} ({error.__context__}): save it as JSON, in UTF-8 with no byte-order mark"
        ) from None


def read_config(name: str, options: Mapping[str, Any]) -> Any:
    compat.check()
    from transformers import AutoConfig, PreTrainedConfig

    config = options.get("config")
    if not isinstance(config, PreTrainedConfig):
        code = {option: options.get(option) for option in ("trust_remote_code", "code_revision")}
        code |= {"gguf_file": options["gguf_file"]} if options.get("gguf_file") else {}
        with explaining_bad_json(f"transformers cannot read the config.json of {name}"):
            config = AutoConfig.from_pretrained(config or name, **code, **_locating(options))
    return config


def _quantization(config: Any) -> Any:
    parts = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def _method(settings: Any) -> object:
    return settings.get("quant_method", "bitsandbytes") if isinstance(settings, dict) else settings.quant_method


def refuse_quantized(name: str, config: Any) -> None:
    if settings := _quantization(config):
        raise UnsupportedError(
            f"{name} is quantized with {_method(settings)}, whose layers only from_pretrained makes: "
            "use tierstore.from_pretrained, or attach the loaded model with no checkpoint"
        )


@contextlib.contextmanager
def quantizer_options(name: str, config: Any, options: Mapping[str, Any], device: torch.device) -> Iterator[Any]:
    """Yield what a quantizer must be told, and name its method if it turns out not to run here."""
    from transformers.quantizers.auto import AutoHfQuantizer

    saved = _quantization(config)
    if not (settings := saved or options.get("quantization_config")):
        yield {}
        return
    if isinstance(saved, dict) and not AutoHfQuantizer.supports_quant_method(saved):  # type: ignore[no-untyped-call]
        raise cannot_run(name, _method(saved), "transformers does not know it, and would take its codes for weights")
    if not saved and _method(settings) == "gptq":
        raise cannot_run(name, "gptq", "calibrating needs the whole model, so quantize and save it first")
    try:
        yield {"device_map": {"": device}}  # by which some choose their kernels
    except ImportError as error:
        raise cannot_run(name, _method(settings), error) from error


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
                revision = options.get("code_revision")
                return get_class_from_dynamic_module(reference, name, code_revision=revision, **_locating(options))
    for architecture in saved_by:
        if found := getattr(transformers, architecture, None):
            return found if found.config_class is type(config) else _counterpart(found, config)
    autos = (
        transformers.AutoModelForSeq2SeqLM,
        transformers.AutoModelForCausalLM,
        transformers.AutoModel,
    )
    for auto in [wanted] if wanted else autos:
        if found := compat.class_for(auto, config):
            return found
    raise ArgumentError(f"found no class for {name}, a {config.model_type} model: pass one as model_class=")


def _counterpart(saved_by: Any, config: Any) -> Any:
    """Return the class with the same head for the config's own type, which is what an auto class would choose.

    A Mistral with `layer_types` is a Ministral, for one, and only that class heeds them.
    """
    import transformers
    from transformers.models.auto import modeling_auto

    tables = (table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES"))
    found = (table.get(config.model_type) for table in tables if saved_by.__name__ in table.values())
    return next((getattr(transformers, name) for name in found if isinstance(name, str)), saved_by)


def find_weights(name: str, config: Any, options: Mapping[str, Any]) -> str:
    """Return the path of the safetensors file or index, downloading it if need be."""
    variant = f".{options['variant']}" if options.get("variant") else ""
    files = [f"model{variant}.safetensors", f"model.safetensors.index{variant}.json"]
    if explicit := getattr(config, "transformers_weights", None):
        files = [explicit]
    if gguf := options.get("gguf_file"):
        if path := gguf if os.path.isfile(gguf) else compat.find_file(name, gguf, **_locating(options)):
            return os.path.abspath(path)
        raise PathNotFoundError(f"{name} has no {gguf}: check gguf_file=")
    for file in files:
        path = compat.find_file(name, file, **_locating(options))
        if path is not None:
            return os.path.abspath(path)
    raise CheckpointError(
        f"{name} has no {' or '.join(files)}, and pickles such as pytorch_model.bin are not "
        "supported: load the model with transformers, and save_pretrained it as safetensors"
    )


def check_shards(info: Info, files: Sequence[str], index: Mapping[str, Any] | None) -> None:
    """Refuse a checkpoint whose tensors transformers would take from other files than the store does."""
    from safetensors import safe_open

    if other := sorted(set(map(os.path.realpath, files)) ^ set(map(os.path.realpath, info.files))):
        raise CheckpointError(
            f"the library and tierstore would read different files, such as {other[0]}: "
            "leave out use_safetensors=False, and keep one set of weights in the folder"
        )
    if index is None:
        return

    def read(file: str, name: str) -> torch.Tensor:
        with safe_open(file, "pt") as shard:
            tensor: torch.Tensor = shard.get_tensor(name)
        return tensor.reshape(-1).view(torch.uint8)

    holders: dict[str, list[str]] = {}
    for file in files:
        with safe_open(file, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118
                holders.setdefault(name, []).append(file)
    # The store obeys the index, and transformers takes the last copy.
    for name, (*earlier, last) in holders.items():
        for file in earlier:
            if file.endswith(os.sep + index["weight_map"][name]) and not read(file, name).equal(read(last, name)):
                raise CheckpointError(
                    f"the index places {name} in {file}, but the library would take the other values in {last}: "
                    "remove the wrong copy"
                )


def _locating(options: Mapping[str, Any]) -> dict[str, Any]:
    return {option: options[option] for option in LOCATING if option in options}
