"""Wherever Ctrl-C strikes in a call, the module keeps no lease, stays right and follows its budget."""

import copy
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import tierstore
import tierstore.nn

RUNTIME = str(Path(tierstore.nn.__file__).with_name("_runtime"))
WIDTH = 128
WEIGHT = 4 * WIDTH * WIDTH


def interrupted(call, step, event="opcode"):
    """Raise KeyboardInterrupt at a step of the runtime. Return it with its traceback, or None if the call ends."""
    steps = itertools.count()

    def trace(frame, kind, _):
        if not frame.f_code.co_filename.startswith(RUNTIME) or frame.f_code.co_name == "<genexpr>":
            return None  # Python swallows what a generator raises as it is dropped
        frame.f_trace_opcodes = True
        if kind == event and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(before)
    return None


def assert_at_rest(net):
    assert net.tierstore.stats()["ram_leased_bytes"] == 0
    assert all(repr(parameter).startswith("streamed(") for parameter in net.parameters())
    assert torch.is_grad_enabled()


def stack(count):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)))


@pytest.fixture
def x():
    return torch.randn(1, WIDTH)


@pytest.mark.parametrize(
    ("ram", "use"),
    [
        pytest.param(64 * WEIGHT, lambda net, x: net(x), id="resident"),
        pytest.param(3 * WEIGHT, lambda net, x: net[0](x), id="streamed"),
        pytest.param(3 * WEIGHT, lambda net, x: x @ net[1].weight.detach(), id="outside a call"),
    ],
)
def test_an_interrupt_at_any_bytecode_leaves_nothing_behind(ram, use, x):
    plain = stack(4)
    net = tierstore.attach(copy.deepcopy(plain), device="cpu", ram=ram)
    want = use(plain, x)
    use(net, x)
    for step in itertools.count():
        if not (interrupt := interrupted(lambda: use(net, x), step)):
            break
        assert_at_rest(net)
        assert torch.equal(use(net, x), want), interrupt
    with ThreadPoolExecutor(1) as other_thread:  # which a lock that was left held would stop
        assert torch.equal(other_thread.submit(use, net, x).result(timeout=60), want)
    assert step > 100


@pytest.mark.skipif(not tierstore.nn._compat.forbid_access, reason="this build of PyTorch gets no schedules")
@pytest.mark.parametrize(
    ("calls", "graphs", "use"),
    [
        pytest.param(0, True, lambda net, x: net(x), id="watched and made for graphs"),
        pytest.param(2, False, lambda net, x: net(x), id="made"),
        pytest.param(3, False, lambda net, x: net[1](x), id="dropped"),
    ],
)
def test_an_interrupt_on_the_way_to_a_schedule_or_back_leaves_nothing_behind(calls, graphs, use, x):
    plain = stack(5)
    with tierstore.Store("sim", 4 * WEIGHT, 64 * WEIGHT) as store:
        tierstore.attach(copy.deepcopy(plain), store=store, key="net")
        for step in itertools.count(step=7):
            net = tierstore.attach(copy.deepcopy(plain).to("meta"), store=store, key="net", graphs=graphs)
            for _ in range(calls):
                net(x)
            interrupt = interrupted(lambda net=net: use(net, x), step, "line")
            assert all(repr(parameter).startswith("streamed(") for parameter in net.parameters())
            assert torch.equal(net(x), plain(x))
            net.tierstore.close()
            assert store.stats()["vram_used_bytes"] == 0
            if not interrupt:
                break
        assert store.stats()["schedule_passes"]
    assert step > 100


def test_an_interrupted_change_of_plan_is_finished_by_the_next_call(x):
    plain = nn.Sequential(stack(3), stack(1))
    with tierstore.Store("cpu") as store:
        tierstore.attach(copy.deepcopy(plain), store=store, key="net")
        for step in itertools.count(step=5):
            store.set_budget(ram=64 * WEIGHT)
            net = tierstore.attach(copy.deepcopy(plain).to("meta"), store=store, key="net")
            store.set_budget(ram=5 * WEIGHT // 2)
            interrupt = interrupted(lambda net=net: net[1](x), step, "line")
            assert_at_rest(net)
            assert torch.equal(net(x), plain(x))
            net.tierstore.close()
            if not interrupt:
                break
    assert step > 100


def test_an_interrupt_does_not_let_a_write_through(x):
    def write(module, _):
        module.weight.detach().add_(1)

    def call():
        with pytest.raises(tierstore.UnsupportedError, match="writing to"):
            net(x)

    plain = stack(1)
    net = tierstore.attach(copy.deepcopy(plain), device="cpu")
    for step in itertools.count():
        with net[0].register_forward_pre_hook(write):
            finished = not interrupted(call, step, "line")
        assert torch.equal(net(x), plain(x))
        if finished:
            break
    assert step > 50


def test_what_a_run_of_interrupts_leaves_goes_with_the_next_call(x, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    plain = nn.Sequential(stack(3), stack(3))
    net = tierstore.attach(copy.deepcopy(plain), device="cpu", ram=64 * WEIGHT)
    with monkeypatch.context() as patch:
        patch.setattr(tierstore.Lease, "release", interrupt)
        with pytest.raises(KeyboardInterrupt):
            net(x)
    assert torch.equal(net(x), plain(x))
    net.tierstore.store.set_budget(ram=5 * WEIGHT // 2)
    assert torch.equal(net(x), plain(x))
    assert_at_rest(net)
