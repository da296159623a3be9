"""Random models, for the parts and the runs that the reference model does not suit."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers


def _random(config: Any, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_small(folder: Path, device: str) -> None:
    layers, hidden = (8, 256) if device == "cpu" else (16, 1024)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=hidden * 4,
        num_attention_heads=8,
        vocab_size=hidden * 2,
    )
    _random(config, device).save_pretrained(folder)


def write_mixture(folder: Path, device: str, *, small: bool) -> None:
    layers, hidden, vocabulary = (2, 256, 512) if small else (6, 2048, 32000)
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        moe_intermediate_size=hidden // 2 if device == "cpu" else 1024,
        num_experts=64,
        num_experts_per_tok=8,
        vocab_size=vocabulary,
    )
    model = _random(config, device)
    # Unless the token outweighs what attention averages, every token chooses the same experts.
    model.get_input_embeddings().weight.data *= 500
    for name, parameter in model.named_parameters():
        if "down_proj" in name:  # or the token would drown the experts too, and a wrong one would pass the check
            parameter.data *= 50
    model.save_pretrained(folder)
