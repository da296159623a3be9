"""transformers' own loading, run on tensors that only record it."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .... import ChangedError, Store
from ...._torch import torch_device
from ..._compat import write_count
from ..._convert.fit import misshapen, refuse_modifiers, unbound, uncomputed, warn_of_unfilled, warn_of_unused
from ..._convert.origin import Checkpoint
from ..._convert.recipe import Cast
from ..._convert.snapshot import Snapshot
from ..._convert.state import assign, is_blank, load_state, named_tensors, ordinary, readable, stand_in, warn_of_missing
from ..._convert.trace import Trace, Traced
from ..._slots import is_quantized
from ..patching import replacing
from . import compat, gguf
from .quantizers import Quantizing
from .repository import check_shards, refuse_quantized


class Loading:
    """Opens the files when transformers asks for them, which is once it has fetched them all."""

    origin: Checkpoint

    def __init__(self, store: Store, path: str, version: str | None) -> None:
        self._store, self._path, self._version = store, path, version
        self._opened, self._postprocessing = ExitStack(), ExitStack()
        self._trace: Trace | None = None
        self._quantizing: Quantizing | None = None

    def run(self, cls: Any, folder: str, **options: Any) -> Any:
        """Return what `cls.from_pretrained` does, but loaded from here."""
        with self._postprocessing:
            if options.get("gguf_file"):
                self._postprocessing.enter_context(replacing(gguf.READER, self._read_gguf))
            result = compat.loading_through(cls, self._load, self._finalize).from_pretrained(folder, **options)
        if self._quantizing:
            self._quantizing.finish(self._path)
        return result

    def close(self) -> None:
        self._opened.close()
        # The class that `run` makes refers to this, and only the cycle collector frees a class.
        vars(self).clear()

    def _open(self) -> Trace:
        if self._trace is None:
            files = self._opened.enter_context(self._store.load(self._path))
            if self._version not in (None, files.info.version):
                raise ChangedError(f"{self._path} has changed since its config was read: load it again")
            self.origin = Checkpoint(self._store, self._path, files.info.version)
            self._trace = Trace(files)
            self._opened.callback(self._trace.finish, self.origin.files)
        return self._trace

    def _read_gguf(self, read: Callable[..., Any], path: str, return_tensors: bool = False, **options: Any) -> Any:
        work = partial(read, path, return_tensors, **options)
        if not return_tensors:
            return work()
        facts = list(options["model_to_load"].state_dict()), options.get("torch_dtype")
        return {"tensors": gguf.dequantized(self._open(), self.origin.shelf, work, facts)}

    def _load(self, model: Any, state: Any, paths: Any, load_config: Any) -> Any:
        trace, load_config = self._open(), replace(load_config, device_map=None)
        if load_config.hf_quantizer is None:
            if self._version is None:
                check_shards(trace.info, paths, load_config.sharded_metadata)
            report, unused = _convert(model, trace, trace.info.tensors, load_config)
            refuse_modifiers(self._path, trace.info, unused)
        else:
            self._quantizing = Quantizing(model, load_config, trace, self.origin.shelf, torch_device(self._store))
            with self._quantizing.converting():
                report = self._load_quantized(model, state, paths, load_config)
        if report.mismatched_keys and not load_config.ignore_mismatched_sizes:
            raise unbound(self._path, [misshapen(*mismatch) for mismatch in report.mismatched_keys])
        return report

    def _load_quantized(self, model: Any, state: Any, paths: Any, load_config: Any) -> Any:
        trace = self._open()
        if state is not None:  # of a GGUF file
            state = {name: t if isinstance(t, Traced) else gguf.as_stored(trace, name) for name, t in state.items()}
            return compat.load(model, state, load_config)
        if self._version is None:
            check_shards(trace.info, paths, load_config.sharded_metadata)
        return _convert(model, trace, trace.info.tensors, load_config)[0]

    def _finalize(self, model: Any, load_config: Any, report: Any) -> Any:
        report, unfilled = _finalize(model, self._open(), replace(load_config, device_map=None), report, self._path)
        warn_of_unfilled(model, unfilled, self._path)
        if self._quantizing:
            self._postprocessing.enter_context(self._quantizing.postprocessing())
        return report


def owns(module: object) -> bool:
    """Tell one of transformers' models, or its class."""
    transformers = sys.modules.get("transformers")
    cls = module if isinstance(module, type) else type(module)
    return transformers is not None and issubclass(cls, transformers.PreTrainedModel)


def decompress(root: nn.Module) -> None:
    """Do now what compressed-tensors would do at a loaded model's first call."""
    for module in root.modules():
        if hasattr(module, "ct_decompress_hook") and (quantizer := getattr(module, "hf_quantizer", None)):
            quantizer.compressor.decompress_model(module)
    if offload := sys.modules.get("compressed_tensors.offload.dispatch"):  # which has then taken over the parameters
        offload.remove_dispatch(root)


