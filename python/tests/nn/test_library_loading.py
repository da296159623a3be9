"""A transformers model loads as the library loads it, whether `from_pretrained` builds it or the caller does."""

import logging

import pytest
import torch
import transformers
from nn_models import assert_same, build, config_of, tokens
from safetensors.torch import load_file, save_file
from torch import nn

import tierstore
from tierstore.nn._adapters.transformers import compat


@pytest.fixture(params=["from_pretrained", "cpu", "meta"])
def way(request):
    return request.param


@pytest.fixture
def stream(way, tmp_path, device, cache):
    def load(cls, **options):
        if way == "from_pretrained":
            return tierstore.from_pretrained(tmp_path, model_class=cls, device=device, cache_dir=cache, **options)
        with torch.device(way):
            model = cls(options.get("config") or cls.config_class.from_pretrained(tmp_path))
        return tierstore.attach(model, tmp_path, device=device, cache_dir=cache)

    with torch.no_grad():
        yield load


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file, {"format": "pt"})


def speech_model(**changes):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return build(transformers.Wav2Vec2Config(**sizes, conv_dim=[4] * 7, **changes), transformers.AutoModelForCTC)


def test_old_names_and_no_weight_for_training(stream, tmp_path, device):
    def aged(tensors):
        for new, old in (("original0", "weight_g"), ("original1", "weight_v")):
            tensors = {name.replace(f"parametrizations.weight.{new}", old): t for name, t in tensors.items()}
        return {name: tensor for name, tensor in tensors.items() if "masked_spec_embed" not in name}

    (source := speech_model()).save_pretrained(tmp_path)
    rewrite(tmp_path, aged)
    sound = torch.randn(1, 800, device=device)
    torch.testing.assert_close(stream(type(source))(sound).logits, source.to(device)(sound).logits)


def test_a_missing_weight_is_initialised_and_reported(stream, tmp_path, device, caplog, monkeypatch):
    build(config_of("llama", device)).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if name != "model.norm.weight"})
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with caplog.at_level(logging.WARNING, "transformers"):
        model = stream(transformers.LlamaForCausalLM)
    assert "model.norm.weight" in caplog.text
    plain = transformers.LlamaForCausalLM.from_pretrained(tmp_path).to(device)
    torch.testing.assert_close(model(tokens(device)).logits, plain(tokens(device)).logits)


def test_a_new_head_gets_the_values_that_transformers_gives_it(saved, device, cache):
    cls, folder = transformers.LlamaForSequenceClassification, saved("llama", device)
    torch.manual_seed(3)
    plain = cls.from_pretrained(folder)
    torch.manual_seed(3)
    with pytest.warns(UserWarning, match=r"ignored: lm_head\.weight"):
        model = tierstore.from_pretrained(folder, model_class=cls, device=device, cache_dir=cache)
    assert torch.equal(model.score.weight.cpu(), plain.score.weight)


def test_a_scale_that_no_config_announces_is_refused(stream, tmp_path):
    build(config_of("mixtral", "cpu")).save_pretrained(tmp_path)
    name = next(name for name in load_file(tmp_path / "model.safetensors") if "experts" in name) + "_scale"
    rewrite(tmp_path, lambda tensors: tensors | {name: torch.ones(1)})
    with pytest.raises(tierstore.UnsupportedError, match=name):
        stream(transformers.MixtralForCausalLM)


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_tied_weights(head, stream, tmp_path, device):
    (source := build(config_of("llama", device, tie_word_embeddings=True))).save_pretrained(tmp_path)
    if head != "absent":
        rewrite(tmp_path, lambda tensors: tensors | {"lm_head.weight": source.lm_head.weight + (head == "different")})
    model = stream(type(source))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "different")
    assert_same(model, type(source).from_pretrained(tmp_path).to(device), tokens(device), 1e-4)


def test_an_adapter_that_the_model_loads_over_its_weights(tmp_path, device, cache):
    (source := speech_model(adapter_attn_dim=4, do_stable_layer_norm=True)).save_pretrained(tmp_path)
    french = {name: weight.detach() + 1 for name, weight in source._get_adapters().items()}
    save_file(french, tmp_path / "adapter.fra.safetensors")
    model = tierstore.from_pretrained(tmp_path, device=device, cache_dir=cache, target_lang="fra")
    plain = type(source).from_pretrained(tmp_path, target_lang="fra")
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0, check_device=False)


class CustomConfig(transformers.PreTrainedConfig):
    model_type = "tierstore-custom"


class Custom(transformers.PreTrainedModel):
    config_class = CustomConfig

    def __init__(self, config):
        super().__init__(config)
        self.linear = nn.Linear(8, 8)
        self.register_buffer("steps", torch.arange(8.0), persistent=False)
        self.register_buffer("shift", torch.rand(8))
        self.register_load_state_dict_post_hook(Custom.measure)
        self.post_init()

    def measure(self, _):
        self.peak = self.linear.weight.max().item()

    def forward(self, x):
        return self.linear(x) * self.steps / self.peak + self.shift


def test_a_buffer_that_only_the_constructor_computes(way, stream, tmp_path, device):
    (source := Custom(CustomConfig())).save_pretrained(tmp_path)
    if way == "meta":
        with pytest.raises(tierstore.CheckpointError, match=r"steps.*init_empty_weights"):
            stream(Custom)
    elif way == "from_pretrained":
        with pytest.warns(UserWarning, match="lacks steps"):
            assert stream(Custom, config=CustomConfig()).steps.isnan().all()
    else:
        source.load_state_dict(source.state_dict())
        x = torch.randn(2, 8, device=device)
        torch.testing.assert_close(stream(Custom)(x), source.to(device)(x))


def test_a_version_that_lacks_a_private_name_is_refused_by_that_name(saved, monkeypatch):
    folder = saved("llama", "cpu")
    monkeypatch.delattr(transformers.PreTrainedModel, "_finalize_model_loading")
    compat.check.cache_clear()
    with pytest.raises(tierstore.UnsupportedError, match=r"lacks .*_finalize_model_loading.*install"):
        tierstore.from_pretrained(folder, device="cpu")
