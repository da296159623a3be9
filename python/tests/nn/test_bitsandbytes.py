"""Code that reads bitsandbytes' weights outside their layer's call gets the right ones, or is refused."""

import copy

import pytest
import quantized_models as methods
import torch
import transformers
from nn_models import HAS_SCHEDULES, logits, tokens

import tierstore
from tierstore.nn._runtime.placeholder import Placeholder

bnb = pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")
IDS = tokens("cpu")
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
INT8 = {"load_in_8bit": True}


@pytest.fixture
def with_cpu_repacking(monkeypatch):
    if bnb.functional.has_avx512bf16():  # which the kernel needs, and the repacking does not
        return

    def product(x, weight, out, state):
        weight, state = bnb.functional._convert_weight_packed_for_cpu_inverse(weight.clone(), copy.deepcopy(state))
        if state.absmax.ndim == 2:
            state.absmax = state.absmax.T.flatten().float()
        return x @ bnb.functional.dequantize_4bit(weight, state).to(x.dtype).T

    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)
    monkeypatch.setattr(bnb.functional, "gemv_4bit", product)


def plain(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def checkpoint(tmp_path, **settings):
    methods.plain(num_hidden_layers=1).save_pretrained(source := tmp_path / "source")
    plain(source, quantization_config=transformers.BitsAndBytesConfig(**settings)).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def adapter(tmp_path, **settings):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **settings)
    peft.get_peft_model(methods.plain(num_hidden_layers=1), config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def dequantized(model):
    weights = (module.weight for module in model.modules() if isinstance(module, bnb.nn.Linear4bit))
    return [bnb.functional.dequantize_4bit(weight.data, weight.quant_state) for weight in weights]


@pytest.mark.parametrize(("double", "graphs"), [(False, False), (True, False), (False, True)])
@pytest.mark.usefixtures("with_cpu_repacking")
def test_repacked_weights_are_saved_but_for_rounding(tmp_path, cache, double, graphs):
    if graphs and not HAS_SCHEDULES:
        pytest.skip("this build of PyTorch gets no schedules")
    folder = checkpoint(tmp_path, **NF4, bnb_4bit_use_double_quant=double)
    model = tierstore.from_pretrained(folder, device="cpu", cache_dir=cache, graphs=graphs)
    with pytest.warns(UserWarning, match="rounded this model's scales"):
        state = model.state_dict()
    with pytest.warns(UserWarning, match="rounded this model's scales"):
        model.save_pretrained(tmp_path / "again", save_original_format=False)

    def layout(state):
        return {name: (each.shape, each.dtype) for name, each in state.items() if "quant_state" not in name}

    assert layout(state) == layout(plain(folder).state_dict())
    torch.testing.assert_close(dequantized(plain(tmp_path / "again")), dequantized(plain(folder)), rtol=0.02, atol=0)
    assert torch.equal(logits(model, IDS), logits(plain(folder), IDS))


@pytest.mark.usefixtures("with_cpu_repacking")
def test_merging_into_repacked_weights_is_refused(tmp_path, cache):
    folder, lora = checkpoint(tmp_path, **NF4), adapter(tmp_path)
    model = peft.PeftModel.from_pretrained(tierstore.from_pretrained(folder, device="cpu", cache_dir=cache), lora)
    with pytest.raises(tierstore.UnsupportedError, match="repacked for this CPU"):
        model.merge_and_unload()
    assert torch.equal(logits(model, IDS), logits(peft.PeftModel.from_pretrained(plain(folder), lora), IDS))


@pytest.mark.parametrize("settings", [NF4, INT8])
@pytest.mark.usefixtures("without_cpu_repacking")
def test_merging_a_method_that_takes_codes_for_values_is_refused(tmp_path, cache, settings):
    folder = checkpoint(tmp_path, **settings)
    base = tierstore.from_pretrained(folder, device="cpu", cache_dir=cache)
    model = peft.get_peft_model(base, peft.HRAConfig(target_modules=["q_proj"], init_weights=False))
    with pytest.raises(tierstore.UnsupportedError, match=r"cannot merge peft\.tuners\.hra"):
        model.merge_and_unload()
    assert torch.equal(logits(model.unload(), IDS), logits(plain(folder), IDS))


@pytest.mark.parametrize("settings", [NF4, INT8])
def test_dequantizing_is_refused(tmp_path, cache, settings):
    folder = checkpoint(tmp_path, **settings)
    model = tierstore.from_pretrained(folder, device="cpu", cache_dir=cache)
    with pytest.raises(tierstore.UnsupportedError, match="loaded without tierstore"):
        model.dequantize()
    assert torch.equal(logits(model, IDS), logits(plain(folder), IDS))


@pytest.mark.parametrize("settings", [NF4, INT8])
def test_loading_dora_is_refused(tmp_path, cache, settings):
    folder = checkpoint(tmp_path, **settings)
    model = tierstore.from_pretrained(folder, device="cpu", cache_dir=cache)
    with pytest.raises(tierstore.UnsupportedError, match="DoRA"):
        peft.PeftModel.from_pretrained(model, adapter(tmp_path, use_dora=True))
    assert torch.equal(logits(model, IDS), logits(plain(folder), IDS))


@pytest.mark.usefixtures("without_cpu_repacking")
def test_dora_that_was_there_before_attach_runs_only_merged(tmp_path, cache):
    folder, dora = checkpoint(tmp_path, **NF4), adapter(tmp_path, use_dora=True)
    ours, theirs = (peft.PeftModel.from_pretrained(plain(folder), dora) for _ in range(2))
    tierstore.attach(ours, device="cpu", cache_dir=cache)
    with pytest.raises(tierstore.UnsupportedError, match="DoRA"):
        logits(ours, IDS)
    for model in ours, theirs:
        model.merge_adapter()
    assert torch.equal(logits(ours, IDS), logits(theirs, IDS))


@pytest.mark.parametrize("method", [peft.ShiraConfig, peft.HiraConfig])
@pytest.mark.usefixtures("with_cpu_repacking")
def test_other_methods_on_repacked_weights_are_refused(tmp_path, cache, method):
    base = tierstore.from_pretrained(checkpoint(tmp_path, **NF4), device="cpu", cache_dir=cache)
    model = peft.get_peft_model(base, method(target_modules=["q_proj"]))
    with pytest.raises(tierstore.UnsupportedError, match="repacked for this CPU"):
        logits(model, IDS)


@pytest.mark.parametrize("layout", ["with_cpu_repacking", "without_cpu_repacking"])
def test_codes_that_are_stored_as_floats(tmp_path, cache, request, layout):
    request.getfixturevalue(layout)
    folder = checkpoint(tmp_path, **NF4, bnb_4bit_quant_storage=torch.float32)
    loaded = tierstore.from_pretrained(folder, device="cpu", cache_dir=cache)
    for model in loaded, tierstore.attach(plain(folder), device="cpu", cache_dir=cache):
        assert torch.equal(logits(model, IDS), logits(plain(folder), IDS))
        assert isinstance(model.model.layers[0].mlp.up_proj.weight.quant_state.absmax, Placeholder)


@pytest.mark.parametrize("settings", [NF4, INT8])
def test_unmerging_nothing_on_a_small_budget(tmp_path, cache, settings):
    base = tierstore.from_pretrained(checkpoint(tmp_path, **settings), device="sim", vram="200KiB", cache_dir=cache)
    want = logits(model := peft.PeftModel.from_pretrained(base, adapter(tmp_path)), IDS)
    with pytest.warns(UserWarning, match="Already unmerged"):
        model.unmerge_adapter()
    for _ in range(3):
        assert torch.equal(logits(model, IDS), want)
