"""Engines that use LoRA, speculative decoding or images, and the files that they need."""

import json

import engines
import torch
from engines import answer, figures
from safetensors.torch import save_file


def write_adapter(folder, hidden_size=256, intermediate_size=512):
    folder.mkdir()
    shapes = {"self_attn.q_proj": (hidden_size, hidden_size), "mlp.down_proj": (intermediate_size, hidden_size)}
    targets = [name.partition(".")[2] for name in shapes]
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{half}.weight": 0.1 * torch.randn(shape)
        for layer in range(8)
        for name, (inputs, outputs) in shapes.items()
        for half, shape in (("A", (8, inputs)), ("B", (outputs, 8)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")


def with_adapter(folder, settings, adapter, **options):
    from vllm.lora.request import LoRARequest

    engine = engines.start(folder, settings, enable_lora=True, max_lora_rank=8, **{"dtype": "bfloat16"} | options)
    return [answer(engine), answer(engine, lora_request=LoRARequest("a", 1, str(adapter)))], figures(engine)


def speculate(folder, settings, how, **options):
    engine = engines.start(folder, settings, speculative_config=how, disable_log_stats=False, **options)
    got = answer(engine, [{"prompt_token_ids": [*range(20), *range(12)]}], max_tokens=12)
    (drafts,) = (metric.value for metric in engine.get_metrics() if metric.name == "vllm:spec_decode_num_drafts")
    return got, drafts, figures(engine)


MARKS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
MARKS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}


def write_vision_model(folder, **changes):
    import transformers

    tokenizer = engines.tokenizer(extra_special_tokens=list(MARKS.values()))
    rope = {"rope_type": "default", "mrope_section": [8, 12, 12], "rope_theta": 1e4}
    config = transformers.Qwen2VLConfig(
        text_config=engines.SIZES | changes | {"rope_parameters": rope},
        vision_config={"depth": 2, "embed_dim": 64, "hidden_size": 256, "num_heads": 2},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in MARKS.items()},
    )
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=56 * 56)
    transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor()).save_pretrained(folder)
    return (folder / "model.safetensors").stat().st_size


def describe_images(folder, settings, **options):
    from PIL import Image

    options |= {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    engine = engines.start(folder, settings, **options)
    images = [Image.new("RGB", (56, 56), colour) for colour in ("red", "blue")]
    text = "w5 {vision_start}{image}{vision_end} w9".format(**MARKS)
    prompts = [{"prompt": text, "multi_modal_data": {"image": image}} for image in images]
    return [answer(engine, [prompt]) for prompt in prompts], figures(engine)
