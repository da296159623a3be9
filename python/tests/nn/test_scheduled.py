"""Modules that move to a schedule by themselves, and those that are loaded for graphs."""

import copy
import gc
import warnings

import pytest
import torch
import transformers
from nn_models import MIB, aligned, assert_same, greedy, logits, nbytes, tokens
from torch import nn

import tierstore
from tierstore.nn import _compat

pytestmark = pytest.mark.skipif(not _compat.forbid_access, reason="this build of PyTorch gets no schedules")
gpu = pytest.mark.gpu


@pytest.fixture
def store(device):
    """Opens a store that has VRAM, be it simulated."""
    stores = []

    def open_store(vram, **options):
        stores.append(tierstore.Store("sim" if device == "cpu" else device, vram, 512 * MIB, **options))
        return stores[-1]

    yield open_store
    for each in stores:
        each.__exit__()


@pytest.fixture
def llamas(saved, store, device):
    def both(share=0.5, pack=False, graphs=False, **options):
        folder = saved("llama", "cuda" if pack else device)  # a decoder needs some megabytes to work in
        plain = aligned(transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(device))
        own = store(int(nbytes(plain) * share), pack=pack)
        return tierstore.from_pretrained(folder, store=own, graphs=graphs, **options), plain

    return both


def figure(model, name="schedule_passes"):
    return model.tierstore.stats()[name]


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x, trick=None):
        h = self.up(self.norm(x))
        return x + self.down(trick(self, h) if trick else h)


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(Layer(width) for _ in range(8))

    def forward(self, x, order=range(8), trick=None):
        for i in order:
            x = self.layers[i](x, trick)
        return x


@pytest.fixture
def nets(store, device):
    """Return a streamed net, a function that compares a call of it with the plain one's, and its input."""

    def make(share=0.5, graphs=False):
        torch.manual_seed(0)
        width = 1024 if device == "cuda" else 256
        plain = Net(width).eval()
        net = tierstore.attach(copy.deepcopy(plain), store=store(int(nbytes(plain) * share)), graphs=graphs)
        x, plain = torch.randn(3, width, device=device), plain.to(device)

        def same(times=1, **options):
            for _ in range(times):
                with torch.no_grad():
                    assert torch.equal(net(x, **options), plain(x, **options))

        return net, same, x

    return make


@pytest.mark.parametrize("pack", [False, True])
def test_a_model_moves_to_a_schedule_once_its_order_repeats(llamas, device, pack):
    model, plain = llamas(pack=pack, dtype=torch.bfloat16)
    if pack:
        model.tierstore.model.pack()
    assert_same(model, plain, tokens(device))
    assert figure(model) == 3
    before = figure(model, "bytes_uploaded")
    logits(model, tokens(device))
    assert 0 < figure(model, "bytes_uploaded") - before < nbytes(plain) * (0.45 if pack else 0.7)


@pytest.mark.parametrize("order", [range(7, -1, -1), [0, 1, 5, 6], [0, 1, 2, 2, 3]])
def test_and_back_to_leases_when_it_does_not(nets, order):
    net, same, _ = nets()
    same(4)
    same(order=order)
    assert (figure(net), figure(net, "scheduled_bytes")) == (2, 0)
    same(8, order=order)
    assert figure(net) > 2


def test_an_order_that_never_repeats_gets_no_schedule(nets):
    net, same, _ = nets()
    for n in range(12):
        same(order=[(n + 3 * i) % 8 for i in range(8)])
    assert figure(net, "schedule_bytes_uploaded") == 0


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    "trick",
    [lambda layer, h: h @ layer.down.weight, lambda layer, h: h @ layer.up.weight.t(), lambda layer, h: layer.up(h)],
    ids=["ahead", "behind", "twice"],
)
def test_a_weight_that_is_read_out_of_turn_has_its_values(nets, trick, graphs):
    net, same, _ = nets(graphs=graphs)
    same(3)
    same(trick=trick)
    same(9, trick=trick)  # and then it is learned
    read = figure(net, "nvme_bytes")
    same(2, trick=trick)
    assert figure(net, "scheduled_bytes") > 0
    assert figure(net, "nvme_bytes") == read


