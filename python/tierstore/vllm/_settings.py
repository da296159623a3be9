"""`--model-loader-extra-config`, and the store that it asks for."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from .. import ArgumentError, Store, UnsupportedError, connect
from . import _compat

_KEYS = (*inspect.signature(Store).parameters, "connect")
# For activations, graphs and the like, before vLLM has measured them.
_WORKING_SHARE, _LEAST_WORKING = 0.05, 2 << 30
# A model that streams anyway leaves so much for the KV cache, since large batches are what makes streaming pay.
_STREAMING_SPARE = 0.25


class Settings:
    def __init__(self, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise ArgumentError('--model-loader-extra-config must be a JSON object, such as {"vram": "20GiB"}')
        for key in given.keys() - set(_KEYS):
            near = "".join(f"did you mean {name!r}? " for name in difflib.get_close_matches(key, _KEYS, 1))
            raise ArgumentError(f"tierstore has no setting {key!r}: {near}It takes {', '.join(_KEYS)}")
        self._options = {key: value for key, value in given.items() if value is not None}
        self._socket = self._options.pop("connect", False)
        if self._socket and (own := sorted(self._options.keys() - {"device"})):
            raise ArgumentError(
                f"with 'connect', the server has the say on {', '.join(own)}: give them to tierctl serve"
            )

    @property
    def connects(self) -> bool:
        return bool(self._socket)

    @property
    def packs(self) -> bool:
        return bool(self._options.get("pack"))

    @property
    def is_watched(self) -> bool:
        return any(self._options.get(key) for key in ("socket", "metrics", "trace"))

    def asks_to_hold(self, device: torch.device) -> bool:
        """Tell whether a budget was given for the weights, which vLLM then cannot have for its own."""
        return self.connects or "vram" in self._options or (device.type == "cpu" and "ram" in self._options)

    def open(self, config: Any, device: torch.device, vram: int | None) -> Store:
        """Open this rank's store. `vram` is the budget if none was given."""
        options, parallel = dict(self._options), config.parallel_config
        given = str(options.get("device", device))
        if given not in (str(device), device.type, "auto") and not (device.type == "cpu" and given.startswith("sim")):
            raise ArgumentError(f"vLLM runs this rank on {device}, and not on {given}: leave 'device' out")
        options["device"] = given if given.startswith("sim") else device
        if self._socket:
            return connect(None if self._socket is True else self._socket, options["device"])
        if vram is not None:
            options.setdefault("vram", vram)
        if rank := parallel.rank + parallel.world_size * getattr(parallel, "data_parallel_index", 0):
            _set_apart(options, rank)
        store = Store(**options)
        if "ram" not in options and (ranks := _local_ranks(parallel)) > 1:
            store.set_budget(ram=store.stats()["ram_budget_bytes"] // ranks)
        return store

    def open_for_reading(self, device: torch.device, pack: bool) -> Store:
        """Open a store that holds nothing, and that nobody watches."""
        options = {key: value for key, value in self._options.items() if key in ("cache_dir", "cache_size", "reads")}
        return Store(device, reading_budget(pack), pack=pack, **options)


def reading_budget(packs: bool) -> int:
    """Copies take no VRAM of the store's, but for the share of its budget that decoding gets."""
    return 2 << 30 if packs else 1


def _local_ranks(parallel: Any) -> int:
    ranks: int = getattr(parallel, "local_world_size", parallel.world_size)
    return ranks * max(parallel.data_parallel_size_local, 1)


def _set_apart(options: dict[str, Any], rank: int) -> None:
    """Give a rank a socket, a trace and a port of its own."""
    if options.get("socket") is True:
        raise ArgumentError("several ranks cannot share the default socket: give 'socket' a path")
    for key in ("socket", "trace"):
        if options.get(key):
            options[key] = f"{options[key]}.{rank}"
    host, _, port = str(options.get("metrics", "")).rpartition(":")
    if port.isdigit() and int(port):
        options["metrics"] = f"{host}:{int(port) + rank}"


def room_for_weights(config: Any, device: torch.device) -> tuple[int, int] | None:
    """Return the most that weights may take beside one request's KV cache, and the budget if they need more."""
    if device.type != "cuda":
        return None
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    free, total = torch.cuda.mem_get_info(device)
    allowed = free if cache.kv_cache_memory_bytes else min(free, int(total * _compat.memory_share(config)))
    token = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel) * model.get_head_size()
    request = token * (1 if model.use_mla else 2) * model.dtype.itemsize * model.max_model_len
    # That sum is too high for windowed and recurrent layers, and vLLM will tell if the cache is too small.
    kv = cache.kv_cache_memory_bytes or min(request, int(allowed * _STREAMING_SPARE))
    most = allowed - kv - max(int(total * _WORKING_SHARE), min(_LEAST_WORKING, allowed // 4))
    if most <= 0:
        raise ArgumentError(
            f"vLLM may use {allowed >> 20} MiB of the GPU, which leaves nothing for weights beside the KV cache: "
            "raise --gpu-memory-utilization, lower --kv-cache-memory-bytes, or give tierstore a 'vram'"
        )
    return most, most if cache.kv_cache_memory_bytes else min(most, int(allowed * (1 - _STREAMING_SPARE)))


def refuse_writers(config: Any) -> None:
    """Refuse what would write to weights that the store holds, or run two passes at once."""
    parallel, offload = config.parallel_config, config.offload_config
    features = {
        "--enable-eplb moves experts between ranks": parallel.enable_eplb,
        "--enable-elastic-ep moves experts between ranks": getattr(parallel, "enable_elastic_ep", False),
        "--weight-transfer-config writes new weights": config.weight_transfer_config is not None,
        "--model-share-config lends them to other processes": getattr(config, "model_share_config", None) is not None,
        "--enable-dbo runs two passes at once": getattr(parallel, "use_ubatching", False),
        "--cpu-offload-gb moves the weights itself": offload.uva.cpu_offload_gb > 0,
        "--offload-group-size moves the weights itself": offload.prefetch.offload_group_size > 0,
    }
    for feature in (feature for feature, is_on in features.items() if is_on):
        raise UnsupportedError(
            f"{feature}, and tierstore holds them read-only: leave it out, or let the model fit with no 'vram', "
            "'connect' or --enable-sleep-mode"
        )
