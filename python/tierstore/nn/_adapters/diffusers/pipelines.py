"""A pipeline's own loading, and the order in which it calls its components."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ..._runtime.relay import Role
from ..patching import replacing
from ..transformers.loading import owns
from . import compat


@contextlib.contextmanager
def components_loaded_by(load: Callable[..., nn.Module]) -> Iterator[None]:
    """Have a pipeline call `load(cls, folder, **options)` for each model of diffusers or of transformers."""
    stand_ins: list[Any] = []

    def find_class(find: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        cls, candidates = find(*args, **kwargs)
        if compat.is_model(cls) or owns(cls):
            members = {"__module__": cls.__module__, "from_pretrained": staticmethod(functools.partial(load, cls))}
            stand_ins.append(cls := type(cls)(cls.__name__, (cls,), members))
        return cls, candidates

    try:
        with replacing(compat.FIND_CLASS, find_class):
            yield
    finally:
        for cls in stand_ins:  # only the cycle collector frees a class, and this one would keep the store
            del cls.from_pretrained


def components_of(pipe: Any) -> dict[str, tuple[nn.Module, Role]]:
    """Return the modules, in the order that the pipeline states for its own offloading."""
    modules = {name: each for name, each in pipe.components.items() if isinstance(each, nn.Module)}
    stated = [name for name in (pipe.model_cpu_offload_seq or "").split("->") if name in modules]

    def role(name: str) -> Role:
        if not any(each.startswith("timestep") for each in inspect.signature(modules[name].forward).parameters):
            return Role.ONCE
        return Role.GUIDE if "controlnet" in name or (stated and name not in stated) else Role.LOOP

    return {name: (modules[name], role(name)) for name in dict.fromkeys([*stated, *modules])}
