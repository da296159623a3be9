"""Mixtures whose experts come through a table."""

import warnings

import pytest
import torch
import transformers
from nn_models import MIB, aligned, build, config_of, greedy, logits, nbytes, tokens
from torch.overrides import TorchFunctionMode

import tierstore
from tierstore.nn import _compat

pytestmark = [
    pytest.mark.skipif(not _compat.forbid_access, reason="this build of PyTorch gets no tables"),
    pytest.mark.filterwarnings("error::UserWarning:tierstore"),
]


@pytest.fixture
def mixtures(device, tmp_path):
    models = []

    def both(family, share=0.5, ram=512 * MIB, pack=False, graphs=False, **changes):
        config = config_of(family, device, **changes)
        if family == "llama4_text":
            config = config_of(family, device, num_hidden_layers=2, num_local_experts=8, intermediate_size_mlp=256)
        dtype = torch.bfloat16 if pack or device == "cuda" else torch.float32
        build(config).to(dtype).save_pretrained(tmp_path / "m")
        plain = aligned(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "m").to(device))
        where = {"device": "sim" if device == "cpu" else device, "vram": int(nbytes(plain) * share), "ram": ram}
        models.append(tierstore.from_pretrained(tmp_path / "m", pack=pack, graphs=graphs, **where))
        return models[-1], plain

    yield both
    for model in models:
        model.tierstore.close()


def figure(model, name):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return model.tierstore.stats()[name]


def assert_close(got, want):
    """In 16 bits, another kernel for the same product may round otherwise. A wrong expert is far outside this."""
    got, want = (torch.cat(each) if isinstance(each, tuple) else each for each in (got, want))
    distances = (got.float() - want.float()).norm(dim=-1) / want.float().norm(dim=-1)
    assert distances.max() < 1e-4 if got.dtype == torch.float32 and not got.is_cuda else distances.median() < 0.02


@pytest.mark.parametrize("share", [0.35, 0.7])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_mixture_moves_to_a_table_by_itself(mixtures, device, family, share):
    model, plain = mixtures(family, share)
    for ids in [tokens(device, 1, 1)] * 3 + [tokens(device, 4, 40), tokens(device, 2, 1)]:
        assert_close(logits(model, ids), logits(plain, ids))
    assert figure(model, "expert_misses") > 0
    assert_close(greedy(model, tokens(device)).logits, greedy(plain, tokens(device)).logits)
    assert figure(model, "schedule_passes") == 7


@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm", "eager"])
def test_each_of_transformers_implementations_runs_on_the_slots_in_waves(mixtures, device, implementation):
    model, plain = mixtures("qwen3_moe", 0.5, graphs=True, num_hidden_layers=1, num_experts=48)
    ids = tokens(device, 2, 40)
    logits(model, ids)
    for each in (model, plain):
        each.set_experts_implementation(implementation)
    assert_close(logits(model, ids), logits(plain, ids))
    assert 24 < figure(model, "expert_misses") <= 48


def test_a_step_reads_nothing_from_the_device(mixtures, device):
    model, _ = mixtures("qwen3_moe", graphs=True)
    logits(model, ids := tokens(device, 1, 1))
    called = set()

    class Record(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.add(func.__name__)
            return func(*args, **(kwargs or {}))

    experts = model.model.layers[1].mlp.experts
    experts.register_forward_pre_hook(lambda *_: Record().__enter__() and None)
    experts.register_forward_hook(lambda *_: Record().__exit__(None, None, None))
    logits(model, ids)
    assert "sort" in called or "bmm" in called
    assert not called & {"tolist", "item", "nonzero", "__bool__", "__int__"}


def test_packed_experts_cross_the_link_packed(mixtures, device):
    model, plain = mixtures("qwen3_moe", 0.6, pack=True, graphs=True, hidden_size=512, moe_intermediate_size=256)
    logits(model, ids := tokens(device, 1, 4))
    before = figure(model, "bytes_uploaded")
    assert_close(logits(model, ids), logits(plain, ids))
    raw = next(group.nbytes for group in model.tierstore.model.info.groups if group.expert)
    assert 0 < figure(model, "bytes_uploaded") - before < 0.75 * raw * figure(model, "expert_misses")


def test_a_mixture_that_fits_needs_no_table(mixtures, device):
    model, plain = mixtures("mixtral", 1.5)
    for _ in range(4):
        assert_close(logits(model, tokens(device)), logits(plain, tokens(device)))
    assert (figure(model, "schedule_passes"), figure(model, "expert_misses"), figure(model, "ram_leased_bytes")) == (
        2,
        0,
        0,
    )


def test_leases_serve_where_ram_cannot_hold_the_experts(mixtures, device):
    model, plain = mixtures("qwen3_moe", ram=2 * MIB)
    for _ in range(4):
        assert_close(logits(model, tokens(device)), logits(plain, tokens(device)))
    assert figure(model, "scheduled_bytes") == 0


def test_a_wrapper_around_the_experts_stays(mixtures, device):
    model, _ = mixtures("qwen3_moe")
    experts, calls = model.model.layers[1].mlp.experts, []
    forward = experts.forward
    experts.forward = lambda *args: calls.append(None) or forward(*args)
    for _ in range(4):
        logits(model, tokens(device))
    assert (len(calls), figure(model, "schedule_passes")) == (4, 2)


def test_a_table_yields_to_sleep_and_to_a_new_budget(mixtures, device):
    model, plain = mixtures("qwen3_moe")
    ids, handle = tokens(device), model.tierstore
    for disturb in (handle.sleep, lambda: handle.store.set_budget(vram=nbytes(plain) * 2 // 5)):
        while not figure(model, "scheduled_bytes"):
            assert_close(logits(model, ids), logits(plain, ids))
        disturb()
        assert figure(model, "scheduled_bytes") == 0
        assert_close(logits(model, ids), logits(plain, ids))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("pack", [False, True])
def test_generate_replays_a_mixture_and_again_after_sleep(mixtures, pack):
    model, plain = mixtures("qwen3_moe", pack=pack, graphs=True)
    want = greedy(plain, tokens("cuda"), cache_implementation="static", disable_compile=True)
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert_close(greedy(model, tokens("cuda")).logits, want.logits)
        model.tierstore.sleep()
    assert figure(model, "graph_launches") == 4
