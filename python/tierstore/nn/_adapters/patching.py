"""Standing in for the functions of a library that has no hook for what we need."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ... import UnsupportedError
from .._runtime.guards import Method

_replacing = threading.RLock()


@contextlib.contextmanager
def replacing(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Have this thread's calls of a library's function go to another, which is passed the original first."""
    owner, thread = importlib.import_module(name.partition(":")[0]), threading.get_ident()
    with _replacing:
        if (original := getattr(owner, attribute := name.partition(":")[2], None)) is None:
            raise UnsupportedError(f"{owner.__name__} lacks {attribute}, which tierstore needs: upgrade tierstore")

        def either(*args: Any, **kwargs: Any) -> Any:
            is_ours = threading.get_ident() == thread
            return function(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

        setattr(owner, attribute, either)
        try:
            yield
        finally:
            setattr(owner, attribute, original)


def override(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Replace a method of one module. Libraries choose their arguments by its signature, so that stays."""
    method = vars(module)[name] = Method(function, module)
    vars(method)["__signature__"] = inspect.signature(getattr(type(module), name).__get__(module))
