"""Random models for the tests, and ways to compare two of them."""

import gc

import torch
import transformers

from tierstore.nn._runtime.mixture.stack import Stack

MIB = 1 << 20
HAS_SCHEDULES = hasattr(torch._C, "_set_storage_data_ptr_access_error_msg")


def config_of(family, device, **changes):
    """Size a model so that half its weights is a workable budget: a GPU's memory comes in 2 MiB steps."""
    hidden = 512 if device == "cuda" else 128
    sizes = {
        "vocab_size": 512,
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": hidden // 4,
    }
    if family in ("mixtral", "gpt_oss"):
        sizes |= {"num_hidden_layers": 3, "intermediate_size": hidden, "num_local_experts": 8, "num_experts_per_tok": 2}
    if family == "qwen3_moe":
        sizes |= {"num_hidden_layers": 3, "moe_intermediate_size": hidden // 2, "num_experts": 16}
        sizes |= {"num_experts_per_tok": 2}
    return transformers.AutoConfig.for_model(family, **sizes | changes)


def build(config, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto.from_config(config)
    with torch.no_grad():  # or every norm would be ones and every bias zeros, and mix-ups would pass
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model.eval()


def aligned(model):
    """Copy the weights out of their mapped file, where an odd address makes BLAS sum in another order."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def nbytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def budget(device, size):
    return {"vram": size, "ram": 256 * MIB} if device == "cuda" else {"ram": size}


def top(handle, figure):
    """Return a gauge of the memory that leases point into."""
    return handle.stats()[f"{'ram' if handle.store.device == 'none' else 'vram'}_{figure}_bytes"]


def moved(handle):
    """Return the bytes brought into that memory so far."""
    return handle.stats()["nvme_bytes" if handle.store.device == "none" else "bytes_uploaded"]


def tokens(device, batch=2, length=7):
    return torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


@torch.no_grad()
def logits(model, ids):
    return model(ids).logits


def greedy(model, ids, **options):
    return model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=4,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def assert_same(model, plain, ids, atol=0.0):
    """Compare a forward pass and greedy decoding, by default to the bit."""
    torch.testing.assert_close(logits(model, ids), logits(plain, ids), rtol=0, atol=atol)
    got, want = greedy(model, ids), greedy(plain, ids)
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits, rtol=0, atol=atol)


def live_bytes():
    """Return the memory of all ordinary tensors, wherever they are kept."""
    gc.collect()
    storages = {}
    for tensor in (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)):
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if not (is_wrapper or isinstance(tensor, Stack) or tensor.is_meta) and tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            storages[storage._cdata] = storage.nbytes() if storage.resizable() else 0  # a lease's is not
    return sum(storages.values())
