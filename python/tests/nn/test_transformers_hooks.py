"""What transformers' models do besides a forward pass: generating, and resizing their vocabulary."""

import gc
import weakref

import pytest
import torch
import transformers
from nn_models import assert_same, build, config_of, greedy, logits, tokens, top

import tierstore


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_keeps_one_lease_from_its_first_call(beams, saved, load, device):
    def accesses(length):
        model, plain = load(saved("llama", device), share=3)
        options = {"min_new_tokens": length, "max_new_tokens": length, "num_beams": beams, "pad_token_id": 0}
        assert torch.equal(model.generate(tokens(device), **options), plain.generate(tokens(device), **options))
        assert top(model.tierstore, "leased") == 0
        return model.tierstore.stats()["total_accesses"]

    assert accesses(3) == accesses(9)


def test_an_interrupted_generate_lets_go(saved, load, device):
    model, plain = load(saved("llama", device), share=3)
    ids = tokens(device)

    def interrupt(so_far, scores):
        if so_far.shape[1] == ids.shape[1] + 2:
            assert top(model.tierstore, "leased") > 0
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        greedy(model, ids, logits_processor=[interrupt])
    assert top(model.tierstore, "leased") == 0
    assert_same(model, plain, ids)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_generate_holds_its_model_and_nothing_else_does(family, saved, load, device):
    model, plain = load(saved(family, device), share=3)
    gc.collect()
    gc.disable()
    try:
        generate, alive, store = model.generate, weakref.ref(model), weakref.ref(model.tierstore.store)
        del model
        options = {"max_new_tokens": 3, "pad_token_id": 0}
        assert torch.equal(generate(tokens(device), **options), plain.generate(tokens(device), **options))
        del generate
        assert alive() is None
        assert store() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("share", [0.5, 3])
@pytest.mark.parametrize("size", [812, 1112])
@pytest.mark.parametrize("tied", [True, False])
def test_resizing_the_vocabulary(tied, size, share, tmp_path, load, device):
    # transformers draws new rows from the covariance of the old, which is singular unless they outnumber the columns.
    build(config_of("llama", device, vocab_size=1024, tie_word_embeddings=tied)).save_pretrained(tmp_path / "m")
    model, plain = load(tmp_path / "m", share=share)
    logits(model, tokens(device))
    for each in (model, plain):
        torch.manual_seed(2)
        each.resize_token_embeddings(size)
    assert all(parameter.isfinite().all() for parameter in plain.parameters())
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    assert_same(model, plain, size - tokens(device))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(("family", "head"), [("bert", "MaskedLM"), ("bart", "Seq2SeqLM")])
def test_resizing_a_head_with_a_bias(family, head, tmp_path, load, device):
    sizes = {"vocab_size": 128, "hidden_size": 96, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, **sizes, decoder_layers=1)
    build(config, getattr(transformers, f"AutoModelFor{head}")).save_pretrained(tmp_path / "m")
    model, plain = load(tmp_path / "m", share=20)
    for each in (model, plain):
        torch.manual_seed(2)
        each.resize_token_embeddings(130, pad_to_multiple_of=16, mean_resizing=False)
    assert torch.equal(logits(model, 144 - tokens(device)), logits(plain, 144 - tokens(device)))


def test_embeddings_that_keep_their_size_stay_streamed(llama):
    model, _ = llama
    model.resize_token_embeddings(model.config.vocab_size)
    with pytest.raises(ValueError, match="integer"):
        model.resize_token_embeddings(pad_to_multiple_of=0.5)
    with pytest.raises(tierstore.UnsupportedError, match="streamed"):
        model.get_input_embeddings().weight.data.zero_()
