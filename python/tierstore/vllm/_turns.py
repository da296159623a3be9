"""A step at the start of each layer, as an operator that a compiler can neither drop nor move.

It claims to write to the layer's input, to its weights, and to those of the layer before. So it comes after every
read of the one's weights, and before every read of the other's. It finds its step by the weights, which
keeps the layers' graphs alike, and shows if a compiler has copied them.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import nn

from .. import UnsupportedError
from ..nn._compat import storage_id
from . import _compat


class Stepper(Protocol):
    def step(self, step: int) -> None: ...

    def end(self) -> None: ...


# By the storage of a layer's first weight.
_steps: dict[int, tuple[Stepper, int, list[int]]] = {}
_ended: set[Stepper] = set()


def _find(weights: Sequence[torch.Tensor]) -> tuple[Stepper, int]:
    stepper, step, storages = _steps.get(storage_id(weights[0]), (None, 0, None))
    if stepper is None or storages != [storage_id(weight) for weight in weights]:
        raise UnsupportedError(
            "a compiler or a feature of vLLM's has copied or replaced weights that tierstore streams, so they would "
            "be read out of turn: try --compilation-config '{\"mode\": 0}'"
        )
    return stepper, step


def _step(hidden: torch.Tensor, weights: list[torch.Tensor], previous: list[torch.Tensor]) -> None:
    stepper, step = _find(weights)
    stepper.step(step)


def _end(hidden: torch.Tensor, weights: list[torch.Tensor]) -> None:
    stepper, _ = _find(weights)
    stepper.end()
    _ended.add(stepper)


@functools.cache
def _register() -> None:
    register = _compat.get("register_op")
    register("tierstore_step", _step, ["hidden", "weights", "previous"], lambda hidden, weights, previous: None)
    register("tierstore_end", _end, ["hidden", "weights"], lambda hidden, weights: None)


def _hidden(values: Sequence[Any]) -> torch.Tensor:
    for value in values:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value
    raise UnsupportedError("a layer takes or gives no hidden states, so tierstore cannot stream this model")


def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    weights, previous, is_last = self.tierstore_turn
    torch.ops.vllm.tierstore_step(_hidden([*args, *kwargs.values()]), weights, previous)
    output = type(self).forward(self, *args, **kwargs)
    if is_last:
        torch.ops.vllm.tierstore_end(_hidden(output if isinstance(output, tuple) else [output]), weights)
    return output


def install(model: nn.Module, layers: Sequence[tuple[nn.Module, list[torch.Tensor]]], stepper: Stepper) -> None:
    _register()
    previous: list[torch.Tensor] = []
    for step, (layer, weights) in enumerate(layers):
        _steps[storage_id(weights[0])] = stepper, step, [storage_id(weight) for weight in weights]
        vars(layer)["tierstore_turn"] = weights, previous, step == len(layers) - 1
        vars(layer)["forward"] = types.MethodType(_forward, layer)
        previous = weights
    if hasattr(model, "compute_logits"):
        _check_once(model, stepper)


def _check_once(model: Any, stepper: Stepper) -> None:
    """A model that runs its layers by some other method would take no step, and read whatever lay there."""
    compute = model.compute_logits

    @functools.wraps(compute)
    def compute_logits(*args: Any, **kwargs: Any) -> Any:
        if stepper not in _ended:
            raise UnsupportedError(
                f"{type(model).__name__} does not call its layers one after another, so tierstore cannot stream "
                "them: give it a 'vram' that they fit"
            )
        return compute(*args, **kwargs)

    vars(model)["compute_logits"] = compute_logits
