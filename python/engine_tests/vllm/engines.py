"""Random models, and engines that answer with them."""

import os
import pickle
import subprocess
import sys
import tempfile
import time

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

PROMPTS = [{"prompt_token_ids": ids} for ids in ([5, 17, 230, 40], [9, 3, 3, 77, 120, 8, 64])]
SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": False}
SMALL = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64}
SMALL |= {"kv_cache_memory_bytes": 32 << 20, "gpu_memory_utilization": 0.05}


def tokenizer(**options):
    """Its words are w0, w1 and so on, with room for a few special ones."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(508)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)


def write_model(folder, family="llama", dtype=torch.float32, seed=0, **changes):
    """Write shards that split every layer, in no useful order."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES | changes))
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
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
    return LLM(str(folder), **SMALL | {"skip_tokenizer_init": True} | options)


def answer(engine, prompts=PROMPTS, max_tokens=4, **options):
    """Return each step's token, and the likeliest ones with their log-probabilities."""
    from vllm import SamplingParams

    how = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=3, ignore_eos=True, detokenize=False)
    outputs = [request.outputs[0] for request in engine.generate(prompts, how, use_tqdm=False, **options)]
    return [
        (token, {other: entry.logprob for other, entry in likeliest.items()})
        for output in outputs
        for token, likeliest in zip(output.token_ids, output.logprobs, strict=True)
    ]


def close_to(want):
    """An engine in another process batches the prompts as they arrive, and so may sum in another order."""
    return [(token, pytest.approx(likeliest, abs=1e-5)) for token, likeliest in want]


def _figures(model):
    placement = getattr(model, "tierstore", None)
    return placement and placement.model.store.stats() | {"summary": placement.summary}


def figures(engine):
    """Return each rank's figures, or None where no store holds the weights."""
    return engine.apply_model(_figures)


def run(folder, settings=None, **options):
    """Return the answer, and each rank's figures."""
    engine = start(folder, settings, **options)
    return answer(engine), figures(engine)


def run_afresh(folder, settings):
    """Like `run`, in a new interpreter. The library sees only the variables that its process began with."""
    script = "import engines, pickle, sys; "
    script += "open(sys.argv[1], 'wb', 0).write(pickle.dumps(engines.run(*pickle.load(sys.stdin.buffer))))"
    with tempfile.NamedTemporaryFile() as result:
        subprocess.run([sys.executable, "-c", script, result.name], input=pickle.dumps((folder, settings)), check=True)
        return pickle.load(result)


def sim(size, share, **more):
    """Return the settings of a simulated device with room for a share of a model."""
    return {"device": "sim", "vram": int(size * share), "ram": 4 * size} | more


def wait_until(is_ready, is_alive):
    """The test's own deadline bounds this."""
    while not is_ready():
        assert is_alive(), "the server did not start"
        time.sleep(0.05)
