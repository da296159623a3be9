"""Quantized checkpoints give the logits that plain transformers gives, with all their weights in the store."""

import copy
import json
from pathlib import Path

import pytest
import quantized_models as methods
import torch
import transformers
from nn_models import HAS_SCHEDULES, MIB, live_bytes, logits, tokens
from quantized_models import only_new_objects  # noqa: F401
from torch import nn

import tierstore
from tierstore.nn._convert.shelf import trim_heap

DEQUANTIZED = [
    (methods.fp8, "llama"),
    (methods.fp8, "mixtral"),
    (methods.mxfp4, "gpt_oss"),
    (methods.int4, "llama"),
    (methods.int4, "qwen3_moe"),
    (methods.int8_with_activations, "llama"),
    (methods.gguf, "llama"),
]
KEPT = [methods.nf4, methods.llm_int8, methods.gptq, methods.awq, methods.torchao]
WHILE_LOADING = [methods.nf4_while_loading, methods.quanto]
IDS = tokens("cpu")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def reference(folder, options, device="cpu"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device, **copy.deepcopy(options))


def streamed(folder, cache, options, **budgets):
    return tierstore.from_pretrained(folder, cache_dir=cache, **{"device": "cpu"} | budgets, **copy.deepcopy(options))


def held_bytes(model):
    return sum(group.nbytes for group in model.tierstore.model.info.groups)


def entries(cache):
    return {path: path.stat().st_ino for path in cache.rglob("*") if path.is_file() and path.stat().st_size > 4096}


def assert_same_logits(model, want, calls=2):
    for _ in range(calls):
        torch.testing.assert_close(logits(model, IDS), want, rtol=0, atol=1e-5)


