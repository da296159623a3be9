"""What the models of diffusers must do another way when they are streamed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..._runtime.controls import Controls
from ..._runtime.guards import Method, apply_if_unchanged
from ..bitsandbytes import refuse_dequantizing
from ..saving import save_by_shards
from .compat import is_model


def find_experts(module: nn.Module, parent: nn.Module) -> None:
    return None


def install(module: nn.Module, controls: Controls) -> None:
    if not is_model(module):
        return
    from diffusers.models.modeling_utils import ModelMixin

    refuse_dequantizing(module)
    save_by_shards(ModelMixin)
    if "force_upcast" in getattr(module, "config", ()):
        for part in module.modules():
            if "_apply" in vars(part):
                vars(part)["_apply"] = Method(partial(_apply, controls), part)


def _apply(
    controls: Controls, module: Any, change: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any
) -> Any:
    """A pipeline casts an autoencoder from float16 to float32 for each image, and back."""
    if (first := next((each for each in module.parameters() if each.is_floating_point()), None)) is not None:
        probe = change(torch.empty(0, dtype=first.dtype, device=first.device))
        if probe.dtype != first.dtype and probe.device == first.device:
            controls.widen(module, probe.dtype)
    return apply_if_unchanged(module, change, *args, **kwargs)
