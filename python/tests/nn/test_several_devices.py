"""Modules on one of a store's several devices."""

import copy

import pytest
import torch
import transformers
from nn_models import aligned, assert_same, tokens

import tierstore


@pytest.fixture
def pair(device):
    return "cuda:0,cuda:0" if device == "cuda" else "sim:0,sim:1"


def uploaded(store):
    return [store.on(name).stats()["bytes_uploaded"] > 0 for name in store.devices]


@pytest.mark.parametrize("connected", [False, True])
def test_a_model_runs_on_the_device_that_it_names(saved, device, pair, connected, tmp_path_factory):
    folder, socket = saved("llama", device), tmp_path_factory.mktemp("run") / "s"
    plain = aligned(transformers.AutoModelForCausalLM.from_pretrained(folder).to(device))
    with tierstore.Store(pair, socket=socket) as store:
        second = store.devices[1]
        given = tierstore.connect(socket, second) if connected else store
        model = tierstore.from_pretrained(folder, store=given, device=second)
        with model.tierstore:
            assert_same(model, plain, tokens(device))
        assert uploaded(store) == [False, True]


@pytest.mark.parametrize("named", [False, True])
def test_attach_takes_the_named_device_or_else_the_first(device, pair, named):
    plain, x = torch.nn.Linear(64, 64).to(device), torch.ones(2, 64, device=device)
    with tierstore.Store(pair) as store, torch.no_grad():
        module = tierstore.attach(copy.deepcopy(plain), store=store, device=store.devices[1] if named else None)
        with module.tierstore:
            module.tierstore.wake()
            assert torch.equal(module(x), plain(x))
        assert uploaded(store) == [not named, named]


def test_a_module_takes_one_device():
    with pytest.raises(tierstore.ArgumentError, match="runs on one device"):
        tierstore.attach(torch.nn.Linear(4, 4), device="sim:0,sim:1")
