"""A model whose checkpoint changes gives the original logits, or an error that names the file."""

import re
import shutil

import pytest
import torch
from nn_models import budget, greedy, logits, nbytes, tokens

import tierstore


@pytest.fixture
def folder(change, saved, device, tmp_path):
    shutil.copytree(saved("llama", device), tmp_path / "m")
    change.prepare(saved("llama", device) / "model.safetensors", tmp_path / "m/model.safetensors")
    return tmp_path / "m"


def test_in_mid_generation(change, folder, load, device):
    model, plain = load(folder)
    ids = tokens(device)
    want = greedy(plain, ids)

    def after_a_token(input_ids, scores):
        if input_ids.shape[1] == ids.shape[1] + 1:
            change.apply()
            model.tierstore.sleep("nvme")
        return scores

    with change.outcome():
        torch.testing.assert_close(
            greedy(model, ids, logits_processor=[after_a_token]).logits, want.logits, rtol=0, atol=0
        )

    # A budget below a layer loads the model again, by its path.
    model.tierstore.store.set_budget(**budget(device, nbytes(plain.model.layers[0]) * 3 // 4))
    with pytest.raises(tierstore.Error, match=re.escape(str(change.path))):
        logits(model, ids)
    model.tierstore.close()  # refused while anything is leased


@pytest.mark.parametrize("change", ["replaced"], indirect=True)
def test_between_the_check_of_the_files_and_their_load(change, folder, device, monkeypatch):
    load = tierstore.Store.load

    def racing(store, path, **options):
        if options.get("groups"):
            change.apply()
        return load(store, path, **options)

    monkeypatch.setattr(tierstore.Store, "load", racing)
    with pytest.raises(tierstore.ChangedError, match=re.escape(str(change.path))):
        tierstore.from_pretrained(folder, device=device)