def load_built(model: Any, trace: Trace, path: str) -> None:
    """Load a model that the caller has built: transformers converts the tensors, and `load_state_dict` takes them."""
    compat.check()
    refuse_quantized(path, model.config)
    load_config = compat.load_config_for(model, path)
    report, state, unreadable = _converted_state(model, trace, load_config, path)
    _untie(model, state)
    stand_in(model, trace)
    outcome = load_state(model, state, path)
    refuse_modifiers(path, trace.info, outcome.unused | unreadable)

    # transformers takes every buffer that no file holds for empty, so it gets copies to work on.
    own = {}
    for name, tensor in list(named_tensors(model)):
        if is_blank(tensor):
            assign(model, name, ordinary(tensor))
            if isinstance(tensor, nn.Parameter):
                outcome.missing.add(name)
            continue
        if name in outcome.missing or not isinstance(tensor, nn.Parameter):
            own[name] = tensor
            if not isinstance(tensor, nn.Parameter):
                assign(model, name, tensor := tensor.clone())
        compat.set_initialised(tensor, True)
    tensors = dict(named_tensors(model))
    complete = not any(tensor.is_meta for tensor in tensors.values())
    for module in model.modules():
        compat.set_initialised(module, complete)

    warn_of_missing(path, outcome.missing - tensors.keys())
    report.missing_keys, report.mismatched_keys = outcome.missing & tensors.keys(), set()
    report.unexpected_keys = outcome.unused | unreadable
    _, unfilled = _finalize(model, trace, load_config, report, path)
    for name, tensor in own.items():
        assign(model, name, tensor)
    unfilled -= own.keys()
    if buffers := {name for name in unfilled if not isinstance(tensors.get(name), nn.Parameter)}:
        raise uncomputed(buffers)
    warn_of_unfilled(model, unfilled, path)


@dataclass
class _Entry:
    """Stands for a safetensors slice, so that an unused tensor may have any dtype."""

    trace: Trace
    name: str
    used: bool = False

    def get_dtype(self) -> str:
        return self.trace.info.tensors[self.name].dtype

    def get_shape(self) -> list[int]:
        return list(self.trace.info.tensors[self.name].shape)

    def __getitem__(self, _: object) -> Traced:
        self.used = True
        return self.trace.tensor(self.trace.read(self.name))


def _convert(model: Any, trace: Trace, names: Collection[str], load_config: Any) -> tuple[Any, set[str]]:
    """Put tensors into the model. Return the report, and the files' names for those that it has no place for."""
    entries = {name: _Entry(trace, name) for name in names}
    report = compat.load(model, entries, load_config)
    return report, {name for name, entry in entries.items() if not entry.used}


def _converted_state(
    model: Any, trace: Trace, load_config: Any, path: str
) -> tuple[Any, dict[str, torch.Tensor], set[str]]:
    """Return the report, the tensors under the model's names, and the names of those that PyTorch cannot read.

    What transformers has no place for stays as the files have it, for the model's load hooks.
    """
    extra = {name for name in trace.info.tensors if name.rpartition(".")[2] == "_extra_state"}
    with compat.keeping_conversions(model, Snapshot(model).restore):
        before = dict(named_tensors(model))
        report, rest = _convert(model, trace, trace.info.tensors.keys() - extra, load_config)
        state = {name: tensor for name, tensor in named_tensors(model) if tensor is not before.get(name)}
    if faults := [misshapen(*mismatch) for mismatch in report.mismatched_keys if mismatch[0] not in trace.info.tensors]:
        raise unbound(path, faults)
    for name, tensor in state.items():
        if isinstance(tensor, Traced):  # hooks expect the files' dtypes, and the cast comes again
            recipe = tensor.recipe
            state[name] = trace.tensor(recipe.source if isinstance(recipe, Cast) else recipe)
    rest |= extra | {name for name, *_ in report.mismatched_keys}
    others = readable(trace, rest)
    return report, others | state, rest - others.keys()


def _untie(model: nn.Module, state: dict[str, torch.Tensor]) -> None:
    """Part tied weights that the files hold twice. transformers ties them again if they are equal."""
    ties = getattr(model, "all_tied_weights_keys", {})
    tied, seen = {*ties, *ties.values()}, set()
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name in state:
            if id(parameter) in seen and name in tied:
                assign(model, name, nn.Parameter(parameter.detach(), parameter.requires_grad))
            seen.add(id(parameter))


def _finalize(model: Any, trace: Trace, load_config: Any, report: Any, path: str) -> tuple[Any, set[str]]:
    """Return the final report, and the names of the tensors that neither the files nor the initialiser filled."""
    # Refuse now, before transformers fills a whole model with random numbers.
    if not any(isinstance(p, Traced) and p.recipe.is_from_files() for p in model.parameters()):
        raise unbound(path, [f"{name} is missing" for name, _ in model.named_parameters()])
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if isinstance(buffer, Traced) and is_quantized(model.get_submodule(name.rpartition(".")[0])):
            buffer.views_weight = True
        elif isinstance(buffer, Traced):
            assign(model, name, buffer := buffer.make())
            compat.set_initialised(buffer, True)
    before = dict(named_tensors(model))
    unfilled: dict[int, torch.Tensor] = {}

    def watch(initialise: Callable[[], None]) -> None:
        fresh = [t for name, t in named_tensors(model) if t is not before.get(name) and t.numel()]
        marks = [(tensor, _mark(tensor)) for tensor in fresh]
        trace.initialising = True
        initialise()
        trace.initialising = False
        unfilled.update({id(tensor): tensor for tensor, is_intact in marks if is_intact()})

    with compat.around_initialiser(model, watch):
        report = compat.finalize(model, load_config, report)
    if trace.spared:
        warnings.warn(
            f"the initialiser of {type(model).__name__} overwrites weights that were loaded: they keep the "
            f"values of {path}, so results may differ from those of transformers",
            stacklevel=2,
        )
    if absent := [f"{name} is missing" for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise unbound(path, absent)
    warn_of_unused(path, report.unexpected_keys)
    return report, {name for name, tensor in named_tensors(model) if id(tensor) in unfilled}


def _mark(tensor: torch.Tensor) -> Callable[[], bool]:
    """Fill new memory with NaN, or else zeros, and return a test of whether nothing has written to it since."""
    if tensor.is_floating_point():
        tensor.detach().fill_(math.nan)
        return lambda: bool(tensor.isnan().all())
    version = write_count(tensor.detach().zero_())
    return lambda: write_count(tensor) == version and not tensor.any()
