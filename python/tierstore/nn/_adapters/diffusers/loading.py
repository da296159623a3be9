"""The loading of diffusers' own models, run on tensors that only record it."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from .... import CheckpointError, Store, UnsupportedError
from ...._torch import torch_device
from ..._convert.fit import refuse_modifiers, unbound, warn_of_unfilled, warn_of_unused
from ..._convert.origin import Checkpoint
from ..._convert.quantized import first_calls, post_init_by_module
from ..._convert.repack import Bench
from ..._convert.state import assign, named_tensors, readable
from ..._convert.trace import Trace, Traced
from ..._slots import slots_of, weight_slots
from ..patching import replacing
from ..transformers.repository import check_shards
from . import compat

State = Mapping[str, torch.Tensor]


class Loading:
    """Opens the files when diffusers asks for them, which is once it has fetched them all."""

    origin: Checkpoint
    _trace: Trace

    def __init__(self, store: Store) -> None:
        self._store, self._device, self._path = store, torch_device(store), ""
        self._opened, self._patches = ExitStack(), ExitStack()
        self._unread: State = {}  # the shards' tensors, until the first is asked for

    def run(self, cls: Any, name: str, **options: Any) -> Any:
        """Return what `cls.from_pretrained` does, but loaded from here."""
        if importlib.util.find_spec("accelerate") is None:  # diffusers would then fill a whole model
            raise ModuleNotFoundError(f"{name} needs accelerate: pip install 'tierstore[diffusers]'", name="accelerate")
        wants_report = options.pop("output_loading_info", False)
        options.pop("low_cpu_mem_usage", None)
        ours: dict[str, Callable[..., Any]] = {
            compat.READ_FILE: self._read_file,
            compat.FIND_SHARDS: self._find_shards,
            compat.LOAD_SHARD: self._load_shard,
            compat.LOAD_SHARDS: self._load_shards,
            compat.PLACE: lambda *_, **__: None,
        }
        with self._patches:
            for function, replacement in ours.items():
                self._patches.enter_context(replacing(function, replacement))
            model, report = cls.from_pretrained(name, low_cpu_mem_usage=True, output_loading_info=True, **options)
        self._check(model, report)
        if quantizer := getattr(model, "hf_quantizer", None):
            first_calls(model, self._bench, name, quantizer.quantization_config.quant_method)
        return (model, report) if wants_report else model

    def close(self) -> None:
        self._opened.close()

    def _bench(self) -> Bench:
        return Bench(self._trace, self.origin.shelf, self._device)

    def _open(self, path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
        if self._path:
            raise UnsupportedError(f"{path} is a second checkpoint of one model: load each part by itself")
        self._path = os.path.abspath(path)
        if not self._path.endswith((".safetensors", ".json")) or ".bin." in os.path.basename(self._path):
            raise CheckpointError(
                f"{self._path} is a pickle, which is not supported: "
                "load the model with diffusers, and save_pretrained it as safetensors"
            )
        files = self._opened.enter_context(self._store.load(self._path))
        self.origin, self._trace = Checkpoint(self._store, self._path, files.info.version), Trace(files)
        self._opened.callback(self._trace.finish, self.origin.files)
        return readable(self._trace, files.info.tensors)

    def _read_file(self, _: object, path: str, **__: object) -> State:
        return self._open(path)

    def _find_shards(self, find: Callable[..., Any], name: str, index: str, **options: Any) -> Any:
        files, metadata = find(name, index, **options)
        self._unread = self._open(index)
        check_shards(self._trace.info, files, metadata)
        return files, metadata

    def _load_shards(self, load: Callable[..., Any], shards: Sequence[Any], **options: Any) -> Any:
        return self._load_shard(lambda state, **given: load([state], **given), shards[0], **options)

    def _load_shard(self, load: Callable[..., Any], shard: Any, **options: Any) -> Any:
        state, self._unread = shard if isinstance(shard, dict) else self._unread, {}
        if options["hf_quantizer"] is None:
            return load(dict(state), **options)
        model = options["model"]
        mismatched: list[Any] = []
        errors: list[str] = []
        if state:  # which diffusers asks for with each batch, and a quantizer cannot give once a layer is loaded
            vars(model)["state_dict"] = functools.partial(dict, model.state_dict())
        for paths, batch in _batches(model, state):  # a quantizer needs real tensors
            bench = self._bench()
            real = {name: bench.real(tensor) for name, tensor in batch.items()}
            *_, more_mismatched, more_errors = load(real, **options | {"device_map": {"": self._device}})
            mismatched, errors = mismatched + more_mismatched, errors + more_errors
            for path in paths:
                bench.empty(path, weight_slots(model.get_submodule(path)))
        if state:
            del model.state_dict
            self._patches.enter_context(post_init_by_module(model, self._bench))
        return None, None, mismatched, errors

    def _check(self, model: nn.Module, report: Mapping[str, Any]) -> None:
        empty = {name: tensor for name, tensor in named_tensors(model) if tensor.is_meta}
        if not any(isinstance(slot.tensor, Traced) for module in model.modules() for slot in slots_of(module)):
            raise unbound(self._path, [f"{name} is missing" for name in empty])
        unused = set(report["unexpected_keys"]) & self._trace.info.tensors.keys()
        if not hasattr(model, "hf_quantizer"):
            refuse_modifiers(self._path, self._trace.info, unused)
            warn_of_unused(self._path, unused)
        for name, tensor in empty.items():  # diffusers leaves them so, and operators would take them for garbage
            values = torch.full_like(tensor, math.nan if tensor.is_floating_point() else 0, device="cpu")
            assign(model, name, nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values)
        warn_of_unfilled(model, empty, self._path)


def _batches(model: nn.Module, state: Mapping[str, Any]) -> Iterator[tuple[list[str], dict[str, Traced]]]:
    """Yield the tensors of a few modules at a time, with the modules' paths."""
    modules = {path for path, _ in model.named_modules()}
    by_module: dict[str, dict[str, Traced]] = {}
    for name, tensor in state.items():
        path = name
        while path not in modules:
            path = path.rpartition(".")[0]
        by_module.setdefault(path, {})[name] = tensor
    most = max((tensor.nbytes for tensor in state.values()), default=0)
    paths: list[str] = []
    batch: dict[str, Traced] = {}
    for path, tensors in by_module.items():
        paths, batch = [*paths, path], batch | tensors
        if sum(tensor.nbytes for tensor in batch.values()) >= most:
            yield paths, batch
            paths, batch = [], {}
    if batch:
        yield paths, batch
