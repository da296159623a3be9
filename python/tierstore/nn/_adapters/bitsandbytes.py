"""Refusals of what other libraries would compute wrongly from a streamed bitsandbytes weight."""

from __future__ import annotations

from typing import Any

from torch import nn

from ... import UnsupportedError
from .._slots import is_quantized, is_repacked_for_cpu
from .patching import override

# These only call their base. Another method may dequantize it, as if it had its first layout.
_LORA = ("peft.tuners.lora.", "peft.tuners.adalora.")
_MERGE_ELSEWHERE = (
    "merge it in plain transformers before any call, save that with save_original_format=False, and load the result"
)


def guard(layer: nn.Module, base: nn.Module) -> None:
    if not _is_its_layer(base):
        return
    if not type(layer).__module__.startswith(_LORA):
        override(layer, "forward", _forward_unless_repacked)
        return
    override(layer, "update_layer", _add_unless_dora)
    if any(getattr(layer, "use_dora", {}).values()):
        override(layer, "forward", _forward_unless_dora)


def refuse_dequantizing(model: nn.Module) -> None:
    if hasattr(type(model), "dequantize") and any(map(_is_its_layer, model.modules())):
        override(model, "dequantize", _no_dequantizing)


def refuse_merging_into_codes(layer: nn.Module, base: nn.Module) -> None:
    """A method without support for bitsandbytes would take its codes for the weight's values."""
    has_support = type(layer).__module__.endswith(".bnb") or getattr(layer, "quantization_backend", None)
    if _is_its_layer(base) and is_quantized(base) and not has_support:
        raise UnsupportedError(
            f"peft cannot merge {type(layer).__module__}.{type(layer).__name__} into bitsandbytes weights: "
            "merge it into the unquantized model, and quantize the result"
        )


def refuse_if_repacked(base: nn.Module, what: str) -> None:
    if is_repacked_for_cpu(base):
        raise UnsupportedError(
            f"{what} is not supported on four-bit weights that bitsandbytes has repacked for this CPU: "
            f"use a LoRA unmerged, or {_MERGE_ELSEWHERE}"
        )


def _is_its_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("bitsandbytes.")


def _no_dequantizing(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError(
        "dequantize() is not supported on streamed bitsandbytes weights: "
        "call it on the model loaded without tierstore, save that, and load the result"
    )


def _forward_unless_repacked(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_applied(layer):
        refuse_if_repacked(layer.get_base_layer(), "an adapter other than LoRA")
    return type(layer).forward(layer, *args, **kwargs)


def _add_unless_dora(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("use_dora") or getattr(kwargs.get("config"), "use_dora", False):
        raise _no_dora()
    return type(layer).update_layer(layer, *args, **kwargs)


def _forward_unless_dora(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_applied(layer) and any(map(layer.use_dora.get, layer.active_adapters)):
        raise _no_dora()
    return type(layer).forward(layer, *args, **kwargs)


def _is_applied(layer: Any) -> bool:
    return not (layer.merged or layer.disable_adapters)


def _no_dora() -> UnsupportedError:
    """DoRA dequantizes the base at every call, but only a weight whose class it knows, and so no placeholder."""
    return UnsupportedError(f"DoRA is not supported on streamed bitsandbytes weights: {_MERGE_ELSEWHERE}")
