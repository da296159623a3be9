"""Plug-ins that let vLLM's CUDA wheel run on a CPU. PyTorch stands in for the few CPU kernels that it lacks."""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention


def platform():
    if os.environ.get("TRITON_INTERPRET"):  # later versions insist on Triton, and its interpreter needs no GPU
        from triton.backends import backends

        backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    return "vllm.platforms.cpu.CpuPlatform"


def _store_keys(key, value, key_cache, value_cache, slots, *_, **__):
    real, block_size = slots >= 0, key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache.transpose(1, 2)[slots[real] // block_size, slots[real] % block_size] = new[: len(slots)][real]


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    bounds = query_start_loc.tolist()
    for first, end, length, blocks in zip(bounds, bounds[1:], seq_lens.tolist(), block_table, strict=False):
        positions, block_size = torch.arange(length), key_cache.shape[2]
        where = blocks[positions // block_size].long(), positions % block_size
        keys, values = (cache.transpose(1, 2)[where].transpose(0, 1) for cache in (key_cache, value_cache))
        visible = positions <= positions[length - (end - first) :, None]
        heads = query[first:end].transpose(0, 1)
        attended = scaled_dot_product_attention(heads, keys, values, visible, scale=scale, enable_gqa=True)
        output[first:end] = attended.transpose(0, 1).reshape(output[first:end].shape)


def _map_slots(starts, positions, block_table, slots, block_size):
    request = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(request)]
    slots[: len(request)] = block_table[request, positions // block_size] * block_size + positions % block_size


def kernels():
    from vllm.v1.attention.backends.cpu_attn import ops

    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = _store_keys
    ops.cpu_attention_with_kv_cache = _attend
    torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
    torch.ops._C.init_cpu_memory_env = lambda _: None
    torch.ops._C.silu_and_mul = None  # it is looked up, and never called
