"""The loader. A model that fits is only read by tierstore, and any other has its weights held by a store."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import nn
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from .. import Error, Model, Store, UnsupportedError
from .._batches import cleaning_up
from . import _compat, _sources, _urls
from ._holding import Holding
from ._placement import Placement
from ._settings import Settings, reading_budget

# Of this process, which has one engine.
placements: list[Placement] = []
_watched: list[Store] = []


class Loader(DefaultModelLoader):  # type: ignore[misc]
    counter_before_loading_weights: float

    def __init__(self, load_config: Any) -> None:
        self._settings = Settings(load_config.model_loader_extra_config)
        # So vLLM finds and downloads the files as it does by default.
        super().__init__(dataclasses.replace(load_config, load_format="auto", model_loader_extra_config={}))
        self._holding: Holding | None = None
        self._config: Any = None
        self._loaded: str | None = None
        self._store: Store | None = None
        self._files: list[Model] = []

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        _compat.check()
        self._config, self._loaded = vllm_config, model_config.model
        is_draft = model_config is not vllm_config.model_config or model_config.runner_type == "draft"
        if placements and not is_draft:
            _compat.logger.warning("tierstore holds one model in a process, and only reads %s", model_config.model)
        if is_draft or placements:  # a draft model is small
            return super().load_model(vllm_config, model_config, prefix)  # type: ignore[no-any-return]
        self._holding = holding = Holding(self._settings, vllm_config, _device(vllm_config.device_config.device))
        try:
            model = holding.build(functools.partial(super().load_model, vllm_config, model_config, prefix))
            if placement := holding.finish(model):
                placements.append(placement)
                vars(model).update(tierstore=placement, load_weights=_refuse_reload)
        finally:
            holding.close()
            self._holding = None
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        holding = self._holding
        if not (holding and holding.takes(model)):
            super().load_weights(model, model_config)
            return
        with contextlib.ExitStack() as files:
            self._store, self._files = holding.store, []
            if self._settings.packs:  # the holding store would pack the checkpoint too, which is read only this once
                device = _device(self._config.device_config.device)
                self._store = files.enter_context(self._settings.open_for_reading(device, pack=False))
            files.callback(self._close_files)
            with holding.recorder:
                super().load_weights(model, model_config)
            holding.process(model, [each.info.version for each in self._files])
        self._store = None

    def _close_files(self) -> None:
        for each in self._files:
            each.__exit__()

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Any:
        if self._store is None and "tierstore" in vars(model):
            _refuse_reload()
        return super().get_all_weights(model_config, model)

    def reload_model(self, vllm_config: Any, model_config: Any, model: nn.Module, **options: Any) -> None:
        """Later versions of vLLM ask the loader. After a sleep, the weights are back already."""
        if "tierstore" not in vars(model) or model_config.model != self._loaded:
            super().reload_model(vllm_config, model_config, model, **options)

    def _get_weights_iterator(self, source: Any) -> Iterable[tuple[str, torch.Tensor]]:
        self.counter_before_loading_weights = self.counter_before_loading_weights or time.perf_counter()
        paths = self._paths(source)
        if paths is None and self._store:
            raise UnsupportedError(
                f"{source.model_or_path} is not plain safetensors, which tierstore needs: save it as such"
            )
        if paths is None:
            return super()._get_weights_iterator(source)  # type: ignore[no-any-return]
        tensors = self._held(paths) if self._store else self._read(paths)
        return ((source.prefix + name, tensor) for name, tensor in tensors)

    def _paths(self, source: Any) -> list[str] | None:
        if url := _urls.url_of(source.model_or_path):
            return [f"{url.rstrip('/')}/{source.subfolder}" if source.subfolder else url]
        _, files, are_safetensors, *_ = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        return sorted(files) if are_safetensors and self.load_config.safetensors_load_strategy != "torchao" else None

    def _held(self, paths: list[str]) -> _sources.Tensors:
        assert self._store is not None
        opened = [_open(self._store, path) for path in paths]
        self._files += opened  # all of them, even if the model stops early
        return (tensor for files in opened for tensor in _sources.unread(files))

    def _read(self, paths: list[str]) -> _sources.Tensors:
        settings, config = self._settings, self._config
        device = _device(config.device_config.device if config else torch.get_default_device())
        # A rank reads only its share. Alone, it needs all, and reading ahead is faster.
        shares = config is not None and config.parallel_config.world_size > 1
        if settings.is_watched and self._holding and not _watched:
            _watched.append(store := settings.open(config, device, reading_budget(settings.packs)))
        else:
            store = settings.open_for_reading(device, settings.packs)
        opened = [_open(store, path) for path in paths]
        if not shares:
            with cleaning_up(lambda: _finish_reading(store, opened, settings.packs)):
                for files in opened:
                    yield from _sources.read_ahead(files)
            return
        for files in opened:
            yield from _sources.unread(files)
        if settings.packs:
            threading.Thread(target=_finish_reading, args=(store, opened, True), daemon=True).start()


def _refuse_reload(*_: object, **__: object) -> NoReturn:
    raise UnsupportedError(
        "reload_weights would write to weights that tierstore holds read-only. After a sleep of either level, "
        "wake_up alone brings them back; for other weights, start the engine again"
    )


def _open(store: Store, path: str) -> Model:
    """vLLM takes every tensor of each file that it lists."""
    return store._open(path, alone=os.path.isfile(path))


def _finish_reading(store: Store, opened: list[Model], packs: bool) -> None:
    for files in opened:
        if packs:  # for the next start
            with contextlib.suppress(Error):
                files.pack()
        files.unload()
    if store not in _watched:
        store.close()


def _device(device: str | torch.device) -> torch.device:
    device = torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device
