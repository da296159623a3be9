"""A step at the start of each turn, as an operator that a compiler can neither drop nor move.

It claims to write to the hidden states, to the turn's weights, and to those of the turn before. So it comes after every
read of the one's weights, and before every read of the other's. It finds its step by the weights, which keeps the
layers' graphs alike, and shows if a compiler has copied them.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from .. import UnsupportedError
from ..nn._compat import storage_id
from . import _compat
from ._layers import Layer
from ._memory import Weights

# These layers call each part once, in this order. Smaller turns need less room for slots, and so less is streamed.
_PARTS = ("self_attn", "mlp.gate_up_proj", "mlp.down_proj")
_PARTED = {f"{n}DecoderLayer" for n in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Granite", "Glm4")}


class Turn(NamedTuple):
    name: str
    weights: Weights
    layer: nn.Module
    # It begins with its layer, or else on this part's output. A product's output is one that no compiler fuses away.
    after: nn.Module | None = None


def turns_in(layer: Layer, weights: Weights, config: Any) -> list[Turn]:
    """Divide a layer's weights among its parts, if it is known to use them apart. LoRA calls none of the parts."""
    module, kind = layer.module, type(layer.module)
    if kind.__name__ in _PARTED and kind.__module__.startswith("vllm.") and config.lora_config is None:
        parts = {part: {n: m for n, m in weights.items() if m.name.startswith(f"{part}.")} for part in _PARTS}
        if all(parts.values()) and sum(map(len, parts.values())) == len(weights):
            before = [None, *map(module.get_submodule, _PARTS)]
            return [Turn(f"{layer.path}.{part}", parts[part], module, before[n]) for n, part in enumerate(_PARTS)]
    return [Turn(layer.path, weights, module)] if weights else []


class Stepper(Protocol):
    def step(self, step: int) -> None: ...

    def end(self) -> None: ...


# By the storage of a turn's first weight.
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


def _step(hidden: torch.Tensor | None, weights: list[torch.Tensor], previous: list[torch.Tensor]) -> None:
    if previous:
        _find(previous)  # a copy would be written back, into another turn's slot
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


def _layer_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    # A write to the first layer's input would keep the embedding from being fused, and change the rounding.
    hidden = None if self.tierstore_is_first else _hidden([*args, *kwargs.values()])
    torch.ops.vllm.tierstore_step(hidden, *self.tierstore_turn)
    output = type(self).forward(self, *args, **kwargs)
    if self.tierstore_last:
        torch.ops.vllm.tierstore_end(_hidden(output if isinstance(output, tuple) else [output]), self.tierstore_last)
    return output


def _part_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    output = type(self).forward(self, *args, **kwargs)
    torch.ops.vllm.tierstore_step(_hidden(output if isinstance(output, tuple) else [output]), *self.tierstore_turn)
    return output


def install(model: nn.Module, turns: Sequence[Turn], stepper: Stepper) -> None:
    _register()
    parameters = [[memory.parameter for memory in turn.weights.values()] for turn in turns]
    for step, (turn, weights) in enumerate(zip(turns, parameters, strict=True)):
        # The first turn follows the last, since some models run their layers several times in a pass.
        previous = parameters[step - 1] if len(turns) > 1 else []
        _steps[storage_id(weights[0])] = stepper, step, [storage_id(weight) for weight in weights]
        module, forward = (turn.layer, _layer_forward) if turn.after is None else (turn.after, _part_forward)
        vars(module).update(tierstore_turn=(weights, previous), forward=types.MethodType(forward, module))
        vars(module)["tierstore_is_first"] = step == 0
        vars(turn.layer)["tierstore_last"] = weights if step == len(turns) - 1 else []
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
