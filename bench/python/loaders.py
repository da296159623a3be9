"""Each loader, and the settings that are tried for it. A peer is imported only in its own worker."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import safetensors.torch
import torch
from decoder import plain_model
from harness import Setup

import tierstore

Tensors = dict[str, torch.Tensor]
# A load leaves its teardown on the stack, off the clock, as tierstore leaves its own to a thread.
Load = Callable[[ExitStack], Tensors]
# Names in capitals are environment variables, and the others are arguments.
Setting = dict[str, Any]


def _paths(setup: Setup) -> list[str]:
    return [str(file) for file in setup.files]


def _file_by_file(load_file: Callable[..., Tensors], setup: Setup, **options: Any) -> Load:
    paths = _paths(setup)
    return lambda _: {name: t for path in paths for name, t in load_file(path, setup.device, **options).items()}


def with_safetensors(setup: Setup, **options: Any) -> Load:
    return _file_by_file(safetensors.torch.load_file, setup, **options)


def with_tierstore(setup: Setup, keep_store: bool = False, **options: Any) -> Load:
    if options.get("pack"):
        with tierstore.Store(setup.device, pack=True) as store:
            store.load(setup.folder).pack()  # compiles the decoder, which like packing is done once for a machine
    if not keep_store:
        return _file_by_file(tierstore.load_file, setup, **options)
    store = tierstore.Store(setup.device, **options)
    return _file_by_file(lambda path, _: store.load_file(path), setup)


def with_transformers(setup: Setup) -> Load:
    return lambda _: plain_model(setup).state_dict()


def with_fastsafetensors(
    setup: Setup, max_copy_block_size: int = 16 << 30, inflight: bool = False, **options: Any
) -> Load:
    from fastsafetensors import SafeTensorsFileLoader

    def load(teardown: ExitStack) -> Tensors:
        loader = SafeTensorsFileLoader(None, setup.device, **options)
        loader.add_filenames({0: _paths(setup)})
        buffers = loader.copy_files_to_device(max_copy_block_size=max_copy_block_size, allow_inflight=inflight)
        teardown.callback(loader.close)
        teardown.callback(buffers.close)
        return {name: buffers.get_tensor(name) for name in loader.get_keys()}

    return load


def with_runai(setup: Setup) -> Load:
    from runai_model_streamer import SafetensorsStreamer

    def load(teardown: ExitStack) -> Tensors:
        streamer = teardown.enter_context(SafetensorsStreamer())
        streamer.stream_files(_paths(setup), device=setup.device)
        return {name: tensor.to(setup.device) for name, tensor in streamer.get_tensors()}

    return load


def with_instanttensor(setup: Setup, backend: str, **options: Any) -> Load:
    from instanttensor import Backend, safe_open

    def load(teardown: ExitStack) -> Tensors:
        file = safe_open(_paths(setup), "pt", setup.device, backend=getattr(Backend, backend), **options)
        return dict(teardown.enter_context(file).tensors())

    return load


_BUFFERED = {"FASTSAFETENSORS_ODIRECT": 0, "nogds": True}
_KEEP = {"INSTANTTENSOR_CACHE_BUFFER": 1}  # its pinned buffers, from one load to the next
_STRATEGY = "RUNAI_STREAMER_FS_STRATEGY"

# For each name: the loader, its settings for warm files, and those for cold ones. safetensors is first, since the
# others are checked against it.
LOADERS: dict[str, tuple[Callable[..., Load], list[Setting], list[Setting]]] = {
    "safetensors": (with_safetensors, [{}, {"backend": "pread"}], [{}, {"backend": "pread"}]),
    "transformers": (with_transformers, [{}], [{}]),
    "fastsafetensors": (
        with_fastsafetensors,
        [
            _BUFFERED | {"max_copy_block_size": 64 << 20, "bbuf_size_kb": 32 << 10, "inflight": True},
            _BUFFERED | {"max_copy_block_size": 64 << 20, "bbuf_size_kb": 32 << 10},
            _BUFFERED | {"max_copy_block_size": 256 << 20, "bbuf_size_kb": 128 << 10},
        ],
        [{"nogds": True, "max_copy_block_size": 256 << 20, "bbuf_size_kb": 64 << 10}, {"nogds": False}],
    ),
    "Run:ai Model Streamer": (
        with_runai,
        [
            {_STRATEGY: "sync_buffered"},
            {_STRATEGY: "sync_buffered", "RUNAI_STREAMER_CONCURRENCY": 32},
            {_STRATEGY: "io_uring_buffered"},
            {_STRATEGY: "io_uring_buffered", "RUNAI_STREAMER_FS_WORKERS_PER_MOUNT": 8},
        ],
        [{}, {_STRATEGY: "libaio_direct"}],
    ),
    "InstantTensor": (
        with_instanttensor,
        [
            {"backend": "MMAP"},
            _KEEP | {"backend": "MMAP", "concurrency": 16},
            _KEEP | {"backend": "MMAP"},
            _KEEP | {"backend": "URING_BUFFERED"},
        ],
        [_KEEP | {"backend": "URING", "io_depth": 32}, _KEEP | {"backend": "AIO", "io_depth": 64}],
    ),
    "tierstore": (with_tierstore, [{}, {"keep_store": True}], [{}]),
    "tierstore, packed": (with_tierstore, [{"pack": True}, {"pack": True, "keep_store": True}], [{"pack": True}]),
}
