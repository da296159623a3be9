"""`generate` in CUDA graphs, for a model that was loaded with graphs=True."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..._runtime.controls import Controls
from ..._runtime.replay import Replay, form_of

# With any of these, the caller has chosen a cache, or a way of decoding that a static one does not suit.
_CHOICES = (
    "past_key_values",
    "cache",
    "cache_implementation",
    "generation_config",
    "assistant_model",
    "prompt_lookup_num_tokens",
    "custom_generate",
)
# PyTorch keeps the memory of a capture that failed, so a model gets only so many.
_MOST_FAILURES = 3


def with_static_cache(model: Any, args: Any, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the options of `generate` with a static cache, which its graphs need, unless the caller has chosen."""
    config = model.generation_config
    chosen = len(args) > 1 or any(kwargs.get(o) is not None or getattr(config, o, None) is not None for o in _CHOICES)
    suits = getattr(model, "_can_compile_fullgraph", False) and kwargs.get("use_cache", config.use_cache) is not False
    if chosen or not suits or model.device.type != "cuda":
        return kwargs
    return {**kwargs, "cache_implementation": "static"}


def get_compiled_call(controls: Controls, model: Any, compile_config: object = None) -> Any:
    """Return what `generate` decodes with. Without graphs it must not compile, since a replay takes no leases."""
    if controls.is_plain():
        return type(model).get_compiled_call(model, compile_config)
    return _Decoding(model, controls) if controls.graphs and model.device.type == "cuda" else model


class _Decoding:
    """The steps of one `generate`. A step is captured once the same has run, and changed nothing but tensors."""

    def __init__(self, model: Any, controls: Controls) -> None:
        self._model, self._controls = model, controls
        self._form: object = None
        self._replay: Replay | None = None
        self._failed = controls.failed_captures >= _MOST_FAILURES

    def __call__(self, /, *args: Any, **arguments: Any) -> Any:
        if args or self._failed:
            return self._model(*args, **arguments)
        return self._controls.exclusively(lambda: self._step(arguments))

    def _step(self, arguments: dict[str, Any]) -> Any:
        if (form := form_of(arguments)) != self._form:
            self._form, self._replay = None, None
            before = _host_state(arguments)
            output = self._model(**arguments)
            if self._controls.can_capture() and _host_state(arguments) == before:
                self._form = form
            return output
        self._controls.wake()
        if self._replay is None:
            try:
                self._replay = Replay(self._model, arguments, self._model.device)
            except RuntimeError as error:
                self._failed = True
                self._controls.failed_captures += 1
                cause = str(error.__context__ or error).partition("\n")[0]
                warnings.warn(f"generate() runs without graphs, since a step cannot be captured: {cause}", stacklevel=2)
                return self._model(**arguments)
        return self._replay(arguments)


def _host_state(arguments: Mapping[str, Any]) -> list[object]:
    """Return what the host knows of the cache. A replay changes none of it, so a step must not either."""
    return [fact for value in arguments.values() if hasattr(value, "is_compileable") for fact in _facts(value, set())]


def _facts(value: object, seen: set[int]) -> Iterator[object]:
    if isinstance(value, torch.Tensor):
        yield (value.data_ptr(), value.shape) if value.is_cuda else value.tolist()
    elif isinstance(value, int | float | str | None):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        members = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for member in members.values() if isinstance(members, dict) else members:
            yield from _facts(member, seen)
