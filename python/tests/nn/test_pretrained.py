"""Streamed models give what plain transformers gives."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from nn_models import aligned, assert_same, budget, build, config_of, logits, moved, nbytes, tokens, top
from safetensors.torch import load_file, save_file

import tierstore


def edit(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


@pytest.mark.parametrize(("family", "atol"), [("llama", 0), ("qwen3", 0), ("mixtral", 1e-5), ("qwen3_moe", 1e-5)])
def test_random_models_match_with_half_the_weights(family, atol, saved, load, device, cache):
    model, plain = load(saved(family, device))
    assert moved(model.tierstore) == 0
    assert type(model) is type(plain)
    assert (model.device, model.dtype) == (plain.device, plain.dtype)
    assert_same(model, plain, tokens(device), atol)
    assert 0 < top(model.tierstore, "peak") <= nbytes(plain) // 2
    kernels = nbytes(plain) // 16 if device == "cuda" else 0
    assert sum(entry.stat().st_size for entry in cache.glob("*.entry")) <= kernels


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_match_with_half_the_weights(name, cache):
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"cannot download {name}: {error}")
    auto = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    plain = aligned(auto.from_pretrained(name))
    model = tierstore.from_pretrained(name, device="cpu", ram=nbytes(plain) // 2, cache_dir=cache)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("Translate to German: the sky is", return_tensors="pt")
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = model.generate(**prompt, **options), plain.generate(**prompt, **options)
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits, rtol=0, atol=0)
    assert model.generation_config.to_dict() == plain.generation_config.to_dict()
    assert top(model.tierstore, "peak") <= nbytes(plain) // 2


def test_shards_and_options_reach_transformers(tmp_path, load, device):
    source = build(config_of("llama", device))
    source.generation_config.repetition_penalty = 1.3
    source.save_pretrained(tmp_path / "m", max_shard_size=nbytes(source) // 3)
    model, plain = load(tmp_path / "m", attn_implementation="eager", rms_norm_eps=0.1)
    assert len(model.tierstore.model.info.files) > 2
    assert model.config._attn_implementation == "eager"
    assert model.generation_config.repetition_penalty == 1.3
    assert_same(model, plain, tokens(device))


def test_the_class_is_the_one_that_an_auto_class_gives_the_config(tmp_path):
    build(config_of("mistral", "cpu", num_hidden_layers=2, sliding_window=2)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["layer_types"] = ["full_attention", "sliding_attention"]  # which makes it a Ministral
    (tmp_path / "config.json").write_text(json.dumps(config))
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(tierstore.from_pretrained(tmp_path, device="cpu"), plain, tokens("cpu"), 1e-5)


def test_a_variant_in_a_subfolder(saved, tmp_path):
    shutil.copytree(saved("llama", "cpu"), tmp_path / "sub")
    plain = build(config_of("llama", "cpu"))
    plain.model.norm.weight.data += 1
    plain.save_pretrained(tmp_path / "sub", variant="tuned", max_shard_size=nbytes(plain) // 2)
    shutil.copy(saved("llama", "cpu") / "model.safetensors", tmp_path / "sub")
    model = tierstore.from_pretrained(tmp_path, device="cpu", subfolder="sub", variant="tuned")
    assert_same(model, plain, tokens("cpu"))


def test_an_adapter_in_the_folder_is_applied(saved, tmp_path):
    peft = pytest.importorskip("peft")
    shutil.copytree(saved("llama", "cpu"), tmp_path, dirs_exist_ok=True)
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(build(config_of("llama", "cpu")), lora).eval()
    adapted.save_pretrained(tmp_path)
    model = tierstore.from_pretrained(tmp_path, device="cpu")
    torch.testing.assert_close(logits(model, tokens("cpu")), logits(adapted, tokens("cpu")))


def test_a_config_with_crlf_loads_and_one_with_a_mark_is_refused_by_cause(saved, tmp_path):
    shutil.copytree(saved("llama", "cpu"), tmp_path, dirs_exist_ok=True)
    text = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(text, newline="\r\n")
    assert tierstore.from_pretrained(tmp_path, device="cpu").config.num_hidden_layers == 6
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "config.json").write_text(text, encoding=encoding)
        with pytest.raises(tierstore.CheckpointError, match=r"config\.json.*byte-order mark"):
            tierstore.from_pretrained(tmp_path, device="cpu")


def test_another_class_can_be_asked_for(saved):
    folder = saved("llama", "cpu")
    model = tierstore.from_pretrained(folder, device="cpu", model_class=transformers.AutoModel)
    plain = transformers.AutoModel.from_pretrained(folder)
    assert torch.equal(model(tokens("cpu"))[0], plain(tokens("cpu"))[0])


@pytest.mark.parametrize("head", ["absent", "equal", "different", "alone"])
def test_tied_head(head, tmp_path, load, device):
    def change(tensors):
        if head != "absent":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + (head == "different")
        if head == "alone":
            del tensors["model.embed_tokens.weight"]

    build(config_of("llama", device, tie_word_embeddings=True)).save_pretrained(tmp_path / "m")
    edit(tmp_path / "m", change)
    model, plain = load(tmp_path / "m")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "different")
    assert sum(group.nbytes for group in model.tierstore.model.info.groups) == nbytes(plain)
    assert_same(model, plain, tokens(device))


def test_buffers_outside_the_checkpoint_are_initialised_and_stay(llama, device):
    model, plain = llama
    logits(model, tokens(device))
    model.tierstore.sleep("nvme")
    assert torch.equal(model.model.rotary_emb.inv_freq, plain.model.rotary_emb.inv_freq)


class MixedConfig(transformers.PreTrainedConfig):
    model_type = "tierstore-mixed"


class Mixed(transformers.PreTrainedModel):
    config_class = MixedConfig
    _keep_in_fp32_modules_strict = ("norm",)

    def __init__(self, config):
        super().__init__(config)
        self.linear, self.norm = torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)
        self.count = torch.nn.Parameter(torch.tensor([257]), requires_grad=False)
        self.register_buffer("steps", torch.tensor([257]))
        self.post_init()


def test_each_tensor_keeps_the_dtype_that_transformers_gives(tmp_path, device, cache):
    Mixed(MixedConfig()).save_pretrained(tmp_path / "m")
    options = {"dtype": torch.bfloat16, "config": MixedConfig()}
    model = tierstore.from_pretrained(tmp_path / "m", device=device, cache_dir=cache, model_class=Mixed, **options)
    torch.testing.assert_close(
        model.state_dict(),
        Mixed.from_pretrained(tmp_path / "m", **options).to(device).state_dict(),
        rtol=0,
        atol=0,
        check_device=False,
    )
    assert (model.linear.weight.dtype, model.norm.weight.dtype) == (torch.bfloat16, torch.float32)
    assert (model.count.item(), model.steps.item()) == (257, 257)


def test_an_initialiser_that_overwrites_loaded_weights_is_reported(tmp_path):
    sizes = {"vocab_size": 128, "block_sizes": [1], "d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 16}
    config = transformers.FunnelConfig(**sizes, pad_token_id=0, architectures=["FunnelBaseModel"])
    source = build(config, transformers.AutoModel)
    source.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="initialiser of FunnelBaseModel"):
        model = tierstore.from_pretrained(tmp_path, device="cpu", model_class=transformers.AutoModel)
    assert torch.equal(model.embeddings.word_embeddings.weight, source.embeddings.word_embeddings.weight)


@pytest.mark.parametrize("fault", ["is missing", r"is \(3,\) there"])
def test_a_checkpoint_of_another_model_is_refused(fault, tmp_path):
    def change(tensors):
        if fault == "is missing":
            tensors.clear()
        tensors["other" if fault == "is missing" else "model.norm.weight"] = torch.ones(3)

    build(config_of("llama", "cpu")).save_pretrained(tmp_path)
    edit(tmp_path, change)
    with tierstore.Store("cpu") as store, pytest.raises(tierstore.CheckpointError, match=f"weight {fault}"):
        tierstore.from_pretrained(tmp_path, store=store)


def test_generate_with_a_static_cache_still_leases(llama, device):
    model, plain = llama
    compiling = transformers.CompileConfig(fullgraph=True)
    compiling._compile_all_devices = True
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    ids = tokens(device, batch=1)
    want = plain.generate(ids, disable_compile=True, **options)
    assert torch.equal(model.generate(ids, compile_config=compiling, **options), want)
    assert moved(model.tierstore) > 2 * nbytes(plain)


def test_torch_compile_still_leases(llama, device):
    model, plain = llama
    compiled = torch.compile(model, backend="eager")
    for _ in range(2):
        assert torch.equal(logits(compiled, tokens(device)), logits(plain, tokens(device)))


def test_inference_mode(saved, load, device):
    with torch.inference_mode():
        model, plain = load(saved("mixtral", device))
        assert_same(model, plain, tokens(device), 1e-5)
        assert torch.equal(model.lm_head.weight.T.reshape(-1).double(), plain.lm_head.weight.T.reshape(-1).double())
    torch.testing.assert_close(model(tokens(device)).logits, logits(plain, tokens(device)), rtol=0, atol=1e-5)


def test_a_merged_lora_is_published_and_matches_itself(device, cache):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)

    def merged():
        return peft.get_peft_model(build(config_of("llama", device)), lora).merge_and_unload().to(device).eval()

    plain = merged()
    model = tierstore.attach(merged(), device=device, cache_dir=cache, **budget(device, nbytes(plain) // 2))
    assert_same(model, plain, tokens(device))
    assert top(model.tierstore, "peak") <= nbytes(plain) // 2
