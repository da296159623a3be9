"""vLLM with its default compilation and CUDA graphs, and its own kernels."""

import engines
import pytest
import torch
from engines import answer, run

pytestmark = pytest.mark.gpu

DENSE = {"family": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
WIDE = DENSE | {"hidden_size": 8192, "intermediate_size": 512}
MIXTURE = {"family": "qwen3_moe", "hidden_size": 1024, "num_attention_heads": 16, "moe_intermediate_size": 512}
MIXTURE |= {"num_hidden_layers": 6, "num_experts": 16, "num_experts_per_tok": 2}
OPTIONS = {"dtype": "bfloat16", "attention_backend": "FLASH_ATTN", "moe_backend": "triton"}
# Left alone, Inductor picks the blocks of its sums by timing them, so any two compilations may round otherwise.
_INDUCTOR = {"deterministic": True, "combo_kernels": True, "benchmark_combo_kernel": False}
_COMPILATION = {"cudagraph_capture_sizes": [1, 2, 16], "inductor_compile_config": _INDUCTOR}
COMPILED = OPTIONS | {"compilation_config": _COMPILATION}
# In the mode "FULL", vLLM 0.26 decodes mixtures wrongly whatever the loader.
_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2, 16]}
CAPTURED = OPTIONS | {"compilation_config": _GRAPHS}


@pytest.mark.parametrize(
    ("model", "quantization"),
    [(DENSE, None), (DENSE, "fp8"), (WIDE, None), (MIXTURE, None), (MIXTURE, "fp8")],
    ids=["dense", "dense-fp8", "wide", "mixture", "mixture-fp8"],
)
def test_a_model_larger_than_vram_replays_in_graphs(begin, child, tmp_path, model, quantization):
    size = child(engines.write_model, tmp_path, dtype=torch.bfloat16, **model) // (2 if quantization else 1)
    settings = {"vram": size * 6 // 10, "pack": True}
    captured, compiled = (options | {"quantization": quantization} for options in (CAPTURED, COMPILED))
    results = [begin(run, tmp_path, **options) for options in (captured, compiled)]
    results.append(begin(run, tmp_path, settings | {"cache_dir": str(tmp_path / "other")}, **compiled))
    starts = [child(run, tmp_path, settings, **captured) for _ in range(2)]  # the second finds its weights published
    (want, _), (want_compiled, _), (got_compiled, (figures,)) = (result() for result in results)
    assert [got for got, _ in starts] == [want, want]
    assert got_compiled == want_compiled
    assert figures["graphs_out_of_turn"] == 0
    for counter in ["expert_misses"] if model is MIXTURE else ["graph_launches", "schedule_bytes_uploaded"]:
        assert figures[counter] > 0


def run_in_a_share(folder, sleeps):
    """Return the answer, the figures, and how much of its share the engine took. It leaves weights about 1 GiB."""
    free, total = torch.cuda.mem_get_info()
    share = total // 20 + (1 << 30)
    memory = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": share / total, "enable_sleep_mode": sleeps}
    engine = engines.start(folder, {}, **memory, **CAPTURED)
    return answer(engine), engines.figures(engine)[0], (free - torch.cuda.mem_get_info()[0]) / share


@pytest.mark.parametrize("sleeps", [False, True])
def test_by_default_weights_and_the_kv_cache_fill_vllms_share(child, tmp_path, sleeps):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    child(engines.write_model, tmp_path, dtype=torch.bfloat16, **DENSE | sizes)
    got, figures, taken = child(run_in_a_share, tmp_path, sleeps)
    assert got == child(run, tmp_path, **CAPTURED)[0]
    assert "cross the link" in figures["summary"]
    assert 0.92 < taken < 1.06  # weights that were counted twice, or not at all, would be an eighth or more


def sleep_and_wake(folder, settings):
    engine = engines.start(folder, settings, enable_sleep_mode=True, **CAPTURED)
    answers, held = [answer(engine)], []
    for level in (1, 2):
        engine.sleep(level)
        held += engine.apply_model(lambda model: model.tierstore.model.store.stats()["vram_leased_bytes"])
        engine.wake_up()
        answers.append(answer(engine))
    return answers, held


@pytest.mark.parametrize("share", [None, 0.6])
def test_graphs_replay_after_sleep_at_either_level(begin, child, tmp_path, share):
    size = child(engines.write_model, tmp_path, dtype=torch.bfloat16, **MIXTURE)
    plain = begin(run, tmp_path, **CAPTURED)
    answers, held = child(sleep_and_wake, tmp_path, {"pack": True, "vram": share and int(size * share)})
    assert answers == [plain()[0]] * 3
    assert held == [0, 0]


def test_a_model_larger_than_vram_and_ram_runs_from_disk(begin, child, tmp_path):
    size = child(engines.write_model, tmp_path, dtype=torch.bfloat16, **DENSE)
    eager = OPTIONS | {"compilation_config": {"mode": 0, "cudagraph_mode": "NONE"}}  # graphs pad, and round otherwise
    plain, loaded = begin(run, tmp_path, **eager), begin(run, tmp_path, {}, **eager)
    got, (figures,) = child(run, tmp_path, {"vram": size // 2, "ram": size // 4}, **CAPTURED)
    assert got == plain()[0] == loaded()[0]
    assert "leased in its turn" in figures["summary"]
