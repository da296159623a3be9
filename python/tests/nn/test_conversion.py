"""Weights that the files do not hold as the model needs them."""

import os

import pytest
import torch
import transformers
from nn_models import assert_same, build, config_of, logits, tokens
from safetensors.torch import save_file
from transformers import core_model_loading as ops
from transformers.conversion_mapping import register_checkpoint_conversion_mapping

import tierstore
from tierstore.nn._convert import recipe as _recipe


@pytest.fixture
def writes(monkeypatch):
    """Record the size of each piece that goes to the cache folder."""
    sizes, write = [], tierstore.Draft.write

    def recording(draft, name, tensor, offset=0):
        sizes.append(tensor.nbytes)
        write(draft, name, tensor, offset)

    monkeypatch.setattr(tierstore.Draft, "write", recording)
    return sizes


def entry(cache):
    return max((path for path in cache.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def test_a_cast_happens_once_and_an_expert_at_a_time(saved, load, device, writes, monkeypatch):
    monkeypatch.setattr(_recipe, "PIECE_BYTES", 1 << 16)
    folder = saved("mixtral", device)
    model, plain = load(folder, dtype=torch.bfloat16)
    assert max(writes) <= plain.model.layers[0].mlp.experts.gate_up_proj[0].nbytes
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0, check_device=False)

    writes.clear()
    again, _ = load(folder, dtype=torch.bfloat16)
    assert torch.equal(logits(again, tokens(device)), logits(model, tokens(device)))
    assert not writes


def test_another_dtype_or_a_changed_file_is_converted_anew(tmp_path, load, device):
    for seed, dtype in enumerate([torch.bfloat16, torch.bfloat16, torch.float16]):
        source = build(config_of("llama", device))
        source.model.norm.weight.data += seed
        source.save_pretrained(tmp_path / "m")
        assert_same(*load(tmp_path / "m", share=0.7, dtype=dtype), tokens(device))


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_damaged_entry_is_rebuilt(family, damage, saved, load, device, cache, writes):
    model, _ = load(saved(family, device), share=0.7, dtype=torch.bfloat16)
    ids = tokens(device, 2, 50)
    want = logits(model, ids)
    model.tierstore.close()

    path = entry(cache)
    path.chmod(0o600)
    if damage == "truncated":
        os.truncate(path, path.stat().st_size // 2)
    else:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0xFF
        path.write_bytes(data)
    writes.clear()
    model, _ = load(saved(family, device), share=0.7, dtype=torch.bfloat16)
    for _ in range(2):
        assert torch.equal(logits(model, ids), want)
    assert writes


class ConvertedConfig(transformers.PreTrainedConfig):
    model_type = "tierstore-converted"


class Converted(transformers.PreTrainedModel):
    config_class = ConvertedConfig

    def __init__(self, config):
        super().__init__(config)
        for name in ("renamed", "top", "bottom", "joined", "left", "right", "wide", "turned", "woven"):
            self.add_module(name, torch.nn.Linear(16, 16, bias=False))
        self.post_init()


def test_transformers_own_operations_decide_the_bytes(tmp_path, device, cache, monkeypatch):
    monkeypatch.setattr(_recipe, "PIECE_BYTES", 200)
    mapping = [
        ops.WeightRenaming("old", "renamed"),
        ops.WeightConverter("tall", ["top", "bottom"], [ops.Chunk(dim=0)]),
        ops.WeightConverter(["upper", "lower"], "joined", [ops.Concatenate(dim=0)]),
        ops.WeightConverter("long", ["left", "right"], [ops.Chunk(dim=1)]),
        ops.WeightConverter(["west", "east"], "wide", [ops.Concatenate(dim=1)]),
        ops.WeightConverter("flipped", "turned", [ops.Transpose(0, 1)]),
        ops.WeightConverter("paired", "woven", [ops.Interleave(dim=0)]),
    ]
    register_checkpoint_conversion_mapping(ConvertedConfig.model_type, mapping, overwrite=True)
    shapes = {
        "tall": (32, 16),
        "upper": (4, 16),
        "lower": (12, 16),
        "long": (16, 32),
        "west": (16, 6),
        "east": (16, 10),
    }
    shapes |= dict.fromkeys(["old", "flipped", "paired"], (16, 16))
    save_file({f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}, tmp_path / "model.safetensors")

    config = ConvertedConfig()
    plain = Converted.from_pretrained(tmp_path, config=config).to(device)
    model = tierstore.from_pretrained(tmp_path, device=device, cache_dir=cache, model_class=Converted, config=config)
    identity = torch.eye(16, device=device)
    for name, linear in plain.named_children():
        assert torch.equal(model.get_submodule(name)(identity), linear(identity)), name
    converted = {name.split("/")[1] for name in model.tierstore.model.info.tensors if "/" in name}
    assert converted == {f"{name}.weight" for name in ("left", "right", "wide", "turned", "woven")}
