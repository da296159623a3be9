"""vLLM with its default compilation and CUDA graphs, and its own kernels."""

import multiprocessing

import engines
import pytest
import torch
from engines import answer, run
from features import describe_images, speculate, with_adapter, write_adapter, write_vision_model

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


@pytest.fixture(scope="module")
def two_gigabytes(child, tmp_path_factory):
    """Return a model's folder, and the default loader's answer."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    child(engines.write_model, folder, dtype=torch.bfloat16, **DENSE | sizes)
    return folder, child(run, folder, **CAPTURED)[0]


@pytest.mark.parametrize("sleeps", [False, True])
def test_by_default_weights_and_the_kv_cache_fill_vllms_share(child, two_gigabytes, sleeps):
    folder, want = two_gigabytes
    got, figures, taken = child(run_in_a_share, folder, sleeps)
    assert got == want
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


def test_connected_engines_make_way_asleep_and_replay_their_graphs_awake(begin, child, tmp_path, serve):
    first, second = tmp_path / "first", tmp_path / "second"
    size = child(engines.write_model, first, dtype=torch.bfloat16, **DENSE)
    child(engines.write_model, second, dtype=torch.bfloat16, seed=1, **DENSE)
    plain = [begin(run, folder, **CAPTURED) for folder in (first, second)]
    settings = serve(vram=size * 3 // 2, ram=4 * size)  # too little VRAM for two
    first_sleeps, second_answered, first_tried, second_sleeps = (multiprocessing.Event() for _ in range(4))

    def wake_beside_the_other():
        engine = engines.start(first, settings, enable_sleep_mode=True, **CAPTURED)
        before = answer(engine)
        engine.sleep(1)
        first_sleeps.set()
        assert second_answered.wait(120)
        with pytest.raises(Exception, match="Put another engine to sleep first"):
            engine.wake_up()
        first_tried.set()
        assert second_sleeps.wait(30)
        engine.wake_up()
        return before, answer(engine)

    def start_in_its_place():
        assert first_sleeps.wait(120)
        engine = engines.start(second, settings, enable_sleep_mode=True, **CAPTURED)
        got = answer(engine)
        second_answered.set()
        assert first_tried.wait(60)
        engine.sleep(1)
        second_sleeps.set()
        return got

    results = [begin(wake_beside_the_other), begin(start_in_its_place)]
    want_first, want_second = (result()[0] for result in plain)
    assert want_first != want_second
    assert [result() for result in results] == [(want_first, want_first), want_second]


def test_lora_replays_in_graphs(begin, child, tmp_path):
    size = child(engines.write_model, tmp_path, dtype=torch.bfloat16, **DENSE)
    child(write_adapter, adapter := tmp_path / "adapter", DENSE["hidden_size"], DENSE["intermediate_size"])
    plain = begin(with_adapter, tmp_path, None, adapter, **CAPTURED)
    got, (figures,) = child(with_adapter, tmp_path, {"vram": size * 6 // 10}, adapter, **CAPTURED)
    (bare, adapted), _ = plain()
    assert bare != adapted
    assert got == [bare, adapted]
    assert figures["schedule_bytes_uploaded"] > 0


def test_a_draft_model_speculates_for_a_streamed_one(begin, child, tmp_path):
    size = child(engines.write_model, tmp_path, dtype=torch.bfloat16, **DENSE)
    child(engines.write_model, draft := tmp_path / "draft", dtype=torch.bfloat16, num_hidden_layers=1)
    how = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 1}
    plain = begin(speculate, tmp_path, None, how, **CAPTURED)
    got, drafts, (figures,) = child(speculate, tmp_path, {"vram": size * 6 // 10}, how, **CAPTURED)
    assert (got, drafts) == plain()[:2]
    assert drafts > 0
    assert figures["schedule_bytes_uploaded"] > 0


def test_a_vision_model_replays_in_graphs(begin, child, tmp_path):
    size = child(write_vision_model, tmp_path, intermediate_size=16384) // 2  # in BF16
    options = CAPTURED | {"mm_encoder_attn_backend": "TORCH_SDPA"}
    plain = begin(describe_images, tmp_path, None, **options)
    got, (figures,) = child(describe_images, tmp_path, {"vram": size * 6 // 10}, **options)
    (red, blue), _ = plain()
    assert red != blue
    assert got == [red, blue]
    assert figures["schedule_bytes_uploaded"] > 0
