"""Adapters load, merge and save on streamed weights, and cost their own size."""

import copy
import functools
import hashlib

import diffusers
import peft
import pipelines
import pytest
import quantized_models
import safetensors.torch
import torch
import transformers
from nn_models import HAS_SCHEDULES, MIB, build, config_of, live_bytes, logits, nbytes, tokens
from quantized_models import only_new_objects  # noqa: F401

import tierstore
from tierstore.nn._runtime.lender import Lender

IDS = tokens("cpu")
EXPERTS = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
KINDS = {
    "linear": ("llama", {"target_modules": "all-linear"}),
    "dora": ("llama", {"target_modules": ["q_proj"], "use_dora": True}),
    "embedding": ("llama", {"target_modules": ["embed_tokens"]}),
    "biases": ("gpt_oss", {"bias": "all"}),
    "whole modules": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "layers.1.mlp"]}),
    "experts": ("qwen3_moe", EXPERTS),
}


def lora(**options):
    return peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["q_proj"]} | options)


def plain(folder, cls=transformers.AutoModelForCausalLM, **options):
    return cls.from_pretrained(folder, **options)


def trained(base, folder, **options):
    """Save an adapter all of whose weights make a difference."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(base, lora(**options))
    with torch.no_grad():
        for parameter in (each for each in adapted.parameters() if each.requires_grad):
            parameter.add_(torch.randn_like(parameter) * 0.02)
    adapted.save_pretrained(folder)
    return folder


@pytest.fixture
def stream(cache):
    return functools.partial(tierstore.from_pretrained, device="cpu", cache_dir=cache)


@pytest.fixture
def copied(monkeypatch):
    """The sizes of the weights that have been copied out of the store."""
    sizes, copy_as_stored = [], Lender.copy_as_stored

    def counted(self, weight, device):
        sizes.append(weight.nbytes)
        return copy_as_stored(self, weight, device)

    monkeypatch.setattr(Lender, "copy_as_stored", counted)
    return sizes


def assert_same(model, reference, calls=1):
    for _ in range(calls):
        torch.testing.assert_close(logits(model, IDS), logits(reference, IDS), rtol=0, atol=2e-5)


def digest(folder):
    return [hashlib.sha256(file.read_bytes()).digest() for file in sorted(folder.rglob("*.safetensors"))]


@pytest.mark.parametrize("way", ["peft", "transformers", "its folder"])
def test_loading_copies_no_weight(saved, stream, tmp_path, copied, way):
    adapter = trained(plain(base := saved("llama", "cpu")), tmp_path / "lora")
    model = stream(adapter if way == "its folder" else base)
    if way == "peft":
        model = peft.PeftModel.from_pretrained(model, adapter)
    elif way == "transformers":
        model.load_adapter(str(adapter))
    model.save_pretrained(tmp_path / "again")
    assert copied == []
    assert_same(model, plain(adapter))
    assert_same(plain(tmp_path / "again"), plain(adapter))
    assert not torch.allclose(logits(model, IDS), logits(plain(base), IDS), atol=1e-2)


def test_an_adapter_is_saved_with_the_base_weights_that_it_wants(saved, stream, tmp_path):
    for name, base in (("ours", stream), ("theirs", plain)):
        torch.manual_seed(0)
        model = peft.get_peft_model(base(saved("llama", "cpu")), lora())
        model.save_pretrained(tmp_path / name, save_embedding_layers=True)
        model.save_pretrained(tmp_path / name, save_embedding_layers=True, safe_serialization=False)
    for file, read in (("adapter_model.safetensors", safetensors.torch.load_file), ("adapter_model.bin", torch.load)):
        assert any("embed_tokens" in name for name in read(tmp_path / "theirs" / file))
        torch.testing.assert_close(read(tmp_path / "ours" / file), read(tmp_path / "theirs" / file), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_unmerged_and_merged(saved, stream, tmp_path, kind):
    family, options = KINDS[kind]
    adapter = trained(plain(base := saved(family, "cpu")), tmp_path / "lora", **options)
    reference, files = peft.PeftModel.from_pretrained(plain(base), adapter), digest(base)
    size = nbytes(reference)
    model = peft.PeftModel.from_pretrained(stream(base, device="sim", vram=size * 2 // 3), adapter)
    assert_same(model, reference, calls=4)

    reference, before = reference.merge_and_unload(), live_bytes()
    model = model.merge_and_unload(safe_merge=kind == "dora")
    assert live_bytes() - before < size / 100
    passes = model.tierstore.stats()["schedule_passes"]
    assert_same(model, reference, calls=4)
    assert (model.tierstore.stats()["schedule_passes"] > passes) == HAS_SCHEDULES
    model.save_pretrained(tmp_path / "merged")
    assert_same(plain(tmp_path / "merged"), reference)
    assert digest(base) == files
    assert_same(stream(base), plain(base))


def test_merging_changes_no_bit_on_any_device(saved, load, device, tmp_path):
    adapter = trained(plain(base := saved("llama", device)), tmp_path / "lora", target_modules="all-linear")
    models, ids = [peft.PeftModel.from_pretrained(each, adapter) for each in load(base, 0.7)], IDS.to(device)
    for step in (lambda model: model, lambda model: model.merge_and_unload()):
        model, reference = models = [step(each) for each in models]
        for _ in range(4):
            assert torch.equal(logits(model, ids), logits(reference, ids))


@pytest.mark.parametrize("source", ["converted", "published"])
def test_merging_two_adapters_and_back(saved, stream, tmp_path, cache, source):
    base = saved("llama", "cpu")
    if source == "converted":
        models = plain(base, dtype=torch.float64), stream(base, dtype=torch.float64)
    else:
        models = plain(base), tierstore.attach(plain(base), device="cpu", cache_dir=cache)
    for model in models:
        torch.manual_seed(0)
        model.add_adapter(lora(), "one")
        model.add_adapter(lora(target_modules=["q_proj", "up_proj"]), "two")
        model.set_adapter(["one", "two"])
    for step in ("merge", "unmerge", "merge"):
        for layer in (each for model in models for each in model.modules() if hasattr(each, "base_layer")):
            getattr(layer, step)()
        torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
        assert_same(models[1], models[0])


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_a_merged_adapter_that_is_disabled(saved, stream, tmp_path, kind):
    family, options = KINDS[kind]
    adapter = trained(plain(base := saved(family, "cpu")), tmp_path / "lora", **options)
    model = peft.PeftModel.from_pretrained(stream(base), adapter)
    model.merge_adapter()
    with model.disable_adapter():
        pass
    assert model.get_model_status().merged_adapters == ["default"]  # peft unmerges it only for a call
    with model.disable_adapter():
        assert_same(model, plain(base), calls=2)
    assert_same(model, peft.PeftModel.from_pretrained(plain(base), adapter))


def test_attention_that_peft_merges_for_each_call(cache):
    layer, x = torch.nn.TransformerDecoderLayer(32, 2, 32).eval(), torch.randn(3, 2, 32)
    models = [copy.deepcopy(layer), tierstore.attach(layer, device="cpu", cache_dir=cache)]
    for model in models:
        torch.manual_seed(0)
        peft.inject_adapter_in_model(lora(target_modules=["self_attn"]), model)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(models[1](x, x), models[0](x, x))
    assert not any(type(each) is torch.nn.Parameter for each in layer.self_attn.base_layer.parameters(False))


def test_merging_into_tied_embeddings(stream, tmp_path):
    build(config_of("llama", "cpu", tie_word_embeddings=True)).save_pretrained(base := tmp_path / "tied")
    adapter = trained(plain(base), tmp_path / "lora", target_modules=["embed_tokens"])
    ours, theirs = (peft.PeftModel.from_pretrained(load(base), adapter).merge_and_unload() for load in (stream, plain))
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert ours.config.tie_word_embeddings
    assert_same(ours, theirs)


@pytest.mark.parametrize("method", [quantized_models.nf4, quantized_models.llm_int8])
@pytest.mark.usefixtures("without_cpu_repacking")
def test_merging_into_quantized_weights(stream, tmp_path, method):
    method(base := tmp_path / "model", quantized_models.plain())
    adapter = trained(plain(base, device_map="cpu"), tmp_path / "lora", target_modules=["up_proj"])
    reference = peft.PeftModel.from_pretrained(plain(base, device_map="cpu"), adapter)
    assert_same(model := peft.PeftModel.from_pretrained(stream(base), adapter), reference)
    reference = reference.merge_and_unload()
    logits(reference, IDS)
    before, model = live_bytes(), model.merge_and_unload()
    assert_same(model, reference, calls=2)
    assert live_bytes() - before < 32 << 10


def test_a_merge_that_finds_the_cache_folder_full_loses_nothing(saved, tmp_path, cache):
    adapter = trained(plain(base := saved("llama", "cpu")), tmp_path / "lora", target_modules="all-linear")
    store = tierstore.Store("cpu", cache_dir=cache, cache_size=MIB // 2)
    model = peft.PeftModel.from_pretrained(tierstore.from_pretrained(base, store=store), adapter)
    with pytest.raises(tierstore.CacheError):
        model.merge_adapter()
    assert_same(model, plain(adapter))


def test_a_classifiers_head(saved, stream, tmp_path):
    options = {"num_labels": 3, "pad_token_id": 0}
    cls = transformers.AutoModelForSequenceClassification
    adapter = trained(plain(saved("llama", "cpu"), cls, **options), tmp_path / "lora", task_type="SEQ_CLS")
    model = stream(adapter, **options)
    assert type(model) is transformers.LlamaForSequenceClassification
    assert_same(model, peft.AutoPeftModelForSequenceClassification.from_pretrained(adapter, **options))


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_the_folder_of_a_learned_prompt(saved, stream, tmp_path, kind):
    base, adapter = saved("llama", "cpu"), tmp_path / "prompt"
    peft.get_peft_model(plain(base), kind(task_type="CAUSAL_LM", num_virtual_tokens=3)).save_pretrained(adapter)
    model = stream(adapter)
    assert_same(model, peft.PeftModel.from_pretrained(plain(base), adapter), calls=2)
    assert model.tierstore.stats()["total_accesses"] > 0


def test_an_adapter_whose_base_is_not_there(saved, stream, tmp_path):
    adapter = trained(plain(saved("llama", "cpu")), tmp_path / "lora")
    for base, error, message in (
        ("null", tierstore.CheckpointError, "names no base"),
        ('"/absent"', FileNotFoundError, "/absent"),
    ):
        (adapter / "adapter_config.json").write_text(f'{{"base_model_name_or_path": {base}}}')
        with pytest.raises(error, match=message):
            stream(adapter)


def test_only_peft_gets_a_copy_of_a_module(saved, stream):
    with pytest.raises(tierstore.UnsupportedError, match="copying"):
        copy.deepcopy(stream(saved("llama", "cpu")).model)


@pipelines.needs_diffusers
def test_a_lora_in_a_pipeline(stream, tmp_path, copied):
    source, options = pipelines.flux()
    source.save_pretrained(folder := tmp_path / "flux")
    layers = {}
    for name, targets in (("transformer", ["to_q", "proj_mlp"]), ("text_encoder", ["q_proj"])):
        (module := getattr(source, name)).add_adapter(lora(target_modules=targets))
        layers[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(module)
    source.save_lora_weights(tmp_path / "lora", **layers)
    pipes = diffusers.FluxPipeline.from_pretrained(folder), stream(folder, device="sim", vram=4 * MIB)

    def after(method, *args, **kwargs):
        for pipe in pipes:
            getattr(pipe, method)(*args, **kwargs)
        want, got = (pipelines.paint(pipe, **options) for pipe in pipes)
        torch.testing.assert_close(got, want)
        return want

    bare = after("to", "cpu")
    assert not torch.allclose(
        after("load_lora_weights", tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors"), bare
    )
    assert copied == []
    after("fuse_lora", lora_scale=0.5)
    after("unfuse_lora")
    after("fuse_lora")
    assert not torch.allclose(after("unload_lora_weights"), bare)


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("mixtral", False), ("gpt_oss", False)])
def test_saving_goes_a_shard_at_a_time(stream, tmp_path, monkeypatch, family, tied):
    build(config_of(family, "cpu", tie_word_embeddings=tied)).save_pretrained(base := tmp_path / "base")
    (reference := plain(base)).save_pretrained(tmp_path / "theirs", max_shard_size=(shard := nbytes(reference) // 6))
    model, before, seen, write = stream(base), live_bytes(), [], safetensors.torch.serialize_file

    def watched(*args, **kwargs):
        seen.append(live_bytes() - before)
        return write(*args, **kwargs)

    monkeypatch.setattr(safetensors.torch, "serialize_file", watched)
    model.save_pretrained(tmp_path / "ours", max_shard_size=shard)
    assert shard / 2 < max(seen) < shard * 1.5
    ours, theirs = (
        {
            name: t
            for file in (tmp_path / side).glob("*.safetensors")
            for name, t in safetensors.torch.load_file(file).items()
        }
        for side in ("ours", "theirs")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_saving_over_the_checkpoint(stream, tmp_path):
    (reference := build(config_of("llama", "cpu"))).save_pretrained(base := tmp_path / "base", max_shard_size="300KB")
    stream(base).save_pretrained(base, max_shard_size="500KB")
    assert_same(plain(base), reference)
