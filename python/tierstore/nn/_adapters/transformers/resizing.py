"""`resize_token_embeddings`, which writes to weights, and so is given ordinary copies of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from ..._runtime.controls import Controls
from ..._runtime.guards import Method


def allow_resizing(model: nn.Module, controls: Controls) -> None:
    vars(model)["resize_token_embeddings"] = Method(partial(_resize, controls), model)
    # Some models resize further tables with this. Where it is gone, a write to those is refused.
    if hasattr(model, "_get_resized_embeddings"):
        vars(model)["_get_resized_embeddings"] = Method(partial(_resize_table, controls), model)


def _resize(controls: Controls, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _writable(controls, model.get_input_embeddings(), model.get_output_embeddings()):
        return type(model).resize_token_embeddings(model, *args, **kwargs)


def _resize_table(controls: Controls, model: Any, /, old_embeddings: object, *args: Any, **kwargs: Any) -> Any:
    with _writable(controls, old_embeddings):
        return type(model)._get_resized_embeddings(model, old_embeddings, *args, **kwargs)


@contextmanager
def _writable(controls: Controls, *tables: object) -> Iterator[None]:
    modules = [table for table in tables if isinstance(table, nn.Module)]
    with controls.writable(modules):
        for module in modules:
            for parameter in module.parameters():
                vars(parameter)["_is_hf_initialized"] = True  # or `init_weights` would overwrite it
        yield
