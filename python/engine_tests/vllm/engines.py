"""Random models, and engines that answer with them."""

import os

import torch
import transformers
from safetensors.torch import load_file, save_file

PROMPTS = [{"prompt_token_ids": ids} for ids in ([5, 17, 230, 40], [9, 3, 3, 77, 120, 8, 64])]


def write_model(folder, family="llama", dtype=torch.float32, **changes):
    """Write shards that split every layer, in no useful order."""
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": False}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | changes))
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for shard in range(3):
        save_file({name: tensors[name] for name in list(tensors)[shard::3]}, folder / f"part-{shard}.safetensors")
    (folder / "model.safetensors").unlink()
    return sum(tensor.nbytes for tensor in tensors.values())


def start(folder, settings=None, **options):
    """With no settings, vLLM's default loader."""
    from vllm import LLM

    if settings is not None:
        options |= {"load_format": "tierstore", "model_loader_extra_config": settings}
    if "compilation_config" not in options:
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        torch._dynamo.config.disable = True
        options |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    defaults = {"skip_tokenizer_init": True, "dtype": "float32", "max_model_len": 64, "max_num_seqs": 4}
    defaults |= {"kv_cache_memory_bytes": 32 << 20, "gpu_memory_utilization": 0.05, "max_num_batched_tokens": 64}
    return LLM(str(folder), **defaults | options)


def answer(engine, **options):
    """Return each step's token, and the likeliest ones with their log-probabilities."""
    from vllm import SamplingParams

    how = SamplingParams(temperature=0, max_tokens=4, logprobs=3, ignore_eos=True, detokenize=False)
    outputs = [request.outputs[0] for request in engine.generate(PROMPTS, how, use_tqdm=False, **options)]
    return [
        (token, {other: entry.logprob for other, entry in likeliest.items()})
        for output in outputs
        for token, likeliest in zip(output.token_ids, output.logprobs, strict=True)
    ]


def _figures(model):
    placement = getattr(model, "tierstore", None)
    return placement and placement.model.store.stats() | {"summary": placement.summary}


def run(folder, settings=None, **options):
    """Return the answer, and each rank's figures."""
    engine = start(folder, settings, **options)
    return answer(engine), engine.apply_model(_figures)
