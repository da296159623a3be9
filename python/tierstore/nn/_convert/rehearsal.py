"""A first call of each quantized layer, in which some repack their weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ... import Error, UnsupportedError
from .._compat import make_subclass
from .._slots import is_quantized, slots_of
from .repack import same_bytes

_ACTIVATIONS = (torch.float32, torch.bfloat16, torch.float16)


def kind_of(module: nn.Module) -> object:
    """Layers of one kind repack alike."""
    return type(module), tuple((slot.name, slot.tensor.shape, slot.tensor.dtype) for slot in slots_of(module))


def dtype_of_inputs(root: nn.Module) -> torch.dtype:
    """A layer may cast its bias to its input's dtype, for good. That need not be the one that loading was asked for."""
    dtypes = (getattr(root, "dtype", None), *(parameter.dtype for parameter in root.parameters()))
    return next((dtype for dtype in dtypes if dtype in _ACTIVATIONS), None) or torch.get_default_dtype()


@torch.no_grad()
def rehearse(path: str, module: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Call a layer that has its tensors, and refuse one that takes its weights from elsewhere."""
    if not isinstance(width := getattr(module, "in_features", None), int):
        return
    row = torch.linspace(-1, 1, width, dtype=dtype, device=device)[None, None]
    was_training, module.training = module.training, False
    try:
        output = module.forward(row)
        if not isinstance(output, torch.Tensor) or same_bytes(output, module.forward(row * 0)):
            return
        # A kernel may have noted an address, which no lease would have.
        own = make_subclass(torch.Tensor, max((slot.tensor for slot in slots_of(module)), key=lambda t: t.nbytes))
        moved = [slot for slot in slots_of(module) if _shows(slot.tensor, own)]
        for slot in moved:
            slot.tensor.data = torch.zeros_like(own)
        try:
            unmoved = same_bytes(output, module.forward(row))
        finally:
            for slot in moved:
                slot.tensor.data = own
    finally:
        module.training = was_training
    if unmoved:
        raise UnsupportedError(
            f"the kernel of {path}, a {type(module).__name__}, keeps its weights at an address of its own, so they "
            "cannot be streamed: choose another backend in the quantization_config"
        )


def rehearse_all(root: nn.Module, device: torch.device) -> None:
    """Do so for a model that is loaded. A layer that takes no such input may still work, and cannot write unseen."""
    dtype = dtype_of_inputs(root)
    for path, module in root.named_modules():
        if not is_quantized(module):
            continue
        there = max((slot.tensor for slot in slots_of(module)), key=lambda tensor: tensor.nbytes).device
        if there.type != device.type and any(type(p) is not nn.Parameter for p in module.parameters(recurse=False)):
            raise UnsupportedError(
                f"{path} is quantized for {there.type}, and the store is on {device.type}: "
                "load the checkpoint with tierstore.from_pretrained"
            )
        try:
            rehearse(path, module, dtype, there)
        except (RuntimeError, TypeError) as error:
            if isinstance(error, Error):
                raise


def _shows(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return tensor.data_ptr() == other.data_ptr() and (tensor.shape, tensor.dtype) == (other.shape, other.dtype)
