"""Random models, for the parts and the runs that the reference model does not suit."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file


def _random(config: Any, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_small(folder: Path, device: str, hidden: int = 1024) -> None:
    layers, hidden = (8, 256) if device == "cpu" else (16, hidden)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=hidden * 4,
        num_attention_heads=8,
        vocab_size=hidden * 2,
    )
    _random(config, device).save_pretrained(folder)


def _sticky_routes(steps: int, layers: int, experts: int, chosen: int) -> torch.Tensor:
    """Route as a trained model does: some experts are favourites, and a token keeps some of the last one's."""
    random = torch.Generator().manual_seed(0)
    liking = torch.randn(layers, experts, generator=random) * 0.7
    mood, routes = torch.zeros(layers, experts), []
    for _ in range(steps):
        mood = 0.8 * mood + 0.6 * torch.randn(layers, experts, generator=random)
        whim = torch.randn(layers, experts, generator=random)
        routes.append((liking + mood + 0.8 * whim).topk(chosen).indices)
    return torch.stack(routes)


@torch.no_grad()
def write_mixture(folder: Path, device: str, *, small: bool) -> None:
    """Write 13 GB in OLMoE's shape. Random routers would say nothing of a cache, so these follow a script.

    A token's number, modulo the script's length, lights one of the first hidden dimensions. The routers read
    their choices from that, and the head answers with the next number. Only the other logits depend on the experts.
    """
    layers, hidden, steps = (4, 256, 64) if small else (16, 2048, 256)
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=hidden // 128,
        num_key_value_heads=hidden // 128 if small else 4,
        moe_intermediate_size=hidden // 2,
        num_experts=64,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        vocab_size=512 if small else 32000,
    )
    model, routes = _random(config, device), _sticky_routes(steps, layers, 64, 8).to(device)
    lit = torch.eye(steps, device=device)
    table = model.get_input_embeddings().weight.normal_()
    table[:, :steps] = table[:, :steps] * 1e-3 + lit.repeat(len(table) // steps, 1) * hidden**0.5
    model.lm_head.weight[:steps, :steps] += 4 * lit.roll(1, 0)
    for layer, script in zip(model.model.layers, routes.unbind(1), strict=True):
        layer.mlp.gate.weight.zero_()[:, :steps] = torch.nn.functional.one_hot(script, 64).sum(1).T / 4
        for writer in (layer.self_attn.o_proj.weight, layer.mlp.experts.down_proj.transpose(0, 1)):
            writer[:steps] *= 1e-3  # or it would drown the light
    model.save_pretrained(folder)


def write_fp8(source: Path, folder: Path, device: str) -> None:
    """Write a model's projections in FP8, with a scale for each."""
    folder.mkdir()
    routers = []
    for file in source.glob("*.safetensors"):
        tensors = {}
        with safe_open(file, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118
                tensors[name] = shard.get_tensor(name)
                if name.endswith(".gate.weight"):
                    routers.append(name.removesuffix(".weight"))
                elif name.endswith("_proj.weight"):
                    values = tensors[name].to(device).float()
                    scale = values.abs().max() / torch.finfo(torch.float8_e4m3fn).max
                    tensors[name], tensors[f"{name}_scale"] = (
                        (values / scale).to(torch.float8_e4m3fn).cpu(),
                        scale.cpu(),
                    )
        save_file(tensors, folder / file.name, {"format": "pt"})
    # vLLM would take a router that is not listed for FP8, and route by a scale that it never loaded.
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": routers}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))
