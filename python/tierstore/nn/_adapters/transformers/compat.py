"""Every name outside transformers' public interface that loading leans on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .... import UnsupportedError

_MODEL = "transformers.modeling_utils:PreTrainedModel"
# Each name, and the parameters that we count on it to take.
_NEEDED = {
    f"{_MODEL}._load_pretrained_model": ("model", "state_dict", "checkpoint_files", "load_config"),
    f"{_MODEL}._finalize_model_loading": ("model", "load_config", "loading_info"),
    f"{_MODEL}._initialize_missing_keys": (),
    "transformers.modeling_utils:LoadStateDictConfig": (
        "pretrained_model_name_or_path",
        "dtype",
        "weight_mapping",
        "sharded_metadata",
        "ignore_mismatched_sizes",
    ),
    "transformers.utils.loading_report:LoadStateDictInfo": ("missing_keys", "unexpected_keys", "mismatched_keys"),
    "transformers.conversion_mapping:get_model_conversion_mapping": ("model",),
    "transformers.models.auto.auto_factory:_get_model_class": ("config", "model_mapping"),
    "transformers:AutoModel._model_mapping": (),
    "transformers.utils.hub:cached_files": ("_raise_exceptions_for_missing_entries",),
}


@functools.cache
def check() -> None:
    """Refuse a version of transformers that lacks one of the names."""
    import transformers

    for name, parameters in _NEEDED.items():
        try:
            found = pkgutil.resolve_name(name)
            lacking = [f"{name}({p}=)" for p in parameters if p not in inspect.signature(found).parameters]
        except (ImportError, AttributeError):
            lacking = [name]
        if lacking:
            raise UnsupportedError(
                f"transformers {transformers.__version__} lacks {lacking[0].replace(':', '.')}, which tierstore needs "
                "to load a model: install a version from 5.17 to 5.27, or upgrade tierstore"
            )


def loading_through(cls: Any, load: Callable[..., Any], finalize: Callable[..., Any]) -> Any:
    """Return a class whose `from_pretrained` builds a `cls`, and calls these in place of `load` and `finalize`."""

    def load_pretrained_model(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any) -> Any:
        return load(model, state_dict, checkpoint_files, load_config), None

    members = {
        "__module__": cls.__module__,
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "_load_pretrained_model": staticmethod(load_pretrained_model),
        "_finalize_model_loading": staticmethod(finalize),
    }
    return type(cls)(cls.__name__, (cls,), members)


def load_config_for(model: Any, path: str) -> Any:
    """Return the settings that load a built model in the dtypes that it has."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

    mapping: Any = get_model_conversion_mapping(model)
    return LoadStateDictConfig(pretrained_model_name_or_path=path, dtype=model.dtype, weight_mapping=mapping)


def load(model: Any, state: Mapping[str, Any], load_config: Any) -> Any:
    """Rename and convert tensors into the model, and return the report."""
    return model._load_pretrained_model(model, state, None, load_config)[0]


def finalize(model: Any, load_config: Any, report: Any) -> Any:
    """Initialise what is missing, tie weights, and log the report."""
    return model._finalize_model_loading(model, load_config, report)


@contextlib.contextmanager
def around_initialiser(model: Any, around: Callable[[Callable[[], None]], None]) -> Iterator[None]:
    """Hand the step of `finalize` that initialises to `around`, which may call it."""
    initialise = model._initialize_missing_keys
    vars(model)["_initialize_missing_keys"] = lambda *args, **kwargs: around(lambda: initialise(*args, **kwargs))
    try:
        yield
    finally:
        del model._initialize_missing_keys


@contextlib.contextmanager
def keeping_conversions(model: Any, restore: Callable[[], None]) -> Iterator[None]:
    """Restore a model after `load`, but for the note by which `save_pretrained` undoes the conversions."""
    yield
    kept = {name: value for name, value in vars(model).items() if name == "_weight_conversions"}
    restore()
    vars(model).update(kept)


def set_initialised(module_or_tensor: Any, initialised: bool) -> None:
    """Say whether the initialiser is to pass something by."""
    vars(module_or_tensor)["_is_hf_initialized"] = initialised


def class_for(auto: Any, config: Any) -> Any:
    """Return the class that an auto class has for a config, or None."""
    from transformers.models.auto.auto_factory import _get_model_class

    if type(config) not in getattr(auto, "_model_mapping", ()):
        return None
    return _get_model_class(config, auto._model_mapping)  # type: ignore[no-untyped-call]


def find_file(repository: str, file: str, **options: Any) -> str | None:
    from transformers.utils.hub import cached_file

    return cached_file(repository, file, _raise_exceptions_for_missing_entries=False, **options)
