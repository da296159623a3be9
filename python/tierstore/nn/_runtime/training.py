"""Refusing to train."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from ... import UnsupportedError


def no_training(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"training is not supported ({what}): streamed weights are read-only. "
        "Train an ordinary copy of the model, and pass that to tierstore.attach"
    )


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise no_training("backward through a streamed module")


def bar_backward(output: torch.Tensor) -> Any:
    """Make backward fail by name, where it would otherwise leave gradients out in silence."""
    if not output.is_floating_point() or output.requires_grad:
        return output
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return _NoBackward.apply(output, anchor)
