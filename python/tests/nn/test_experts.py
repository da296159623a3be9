"""Mixtures fetch the experts that the router chose, and no others."""

import copy

import pytest
import torch
import transformers
from nn_models import assert_same, budget, build, config_of, logits, moved, nbytes, tokens, top
from safetensors.torch import save_file
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, WeightConverter
from transformers.integrations import use_experts_implementation
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import tierstore

own_loop = MixtralExperts.forward.__wrapped__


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


class Scaled(MixtralExperts):
    """Has a parameter for each expert, and one that is used after their outputs are summed."""

    def __init__(self, config):
        super().__init__(config)
        self.scale = nn.Parameter(torch.rand(self.num_experts))
        self.shift = nn.Parameter(torch.rand(config.hidden_size))

    def forward(self, hidden, chosen, shares):
        return own_loop(self, hidden, chosen, shares * self.scale[chosen]).tanh() + self.shift


class Hoarding(MixtralExperts):
    """Takes every matrix before it uses any."""

    def forward(self, hidden, chosen, shares):
        matrices = {e: (self.gate_up_proj[e, :], self.down_proj[e]) for e in chosen.unique().tolist()}
        return sum(
            self._apply_gate(hidden @ up.T) @ down.T * (shares * (chosen == e)).sum(1, keepdim=True)
            for e, (up, down) in matrices.items()
        )


class Averaging(MixtralExperts):
    """Reads experts that were not chosen."""

    def forward(self, hidden, chosen, shares):
        return own_loop(self, hidden, chosen, shares) + self.down_proj.mean((0, 2))


def with_experts(cls, device, cache):
    """Return a mixture with experts of a class, streamed with room for a few of them, and plain."""
    config = config_of("mixtral", device, num_hidden_layers=1, num_local_experts=16, experts_implementation="eager")
    plain = build(config)
    cls = use_experts_implementation(type(cls.__name__, (cls,), {}))
    experts = plain.model.layers[0].mlp.experts = cls(plain.config)
    for parameter in (experts.gate_up_proj, experts.down_proj):
        nn.init.normal_(parameter, std=0.05)
    model = tierstore.attach(copy.deepcopy(plain), device=device, cache_dir=cache, **budget(device, nbytes(plain) // 2))
    return model, plain.to(device).eval()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("cls", [Scaled, Hoarding])
def test_the_models_own_code_runs_on_the_chosen_experts(cls, device, cache):
    model, plain = with_experts(cls, device, cache)
    assert sum(group.expert for group in model.tierstore.model.info.groups) == 16
    assert_same(model, plain, tokens(device, 4, 20), 1e-5)
    assert top(model.tierstore, "leased") == 0


def test_code_that_reads_every_expert_is_right_and_warned_of(device, cache):
    model, plain = with_experts(Averaging, device, cache)
    with pytest.warns(UserWarning, match="mean uses all of .*down_proj"):
        assert_same(model, plain, tokens(device), 1e-5)


def test_a_forward_outside_the_interface_streams_whole_layers(device, cache):
    config = config_of("mixtral", device, num_hidden_layers=1)
    plain = build(config)
    plain.model.layers[0].mlp.experts.__class__ = Averaging
    with pytest.warns(UserWarning, match="streams whole layers"):
        model = tierstore.attach(copy.deepcopy(plain), device=device, cache_dir=cache)
    assert not any(group.expert for group in model.tierstore.model.info.groups)
    assert_same(model, plain.to(device), tokens(device), 1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_token_reads_from_the_device_once_a_layer(saved, load, device):
    model, _ = load(saved("qwen3_moe", device))
    experts = model.model.layers[0].mlp.experts
    hidden, shares = torch.randn(1, model.config.hidden_size, device=device), torch.rand(1, 2, device=device)
    chosen = torch.tensor([[9, 2]], device=device)
    experts(hidden, chosen, shares)
    called = []

    class Record(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with Record():
        experts(hidden, chosen, shares)
    assert [name for name in called if name in ("tolist", "item", "nonzero", "where", "__bool__")] == ["tolist"]
    assert any("grouped_mm" in name for name in called)
