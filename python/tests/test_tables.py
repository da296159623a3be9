import pytest
import torch
from safetensors.torch import save_file

import tierstore

MIB = 1 << 20


@pytest.fixture(scope="module")
def experts():
    torch.manual_seed(0)
    return {f"layers.{i}.experts.{name}": torch.randn(16, 256, 512) for i in range(2) for name in ("up", "down")}


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request, experts, tmp_path):
    save_file(experts, tmp_path / "m.safetensors")
    with tierstore.Store(request.param, vram=12 * MIB, ram=64 * MIB) as store:
        yield store.load(tmp_path / "m.safetensors")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("chosen", [[[3, 9], [9, -1]], [list(range(16))]])
def test_each_choice_gets_a_slot_with_its_expert_in_one_wave(model, experts, chosen, dtype):
    with model.expert_table() as table:
        for layer in (0, 1, 0):
            stacks = {stack.name: stack.torch() for stack in table.stacks(layer)}
            choices = torch.tensor(chosen, dtype=dtype, device=next(iter(stacks.values())).device)
            served = torch.zeros_like(choices)
            for wave in range(table.waves(layer, choices.numel())):
                slots = table.fetch(layer, choices, wave)
                served += (here := slots >= 0)
                assert torch.equal(table.slot_map(layer).torch()[choices[here]], slots[here].int())
                for name, stack in stacks.items():
                    assert torch.equal(stack[slots[here]].cpu(), experts[name][choices[here].cpu()])
            assert torch.equal(served == 1, choices >= 0)
        assert model.store.stats()["expert_misses"] >= 4


def test_misuse_is_refused(model):
    with model.expert_table() as table:
        device = table.slot_map(0).torch().device
        with pytest.raises(tierstore.ArgumentError, match="int32 or int64"):
            table.fetch(0, torch.zeros(2, device=device))
        with pytest.raises(tierstore.ArgumentError, match="pass a tensor"):
            table.fetch(0, [1, 2])
        with pytest.raises(tierstore.ArgumentError, match="must be contiguous"):
            table.fetch(0, torch.arange(4, device=device)[::2], stream=0)
        for describe, layer in ((table.stacks, 2), (table.slot_map, -1)):
            with pytest.raises(tierstore.ArgumentError, match=f"no layer {layer}"):
                describe(layer)
        assert table.fetch(0, torch.tensor([16], device=device)).tolist() == [-1]
        with pytest.raises(tierstore.ArgumentError, match="name no expert"):
            table.fetch(0, torch.tensor([1], device=device))
    with pytest.raises(tierstore.ClosedError, match="table is closed"):
        table.join()
    with pytest.raises(tierstore.ArgumentError, match="one for each"):
        model.expert_table([["layers.0.experts.0"]], joined=[])