def assert_streams(folder, cache, options):
    """Under leases, and then under a schedule. Return the size of the weights."""
    want, before = logits(reference(folder, options), IDS), live_bytes()
    assert want.std() > 0.1
    model = streamed(folder, cache, options)
    with model.tierstore:
        size = held_bytes(model)
        assert_same_logits(model, want)
        assert live_bytes() - before < size / 10
    model = streamed(folder, cache, options, device="sim", vram=size * 2 // 3)
    with model.tierstore:
        assert_same_logits(model, want, calls=4)
        assert (model.tierstore.stats()["schedule_passes"] > 0) == HAS_SCHEDULES
    return size


@pytest.mark.parametrize(("method", "family"), DEQUANTIZED)
def test_what_transformers_dequantizes_goes_to_the_cache_folder(folder, cache, method, family):
    assert_streams(folder, cache, method(folder, methods.plain(family)))


def test_a_mixture_in_gguf(folder, cache):
    sizes = {"moe_intermediate_size": 768, "num_experts": 4, "num_experts_per_tok": 2}  # transformers assumes the first
    assert_streams(folder, cache, methods.gguf(folder, methods.plain("qwen3_moe", **sizes)))


@pytest.mark.parametrize("method", KEPT + WHILE_LOADING)
def test_other_weights_stay_quantized(folder, cache, method):
    model = methods.plain()
    size = assert_streams(folder, cache, method(folder, model))
    assert size < sum(parameter.nbytes for parameter in model.parameters()) / 2


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("method", [methods.nf4, methods.llm_int8, methods.int4, methods.gguf, *WHILE_LOADING])
def test_the_same_logits_on_a_gpu(folder, cache, method, graphs):
    options, ids = method(folder, methods.plain(scale=4, num_hidden_layers=8)), IDS.cuda()
    want = logits(reference(folder, options, "cuda"), ids)
    with (whole := streamed(folder, cache, options, device="cuda")).tierstore:
        size = held_bytes(whole)
    model = streamed(folder, cache, options, device="cuda", vram=size * 2 // 3, graphs=graphs)
    with model.tierstore:
        for _ in range(4):
            assert torch.equal(logits(model, ids), want)
        assert model.tierstore.stats()["bytes_uploaded"] > size


@pytest.mark.parametrize("method", [methods.fp8, methods.int4, methods.gguf])
def test_a_second_load_dequantizes_nothing(folder, cache, method):
    options = method(folder, methods.plain())
    streamed(folder, cache, options).tierstore.close()
    first, model = entries(cache), streamed(folder, cache, options)
    assert entries(cache) == first
    assert model.tierstore.stats()["nvme_bytes"] < held_bytes(model) / 20


def test_bytes_that_need_no_repacking_are_served_from_the_checkpoint(folder, cache):
    model = streamed(folder, cache, methods.llm_int8(folder, methods.plain()))
    assert [Path(file).parent for file in model.tierstore.model.info.files] == [folder]


def test_a_changed_checkpoint_is_converted_again(folder, cache):
    for _ in range(2):
        model = methods.plain()
        torch.seed()
        methods.fp8(folder, model)
        assert_same_logits(streamed(folder, cache, {}), logits(reference(folder, {}), IDS))


def test_the_model_is_never_whole_in_memory(folder, cache, monkeypatch):
    options, seen = methods.fp8(folder, model := methods.plain()), []
    largest, before, draft = max(p.nbytes for p in model.parameters()), live_bytes(), tierstore.Store.draft

    def watched(*args, **kwargs):
        seen.append(live_bytes() if len(seen) % 9 == 8 else 0)
        return draft(*args, **kwargs)

    monkeypatch.setattr(tierstore.Store, "draft", watched)
    streamed(folder, cache, options)
    assert 0 < max(seen) - before < 4 * largest


@pytest.mark.usefixtures("without_cpu_repacking")
def test_a_repacking_at_the_first_call_is_done_before_publishing(folder, cache, monkeypatch):
    options, bnb = methods.nf4(folder, methods.plain()), pytest.importorskip("bitsandbytes")
    want, forward = logits(reference(folder, options), IDS), bnb.nn.Linear4bit.forward

    def repacking(self, x):
        if not hasattr(self, "mirrored"):
            self.mirrored, self.weight.data = self.weight.data.flip(0), self.weight.data[:2].clone()
        packed = bnb.nn.Params4bit(self.mirrored.flip(0), quant_state=self.weight.quant_state, bnb_quantized=True)
        twin = copy.copy(self)
        twin._parameters = self._parameters | {"weight": packed}
        return forward(twin, x)

    monkeypatch.setattr(bnb.nn.Linear4bit, "forward", repacking)
    before, model = live_bytes(), streamed(folder, cache, options, ram=MIB)
    assert_same_logits(model, want)
    assert live_bytes() - before < held_bytes(model) / 10


@pytest.mark.parametrize("method", [*KEPT, methods.int4])
def test_attach_takes_all_of_a_quantized_models_weights(folder, cache, method):
    options, before = method(folder, methods.plain()), live_bytes()
    want = logits(reference(folder, options), IDS)
    model = tierstore.attach(reference(folder, options), device="cpu", cache_dir=cache)
    assert_same_logits(model, want)
    assert live_bytes() - before < held_bytes(model) / 10


@pytest.mark.parametrize("method", [methods.nf4, methods.llm_int8, methods.torchao])
@pytest.mark.usefixtures("without_cpu_repacking")
@pytest.mark.filterwarnings("error:bitsandbytes has rounded")
def test_a_quantized_model_is_saved_as_it_was(folder, cache, tmp_path, method):
    options = method(folder, methods.plain(num_hidden_layers=1))
    streamed(folder, cache, options).save_pretrained(tmp_path / "again", save_original_format=False)
    assert torch.equal(logits(reference(tmp_path / "again", {}), IDS), logits(reference(folder, {}), IDS))


def test_the_state_of_layers_that_take_their_weights_apart(folder, cache):
    options = methods.quanto(folder, methods.plain(num_hidden_layers=1))
    ours, theirs = streamed(folder, cache, options), reference(folder, options)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("bits", ["int8", "int4"])
def test_an_adapter_reads_no_weights_of_layers_that_take_them_apart(folder, cache, tmp_path, bits):
    peft = pytest.importorskip("peft")
    methods.quanto(folder, methods.plain(num_hidden_layers=2))
    options = {"quantization_config": transformers.QuantoConfig(bits)}
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(reference(folder, {}), lora).save_pretrained(tmp_path / "lora")
    base = streamed(folder, cache, options)
    before = base.tierstore.stats()["nvme_bytes"]
    ours = peft.PeftModel.from_pretrained(base, tmp_path / "lora")
    assert base.tierstore.stats()["nvme_bytes"] == before
    theirs = peft.PeftModel.from_pretrained(reference(folder, options), tmp_path / "lora")
    assert torch.equal(logits(ours, IDS), logits(theirs, IDS))
    torch.testing.assert_close(
        {name: tensor.clone() for name, tensor in state_for_a_library(base).items()},
        theirs.get_base_model().state_dict(),
        rtol=0,
        atol=0,
    )


def state_for_a_library(model):
    """Return `state_dict()` as the libraries' own code gets it."""
    return eval("model.state_dict()", {"__name__": "accelerate", "model": model})


@pytest.mark.parametrize("method", [methods.torchao, methods.quanto])
def test_a_move_to_its_own_device_keeps_the_tensors_inside_a_weight(folder, cache, method):
    model = streamed(folder, cache, method(folder, methods.plain(num_hidden_layers=1)))
    inside = vars((layer := model.model.layers[0].mlp.up_proj).weight)
    model.to("cpu")
    assert vars(layer.weight) is inside
    with pytest.raises(tierstore.UnsupportedError, match="casting"):
        layer.half()


@pytest.mark.parametrize("method", [methods.nf4_while_loading, methods.llm_int8])
def test_biases_that_a_layer_casts_at_its_first_call(folder, cache, method):
    options = method(folder, methods.plain(attention_bias=True, num_hidden_layers=2)) | {"dtype": torch.bfloat16}
    assert_same_logits(streamed(folder, cache, options), logits(reference(folder, options), IDS))


def test_the_process_does_not_grow_with_the_model(folder, cache):
    def anonymous_bytes():
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) << 10

    options = methods.nf4_while_loading(folder, methods.plain(scale=2, num_hidden_layers=12))
    trim_heap()
    before, _ = anonymous_bytes(), streamed(folder, cache, options)
    assert anonymous_bytes() - before < (folder / "model.safetensors").stat().st_size / 3


def test_a_quantized_model_that_fits_has_parameters_of_its_own_class_for_graphs(folder, cache):
    if not HAS_SCHEDULES:
        pytest.skip("graphs need a later PyTorch")
    options = methods.nf4(folder, methods.plain())
    want = logits(reference(folder, options), IDS)
    model = streamed(folder, cache, options, device="sim", vram=16 * MIB, graphs=True)
    assert type(model.model.layers[0].mlp.up_proj.weight).__name__ == "Params4bit"
    assert_same_logits(model, want)
    model.tierstore.sleep()
    assert_same_logits(model, want)


class Coded(nn.Module):
    """Keeps its codes transposed, in an object of their own."""

    def __init__(self, keep=lambda codes: {"codes": codes}):
        super().__init__()
        self.in_features, self.scale = 64, nn.Parameter(torch.rand(128))
        self.kept = keep(torch.randint(-9, 9, (128, 64), dtype=torch.int8).T)

    def forward(self, x):
        assert self.kept["codes"].stride() == (1, 64)
        return x @ self.kept["codes"].float() * self.scale


def test_a_kernels_own_layout_is_kept(cache):
    module, x = Coded(), torch.randn(3, 64)
    want, codes = module(x), module.kept["codes"]
    tierstore.attach(module, device="cpu", cache_dir=cache)
    assert held_bytes(module) == 128 * 64 + 512
    assert torch.equal(module(x), want)
    assert torch.equal(module.kept["codes"], codes)


def test_weights_that_would_stay_outside_are_refused(cache):
    module = Coded(lambda codes: {"codes": codes, "more": [codes.clone()]})
    with pytest.raises(tierstore.UnsupportedError, match=r"kept\.more\.0 .*outside the budgets"):
        tierstore.attach(module, device="cpu", cache_dir=cache)


def test_a_kernel_that_has_noted_an_address_is_refused(cache):
    module = Coded()
    noted = module.kept["codes"].numpy()
    module.forward = lambda x: x @ torch.from_numpy(noted).float()
    with pytest.raises(tierstore.UnsupportedError, match="at an address of its own"):
        tierstore.attach(module, device="cpu", cache_dir=cache)


@pytest.mark.parametrize(("method", "why"), [("homemade", "does not know it"), ("aqlm", "pip install")])
def test_a_method_that_cannot_run_is_refused_by_name(folder, cache, method, why):
    methods.plain().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": method}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(tierstore.UnsupportedError, match=f"quantized with {method}.*{why}"):
        streamed(folder, cache, {})


def test_a_cache_folder_that_is_too_small_says_so(folder, cache):
    options = methods.fp8(folder, methods.plain())
    with tierstore.Store("cpu", cache_dir=cache, cache_size=2 * MIB) as store, pytest.raises(tierstore.CacheError):
        tierstore.from_pretrained(folder, store=store, **options)
