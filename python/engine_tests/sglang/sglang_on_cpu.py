"""A plug-in of the tests' own: it lets SGLang run without its kernels, and can take its safetensors reader away."""

import os


def register():
    import safetensors
    from sglang.srt.layers.rotary_embedding import base

    base._is_cpu = True  # or it imports vLLM's kernel
    if os.environ.get("FORBID_SAFETENSORS"):
        safetensors.safe_open = _forbidden


def _forbidden(path, *_, **__):
    raise AssertionError(f"SGLang read {path} itself")
