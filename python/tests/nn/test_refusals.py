"""What is not supported is refused by name."""

import copy
import pickle

import pytest
import torch
import transformers
from nn_models import assert_same, build, config_of, nbytes, tokens
from safetensors.torch import load_file, save_file

import tierstore


def test_training(llama, device):
    model, _ = llama
    ids = tokens(device)
    for train in (model.train, model.model.layers[0].mlp.train, model(ids, labels=ids).loss.backward):
        with pytest.raises(tierstore.UnsupportedError, match="training"):
            train()
    with pytest.raises(tierstore.UnsupportedError, match=r"training.*lm_head\.weight"):
        model.lm_head.weight.sum().backward()
    assert not any(module.training for module in model.eval().modules())


def test_moving_and_casting(llama, device):
    model, plain = llama
    for change in (model.half, model.lm_head.double, lambda: model.to("meta"), lambda: model.to(torch.bfloat16)):
        with pytest.raises(tierstore.UnsupportedError, match="moving or casting"):
            change()
    assert model.to(device).float() is model
    assert_same(model, plain, tokens(device))


def test_loading_other_weights(llama):
    model, plain = llama
    with pytest.raises(RuntimeError, match=r"writing to lm_head\.weight"):
        model.load_state_dict(plain.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_copying_the_model(duplicate, llama):
    with pytest.raises(tierstore.UnsupportedError, match="pickling or copying"):
        duplicate(llama[0])


def test_a_quantized_checkpoint_that_is_attached(saved):
    config = config_of("llama", "cpu", quantization_config={"quant_method": "fp8"})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.raises(tierstore.UnsupportedError, match=r"quantized.*fp8"):
        tierstore.attach(model, saved("llama", "cpu"), device="cpu")


def test_a_tensor_in_two_shards_that_transformers_would_take_from_the_other(tmp_path):
    source = build(config_of("llama", "cpu"))
    source.save_pretrained(tmp_path, max_shard_size=nbytes(source) // 2)
    first, *_, last = sorted(tmp_path.glob("*.safetensors"))
    name, tensor = load_file(first).popitem()
    others = {key: value.clone() for key, value in load_file(last).items()}
    save_file(others | {name: tensor}, last)
    tierstore.from_pretrained(tmp_path, device="cpu").tierstore.close()
    save_file(others | {name: tensor + 1}, last)
    with pytest.raises(tierstore.CheckpointError, match=f"{name} in {first}.*{last}"):
        tierstore.from_pretrained(tmp_path, device="cpu")


def test_a_pickled_checkpoint(tmp_path):
    model = build(config_of("llama", "cpu"))
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(tierstore.CheckpointError, match="pickles"):
        tierstore.from_pretrained(tmp_path, device="cpu")
    model.save_pretrained(tmp_path)
    with pytest.raises(tierstore.CheckpointError, match="use_safetensors=False"):
        tierstore.from_pretrained(tmp_path, device="cpu", use_safetensors=False)


def test_arguments_that_cannot_apply(saved, tmp_path):
    folder = saved("llama", "cpu")
    with pytest.raises(FileNotFoundError, match="absent") as absent:
        tierstore.from_pretrained(tmp_path / "absent")
    assert isinstance(absent.value, tierstore.NotFoundError)
    with pytest.raises(tierstore.ArgumentError, match="device_map"):
        tierstore.from_pretrained(folder, device_map="auto")
    with pytest.raises(tierstore.ArgumentError, match=r"cache_size= .*tierstore\.Store"):
        tierstore.from_pretrained(folder, cache_size="1GiB")
    with tierstore.Store("cpu") as store:
        with pytest.raises(tierstore.ArgumentError, match="store= was passed with ram"):
            tierstore.from_pretrained(folder, store=store, ram="1GiB")
        with pytest.raises(tierstore.ArgumentError, match="attached already"):
            tierstore.attach(tierstore.from_pretrained(folder, store=store), folder, store)
