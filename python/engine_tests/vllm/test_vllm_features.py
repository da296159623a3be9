"""vLLM's other features give the default loader's answers over streamed weights, or are refused by name."""

import importlib.metadata
import json
from contextlib import nullcontext

import engines
import pytest
import torch
from engines import answer, figures, run, sim
from safetensors.torch import save_file

IS_OLDEST = importlib.metadata.version("vllm").startswith("0.26.")


def write_adapter(folder):
    folder.mkdir()
    shapes = {"self_attn.q_proj": (256, 256), "mlp.down_proj": (512, 256)}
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


def with_adapter(folder, settings, adapter):
    from vllm.lora.request import LoRARequest

    engine = engines.start(folder, settings, enable_lora=True, max_lora_rank=8, dtype="bfloat16")
    return [answer(engine), answer(engine, lora_request=LoRARequest("a", 1, str(adapter)))], figures(engine)


def test_lora(child, llama, tmp_path):
    folder, size, _ = llama
    child(write_adapter, adapter := tmp_path / "adapter")
    (plain, adapted), _ = child(with_adapter, folder, None, adapter)
    got, (held,) = child(with_adapter, folder, sim(size // 2, 0.6), adapter)
    assert plain != adapted
    assert got == [plain, adapted]
    assert held["schedule_bytes_uploaded"] > 0


def speculate(folder, settings, how):
    engine = engines.start(folder, settings, speculative_config=how, disable_log_stats=False)
    got = answer(engine, [{"prompt_token_ids": [*range(20), *range(12)]}], max_tokens=12)
    (drafts,) = (metric.value for metric in engine.get_metrics() if metric.name == "vllm:spec_decode_num_drafts")
    return got, drafts, figures(engine)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculative_decoding(child, llama, tmp_path, method):
    folder, size, _ = llama
    how = {"method": method, "num_speculative_tokens": 2}
    if method == "ngram":
        how |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    elif IS_OLDEST:
        pytest.skip("0.26 drafts with CPU kernels that its wheel lacks")
    else:
        child(engines.write_model, tmp_path, num_hidden_layers=1)
        how |= {"model": str(tmp_path)}
    want, drafts, _ = child(speculate, folder, None, how)
    got, our_drafts, (held,) = child(speculate, folder, sim(size, 0.5), how)
    assert (got, our_drafts) == (want, drafts)
    assert drafts > 0
    assert held["schedule_bytes_uploaded"] > 0


MARKS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
MARKS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}


def write_vision_model(folder):
    import transformers

    tokenizer = engines.tokenizer(extra_special_tokens=list(MARKS.values()))
    rope = {"rope_type": "default", "mrope_section": [8, 12, 12], "rope_theta": 1e4}
    config = transformers.Qwen2VLConfig(
        text_config=engines.SIZES | {"rope_parameters": rope},
        vision_config={"depth": 2, "embed_dim": 64, "hidden_size": 256, "num_heads": 2},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in MARKS.items()},
    )
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=56 * 56)
    transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor()).save_pretrained(folder)
    return (folder / "model.safetensors").stat().st_size


def describe_images(folder, settings):
    from PIL import Image

    engine = engines.start(folder, settings, skip_tokenizer_init=False, limit_mm_per_prompt={"image": 1, "video": 0})
    images = [Image.new("RGB", (56, 56), colour) for colour in ("red", "blue")]
    text = "w5 {vision_start}{image}{vision_end} w9".format(**MARKS)
    prompts = [{"prompt": text, "multi_modal_data": {"image": image}} for image in images]
    return [answer(engine, [prompt]) for prompt in prompts], figures(engine)


def test_a_vision_model(child, tmp_path):
    size = child(write_vision_model, tmp_path)
    (red, blue), _ = child(describe_images, tmp_path, None)
    got, (held,) = child(describe_images, tmp_path, sim(size, 0.6))
    assert red != blue
    assert got == [red, blue]
    assert held["schedule_bytes_uploaded"] > 0


def sleep_and_wake(folder, settings):
    engine = engines.start(folder, settings, enable_sleep_mode=True)
    answers, held = [], []
    for level in (1, 2):
        engine.sleep(level)
        held += [rank["vram_leased_bytes"] + rank["scheduled_bytes"] for rank in figures(engine)]
        engine.wake_up()
        answers.append(answer(engine))
    return answers, held


@pytest.mark.parametrize("ram", [4, 0.25], ids=["scheduled", "leased"])
def test_a_wake_from_either_level_needs_no_reload(child, llama, ram):
    folder, size, want = llama
    assert child(sleep_and_wake, folder, sim(size, 0.5, ram=int(size * ram))) == ([want, want], [0, 0])


def test_a_reload_of_the_same_weights_is_refused_or_does_nothing(child, llama):
    folder, size, want = llama

    def reload():
        engine = engines.start(folder, sim(size, 0.5))
        with pytest.raises(Exception, match="wake_up alone") if IS_OLDEST else nullcontext():
            engine.collective_rpc("reload_weights")
        return answer(engine)

    assert child(reload) == want


def test_new_weights_are_refused(child, llama):
    folder, size, _ = llama

    def reload():
        engines.start(folder, sim(size, 0.5)).collective_rpc("reload_weights", kwargs={"weights_iterator": []})

    with pytest.raises(RuntimeError, match="reload_weights would write to weights that tierstore holds"):
        child(reload)


def test_a_vllm_that_lacks_a_hook_stops_the_start(child, llama):
    def start_without():
        from vllm.device_allocator import sleep_mode_backend
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        del sleep_mode_backend.SleepModeBackendFactory
        run(llama[0], {})

    with pytest.raises(RuntimeError, match=r"lacks vllm\S+SleepModeBackendFactory, which tierstore needs: install"):
        child(start_without)


@pytest.mark.parametrize("version", [None, (9, 1, 0)])
def test_only_an_unknown_version_gets_a_warning(child, version):
    def check():
        import logging.handlers

        import vllm

        from tierstore.vllm import _compat

        vllm.__version_tuple__ = version or vllm.__version_tuple__
        _compat.logger.addHandler(log := logging.handlers.BufferingHandler(10))
        _compat.check()
        return [record.getMessage() for record in log.buffer]

    assert ["was tested with vLLM" in line for line in child(check)] == ([True] if version else [])
