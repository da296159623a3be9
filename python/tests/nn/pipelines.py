"""Small random pipelines, each with the arguments of a short run."""

import diffusers
import pytest
import tokenizers
import torch
import transformers

TEXT = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
STEPS = 4
needs_diffusers = pytest.mark.skipif(torch.__version__ < "2.6", reason="diffusers needs a later PyTorch")


def shaken(module):
    """Move every weight off its initial value, so that one left unloaded shows."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.02)
    return module.eval()


def tokenizer():
    words = {word: number for number, word in enumerate(["<pad>", "<unk>", "</s>", "a", "green", "door"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", model_max_length=8
    )


def clip(cls=transformers.CLIPTextModelWithProjection):
    return shaken(cls(transformers.CLIPTextConfig(**TEXT, projection_dim=32, bos_token_id=0, eos_token_id=2)))


def t5(cls=transformers.T5EncoderModel):
    return shaken(cls(cls.config_class(vocab_size=16, d_model=64, d_ff=64, num_layers=2, num_heads=2, d_kv=16)))


def autoencoder(channels=4):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"block_out_channels": [8, 16], "norm_num_groups": 4, "latent_channels": channels, "sample_size": 16}
    return shaken(diffusers.AutoencoderKL(**blocks, **sizes, shift_factor=0.1))


def _video_autoencoder(cls):
    sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    return shaken(cls(**sizes, latents_mean=[0.0] * 4, latents_std=[1.0] * 4))


FLUX = {"num_attention_heads": 2, "attention_head_dim": 64, "axes_dims_rope": [16, 24, 24]}
FLUX |= {"in_channels": 16, "joint_attention_dim": 64, "pooled_projection_dim": 32}


def flux():
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=autoencoder(),
        text_encoder=clip(transformers.CLIPTextModel),
        tokenizer=tokenizer(),
        text_encoder_2=t5(),
        tokenizer_2=tokenizer(),
        transformer=shaken(diffusers.FluxTransformer2DModel(num_layers=3, num_single_layers=3, **FLUX)),
    )
    return pipe, {"max_sequence_length": 8}


def flux_controlnet():
    return shaken(diffusers.FluxControlNetModel(num_layers=2, num_single_layers=1, **FLUX))


def sdxl():
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=64,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
    )
    pipe = diffusers.StableDiffusionXLPipeline(
        vae=autoencoder(),
        text_encoder=clip(transformers.CLIPTextModel),
        text_encoder_2=clip(),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        unet=shaken(unet),
        scheduler=diffusers.EulerDiscreteScheduler(),
    )
    return pipe, {"negative_prompt": "a door"}


def sd3():
    sizes = {"sample_size": 16, "num_layers": 4, "attention_head_dim": 32, "num_attention_heads": 2, "in_channels": 4}
    sizes |= {"out_channels": 4, "joint_attention_dim": 64, "caption_projection_dim": 64, "pooled_projection_dim": 64}
    pipe = diffusers.StableDiffusion3Pipeline(
        transformer=shaken(diffusers.SD3Transformer2DModel(**sizes)),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=autoencoder(),
        **{f"text_encoder{n}": encoder for n, encoder in (("", clip()), ("_2", clip()), ("_3", t5()))},
        **{f"tokenizer{n}": tokenizer() for n in ("", "_2", "_3")},
    )
    return pipe, {"max_sequence_length": 8}


def wan():
    """Wan 2.2, whose second denoiser takes over half way."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 48, "in_channels": 4, "out_channels": 4, "text_dim": 64}
    sizes |= {"ffn_dim": 256, "num_layers": 4, "freq_dim": 32, "rope_max_seq_len": 32}
    pipe = diffusers.WanPipeline(
        tokenizer=tokenizer(),
        text_encoder=t5(transformers.UMT5EncoderModel),
        vae=_video_autoencoder(diffusers.AutoencoderKLWan),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=shaken(diffusers.WanTransformer3DModel(**sizes)),
        transformer_2=shaken(diffusers.WanTransformer3DModel(**sizes)),
        boundary_ratio=0.5,
    )
    return pipe, {"num_frames": 5, "max_sequence_length": 8}


def qwen_image():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    text = TEXT | {"num_key_value_heads": 2, "rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    sizes = {"in_channels": 16, "out_channels": 4, "num_layers": 4, "attention_head_dim": 32, "num_attention_heads": 2}
    sizes |= {"joint_attention_dim": 32, "axes_dims_rope": (8, 12, 12)}
    pipe = diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_video_autoencoder(diffusers.AutoencoderKLQwenImage),
        text_encoder=shaken(transformers.Qwen2_5_VLForConditionalGeneration(config)),
        tokenizer=tokenizer(),
        transformer=shaken(diffusers.QwenImageTransformer2DModel(**sizes)),
    )
    return pipe, {}


def paint(pipe, **options):
    pipe.set_progress_bar_config(disable=True)
    options = {"height": 32, "width": 32, "num_inference_steps": STEPS, "output_type": "pt"} | options
    return pipe("a green door", generator=torch.Generator().manual_seed(1), **options)[0]


def modules(pipe):
    return [component for component in pipe.components.values() if isinstance(component, torch.nn.Module)]
