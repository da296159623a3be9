"""What is registered in every process of vLLM's, whether or not it will load through tierstore."""

from __future__ import annotations

import functools

from vllm.model_executor.model_loader import register_model_loader

from . import _urls
from ._loader import Loader

NAME = "tierstore"


@functools.cache
def register() -> None:
    register_model_loader(NAME)(Loader)
    _urls.accept_urls(NAME)
