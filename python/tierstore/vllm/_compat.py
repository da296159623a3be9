"""Every name of vLLM's that is needed to hold its weights. A version that lacks one stops the start, and only ours."""

from __future__ import annotations

import functools
import pkgutil
from typing import Any

import vllm
from vllm.logger import init_logger

from .. import UnsupportedError

logger = init_logger("vllm.tierstore")  # vLLM shows only what is logged under its own name

_OLDEST, _NEWEST = (0, 26), (0, 36)
_LAYERWISE = "vllm.model_executor.model_loader.reload.layerwise"
_NAMES = {
    "process_weights": "vllm.model_executor.model_loader.utils:process_weights_after_loading",
    "Offloader": "vllm.model_executor.offloader.base:BaseOffloader",
    "get_offloader": "vllm.model_executor.offloader.base:get_offloader",
    "set_offloader": "vllm.model_executor.offloader.base:set_offloader",
    "register_op": "vllm.utils.torch_utils:direct_register_custom_op",
    "CUDAGraphMode": "vllm.config:CUDAGraphMode",
    "layerwise_info": f"{_LAYERWISE}:get_layerwise_info",
    "materialize_layer": f"{_LAYERWISE}:materialize_layer",
    "original_loader": f"{_LAYERWISE}:_get_original_loader",
    "Embedding": "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding",
    "RoutedExperts": "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts",
    "moe_tiles": "vllm.model_executor.layers.fused_moe.fused_moe:try_get_optimal_moe_config",
    "with_moe_tiles": "vllm.model_executor.layers.fused_moe:override_config",
    "SleepBackends": "vllm.device_allocator.sleep_mode_backend:SleepModeBackendFactory",
    "CuMemBackend": "vllm.device_allocator.sleep_mode_backend:CuMemBackend",
    "prepare_weights": "vllm.model_executor.model_loader.default_loader:DefaultModelLoader._prepare_weights",
    "weights_iterator": "vllm.model_executor.model_loader.default_loader:DefaultModelLoader._get_weights_iterator",
}


@functools.cache
def get(name: str) -> Any:
    try:
        return pkgutil.resolve_name(_NAMES[name])
    except (ImportError, AttributeError):
        raise UnsupportedError(
            f"vLLM {vllm.__version__} lacks {_NAMES[name].replace(':', '.')}, which tierstore needs: "
            f"install a vLLM from {_spelled(_OLDEST)} to {_spelled(_NEWEST)}, or upgrade tierstore"
        ) from None


@functools.cache
def check() -> None:
    for name in _NAMES:
        get(name)
    if not _OLDEST <= tuple(vllm.__version_tuple__[:2]) <= _NEWEST:
        logger.warning(
            "tierstore was tested with vLLM %s to %s, and not %s: compare its answers with the default loader's",
            _spelled(_OLDEST),
            _spelled(_NEWEST),
            vllm.__version__,
        )


def kernel_factors(config: Any) -> object:
    """Return what decides the choice of kernels."""
    kernels = config.kernel_config
    return kernels.compute_hash() if hasattr(kernels, "compute_hash") else kernels.compile_factors()


def memory_share(config: Any) -> float:
    """Return --gpu-memory-utilization, which later versions leave unset by default."""
    cache = config.cache_config
    return float(cache.gpu_memory_utilization or cache.resolved_gpu_memory_utilization)


def _spelled(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
