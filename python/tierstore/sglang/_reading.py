"""A checkpoint's tensors, at the speed of the link."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch

from .. import Error, Model, Store
from .._batches import BATCH_BYTES, cleaning_up, copies
from . import _compat

Tensors = Iterator[tuple[str, torch.Tensor]]


def read(paths: Sequence[str], settings: Mapping[str, Any]) -> Tensors:
    """Yield every tensor of each file, through a store that lasts for these files."""
    packs = settings.get("pack", False)
    # Copies take no VRAM of the store's, but for the share of its budget that decoding gets.
    store = Store(_device(), vram=2 << 30 if packs else 1, **settings)
    opened: list[Model] = []
    count, nbytes, is_read = 0, 0, False
    # A load that failed does not wait for packing.
    with cleaning_up(lambda: _finish(store, opened, packs and is_read)):
        opened.extend(store._open(path, alone=True) for path in paths)
        for file in opened:
            with closing(copies(file, BATCH_BYTES, ahead=1)) as tensors:
                for name, tensor in tensors:
                    count, nbytes = count + 1, nbytes + tensor.nbytes
                    yield name, tensor
        _compat.logger.info(
            "tierstore read %d tensors (%d bytes) from %d files to %s", count, nbytes, len(paths), store.device
        )
        is_read = True


def _device() -> torch.device:
    """SGLang calls AMD's GPUs "cuda" too. Those, and other accelerators, get tensors in RAM as they do by default."""
    if _compat.get("device_arguments")().device == "cuda" and torch.version.cuda:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _finish(store: Store, opened: list[Model], packs: bool) -> None:
    try:
        if packs:
            for file in opened:
                file.pack()
    except Error as error:
        _compat.logger.warning("tierstore could not pack the weights for the next start: %s", error)
    finally:
        store.close()
