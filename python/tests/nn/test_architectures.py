"""Nothing is written for one architecture, so try many. Each runs on as little as the store allows."""

import copy

import pytest
import torch
import transformers
from nn_models import build, tokens

import tierstore

TEXT = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
GROUPED = TEXT | {"num_key_value_heads": 4, "pad_token_id": 0}
VISION = {k: v for k, v in TEXT.items() if k != "vocab_size"} | {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {"vocab_size": 128, "d_model": 64, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
}
T5 = {"vocab_size": 128, "d_model": 64, "d_ff": 64, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}

CASES = {
    "albert": ("MaskedLM", TEXT, "input_ids"),
    "bart": ("Seq2SeqLM", SEQ2SEQ, "input_ids decoder_input_ids"),
    "bert": ("MaskedLM", TEXT, "input_ids"),
    "clip": ("", {"text_config": TEXT, "vision_config": VISION}, "input_ids pixel_values"),
    "deberta-v2": ("", TEXT | {"relative_attention": True, "pos_att_type": ["c2p"]}, "input_ids"),
    "deepseek_v3": (
        "CausalLM",
        GROUPED | ROUTED | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
        "input_ids",
    ),
    "ergo": ("CausalLM", GROUPED | ROUTED | {"num_experts": 4, "head_dim": 16}, "input_ids"),
    "gemma3_text": ("CausalLM", GROUPED, "input_ids"),
    "gpt_neox": ("CausalLM", TEXT, "input_ids"),
    "gpt_oss": ("CausalLM", GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}, "input_ids"),
    "granitemoe": ("CausalLM", GROUPED, "input_ids"),
    "llava": (
        "ImageTextToText",
        {"text_config": GROUPED, "vision_config": VISION, "image_token_index": 127},
        "input_ids pixel_values",
    ),
    "mamba": ("CausalLM", {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2}, "input_ids"),
    "marian": ("Seq2SeqLM", SEQ2SEQ, "input_ids decoder_input_ids"),
    "nemotron_h": (
        "CausalLM",
        {"vocab_size": 128, "hidden_size": 64, "layers_block_type": ["moe", "moe"], "n_routed_experts": 4}
        | ROUTED
        | {"use_cache": False, "moe_shared_expert_intermediate_size": 32},
        "input_ids",
    ),
    "nomic_bert": ("", TEXT, "input_ids"),
    "qwen2_moe": ("CausalLM", GROUPED | ROUTED | {"num_experts": 4}, "input_ids"),
    "resnet": ("ImageClassification", {"hidden_sizes": [16, 32], "depths": [1, 2]}, "pixel_values"),
    "siglip_vision_model": ("", VISION, "pixel_values"),
    "t5": ("Seq2SeqLM", T5, "input_ids decoder_input_ids"),
    "vit": ("ImageClassification", VISION, "pixel_values"),
    "wav2vec2": ("CTC", TEXT | {"conv_dim": [16] * 7}, "input_values"),
    "whisper": (
        "SpeechSeq2Seq",
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 8},
        "input_features decoder_input_ids",
    ),
}
SHAPES = {"pixel_values": (2, 3, 16, 16), "input_values": (2, 800), "input_features": (2, 8, 16)}


@pytest.mark.filterwarnings("error:the initialiser", "error:.* uses all of")
@pytest.mark.parametrize("family", CASES)
def test_matches_whole_and_in_pieces(family, tmp_path, device, cache):
    if family == "ergo" and family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no experts with a norm after each")
    head, sizes, names = CASES[family]
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    build(transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes)), auto).save_pretrained(tmp_path / "m")
    inputs = {
        name: torch.randn(SHAPES[name]).to(device) if name in SHAPES else tokens(device) for name in names.split()
    }
    if family == "llava":
        inputs["input_ids"][:, :4] = 127
    plain = auto.from_pretrained(tmp_path / "m").to(device)
    model = tierstore.from_pretrained(tmp_path / "m", device=device, cache_dir=cache)
    routed = any(group.expert for group in model.tierstore.model.info.groups)
    assert routed == any("experts" in name for name, _ in plain.named_parameters())

    def compare():
        with torch.no_grad():
            torch.testing.assert_close(model(**inputs)[0], plain(**inputs)[0], rtol=0, atol=1e-5 if routed else 0)

    compare()
    if device == "cpu":  # a GPU's smallest step holds the whole of these models
        least = model.tierstore.model.least_budget
        model.tierstore.store.set_budget(ram=2 * least if routed else least)
        compare()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0, check_device=False)


def test_a_mixture_outside_the_interface_says_that_it_streams_layers(tmp_path, load, device):
    sizes = T5 | {"num_experts": 4, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    config = transformers.AutoConfig.for_model("switch_transformers", **sizes)
    build(config, transformers.AutoModelForSeq2SeqLM).save_pretrained(tmp_path / "m")
    with pytest.warns(UserWarning, match="streams whole layers") as warned:
        model, plain = load(tmp_path / "m", share=50)
    assert warned.pop(UserWarning).filename.endswith("conftest.py")
    inputs = {"input_ids": tokens(device), "decoder_input_ids": tokens(device)}
    with torch.no_grad():
        assert torch.equal(model(**inputs).logits, plain(**inputs).logits)
