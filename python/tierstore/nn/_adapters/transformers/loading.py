"""transformers' own loading, run on tensors that only record it."""

from __future__ import annotations

import copy
import warnings
from typing import Any

from torch import nn

from .... import ChangedError, Store
from ..._bind import unbound
from ..._convert.origin import Checkpoint
from ..._convert.recipe import Recipe
from .repository import check_shards, refuse_quantized
from ..._convert.trace import Trace, Traced


class Loading:
    """Opens the files when transformers asks for them, which is once it has fetched them all."""

    origin: Checkpoint
    _trace: Trace

    def __init__(self, store: Store, path: str, version: str | None) -> None:
        self._store, self._path, self._version = store, path, version

    def through(self, cls: Any) -> Any:
        """Return a class whose `from_pretrained` builds a `cls`, but loads it from here."""
        members = {
            "__module__": cls.__module__,
            "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
            "_load_pretrained_model": staticmethod(self._load),
            "_finalize_model_loading": staticmethod(self._finalize),
        }
        return type(cls)(cls.__name__, (cls,), members)

    def close(self) -> None:
        if hasattr(self, "_trace"):
            self._trace.files.unload()

    def _load(self, model: Any, state_dict: Any, files: Any, load_config: Any) -> tuple[Any, None]:
        self._trace = Trace(self._store.load(self._path))
        version = self._trace.files.info.version
        if self._version not in (None, version):
            raise ChangedError(f"{self._path} has changed since its config was read: load it again")
        if self._version is None:
            check_shards(self._trace.files.info, files, load_config.sharded_metadata)
        self.origin = Checkpoint(self._store, self._path, version)
        return _load(model, self._trace, load_config, self._path), None

    def _finalize(self, model: Any, load_config: Any, report: Any) -> Any:
        return _finalize(model, self._trace, load_config, report, self._path)


def load_built(model: Any, trace: Trace, path: str) -> None:
    """Load a transformers model that the caller has built, in the dtypes that it has."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

    refuse_quantized(path, model.config)
    mapping: Any = get_model_conversion_mapping(model)
    load_config = LoadStateDictConfig(pretrained_model_name_or_path=path, dtype=model.dtype, weight_mapping=mapping)
    report = _load(model, trace, load_config, path)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)  # or its buffers would be left empty
    _finalize(model, trace, load_config, report, path)


def recipes_of(model: nn.Module) -> dict[int, Recipe]:
    return {id(p): p.recipe for p in model.parameters() if isinstance(p, Traced)}


def _load(model: Any, trace: Trace, load_config: Any, path: str) -> Any:
    from transformers.core_model_loading import convert_and_load_state_dict_in_model

    report, _ = convert_and_load_state_dict_in_model(model, trace.state_dict(), load_config)
    # Refuse now, before transformers fills what is missing with random numbers.
    tied = model.all_tied_weights_keys
    outlook = copy.deepcopy(report)
    outlook.missing_keys -= {*tied, *tied.values()}
    model._adjust_missing_and_unexpected_keys(outlook)
    _refuse_unbound(model, outlook, path)

    for module in model.modules():
        for name, tensor in [*module._buffers.items(), *module._parameters.items()]:
            if isinstance(tensor, Traced) and (name in module._buffers or not tensor.numel()):
                value: Any = tensor.make()
                if name not in module._buffers:
                    value = nn.Parameter(value, tensor.requires_grad)
                value._is_hf_initialized = True
                setattr(module, name, value)
    return report


def _finalize(model: Any, trace: Trace, load_config: Any, report: Any, path: str) -> Any:
    def initialise(*args: Any, **kwargs: Any) -> None:
        trace.initialising = True
        type(model)._initialize_missing_keys(model, *args, **kwargs)
        trace.initialising = False

    vars(model)["_initialize_missing_keys"] = initialise
    try:
        report = model._finalize_model_loading(model, load_config, report)
    finally:
        del model._initialize_missing_keys
    if trace.spared:
        warnings.warn(
            f"the initialiser of {type(model).__name__} overwrites weights that were loaded: they keep the "
            f"values of {path}, so results may differ from those of transformers",
            stacklevel=2,
        )
    outcome = copy.deepcopy(report)
    outcome.missing_keys |= {name for name, p in model.named_parameters() if p.is_meta}
    _refuse_unbound(model, outcome, path)
    return report


def _refuse_unbound(model: nn.Module, report: Any, path: str) -> None:
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    faults = [f"{name} is missing" for name in report.missing_keys & parameters]
    faults += [
        f"{name} is {tuple(there)} there, and {tuple(here)} here" for name, there, here in report.mismatched_keys
    ]
    if faults:
        raise unbound(path, faults)
