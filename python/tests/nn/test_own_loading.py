"""A plain module that is attached ends as its own `load_state_dict` leaves it."""

import copy
import functools

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tierstore
from tierstore.nn._convert import recipe


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.register_buffer("gain", torch.ones(16, device="cpu"), persistent=False)
        self.extras = {}

    def forward(self, x):
        return self.second(self.first(x)) * self.gain


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def file(tmp_path):
    return tmp_path / "net.safetensors"


@pytest.fixture
def attach(file, device, cache):
    return lambda module, **options: tierstore.attach(module, file, device=device, cache_dir=cache, **options)


@pytest.fixture
def both(file, attach, device):
    """Load the tensors into two modules, compare their outputs, and return the attached one and the plain one."""

    def load(build, tensors, built_on="cpu", shape=(3, 16)):
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
        torch.manual_seed(1)
        plain = build()
        plain.load_state_dict(load_file(file))
        torch.manual_seed(1)
        with torch.device(built_on):
            module = build()
        attach(module)
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(module(x), plain.to(device).eval()(x))
        return module, plain

    return load


def streamed(module):
    return {name for name, parameter in module.named_parameters() if repr(parameter).startswith("streamed")}


def with_post_hook(hook):
    def run(module, _):
        hook(module)

    def build():
        net = Net()
        net.register_load_state_dict_post_hook(run)
        return net

    return build


def iterate(net):
    for _ in range(40):
        net.gain = net.first.weight @ net.gain
        net.gain = net.gain / net.gain.norm()


POST_HOOKS = {
    "derives a buffer": lambda net: setattr(net, "gain", net.first.weight.norm(dim=1)),
    "fills a buffer": lambda net: net.gain.copy_(net.first.weight[2]),
    "reads a number": lambda net: net.gain.fill_(net.first.weight.max().item()),
    "reads through numpy": lambda net: net.gain.fill_(float(net.first.weight.detach().numpy().sum())),
    "selects by value": lambda net: net.gain.fill_(net.first.weight[net.first.weight > 0].mean()),
    "iterates": iterate,
    "scales a weight": lambda net: net.first.weight.mul_(3),
    "normalises a weight": lambda net: net.first.weight.div_(net.first.weight.norm(dim=1, keepdim=True)),
    "zeroes a row": lambda net: net.first.weight.data[3].zero_(),
    "writes through a transpose": lambda net: net.first.weight.t()[:4].add_(torch.arange(16.0)),
    "writes to a copy": lambda net: net.first.weight.t().contiguous().zero_(),
    "assigns data": lambda net: setattr(net.first.weight, "data", net.second.weight.data.flip(0)),
    "transposes in place": lambda net: net.first.weight.t_(),
    "assigns a parameter": lambda net: setattr(net.first, "weight", nn.Parameter(net.first.weight.tril())),
    "ties": lambda net: setattr(net.second, "weight", net.first.weight),
}


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
@pytest.mark.parametrize("hook", POST_HOOKS.values(), ids=POST_HOOKS)
def test_a_hook_after_loading(hook, built_on, both):
    module, plain = both(with_post_hook(hook), Net().state_dict(), built_on)
    assert streamed(module) == dict(plain.named_parameters()).keys()
    assert type(module.gain) is torch.Tensor


def test_a_random_write_happens_once(both):
    module, _ = both(with_post_hook(lambda net: net.first.bias[:4].normal_()), Net().state_dict())
    assert streamed(module) == {"first.weight", "second.weight", "second.bias"}


def test_what_a_hook_keeps_anywhere_stays_right(both):
    kept = []

    def keep(net):
        net.extras["sums"] = (net.first.weight.sum(0), 1)
        kept.append(net.first.weight * 2)

    module, plain = both(with_post_hook(keep), Net().state_dict())
    assert type(module.extras["sums"][0]) is torch.Tensor
    assert torch.equal(module.extras["sums"][0], plain.extras["sums"][0].cpu())
    assert torch.equal(kept[1] + 1, kept[0] + 1)


def test_a_hook_that_reads_one_weight_reads_no_other(both, monkeypatch):
    read, make = [], recipe.Read.make
    monkeypatch.setattr(recipe.Read, "make", lambda self, files: read.append(self.tensor) or make(self, files))
    both(with_post_hook(POST_HOOKS["derives a buffer"]), Net().state_dict())
    assert read == ["first.weight"]


