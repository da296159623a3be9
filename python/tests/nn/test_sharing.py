"""Budgets, several models in a store, threads, and the end of a model's life."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nn_models import assert_same, budget, greedy, logits, moved, nbytes, tokens, top

import tierstore


@pytest.fixture
def acquires(monkeypatch):
    calls, acquire = [], tierstore.Selection.acquire
    monkeypatch.setattr(tierstore.Selection, "acquire", lambda self: calls.append(self) or acquire(self))
    return calls


def test_leases_follow_the_budget(llama, device, acquires):
    model, plain = llama
    ids, layers = tokens(device), len(plain.model.layers)
    names = [group.name for group in model.tierstore.model.info.groups]
    assert names == ["model.embed_tokens", *(f"model.layers.{i}" for i in range(layers)), "model.norm", "lm_head"]

    def leases_a_pass(size):
        model.tierstore.store.set_budget(**budget(device, size))
        acquires.clear()
        assert torch.equal(logits(model, ids), logits(plain, ids))
        assert top(model.tierstore, "used") <= size
        return len(acquires)

    assert leases_a_pass(nbytes(plain) // 2) == layers + 3
    assert leases_a_pass(2 * nbytes(plain)) == 1
    before = moved(model.tierstore)
    assert leases_a_pass(2 * nbytes(plain)) == 1
    assert moved(model.tierstore) == before
    assert leases_a_pass(nbytes(plain.model.layers[0]) * 3 // 4) > 2 * layers
    assert leases_a_pass(2 * nbytes(plain)) == 1


def test_decoding_keeps_one_lease_unless_the_store_is_shared(saved, load, device, acquires):
    model, plain = load(saved("llama", device), share=2)
    ids = tokens(device)
    want = greedy(plain, ids).sequences
    assert torch.equal(greedy(model, ids).sequences, want)
    assert len(acquires) == 2  # the prompt, and all that follows

    def interrupt(input_ids, scores):
        if input_ids.shape[1] > ids.shape[1]:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        greedy(model, ids, logits_processor=[interrupt])
    model.tierstore.sleep("nvme")  # refused while anything is leased
    assert torch.equal(model.lm_head.weight, plain.lm_head.weight)

    acquires.clear()
    with tierstore.Store(device) as store:
        assert torch.equal(greedy(tierstore.from_pretrained(saved("llama", device), store=store), ids).sequences, want)
    assert len(acquires) == 4


def test_a_budget_below_a_layer_goes_down_to_its_children(saved, load, device):
    model, plain = load(saved("llama", device), share=0.12)
    assert top(model.tierstore, "budget") < nbytes(plain.model.layers[0])
    assert_same(model, plain, tokens(device))


def test_a_budget_below_one_weight_is_refused_with_the_least_that_works(saved, load, device):
    with pytest.raises(tierstore.TooLargeError) as refusal:
        load(saved("llama", device), share=0.05)
    model = tierstore.from_pretrained(saved("llama", device), device=device, **budget(device, refusal.value.needed))
    assert logits(model, tokens(device)).isfinite().all()


@pytest.mark.parametrize("share", [0.35, 1.2])
def test_models_and_threads_share_a_store(share, saved, load, device):
    folders = [saved(family, device) for family in ("llama", "mixtral", "qwen3_moe")]
    plains = [load(folder)[1] for folder in folders]
    size = int(share * max(map(nbytes, plains)))
    with tierstore.Store(device, **budget(device, size)) as store:
        models = [tierstore.from_pretrained(folder, store=store) for folder in folders]
        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(lambda i: logits(models[i % 3], tokens(device)), range(18), timeout=120))
        for i, result in enumerate(results):
            torch.testing.assert_close(result, logits(plains[i % 3], tokens(device)), rtol=0, atol=1e-5)
        assert top(models[0].tierstore, "peak") <= size


def test_sleep_and_wake(saved, load, device):
    model, plain = load(saved("llama", device), share=2)
    model.tierstore.wake()
    assert top(model.tierstore, "used") >= nbytes(plain)
    model.tierstore.sleep("nvme")
    assert top(model.tierstore, "used") == 0
    assert_same(model, plain, tokens(device))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_dropping_a_model_frees_it_at_once(family, saved, device):
    used = "vram_used_bytes" if device == "cuda" else "ram_used_bytes"
    with tierstore.Store(device) as store:
        gc.disable()
        try:
            shared = tierstore.from_pretrained(saved(family, device), store=store)
            alone = tierstore.from_pretrained(saved(family, device), device=device)
            its_store = weakref.ref(alone.tierstore.store)
            logits(shared, tokens(device))
            greedy(alone, tokens(device))
            assert store.stats()[used] > 0
            del shared, alone
            assert store.stats()[used] == 0
            assert its_store() is None
        finally:
            gc.enable()


def test_a_closed_model_says_so(llama, device):
    model, _ = llama
    with model.tierstore as handle:
        logits(model, tokens(device))
    assert handle.store.closed
    with pytest.raises(tierstore.ClosedError):
        logits(model, tokens(device))


def test_the_simulated_device_serves_the_cpu(saved):
    folder = saved("mixtral", "cpu")
    plain = tierstore.from_pretrained(folder, device="cpu")
    assert_same(tierstore.from_pretrained(folder, device="sim", vram=nbytes(plain) // 2), plain, tokens("cpu"))


def test_save_pretrained_writes_the_weights(llama, load, device, tmp_path):
    model, plain = llama
    model.save_pretrained(tmp_path / "copy")
    assert_same(load(tmp_path / "copy")[1], plain, tokens(device))
