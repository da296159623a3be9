"""Each layer is processed by vLLM, and what that leaves is published. The next start finds it, and reads no checkpoint.

Processing also sets attributes and makes kernels' objects, so it runs at every start. But if it has never shown the
host a weight's value, it can run on blank weights: all the tensors that it leaves are then put right from the entry.
"""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import vllm
from torch import nn

from .. import Model, Store, TensorInfo, UnsupportedError
from .._torch import file_dtype
from ..nn._compat import DispatchMode, storage_id, tree_leaves
from ..nn._writes import written_by
from . import _compat
from ._experts import stacks_of
from ._layers import Layer, Layers
from ._memory import Memory, bytes_of, memories
from ._writes import Recorder, is_ordinary, needs_no_values

_FORMAT = 2
_BLANK_WILL_DO = "blank weights will do"


def identity(config: Any, versions: list[str], device: torch.device) -> str:
    """Return a digest of all that decides the processed weights, but for the kernels, which each layer adds."""
    model, parallel = config.model_config, config.parallel_config
    described = model.hf_config.to_dict()
    described.pop("_name_or_path", None)
    facts = (
        (_FORMAT, vllm.__version__, torch.__version__, versions, sorted(described.items(), key=str)),
        (model.dtype, model.quantization, getattr(model, "quantization_config", None), model.model_impl),
        (
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.rank,
            parallel.enable_expert_parallel,
        ),
        (
            parallel.data_parallel_size,
            parallel.data_parallel_rank if model.is_moe else 0,
            parallel.expert_placement_strategy,
        ),
        (_compat.kernel_factors(config), config.cache_config.cache_dtype, config.lora_config is not None),
        sorted(vllm.envs.compile_factors().items()),
        torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability(),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


class _Watcher(DispatchMode):  # type: ignore[misc]
    """Sees what processing makes, and whether the host learns anything that depends on the large weights."""

    def __init__(self, large: list[int]) -> None:
        super().__init__()
        self.made: list[weakref.ref[torch.UntypedStorage]] = []
        self.host_has_looked = False
        self._tainted = set(large)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {storage_id(leaf) for leaf in tree_leaves((args, kwargs)) if is_ordinary(leaf)}
        outputs = [leaf for leaf in tree_leaves(result) if is_ordinary(leaf)]
        new = [tensor for tensor in outputs if storage_id(tensor) not in given and not tensor.is_meta]
        self.made += [weakref.ref(tensor.untyped_storage()) for tensor in new]
        self._tainted -= set(map(storage_id, new))  # an id may come again
        if "empty" in func.overloadpacket.__name__:  # a Triton kernel may fill it unseen
            self._tainted |= set(map(storage_id, new))
        elif given & self._tainted and not needs_no_values(func):
            self._tainted |= {storage_id(t) for t in (*new, *written_by(func, args, kwargs or {})) if is_ordinary(t)}
            gives_values = any(leaf is not None and not isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result))
            leaves_gpu = any(t.is_cpu for t in new) and any(getattr(a, "is_cuda", False) for a in tree_leaves(args))
            self.host_has_looked |= gives_values or leaves_gpu or torch.Tag.dynamic_output_shape in func.tags
        return result


class Publisher:
    def __init__(self, store: Store, identity: str, layers: Layers, recorder: Recorder) -> None:
        self._store, self._identity, self._layers, self._recorder = store, identity, layers, recorder
        self.keys: list[str] = []
        self.published = 0  # how many entries had to be made
        self._entries = contextlib.ExitStack()  # an entry that is open is not evicted

    def close(self) -> None:
        self._entries.close()

    def process(self, layer: Layer, model_config: Any, device: torch.device) -> None:
        key = self._key(layer.path, layer.module)
        entry = self._find(key)
        blank = entry is not None and f"{layer.path}/{_BLANK_WILL_DO}" in entry.info.tensors
        with _Watcher(self._recorder.load(layer, for_real=not blank)) as watcher:
            _compat.get("process_weights")(layer.module, model_config, device)
        layer.is_processed = True

        found = memories(layer.module, layer.module.named_parameters())
        stacked = {id(stack) for stacks in stacks_of(layer.module).values() for stack in stacks}
        layer.weights = [m for m in found if m.is_large or id(m.parameter) in stacked]
        tensors = {f"{layer.path}.{m.name}": _typed(m, by_expert=id(m.parameter) in stacked) for m in layer.weights}
        others = [m.parameter.untyped_storage() for m in found] + [ref() for ref in watcher.made]
        held = {memory.id for memory in layer.weights}
        rest = {s._cdata: bytes_of(s) for s in others if s is not None and s._cdata not in held and s.nbytes()}
        kept = {f"{layer.path}/kept {n}": data for n, data in enumerate(rest.values())}
        if not watcher.host_has_looked:
            tensors[f"{layer.path}/{_BLANK_WILL_DO}"] = torch.ones(1, dtype=torch.uint8, device="cpu")
        self._settle(key, entry, tensors | kept)
        if blank and entry:
            entry.copy(kept.items())
        del tensors, others
        for memory in layer.weights:
            self._layers.empty(memory, layer)

    def adopt(self, path: str, root: nn.Module, weights: list[Memory]) -> None:
        """Publish weights that vLLM has loaded and processed by itself."""
        key = self._key(path, root)
        self._settle(key, None, {memory.name: _typed(memory, by_expert=False) for memory in weights})

    def _key(self, path: str, module: nn.Module) -> str:
        key = f"vllm/{self._identity}/{path}/{hashlib.sha256(repr(list(_kernels(module))).encode()).hexdigest()[:8]}"
        self.keys.append(key)
        return key

    def _find(self, key: str) -> Model | None:
        entry = self._store.find(key)
        return entry and self._entries.enter_context(entry)

    def _settle(self, key: str, entry: Model | None, tensors: Mapping[str, torch.Tensor]) -> None:
        infos = {name: TensorInfo(name, file_dtype(t.dtype), tuple(t.shape), t.nbytes) for name, t in tensors.items()}
        if (entry := entry or self._find(key)) is None:  # a replica may have published it meanwhile
            with self._store.draft(key, infos.values()) as draft:
                for name, tensor in tensors.items():
                    draft.write(name, tensor)
                draft.commit()
                self._find(key)
            self.published += 1
        elif entry.info.tensors != infos:
            raise UnsupportedError(
                f"vLLM has processed these weights otherwise than when they were published as {key}: "
                f"delete {entry.info.files[0]}, and start again"
            )


def _kernels(root: nn.Module) -> Iterator[object]:
    """Describe a module's parameters, and the code that was chosen to process and to use them."""
    for name, module in root.named_modules():
        yield name, [(n, tuple(p.shape), p.dtype) for n, p in module.named_parameters(recurse=False)]
        chosen = [getattr(module, attribute, None) for attribute in ("quant_method", "scheme", "impl")]
        for value in [*chosen, *(member for each in chosen for member in getattr(each, "__dict__", {}).values())]:
            if (kind := value if isinstance(value, type) else type(value)).__module__.startswith("vllm."):
                yield kind.__qualname__, getattr(value, "name", None)


def _typed(memory: Memory, by_expert: bool) -> torch.Tensor:
    """Return all of the memory in its parameter's dtype, by which it is packed, with a row for each expert."""
    data, parameter = memory.data(), memory.parameter
    if parameter.dtype in _PACKABLE and memory.nbytes % parameter.element_size() == 0:
        data = data.view(parameter.dtype)
    return data.view(len(parameter), -1) if by_expert else data


_PACKABLE = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)