@pytest.mark.parametrize("graphs", [False, True])
def test_a_write_or_a_kept_view_is_an_error_and_harms_no_later_call(nets, graphs):
    net, same, x = nets(graphs=graphs)
    kept = []
    for layer in net.layers:
        same(12)
        hook = layer.up.register_forward_hook(lambda module, *_: kept.append(module.weight[1:]))
        same()
        hook.remove()
        with pytest.raises(RuntimeError, match=r"up\.weight was kept"):
            kept.pop().sum()
        hook = layer.up.register_forward_hook(lambda module, *_: module.weight.zero_() is None or None)
        with pytest.raises(tierstore.UnsupportedError, match="writing to"):
            net(x)
        hook.remove()
    same(2)


def test_a_call_that_fails_half_way_harms_no_later_one(nets):
    net, same, x = nets()
    same(3)
    with pytest.raises(IndexError):
        net(x, order=[0, 1, 2, 8])
    same()
    assert figure(net) == 2


def test_a_schedule_yields_between_calls(nets, layers_file):
    net, same, _ = nets()
    store = net.tierstore.store
    budget = store.stats()["vram_budget_bytes"]
    other = tierstore.attach(nn.Linear(256, 256), store=store)

    for disturb in (
        lambda: other(torch.ones(256, device=other.weight.device)),
        net.tierstore.sleep,
        lambda: store.set_budget(vram=budget * 3 // 4),
    ):
        while not figure(net, "scheduled_bytes"):
            same()
        disturb()
        assert figure(net, "scheduled_bytes") == 0
        same()
    while not figure(net, "scheduled_bytes"):
        same()
    other.tierstore.close()
    net.tierstore.close()
    assert figure(other, "vram_leased_bytes") + figure(other, "ram_leased_bytes") == 0


def test_no_schedule_is_made_once_the_budget_has_grown_to_fit(nets):
    net, same, _ = nets()
    same(2)
    net.tierstore.store.set_budget(vram=figure(net, "vram_budget_bytes") * 4)
    same(3)
    assert figure(net) == 0


def until_scheduled(net, same, **options):
    for _ in range(40):
        same(**options)
        if figure(net, "scheduled_bytes"):
            return
    pytest.fail("it got no schedule")


@pytest.mark.parametrize("in_a_step", [False, True])
@pytest.mark.parametrize("request_", ["call", "acquire", "pin", "set_budget", "sleep"])
def test_a_pass_makes_way_for_what_its_own_code_asks_of_the_store(nets, request_, in_a_step):
    net, same, x = nets()
    handle = net.tierstore
    other = tierstore.attach(nn.Linear(x.shape[1], x.shape[1]), store=handle.store)
    group = handle.model.info.groups[0].name
    ask = {
        "call": lambda: other(x),
        "acquire": lambda: handle.model.acquire(group).release(),
        "pin": other.tierstore.model.pin,
        "set_budget": lambda: handle.store.set_budget(vram=figure(net, "vram_budget_bytes") * 9 // 10),
        "sleep": handle.sleep,
    }[request_]
    until_scheduled(net, same)
    (net.layers[3].up if in_a_step else net.layers[3]).register_forward_hook(lambda *_: (ask(), None)[1])
    same()
    assert figure(net, "scheduled_bytes") == 0


def test_a_call_that_holds_a_weight_while_it_calls_another_model_stays_under_leases(nets):
    net, same, x = nets()
    other = tierstore.attach(nn.Linear(x.shape[1], x.shape[1]), store=net.tierstore.store)
    until_scheduled(net, same)
    net.layers[3].up.register_forward_hook(lambda module, *_: (module.weight, other(x), None)[2])
    with pytest.raises(tierstore.BusyError, match="make the call again"):
        net(x)
    passes = figure(net)
    same(20)
    assert figure(net) == passes


@pytest.mark.parametrize("graphs", [False, True])
def test_a_model_is_not_closed_under_its_own_call(nets, graphs):
    net, same, x = nets(graphs=graphs)
    until_scheduled(net, same)
    hook = net.layers[3].up.register_forward_pre_hook(lambda *_: net.tierstore.close())
    with hook, pytest.raises(tierstore.LeasedError):
        net(x)
    same()


@pytest.mark.parametrize("take", [lambda weight: weight, lambda weight: weight[1:]], ids=["itself", "view"])
def test_a_part_of_a_layer_can_leave_its_weight_to_the_rest_as_under_a_lease(nets, take):
    net, same, _ = nets()
    until_scheduled(net, same)
    layer, kept, sums = net.layers[3], [], set()
    layer.up.register_forward_hook(lambda module, *_: kept.append(take(module.weight)))
    layer.register_forward_hook(lambda *_: sums.add(kept.pop().sum().item()))
    same()
    until_scheduled(net, same)  # and then it is learned
    passes = figure(net)
    same(3)
    assert (figure(net), len(sums)) == (passes + 3, 1)


def test_wake_fetches_the_weights_after_the_schedule_has_made_way(nets):
    net, same, _ = nets()
    until_scheduled(net, same)
    net.tierstore.model.sleep()
    net.tierstore.wake()
    assert figure(net, "vram_used_bytes") > 0


def test_a_model_closes_after_its_store(nets):
    net, same, _ = nets()
    until_scheduled(net, same)
    net.tierstore.store.close()
    with pytest.raises(tierstore.ClosedError):
        same()
    net.tierstore.close()


def test_a_model_for_graphs_follows_a_smaller_budget_until_it_is_captured(nets):
    net, same, _ = nets(graphs=True)
    same(2)
    net.tierstore.sleep()
    net.tierstore.store.set_budget(vram=(budget := figure(net, "vram_budget_bytes") * 3 // 4))
    same(2)
    assert 0 < figure(net, "scheduled_bytes") <= budget


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_model_for_graphs_rebuilds_an_entry_that_is_damaged_after_its_load(saved, store, device, cache, family):
    def load():
        size = sum(file.stat().st_size for file in saved(family, device).iterdir()) // 4
        own = store(size, cache_dir=cache)
        return tierstore.from_pretrained(saved(family, device), store=own, dtype=torch.bfloat16, graphs=True)

    model, ids = load(), tokens(device, 1, 1)
    want = [logits(model, ids) for _ in range(2)]
    if family == "mixtral":  # its table is yet to read the experts that no call has chosen
        model = load()
    model.tierstore.sleep("nvme")
    entry = max(cache.rglob("*.entry"), key=lambda path: path.stat().st_size)  # a GPU's kernels have entries too
    entry.chmod(0o600)
    with entry.open("r+b") as file:
        file.seek(entry.stat().st_size // 2)
        file.write(bytes(1 << (16 if family == "mixtral" else 19)))
    torch.testing.assert_close([logits(model, ids) for _ in range(2)], want, rtol=0, atol=0)


@pytest.mark.parametrize("share", [0.5, 1.5])
def test_dropping_a_model_frees_its_schedule_at_once(store, share):
    own = store(int(nbytes(Net(512)) * share))
    net = tierstore.attach(Net(512), store=own, graphs=True)
    net(torch.ones(512, device=net.layers[0].up.weight.device))
    assert own.stats()["scheduled_bytes"] > 0
    gc.disable()
    try:
        del net
        assert own.stats()["scheduled_bytes"] == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("share", [0.5, 1.5])
def test_a_model_for_graphs_keeps_its_memory_until_it_sleeps(nets, share):
    net, same, x = nets(share, graphs=True)
    same()
    store = net.tierstore.store
    width = int((store.stats()["vram_budget_bytes"] * 0.6 / 4) ** 0.5)
    other, y = tierstore.attach(nn.Linear(width, width), store=store), x.new_ones(width)
    with pytest.raises(tierstore.BusyError, match="sleep"):
        other(y)
    net.tierstore.sleep()
    other(y)
    same()  # which wakes it
    net.tierstore.close()
    other(y)
    with pytest.raises(tierstore.ClosedError):
        net(x)


def test_the_weights_of_a_model_that_fits_are_guarded_as_they_can_be(nets):
    net, same, _ = nets(1.5, graphs=True)
    weight = net.layers[0].up.weight
    values = weight.clone()
    net.tierstore.sleep()
    with pytest.raises(RuntimeError, match="put to sleep"):
        weight.sum()
    net.tierstore.wake()
    assert net.layers[0].up.weight is weight
    weight.data.add_(1)
    with pytest.raises(tierstore.UnsupportedError, match=r"writing to layers\.0\.up\.weight"):
        net.tierstore.sleep()
    weight.data.copy_(values)
    same()


def test_a_model_that_fits_compiles_to_the_graphs_of_a_plain_one(llamas, device):
    def compiled(model):
        graphs = []

        def backend(graph, _):
            graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
            return graph

        torch.compiler.reset()
        return logits(torch.compile(model, backend=backend, fullgraph=True), tokens(device)), graphs

    (got, ours), (want, theirs) = map(compiled, llamas(1.5, graphs=True))
    assert ours == theirs
    assert torch.equal(got, want)


def test_graphs_that_cannot_be_had_are_refused_with_the_figure(saved, tmp_path):
    with pytest.raises(tierstore.TooLargeError, match="least budget"):
        tierstore.from_pretrained(saved("llama", "cpu"), device="cpu", ram=2 * MIB, graphs=True)
    model = tierstore.from_pretrained(saved("llama", "cpu"), device="sim", vram=MIB, ram=2 * MIB, graphs=True)
    with model.tierstore, pytest.raises(tierstore.TooLargeError, match="RAM"):
        logits(model, tokens("cpu"))


@gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_streamed_model_is_captured_and_replays_after_sleep(nets):
    net, same, x = nets(graphs=True)
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(tierstore.UnsupportedError, match="warm-up"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        net(x + 1)
    same()
    with torch.no_grad(), torch.cuda.graph(graph):
        output = net(x)

    def reorder():
        with pytest.warns(UserWarning, match="another order"):
            same(order=[3, 2, 1])

    for disturb in (same, net.tierstore.sleep, lambda: net.tierstore.sleep("nvme"), reorder):
        disturb()
        net.tierstore.wake()
        x.normal_()
        graph.replay()
        assert torch.equal(output, net(x))
        same()
    assert figure(net, "graph_launches") == 4


@gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("pack", [False, True])
def test_generate_replays_graphs(llamas, pack):
    model, plain = llamas(pack=pack, graphs=True, dtype=torch.bfloat16)
    want = greedy(plain, tokens("cuda"), cache_implementation="static", disable_compile=True)
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            got = greedy(model, tokens("cuda"))
        torch.testing.assert_close(got.logits, want.logits, rtol=0, atol=0)
    torch.cuda.synchronize()
    assert figure(model, "graph_launches") == 4


@gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_generate_goes_on_where_a_step_cannot_be_captured(llamas):
    model, plain = llamas(graphs=True)
    model.model.layers[3].register_forward_pre_hook(lambda _, args: args[0].sum().item() is None or None)
    with pytest.warns(UserWarning, match="without graphs"):
        got = greedy(model, tokens("cuda"))
    want = greedy(plain, tokens("cuda"), cache_implementation="static", disable_compile=True)
    torch.testing.assert_close(got.logits, want.logits, rtol=0, atol=0)
    torch.rand(64 << 20, device="cuda")  # random numbers work, and so does giving their memory back
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved
