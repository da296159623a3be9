"""Mixtures fetch the experts that the router chose, and no others."""

import pytest
import torch
import transformers
from nn_models import assert_same, build, config_of, logits, moved, nbytes, tokens, top
from safetensors.torch import save_file
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, WeightConverter

import tierstore


def record_choices(model):
    """Return a list that gains the set of experts chosen at each call of a layer."""
    chosen = []
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, args: chosen.append(set(args[1].flatten().tolist())))
    return chosen


def expert_bytes(model):
    return next(group.nbytes for group in model.tierstore.model.info.groups if group.expert)


@pytest.mark.parametrize("apart", [True, False])
def test_a_token_fetches_only_its_experts(apart, tmp_path, load, device, cache):
    build(config_of("qwen3_moe", device)).save_pretrained(tmp_path / "m", save_original_format=apart)
    model, plain = load(tmp_path / "m")
    assert any(".experts.0." in name for name in model.tierstore.model.info.tensors) == apart
    dense = [group.name for group in model.tierstore.model.info.groups if not group.expert]
    model.tierstore.model.pin(*dense)
    before, chosen = moved(model.tierstore), record_choices(model)

    logits(model, tokens(device, 1, 1))
    assert moved(model.tierstore) - before == sum(map(len, chosen)) * expert_bytes(model)
    assert_same(model, plain, tokens(device, 1), 1e-5)
    assert not cache.exists()


def test_a_long_prompt_goes_in_waves_that_fetch_each_expert_once(tmp_path, load, device):
    build(config_of("qwen3_moe", device, num_hidden_layers=1, num_experts=48)).save_pretrained(tmp_path / "m")
    model, plain = load(tmp_path / "m", share=0.35)
    model.tierstore.model.pin(*(group.name for group in model.tierstore.model.info.groups if not group.expert))
    before, chosen = moved(model.tierstore), record_choices(model)

    ids = tokens(device, 4, 100)
    torch.testing.assert_close(logits(model, ids), logits(plain, ids), rtol=0, atol=1e-5)
    needed = len(chosen[0]) * expert_bytes(model)
    assert needed > top(model.tierstore, "budget")
    assert moved(model.tierstore) - before == needed


def test_experts_that_do_not_fill_their_alignment_are_converted(tmp_path, load, device, cache):
    sizes = {"hidden_size": 24, "head_dim": 8, "intermediate_size": 12}
    build(config_of("mixtral", device, **sizes)).save_pretrained(tmp_path / "m")
    model, plain = load(tmp_path / "m", share=200)
    assert cache.exists()
    assert_same(model, plain, tokens(device), 1e-5)


def test_experts_whose_halves_lie_in_two_stacks_are_read_whole_between_calls(tmp_path, device, cache):
    class HalvedConfig(transformers.MixtralConfig):
        model_type = "tierstore-halved"

    source = build(config_of("mixtral", device, num_hidden_layers=1))
    tensors = source.state_dict()
    experts = "model.layers.0.mlp.experts"
    halves = tensors.pop(f"{experts}.gate_up_proj").chunk(2, dim=1)
    tensors |= {f"{experts}.{name}": half.contiguous() for name, half in zip(("left", "right"), halves, strict=True)}
    save_file(tensors, tmp_path / "model.safetensors")
    source.config.save_pretrained(tmp_path)
    joining = WeightConverter(["experts.left", "experts.right"], "experts.gate_up_proj", [Concatenate(dim=1)])
    register_checkpoint_conversion_mapping(HalvedConfig.model_type, [joining], overwrite=True)

    config = HalvedConfig(**{name: value for name, value in source.config.to_dict().items() if name != "model_type"})
    model = tierstore.from_pretrained(tmp_path, device=device, cache_dir=cache, model_class=type(source), config=config)
    assert_same(model, source.to(device), tokens(device), 1e-5)
    assert not cache.exists()
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0, check_device=False)


def test_another_implementation_leases_experts_with_their_layer(saved, load, device):
    model, plain = load(saved("mixtral", device), share=2, experts_implementation="eager")
    assert not any(group.expert for group in model.tierstore.model.info.groups)
    assert_same(model, plain, tokens(device))
    assert top(model.tierstore, "used") >= nbytes(plain)


def test_a_plain_model_can_be_built_from_a_streamed_config(saved, load, device):
    model, plain = load(saved("mixtral", device))
    rebuilt = type(model)(model.config).to(device).eval()
    rebuilt.load_state_dict(model.state_dict())
    assert_same(rebuilt, plain, tokens(device), 1e-5)