class Fused(Net):
    """Its files hold the first weight in two halves, and the second in FP8 with a scale."""

    def _load_from_state_dict(self, state, prefix, metadata, strict, missing, *rest):
        weight = self.first.weight
        weight[:8] = state.pop("top")
        weight[8:].copy_(state.pop("bottom"))
        state["first.weight"] = weight
        state["second.weight"] = state["second.weight"].float() * state.pop("second.weight_scale")
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_an_override_that_fuses_and_scales(built_on, both):
    tensors = Net().state_dict()
    tensors["top"], tensors["bottom"] = (half.clone() for half in tensors.pop("first.weight").chunk(2))
    tensors["second.weight"] = torch.randn(16, 16).to(torch.float8_e4m3fn)
    module, _ = both(Fused, tensors | {"second.weight_scale": torch.tensor(0.25)}, built_on)
    assert len(streamed(module)) == 4


def test_conversions_with_other_constants_are_not_confused(file, attach):
    save_file((source := Net()).state_dict(), file)
    for change in (2.0, 3.0):
        gains = torch.ones(16).index_fill(0, torch.tensor(8), change)
        module = attach(with_post_hook(lambda net, gains=gains: net.first.weight.mul_(gains))())
        assert torch.equal(module.first.weight.cpu(), source.first.weight * gains)


class Stateful(Net):
    power = 1

    def get_extra_state(self):
        return torch.tensor([self.power])

    def set_extra_state(self, state):
        (self.power,) = state.tolist()
        self.gain.mul_(2)

    def forward(self, x):
        return self.second(self.first(x)) ** self.power


def test_extra_state(both):
    module, _ = both(Stateful, Net().state_dict() | {"_extra_state": torch.tensor([3])})
    assert module.power == 3


def test_extra_state_is_published_with_the_weights(device, cache):
    source = Stateful()
    source.power = 3
    later = Stateful().to("meta")
    with tierstore.Store(device, cache_dir=cache) as store:
        for module in (source, later):
            tierstore.attach(module, store=store, key="net").tierstore.close()
    assert later.power == 3


def test_a_view_of_a_weight_that_the_constructor_made_follows_it(both):
    def build():
        net = Net()
        net.gain = net.first.weight.detach()[5]
        return net

    both(build, Net().state_dict())


class Flat(nn.Module):
    """Its weights are halves of one tensor, and it computes with the given rows of that."""

    def __init__(self, rows):
        super().__init__()
        whole = torch.randn(32, 16)
        self.top, self.bottom, self.rows = nn.Parameter(whole[:16]), nn.Parameter(whole[16:]), whole[rows]

    def forward(self, x):
        return nn.functional.linear(x, self.rows.to(x.device))


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_a_view_follows_a_weight_that_is_part_of_a_larger_tensor(built_on, both):
    both(lambda: Flat(slice(18, 30, 2)), Flat(0).state_dict(), built_on)


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_a_tensor_that_spans_two_weights_is_refused(built_on, file, attach):
    save_file({"top": torch.ones(16, 16), "bottom": torch.ones(16, 16)}, file)
    with torch.device(built_on):
        module = Flat(slice(None))
    with pytest.raises(tierstore.UnsupportedError, match=r"\(32, 16\) that shares memory with bottom"):
        attach(module)


class Indirect(Net):
    """It reaches its weights by references that the constructor took."""

    def __init__(self):
        super().__init__()
        weight = self.first.weight
        self.steps = [lambda x: x @ weight.T, functools.partial(nn.functional.linear, weight=self.second.weight)]

    def forward(self, x):
        return self.steps[1](self.steps[0](x))


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_a_parameter_that_a_closure_holds_is_loaded(built_on, both):
    module, _ = both(Indirect, Net().state_dict(), built_on)
    assert len(streamed(module)) == 4
    with pytest.raises(tierstore.UnsupportedError, match=r"second\.weight"):
        module.steps[1].keywords["weight"].zero_()


