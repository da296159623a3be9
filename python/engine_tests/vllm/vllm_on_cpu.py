"""Plug-ins that let vLLM's CUDA wheel run on a CPU. PyTorch stands in for the few CPU kernels that it lacks."""

import contextlib
import inspect
import itertools
import os

import torch
from torch.nn.functional import scaled_dot_product_attention, silu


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


def _accept_greedily(output, ends, drafts, likeliest, bonus, *_):
    for request, (first, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        tokens = [*likeliest[first:end].tolist(), int(bonus.flatten()[request])]
        accepted = int((drafts[first:end] == likeliest[first:end]).cumprod(0).sum())
        output[request, : accepted + 1] = torch.tensor(tokens[: accepted + 1])


def _run_experts(output, hidden, w13, w2, _bias13, _bias2, weights, chosen, *_):
    gate, up = torch.einsum("th,tkhi->tki", hidden, w13[chosen.long()]).chunk(2, -1)
    output.copy_(torch.einsum("tki,tkih,tk->th", silu(gate) * up, w2[chosen.long()], weights.to(hidden.dtype)))


def _fork_workers():
    """vLLM spawns them on a CPU. Forking is as on a GPU, and spares each the imports."""
    from vllm.platforms.cpu import CpuPlatform

    check = CpuPlatform.check_and_update_config

    def check_and_update_config(config):
        check(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)


def _allow_sleep():
    """The CPU's worker ignores sleep. Have it call the backend as a GPU's does, with no memory of vLLM's to free."""
    from vllm.device_allocator.sleep_mode_backend import CuMemBackend, SleepModeBackendFactory
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.cpu_worker import CPUWorker

    def backend(worker):
        return SleepModeBackendFactory.create_backend(worker.vllm_config.model_config)

    def sleep(worker, level=1):
        takes_level = "level" in inspect.signature(suspend).parameters
        backend(worker).suspend(level if takes_level else {1} if level == 2 else set())

    suspend = CuMemBackend.suspend
    CuMemBackend.suspend = CuMemBackend.resume = lambda *_: None
    CpuPlatform.is_sleep_mode_available = lambda _: True
    CPUWorker._maybe_get_memory_pool_context = lambda *_, **__: contextlib.nullcontext()
    CPUWorker.sleep = sleep
    CPUWorker.wake_up = lambda worker, tags=None: backend(worker).resume(tags)


def kernels():
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends.cpu_attn import ops

    _allow_sleep()
    _fork_workers()
    if os.environ.get("TRITON_INTERPRET"):  # not 0.26
        from vllm.model_executor.layers.fused_moe.experts import cpu_moe
        from vllm.v1.worker.gpu import warmup

        warmup._warmup_kernels = lambda *_: None  # it would draw at random, which no test does
        cpu_moe.cpu_prepack_moe_weight = lambda weight, _: weight.mT.contiguous()
        cpu_moe.cpu_fused_moe = _run_experts
    else:
        from vllm.v1.worker.cpu_model_runner import CPUModelRunner

        CPUModelRunner._dummy_sampler_run = lambda *_: None  # likewise
    registry._run_in_subprocess = lambda inspect_model: inspect_model()  # there is no CUDA to keep out of this process
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = _store_keys
    ops.cpu_attention_with_kv_cache = _attend
    torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
    torch.ops._C.rejection_greedy_sample_kernel_impl = _accept_greedily
    torch.ops._C.init_cpu_memory_env = lambda _: None
    torch.ops._C.silu_and_mul = torch.ops._C.gelu_quick = None  # they are looked up, and never called
