"""A checkpoint's tensors, as vLLM's models take them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

import torch

from .. import Model
from .._batches import BATCH_BYTES, copies
from .._torch import layout
from ..nn._convert.trace import Trace

Tensors = Iterator[tuple[str, torch.Tensor]]

# Models do all sorts of things with scales and norms, so those come as ordinary tensors.
_SMALL = 16 << 10


def read_ahead(files: Model) -> Tensors:
    """Yield every tensor on the store's device, at the speed of the link."""
    with closing(copies(files, BATCH_BYTES, ahead=1)) as tensors:
        yield from tensors


def unread(files: Model) -> Tensors:
    """Yield tensors that are read only when their values are needed, and then only the part that is."""
    trace, small = Trace(files), {}
    for name, info in files.info.tensors.items():
        if info.nbytes < _SMALL:
            dtype, shape = layout(info)
            small[name] = torch.empty(shape, dtype=dtype, device="cpu")
    files.copy((name, tensor) for name, tensor in small.items() if tensor.nbytes)
    for name in files.info.tensors:
        yield name, small.pop(name) if name in small else trace.tensor(trace.read(name))
