"""Two ranks, each with a store of its own."""

import pytest
from engines import run


@pytest.fixture(scope="module")
def want(child, llama):
    return child(run, llama[0], tensor_parallel_size=2)[0]


def test_two_ranks_load_their_shares(child, llama, want):
    assert child(run, llama[0], {}, tensor_parallel_size=2) == (want, [None, None])


def test_two_ranks_stream_their_shares_under_a_budget_each(child, llama, want, socket):
    folder, size, _ = llama
    settings = {"device": "sim", "vram": size // 4, "socket": str(socket)}
    got, ranks = child(run, folder, settings, tensor_parallel_size=2)
    assert got == want
    assert {path.name for path in socket.parent.iterdir()} >= {socket.name, f"{socket.name}.1"}
    for figures in ranks:
        assert "cross the link" in figures["summary"]
        assert figures["vram_peak_bytes"] <= figures["vram_budget_bytes"] <= size // 4
        assert figures["ram_budget_bytes"] < 0.6 * child(default_ram)


def test_two_stages_of_a_pipeline_stream_their_layers(child, llama):
    folder, size, _ = llama
    got, stages = child(run, folder, {"device": "sim", "vram": size // 4}, pipeline_parallel_size=2)
    assert got == child(run, folder, pipeline_parallel_size=2)[0]
    assert ["cross the link" in figures["summary"] for figures in stages] == [True, True]


def default_ram():
    import tierstore

    with tierstore.Store("sim") as store:
        return store.stats()["ram_budget_bytes"]
