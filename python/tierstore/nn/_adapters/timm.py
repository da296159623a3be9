"""timm: the buffers that its models compute, and no file holds."""

from __future__ import annotations

from torch import nn

from .._convert.state import is_blank


def compute_buffers(root: nn.Module) -> None:
    """Have each module that lacks a buffer's values compute them, if it follows timm's convention."""
    for module in reversed(list(root.modules())):
        compute = getattr(module, "init_non_persistent_buffers", None)
        if compute is not None and any(is_blank(buffer) for buffer in module.buffers()):
            compute()
