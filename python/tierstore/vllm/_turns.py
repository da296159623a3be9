"""A step at the start of each turn, as an operator that a compiler can neither drop nor move.

It claims to write to the turn's weights and to those of the turn before. So it comes after every read of the one's, and
before every read of the other's. Some operators of vLLM's find their weights by name, unseen, so a whole layer's step
claims to write to its input too. A step is found by its weights, which keeps the layers' graphs alike, and shows if a
compiler has copied them.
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
    module: nn.Module
    weights: Weights
    is_layer: bool = True


def turns_in(layer: Layer, weights: Weights, config: Any) -> list[Turn]:
    """Divide a layer's weights among its parts, if it is known to use them apart. LoRA calls none of the parts."""
    kind = type(layer.module)
    if kind.__name__ in _PARTED and kind.__module__.startswith("vllm.") and config.lora_config is None:
        parts = {part: {n: m for n, m in weights.items() if m.name.startswith(f"{part}.")} for part in _PARTS}
        if all(parts.values()) and sum(map(len, parts.values())) == len(weights):
            return [Turn(f"{layer.path}.{p}", layer.module.get_submodule(p), own, False) for p, own in parts.items()]
    return [Turn(layer.path, layer.module, weights)] if weights else []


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


def _step(hidden: list[torch.Tensor], weights: list[torch.Tensor], previous: list[torch.Tensor]) -> None:
    stepper, step = _find(weights)
    stepper.step(step)


def _end(hidden: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
    stepper, _ = _find(weights)
    stepper.end()
    _ended.add(stepper)


@functools.cache
def _register() -> None:
    register = _compat.get("register_op")
    register("tierstore_step", _step, ["hidden", "weights", "previous"], lambda hidden, weights, previous: None)
    register("tierstore_end", _end, ["hidden", "weights"], lambda hidden, weights: None)


def _hidden(values: Sequence[Any]) -> list[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return [value]
    raise UnsupportedError("a layer takes or gives no hidden states, so tierstore cannot stream this model")


def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    weights, previous, is_layer, is_last = self.tierstore_turn
    torch.ops.vllm.tierstore_step(_hidden([*args, *kwargs.values()]) if is_layer else [], weights, previous)
    output = type(self).forward(self, *args, **kwargs)
    if is_last:
        torch.ops.vllm.tierstore_end(_hidden(output if isinstance(output, tuple) else [output]), weights)
    return output


def install(model: nn.Module, turns: Sequence[Turn], stepper: Stepper) -> None:
    _register()
    previous: list[torch.Tensor] = []
    for step, turn in enumerate(turns):
        weights = [memory.parameter for memory in turn.weights.values()]
        _steps[storage_id(weights[0])] = stepper, step, [storage_id(weight) for weight in weights]
        vars(turn.module)["tierstore_turn"] = weights, previous, turn.is_layer, step == len(turns) - 1
        vars(turn.module)["forward"] = types.MethodType(_forward, turn.module)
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
