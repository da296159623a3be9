"""What is registered in every process of vLLM's, whether or not it will load through tierstore."""

from __future__ import annotations

import functools
from typing import Any

from vllm.model_executor.model_loader import register_model_loader

from . import _urls
from ._loader import Loader

NAME = "tierstore"


@functools.cache
def register() -> None:
    register_model_loader(NAME)(Loader)
    _prepare_engines()


def _prepare_engines() -> None:
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.load_format == NAME:
            _urls.accept_url(self)
        return create(self, *args, **kwargs)

    EngineArgs.create_engine_config = create_engine_config