def test_a_weight_that_keeps_some_of_its_first_values_can_be_made_again(both):
    kept = []

    def build():
        net = Net()
        net.register_load_state_dict_post_hook(lambda net, _: kept.append(net.first.weight * 1))
        net._register_load_state_dict_pre_hook(
            lambda state, *_: state.update({"first.weight": state["first.weight"] + net.first.weight})
        )
        return net

    both(build, Net().state_dict())
    assert torch.equal(kept[1] + 0, kept[0])


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_old_names_of_weight_norm(built_on, both):
    tensors = {"0.weight_g": torch.rand(16, 1), "0.weight_v": torch.randn(16, 16), "0.bias": torch.randn(16)}
    module, _ = both(lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))), tensors, built_on)
    assert len(streamed(module)) == 3


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_a_batch_norm_from_before_it_counted_batches(built_on, both):
    tensors = {name: torch.rand(16) for name in ("weight", "bias", "running_mean", "running_var")}
    both(lambda: nn.BatchNorm1d(16), tensors, built_on)


@pytest.mark.parametrize("name", ["head.weight", "first.input_scale", "logit_scale", "first.layer_scale.gamma"])
def test_an_unused_tensor_is_named(name, file, attach):
    save_file((source := Net()).state_dict() | {name: torch.ones(1)}, file)
    with pytest.warns(UserWarning, match=f"ignored: {name}$"):
        module = attach(Net())
    assert torch.equal(module.first.weight.cpu(), source.first.weight)


MODIFIERS = "weight_scale weight_scale_inv scale_weight weight_zero_point scales qzeros SCB weight.absmax lora_A.weight"


@pytest.mark.parametrize("name", MODIFIERS.split())
def test_an_unused_tensor_that_changes_a_weight_is_refused(name, file, attach):
    save_file(Net().state_dict() | {f"first.{name}": torch.ones(1)}, file)
    with pytest.raises(tierstore.UnsupportedError, match=f"first.{name}, which"):
        attach(Net())


def test_scales_that_are_kept_apart_from_narrow_weights_are_refused(file, attach):
    narrow = {"first.weight": torch.ones(16, 16, dtype=torch.int8), "scales.first": torch.ones(1)}
    save_file(Net().state_dict() | narrow, file)
    with pytest.raises(tierstore.UnsupportedError, match=r"scales\.first"):
        attach(Net())


@pytest.mark.parametrize("name", ["weight_sf", "weightScale", "weight.exponent"])
def test_whatever_is_named_after_a_narrow_weight_is_refused(name, file, attach):
    narrow = {"first.weight": torch.ones(16, 16).to(torch.float8_e4m3fn), f"first.{name}": torch.ones(1)}
    save_file(Net().state_dict() | narrow, file)
    with pytest.raises(tierstore.UnsupportedError, match=f"first.{name}, which"):
        attach(Net())


@pytest.mark.filterwarnings("error:the module has no place")
@pytest.mark.parametrize("fault", ["scale", "budget", "warning"])
def test_a_refused_module_is_left_as_it_was(fault, file, attach, device):
    extra = {"scale": {"first.weight_scale": torch.ones(1)}, "warning": {"other": torch.ones(1)}}.get(fault, {})
    module = Stateful()
    module.third = nn.Linear(2048, 2048)
    module.register_load_state_dict_post_hook(lambda net, _: net.extras.update(seen=net.first.weight.mul_(2)))
    before, parameters = copy.deepcopy(module), list(module.parameters())
    changed = {name: tensor + 2 for name, tensor in module.state_dict().items()}
    save_file(changed | extra, file)
    limit = {"vram" if device == "cuda" else "ram": "8MiB"} if fault == "budget" else {}
    with pytest.raises((tierstore.UnsupportedError, tierstore.TooLargeError, UserWarning)):
        attach(module, **limit)
    assert all(now is then for now, then in zip(module.parameters(), parameters, strict=True))
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(module.gain, before.gain)
    assert (module.extras, module.training) == ({}, True)


def test_a_buffer_that_nothing_computes_is_refused_with_the_remedy(file, attach):
    save_file(Net().state_dict(), file)
    with pytest.raises(tierstore.CheckpointError, match=r"gain.*init_empty_weights"):
        attach(Net().to("meta"))


def test_timm_computes_its_buffers(both):
    timm = pytest.importorskip("timm")

    def build():
        sizes = {"img_size": 64, "window_size": 4, "embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2)}
        return timm.create_model("swin_tiny_patch4_window7_224", **sizes)

    both(build, build().state_dict(), "meta", (1, 3, 64, 64))
