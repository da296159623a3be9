"""Small checkpoints in the layouts in which quantized models are published. Each returns its loading options."""

import gc
import json

import pytest
import torch
import transformers
from nn_models import build, config_of
from safetensors.torch import load_file, save_file

GROUP = 128
MATRICES = ("proj.weight", "w1.weight", "w2.weight", "w3.weight")


@pytest.fixture(autouse=True)
def only_new_objects():
    """Hide older objects from `live_bytes`, which takes half a second to walk those of the libraries."""
    gc.freeze()
    yield
    gc.collect()
    gc.unfreeze()


def plain(family="llama", scale=1, **more):
    sizes = {"hidden_size": 256 * scale, "intermediate_size": 512 * scale, "num_hidden_layers": 4, "vocab_size": 128}
    sizes |= {"head_dim": 64 * scale}
    if family != "llama":
        sizes |= {"intermediate_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 3}
    return build(config_of(family, "cpu", **sizes | more))


def _rewrite(folder, model, endings, encode, **settings):
    """`encode` gives a tensor's replacements, by what follows its name's last dot."""
    model.save_pretrained(folder)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        stem, _, last = name.rpartition(".")
        parts = encode(last, tensor) if name.endswith(endings) else {last: tensor}
        tensors |= {f"{stem}.{part}": value.contiguous().clone() for part, value in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return {}


def _words(*shape):
    return torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32)


def _scales(*shape):
    return (1 + torch.rand(shape)) / 256


def fp8(folder, model):
    def encode(_, weight):
        scales = _scales(*(size // GROUP for size in weight.shape))
        return {"weight": (weight * 170).to(torch.float8_e4m3fn), "weight_scale_inv": scales}

    return _rewrite(folder, model, MATRICES, encode, quant_method="fp8", weight_block_size=[GROUP, GROUP])


def mxfp4(folder, model):
    pytest.importorskip("torch.accelerator")  # which the quantizer calls

    def encode(name, stack):
        blocks = (len(stack), stack.shape[2], stack.shape[1] // 32)
        codes, exponents = _words(*blocks, 4).view(torch.uint8), torch.randint(119, 122, blocks, dtype=torch.uint8)
        return {f"{name}_blocks": codes, f"{name}_scales": exponents}

    _rewrite(folder, model, ("gate_up_proj", "down_proj"), encode, quant_method="mxfp4")
    return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}


def _compressed(folder, model, encode, layout, **scheme):
    pytest.importorskip("compressed_tensors")
    settings = {"config_groups": {"all": {"targets": ["Linear"], **scheme}}, "ignore": ["lm_head", "re:.*gate$"]}
    settings |= {"format": layout, "quantization_status": "compressed", "quant_method": "compressed-tensors"}
    return _rewrite(folder, model, MATRICES, encode, **settings)


def int4(folder, model):
    def encode(_, weight):
        rows, columns = weight.shape
        parts = {"weight_packed": _words(rows, columns // 8), "weight_scale": _scales(rows, columns // GROUP)}
        return parts | {"weight_shape": torch.tensor([rows, columns])}

    weights = {"num_bits": 4, "strategy": "group", "group_size": GROUP}
    return _compressed(folder, model, encode, "pack-quantized", weights=weights)


def int8_with_activations(folder, model):
    def encode(_, weight):
        return {"weight": (weight * 800).clamp(-127, 127).to(torch.int8), "weight_scale": _scales(len(weight), 1) / 4}

    weights, inputs = {"num_bits": 8, "strategy": "channel"}, {"num_bits": 8, "strategy": "token", "dynamic": True}
    return _compressed(folder, model, encode, "int-quantized", weights=weights, input_activations=inputs)


def gptq(folder, model):
    def encode(_, weight):
        outputs, inputs = weight.shape
        zeros = torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32)
        parts = {"qweight": _words(inputs // 8, outputs), "scales": _scales(inputs // GROUP, outputs).half()}
        return parts | {"qzeros": zeros, "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP}

    pytest.importorskip("gptqmodel")
    _rewrite(folder, model, MATRICES, encode, quant_method="gptq", bits=4, group_size=GROUP)
    return {"dtype": torch.float16}


def awq(folder, model):
    def encode(_, weight):
        outputs, inputs = weight.shape
        parts = {"qweight": _words(inputs, outputs // 8), "qzeros": _words(inputs // GROUP, outputs // 8)}
        return parts | {"scales": _scales(inputs // GROUP, outputs).half() / 4}

    pytest.importorskip("gptqmodel")
    _rewrite(folder, model, MATRICES, encode, quant_method="awq", bits=4, group_size=GROUP, version="gemm")
    return {"dtype": torch.float16}


def _saved_by_transformers(folder, model, settings):
    model.save_pretrained(source := folder / "source")
    type(model).from_pretrained(source, quantization_config=settings, device_map="cpu").save_pretrained(folder)
    return {}


def _four_bits():
    pytest.importorskip("bitsandbytes")
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


def nf4(folder, model):
    return _saved_by_transformers(folder, model, _four_bits())


def nf4_while_loading(folder, model):
    model.save_pretrained(folder)
    return {"quantization_config": _four_bits()}


def llm_int8(folder, model):
    pytest.importorskip("bitsandbytes")
    return _saved_by_transformers(folder, model, transformers.BitsAndBytesConfig(load_in_8bit=True))


def torchao(folder, model):
    settings = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2)
    return _saved_by_transformers(folder, model, transformers.TorchAoConfig(settings))


def quanto(folder, model):
    pytest.importorskip("optimum.quanto")
    model.save_pretrained(folder)
    return {"quantization_config": transformers.QuantoConfig("int8")}


def gguf(folder, model):
    library, config = pytest.importorskip("gguf"), model.config
    family = {"llama": library.MODEL_ARCH.LLAMA, "qwen3_moe": library.MODEL_ARCH.QWEN3MOE}[config.model_type]
    folder.mkdir(exist_ok=True)
    writer = library.GGUFWriter(folder / "model.gguf", prefix := library.MODEL_ARCH_NAMES[family])
    sizes = {"block_count": "num_hidden_layers", "embedding_length": "hidden_size", "vocab_size": "vocab_size"}
    sizes |= {"attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads"}
    sizes |= {"feed_forward_length": "intermediate_size", "attention.key_length": "head_dim"}
    sizes |= {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
    sizes |= {"expert_feed_forward_length": "moe_intermediate_size"}
    writer.add_name("random")
    for key, attribute in sizes.items():
        if hasattr(config, attribute):
            writer.add_uint32(f"{prefix}.{key}", getattr(config, attribute))
    tensors, names = model.state_dict(), library.get_tensor_name_map(family, config.num_hidden_layers)
    for name in [name for name in tensors if name.endswith("gate_up_proj")]:
        stem = name.removesuffix("gate_up_proj")
        tensors[f"{stem}gate_proj.weight"], tensors[f"{stem}up_proj.weight"] = tensors.pop(name).chunk(2, 1)
        tensors[f"{stem}down_proj.weight"] = tensors.pop(f"{stem}down_proj")
    for name, tensor in tensors.items():
        kind = library.GGMLQuantizationType["Q4_0" if tensor.ndim > 1 else "F32"]
        data = library.quantize(tensor.contiguous().numpy(), kind)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return {"gguf_file": "model.gguf"}
