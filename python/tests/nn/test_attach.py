"""Any module can be attached, and its weights are safe from whatever it does with them."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from nn_models import MIB, assert_same, budget, nbytes, tokens, top
from safetensors.torch import save_file
from torch import nn

import tierstore
from tierstore.nn import _compat


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.linear = nn.Linear(width, width)
        self.misuse = None

    def forward(self, x):
        x = self.linear(x + self.attention(x, x, x)[0])
        return self.misuse(self, x) if self.misuse else x


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.offset = nn.Parameter(torch.randn(width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(8))
        self.head = nn.Linear(width, width)
        self.head.weight = self.blocks[0].linear.weight
        self.register_buffer("scale", torch.rand(()))

    def forward(self, x):
        x = x + self.offset
        for block in self.blocks:
            x = block(x)
        return nn.functional.linear(self.head(x), self.blocks[3].linear.weight[:5]) * self.scale


@pytest.fixture
def width(device):
    return 512 if device == "cuda" else 128


@pytest.fixture
def plain(width, device):
    return Net(width).to(device).eval()


@pytest.fixture
def x(width, device):
    with torch.no_grad():
        yield torch.randn(2, 3, width, device=device)


@pytest.fixture
def store(plain, device, cache):
    return tierstore.Store(device, cache_dir=cache, **budget(device, nbytes(plain) // 2))


@pytest.fixture(params=["streamed", "resident"])
def net(request, plain, store, device):
    if request.param == "resident":
        store.set_budget(**budget(device, 2 * nbytes(plain)))
    return tierstore.attach(copy.deepcopy(plain), store=store)


def save(module, path, **changes):
    tensors = {name: tensor.cpu().clone() for name, tensor in module.state_dict().items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    return path


@pytest.mark.parametrize("built_on", ["meta", "cpu"])
def test_a_checkpoint_replaces_the_weights(built_on, plain, store, x, width, tmp_path):
    path = save(plain, tmp_path / "net.safetensors", **{"head.weight": None, "offset": plain.offset.cpu().double()})
    with torch.device(built_on):
        net = Net(width)
    assert tierstore.attach(net, path, store) is net
    assert torch.equal(net(x), plain(x))
    assert top(net.tierstore, "peak") <= nbytes(plain) // 2


@pytest.mark.parametrize(("value", "fault"), [(None, "is missing"), (torch.ones(3), r"is \(3,\) there")])
def test_a_checkpoint_that_does_not_fit_leaves_the_module_alone(value, fault, plain, store, x, tmp_path):
    want = plain(x)
    with pytest.raises(tierstore.CheckpointError, match=f"head.bias {fault}"):
        tierstore.attach(plain, save(plain, tmp_path / "net.safetensors", **{"head.bias": value}), store)
    assert torch.equal(plain.train().eval()(x), want)


@pytest.mark.filterwarnings("error:.*streams whole layers")
def test_a_warning_that_is_made_an_error_leaves_the_module_alone(plain, x, device):
    plain.experts = nn.Linear(2, 2)
    want = plain(x)
    with pytest.raises(UserWarning, match="ExpertsInterface"):
        tierstore.attach(plain, device=device)
    assert torch.equal(plain.train().eval()(x), want)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs PyTorch's 4-bit floats")
def test_four_bit_floats_keep_their_shape_and_bytes(store):
    def holding(pairs):
        module = nn.Module()
        module.weight = nn.Parameter(pairs.view(torch.float4_e2m1fn_x2), requires_grad=False)
        return module

    pairs = torch.arange(24, dtype=torch.uint8).view(3, 8)
    for source in (pairs, pairs.to("meta")):
        with tierstore.attach(module := holding(source), store=store, key="f4").tierstore as handle:
            assert handle.model.info.tensors["weight"].shape == (3, 16)
            assert torch.equal(module.weight.view(torch.uint8).clone().cpu(), pairs)


def test_published_weights_are_found_by_key(plain, store, x, width):
    with torch.device("meta"):
        later = Net(width)
    with pytest.raises(tierstore.NotFoundError, match="attach it again"):
        tierstore.attach(later, store=store, key="net")
    with pytest.raises(tierstore.ArgumentError, match="meta device"):
        tierstore.attach(later, store=store)

    tierstore.attach(Net(width), store=store, key="net").tierstore.close()
    first = tierstore.attach(copy.deepcopy(plain), store=store, key="net")
    assert torch.equal(first(x), plain(x))
    first.tierstore.close()
    assert torch.equal(tierstore.attach(later, store=store, key="net")(x), plain(x))


@pytest.mark.parametrize("end", ["close", "with", "drop"])
def test_weights_with_no_key_leave_the_cache_folder_with_their_module(end, plain, store, x, cache):
    net = tierstore.attach(copy.deepcopy(plain), store=store)
    assert torch.equal(net(x), plain(x))
    assert len(list(cache.glob("*.entry"))) == 1
    if end == "close":
        net.tierstore.close()
    elif end == "with":
        net.tierstore.__exit__()
    else:
        del net
    assert not list(cache.glob("*.entry"))


def test_a_module_never_takes_what_was_published_over_its_key(plain, store, x, width):
    first = tierstore.attach(copy.deepcopy(plain), store=store, key="net")
    tierstore.attach(Net(width), store=store, key="net").tierstore.close()
    assert torch.equal(first(x), plain(x))
    first.tierstore._streamers[0].lender._stale = True  # as after a write, or a budget that needs other groups
    with pytest.raises(tierstore.ChangedError, match="other weights"):
        first(x)


def test_a_transformers_model_is_attached_through_its_own_mapping(saved, device, cache):
    folder = saved("mixtral", device)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    tierstore.attach(model, folder, device=device, cache_dir=cache, **budget(device, nbytes(plain) // 2))
    assert_same(model, plain, tokens(device), 1e-5)


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_a_recurrent_module_keeps_its_own_list_of_weights(device, cache):
    plain, x = nn.LSTM(16, 16, num_layers=2).to(device).eval(), torch.randn(5, 2, 16, device=device)
    lstm = tierstore.attach(copy.deepcopy(plain), device=device, cache_dir=cache, **budget(device, 16 * MIB))
    for _ in range(2):
        torch.testing.assert_close(lstm(x)[0], plain(x)[0])


def test_weights_read_between_calls_are_right_and_stay_so(net, plain, x):
    weight, want = net.blocks[1].linear.weight, plain.blocks[1].linear.weight
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.device) == (want.shape, want.dtype, want.device)
    view, on_cpu, state = weight.t()[2:].chunk(2)[1], weight.cpu(), net.state_dict()
    net(x)
    net.tierstore.sleep("nvme")
    assert torch.equal(view, want.t()[2:].chunk(2)[1])
    assert torch.equal(on_cpu, want.cpu())
    assert weight[0].tolist() == want[0].tolist()
    assert torch.equal(pickle.loads(pickle.dumps(weight)), want)
    torch.testing.assert_close(state, plain.state_dict(), rtol=0, atol=0, check_device=False)
    assert state["head.weight"] is state["blocks.0.linear.weight"]
    with pytest.raises(tierstore.UnsupportedError, match=r"blocks\.1\.linear\.weight"):
        weight.data_ptr()


def test_a_module_reads_the_weight_of_a_child_that_it_never_calls(net, plain, x, device):
    attention = plain.blocks[0].attention
    net.tierstore.store.set_budget(**budget(device, 2 * attention.in_proj_weight.nbytes))
    assert torch.equal(net(x), plain(x))
    net = tierstore.attach(copy.deepcopy(plain), store=net.tierstore.store)
    assert "blocks.0.attention.out_proj" in [group.name for group in net.tierstore.model.info.groups]
    torch.testing.assert_close(net(x), plain(x))


def test_a_view_that_is_returned_stays_right(net, plain, x):
    net.blocks[1].misuse = lambda block, _: {"rows": block.linear.weight[:2]}
    returned = net.blocks[1](x)["rows"]
    net.tierstore.sleep("nvme")
    assert torch.equal(returned, plain.blocks[1].linear.weight[:2])


@pytest.mark.parametrize("keep", [lambda w: w, lambda w: w.t(), lambda w: w.data, lambda w: w.detach()[1]])
def test_a_view_that_is_saved_raises_by_name(keep, net, plain, x):
    kept = []
    net.blocks[1].misuse = lambda block, x: kept.append(keep(block.linear.weight)) or x
    for _ in range(2):
        assert torch.equal(net(x), plain(x))
    if _compat.forbid_access or isinstance(kept[0], nn.Parameter):
        with pytest.raises(RuntimeError, match=r"blocks\.1\.linear\.weight"):
            kept[0].sum()
    else:  # on this build it keeps its lease instead
        assert torch.equal(kept[0], keep(plain.blocks[1].linear.weight))


EXPORTS = {
    "numpy": lambda w: w.detach().numpy(),
    "of a view": lambda w: np.asarray(w.data.t()).T,
    "dlpack": np.from_dlpack,
}


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_an_array_that_is_saved_holds_its_lease_until_it_is_deleted(export, net, plain, x):
    kept = []
    net.blocks[1].misuse = lambda block, x: kept.append(export(block.linear.weight)) or x
    net(x)
    net.blocks[1].misuse = None
    assert torch.equal(net(x), plain(x))
    with pytest.raises(tierstore.LeasedError, match=r"blocks\.|offset"):
        net.tierstore.sleep("nvme")
    np.testing.assert_array_equal(kept.pop(), plain.blocks[1].linear.weight.detach())
    net.tierstore.sleep("nvme")


@pytest.mark.parametrize("device", ["cpu"])
def test_an_array_that_is_saved_outlives_a_failed_call_and_its_model(plain, x):
    def fail(block, x):
        kept.append(block.linear.weight.detach().numpy())
        raise ValueError("failed")

    kept, net = [], tierstore.attach(copy.deepcopy(plain), device="cpu", ram=nbytes(plain) // 2)
    net.blocks[1].misuse = fail
    with pytest.raises(ValueError, match="failed"), net.tierstore:
        net(x)
    del net
    np.testing.assert_array_equal(kept[0], plain.blocks[1].linear.weight.detach())


WRITES = {
    "in place": lambda w: w.add_(1),
    "through data": lambda w: w.data.add_(1),
    "through a view": lambda w: w[0].zero_(),
    "by index": lambda w: w.data.__setitem__(0, 1.0),
    "as out": lambda w: torch.add(w, 1, out=w.data),
    "replacing data": lambda w: setattr(w, "data", w + 1),
}


@pytest.mark.parametrize("leased", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_refused_by_name_and_changes_nothing(write, leased, net, plain, x):
    def misuse(block, x):
        write(block.linear.weight)
        return x

    net.blocks[1].misuse = misuse
    with pytest.raises(tierstore.UnsupportedError, match=r"writing to blocks\.1\.linear\.weight"):
        net(x) if leased else misuse(net.blocks[1], x)
    net.blocks[1].misuse = None
    assert torch.equal(net.blocks[1](x), plain.blocks[1](x))
    assert torch.equal(net(x), plain(x))


@pytest.mark.parametrize("device", ["cpu"])
def test_a_write_changes_nothing_though_a_close_was_refused(net, plain, x):
    kept = []
    net.blocks[1].misuse = lambda block, x: kept.append(block.linear.weight.data.add_(1)) or x
    with pytest.raises(tierstore.UnsupportedError, match="writing to"):
        net(x)
    with pytest.raises(tierstore.LeasedError):
        net.tierstore.close()
    kept.clear()
    net.blocks[1].misuse = None
    assert torch.equal(net.blocks[1](x), plain.blocks[1](x))


@pytest.mark.parametrize("end", ["close", "__exit__"])
def test_a_closed_module_is_not_loaded_again_for_a_smaller_budget(end, plain, store, x, device):
    net = tierstore.attach(copy.deepcopy(plain), store=store, key="net")
    getattr(net.tierstore, end)()
    store.set_budget(**budget(device, nbytes(plain.blocks[0])))
    with pytest.raises(tierstore.ClosedError):
        net(x)


def test_a_parameter_that_is_replaced_is_used(net, plain, x):
    for module in (net, plain):
        module.blocks[2].linear.bias = nn.Parameter(torch.ones_like(plain.offset))
    assert torch.equal(net(x), plain(x))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_releases_the_leases(error, net, plain, x):
    def fail(block, x):
        raise error

    net.blocks[4].misuse = fail
    with pytest.raises(error):
        net(x)
    net.tierstore.sleep("nvme")  # refused while anything is leased
    assert torch.equal(net.blocks[4].linear.weight, plain.blocks[4].linear.weight)
    net.blocks[4].misuse = None
    assert torch.equal(net(x), plain(x))
