"""vLLM gives the same tokens and log-probabilities through tierstore as through its default loader."""

import engines
import pytest
import torch
from engines import run, sim

MIB = 1 << 20
COMPILED = {"compilation_config": {"mode": 3, "backend": "inductor", "custom_ops": ["none"]}}


@pytest.mark.essential
def test_a_model_that_fits_is_only_read(child, llama, tmp_path):
    folder, _, want = llama
    assert child(run, folder, {}) == (want, [None])
    assert not (tmp_path / "cache").exists()


@pytest.mark.essential
def test_half_a_model_streams_and_the_next_start_finds_it_published(child, llama, tmp_path):
    folder, size, want = llama
    got, (first,) = child(run, folder, {"ram": size // 2})
    assert got == want
    assert "leased in its turn" in first["summary"]
    assert first["ram_peak_bytes"] <= size // 2

    entries = {path: path.stat().st_ino for path in (tmp_path / "cache").rglob("*") if path.stat().st_size > MIB}
    got, (second,) = child(run, folder, {"ram": size // 2})
    assert got == want
    assert entries == {path: path.stat().st_ino for path in entries}
    assert second["nvme_bytes"] < first["nvme_bytes"] - size * 3 // 4


def test_a_worker_that_has_set_its_title_still_has_its_environment(llama, tmp_path, monkeypatch):
    folder, size, want = llama
    monkeypatch.delenv("TIERSTORE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    assert engines.run_afresh(folder, {"ram": size // 2})[0] == engines.close_to(want)
    assert any((tmp_path / "tierstore").iterdir())


@pytest.mark.parametrize(
    ("share", "ram", "how"), [(1.2, 4, "all in place"), (0.5, 4, "cross the link"), (0.5, 0.25, "leased in its turn")]
)
def test_the_budgets_choose_the_placement(child, llama, share, ram, how):
    folder, size, want = llama
    got, (figures,) = child(run, folder, sim(size, share, ram=int(size * ram)))
    assert got == want
    assert how in figures["summary"]


def test_compiled_graphs_take_their_steps_and_are_kept_apart_from_a_plain_runs(child, tmp_path):
    size = child(engines.write_model, tmp_path, num_hidden_layers=4)
    want, _ = child(run, tmp_path, **COMPILED)
    for share in (0.6, 0.85):
        got, (figures,) = child(run, tmp_path, sim(size, share), **COMPILED)
        # Around a step, the compiler may fuse and so round otherwise.
        assert got == [(token, pytest.approx(likeliest, abs=1e-5)) for token, likeliest in want]
        assert figures["schedule_passes"] >= 4


def test_a_model_with_wide_norms_compiles_and_streams(child, tmp_path):
    size = child(engines.write_model, tmp_path, "qwen3", hidden_size=4096, intermediate_size=256, num_hidden_layers=3)
    got, (figures,) = child(run, tmp_path, sim(size, 0.8), **COMPILED)
    assert got == [(token, pytest.approx(likeliest, abs=1e-4)) for token, likeliest in child(run, tmp_path)[0]]
    assert figures["schedule_passes"] >= 4


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "qwen3_moe",
            {"num_hidden_layers": 4, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
        ),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {}),  # 0.36 runs Llama and Qwen2 on transformers' code, and this on its own
    ],
)
def test_other_architectures_stream(child, tmp_path, family, changes):
    size = child(engines.write_model, tmp_path, family, **changes)
    assert child(run, tmp_path, sim(size, 0.6))[0] == child(run, tmp_path)[0]


def test_packed_weights_stream(child, tmp_path):
    size = child(engines.write_model, tmp_path, dtype=torch.bfloat16, hidden_size=512, intermediate_size=1024)
    cache = tmp_path / "cache"
    got, (figures,) = child(run, tmp_path, sim(size, 0.5, pack=True, cache_dir=str(cache)), dtype="bfloat16")
    assert got == child(run, tmp_path, dtype="bfloat16")[0]
    assert figures["kernel_launches"] > 0
    # The processed weights, raw and packed, and no packed checkpoint.
    assert sum(entry.stat().st_size for entry in cache.glob("*.entry")) < 1.75 * size


@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [
        ({"vrma": "1GiB"}, {}, "no setting 'vrma': did you mean 'vram'"),
        ({"ram": "1MiB"}, {}, "least budget that works"),
        ({"ram": "64MiB", "cache_size": "4MiB"}, {}, "CacheError"),
        ({"connect": True, "vram": "1GiB"}, {}, "give them to tierctl serve"),
        ({"ram": "64MiB"}, {"cpu_offload_gb": 1}, "--cpu-offload-gb moves the weights itself"),
    ],
)
def test_what_cannot_work_stops_the_start_with_its_cause(child, llama, settings, options, words):
    with pytest.raises(RuntimeError, match=words):
        child(run, llama[0], settings, **options)
