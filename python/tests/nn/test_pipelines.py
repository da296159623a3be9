"""Pipelines give the images that plain diffusers gives, with all their components under one budget."""

import functools
import gc
import json
import shutil
import threading
import weakref

import diffusers
import pipelines
import pytest
import torch
from accelerate import init_empty_weights
from nn_models import HAS_SCHEDULES, MIB, aligned, live_bytes, nbytes
from pipelines import STEPS, modules, paint
from quantized_models import only_new_objects  # noqa: F401
from safetensors.torch import load_file, save_file

import tierstore

pytestmark = pipelines.needs_diffusers
WEIGHTS = "diffusion_pytorch_model.safetensors"
needs_schedules = pytest.mark.skipif(not HAS_SCHEDULES, reason="schedules need a later PyTorch")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Return a family's folder, which must not be changed, and the arguments of a run."""

    @functools.cache
    def write(family):
        torch.manual_seed(0)
        (pipe, options), folder = family(), tmp_path_factory.mktemp(family.__name__)
        pipe.save_pretrained(folder, max_shard_size="4MB")
        return folder, options

    return write


@pytest.fixture
def flux(written):
    return written(pipelines.flux)[0]


@pytest.fixture
def stream(cache):
    return functools.partial(tierstore.from_pretrained, device="cpu", cache_dir=cache)


def plain(folder, device="cpu", **options):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, **options).to(device)
    for module in modules(pipe):
        aligned(module)
    return pipe


def size_of(pipe):
    return sum(map(nbytes, modules(pipe)))


def painted(pipe, **options):
    return paint(pipe, max_sequence_length=8, **options)


def wait_for_fetches():
    for thread in threading.enumerate():
        if thread.name == "tierstore-fetch":
            thread.join()


def bytes_read(pipe):
    wait_for_fetches()
    return pipe.tierstore.stats()["nvme_bytes"]


@pytest.mark.parametrize("family", [pipelines.flux, pipelines.sdxl, pipelines.sd3, pipelines.wan, pipelines.qwen_image])
def test_the_same_image_under_half_the_memory(written, stream, family):
    folder, options = written(family)
    want, size = paint(reference := plain(folder), **options), size_of(reference)
    before, pipe = live_bytes(), stream(folder, ram=size // 2)
    assert type(pipe) is type(reference)
    with pipe.tierstore:
        assert want.std() > 0.01
        assert torch.equal(paint(pipe, **options), want)
        assert size // 2 >= pipe.tierstore.stats()["ram_peak_bytes"] > 0
        for component, other in zip(modules(pipe), modules(reference), strict=True):
            assert component.tierstore.store is pipe.tierstore.store
            assert component.tierstore.model.info.nbytes >= nbytes(other)
        assert live_bytes() - before < size / 10 + sum(b.nbytes for m in modules(pipe) for b in m.buffers()) + 2 * MIB


@pytest.mark.gpu
@pytest.mark.parametrize("family", [pipelines.flux, pipelines.sdxl, pipelines.wan])
@pytest.mark.parametrize("pack", [False, True])
def test_the_same_image_on_a_gpu(written, stream, family, pack):
    folder, options = written(family)
    want = paint(plain(folder, "cuda", dtype=torch.float16), **options)
    pipe = stream(folder, device="cuda", vram=8 * MIB, pack=pack, dtype="float16")
    with pipe.tierstore:
        for _ in range(2):
            assert torch.equal(paint(pipe, **options), want)


@needs_schedules
@pytest.mark.parametrize("pack", [False, True])
def test_the_denoiser_keeps_its_schedule_from_image_to_image(flux, stream, pack):
    want = painted(reference := plain(flux))
    pipe = stream(flux, device="sim", vram=size_of(reference) // 2, pack=pack)
    with pipe.tierstore:
        assert torch.equal(painted(pipe), want)
        assert pipe.tierstore.stats()["schedule_passes"] == STEPS - 1
        read = bytes_read(pipe)
        assert torch.equal(painted(pipe), want)
        assert pipe.tierstore.stats()["schedule_passes"] == 2 * STEPS - 1
        assert bytes_read(pipe) - read < nbytes(reference.transformer) / 4


@needs_schedules
@pytest.mark.parametrize("alone", [False, True])
def test_the_schedule_hears_how_many_rows_each_step_multiplies(flux, stream, monkeypatch, alone):
    heard, schedule = {}, tierstore.Model.schedule

    def listen(*args, rows, **options):
        heard.update(rows)
        return schedule(*args, rows=rows, **options)

    monkeypatch.setattr(tierstore.Model, "schedule", listen)
    size = {"height": 96, "width": 96, "output_type": "latent"}  # 576 patches, beside 8 words
    want, options = painted(pipe := plain(flux), **size), {"device": "sim", "vram": size_of(pipe) // 2}
    if alone:
        pipe.transformer = stream(flux / "transformer", **options)
    assert torch.equal(painted(pipe if alone else stream(flux, **options), **size), want)
    layers = ["norm1.linear", "ff_context.net.2", "ff.net.2"]
    assert [heard[f"step transformer_blocks.1.{layer}"] for layer in layers] == [1, 8, 576]


@needs_schedules
def test_the_schedule_makes_way_for_others(flux, stream):
    want = painted(reference := plain(flux), output_type="latent")
    pipe = stream(flux, device="sim", vram=size_of(reference) // 2)
    store = pipe.tierstore.store
    for other in (lambda: store.load(flux / "vae").pin(), lambda: store.set_budget(vram=size_of(reference) // 3)):
        assert torch.equal(painted(pipe, output_type="latent"), want)
        assert store.stats()["scheduled_bytes"] > 0
        other()
        assert store.stats()["scheduled_bytes"] == 0
    assert torch.equal(painted(pipe, output_type="latent"), want)


@needs_schedules
@pytest.mark.parametrize("method", ["sleep", "wake"])
def test_ctrl_c_between_components(flux, stream, monkeypatch, method):
    pipe, original = stream(flux, device="sim", vram=5 * MIB), getattr(tierstore.Schedule, method)
    want = painted(pipe, output_type="latent")

    def interrupted(schedule, *args):  # either way, the schedule is left awake
        monkeypatch.setattr(tierstore.Schedule, method, original)
        if method == "wake":
            original(schedule)
        raise KeyboardInterrupt

    monkeypatch.setattr(tierstore.Schedule, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        painted(pipe, output_type="latent")
    assert torch.equal(painted(pipe, output_type="latent"), want)


@pytest.mark.parametrize("where", ["beside the first", "in RAM"])
def test_the_second_denoiser_arrives_before_its_first_step(written, stream, where):
    folder, options = written(pipelines.wan)
    want = paint(reference := plain(folder), **options)
    size, read = nbytes(reference.transformer), []
    pipe = stream(folder, **({"device": "sim", "vram": size * 2 // 3} if where == "in RAM" else {"ram": size * 3}))
    forward = pipe.transformer_2.forward

    def first_step(*args, **kwargs):
        pipe.transformer_2.forward = forward
        read.append(forward(*args, **kwargs))
        read.append(pipe.tierstore.stats()["nvme_bytes"])
        return read[-2]

    def note(*_):
        if len(read) < 2:
            read[:] = [bytes_read(pipe)]
        return {}

    pipe.transformer_2.forward = first_step
    assert torch.equal(paint(pipe, callback_on_step_end=note, **options), want)
    assert read[2] - read[0] < size / 3


@pytest.mark.parametrize("given", ["plain", "streamed"])
def test_a_controlnet_shares_the_budget(flux, stream, tmp_path, cache, given):
    pipelines.flux_controlnet().save_pretrained(tmp_path / "net")
    load_net = functools.partial(diffusers.FluxControlNetModel.from_pretrained, tmp_path / "net")
    cls, image = diffusers.FluxControlNetPipeline, torch.rand(1, 3, 32, 32)
    reference = cls.from_pretrained(flux, controlnet=load_net())
    want, budgets = painted(reference, control_image=image), {"device": "sim", "vram": size_of(reference) // 2}
    if given == "plain":
        pipe = stream(flux, model_class=cls, controlnet=load_net(), **budgets)
    else:
        store = tierstore.Store(cache_dir=cache, **budgets)
        net = tierstore.from_pretrained(tmp_path / "net", store=store)
        pipe = tierstore.from_pretrained(flux, model_class=cls, controlnet=net, store=store)
    for _ in range(2):
        torch.testing.assert_close(painted(pipe, control_image=image), want)
    assert pipe.controlnet.tierstore.store is pipe.tierstore.store
    if given == "plain" and HAS_SCHEDULES:
        assert pipe.tierstore.stats()["schedule_passes"] == 2 * (2 * STEPS - 1)


def test_tiled_decoding(flux, stream):
    pipes = plain(flux), stream(flux, ram=4 * MIB)
    whole = painted(pipes[0])
    for pipe in pipes:
        pipe.vae.enable_tiling()
    assert not torch.equal(want := painted(pipes[0]), whole)
    assert torch.equal(painted(pipes[1]), want)


def test_an_autoencoder_in_float16_decodes_in_float32(written, stream):
    folder, options = written(pipelines.sdxl)
    options |= {"num_inference_steps": 1}
    want, pipe = paint(plain(folder, dtype=torch.float16), **options), stream(folder, dtype="float16")
    for _ in range(2):
        assert torch.equal(paint(pipe, **options), want)
        assert pipe.vae.dtype is torch.float16
    with pytest.raises(tierstore.UnsupportedError, match="casting"):
        pipe.vae.to(torch.bfloat16)


def test_variants_and_dtypes_are_diffusers_own(written, stream, tmp_path):
    folder, _ = written(pipelines.wan)
    shutil.copytree(folder, tmp_path / "both")
    half = plain(folder, dtype=torch.float16)
    pipelines.shaken(half.transformer)
    half.save_pretrained(tmp_path / "both", variant="fp16", max_shard_size="300KB")
    options = {"variant": "fp16", "dtype": {"default": torch.bfloat16, "vae": torch.float32}}
    pipe, reference = stream(tmp_path / "both", **options), plain(tmp_path / "both", **options)
    assert {each.dtype for each in reference.transformer.parameters()} == {torch.float32, torch.bfloat16}
    for ours, theirs in zip(modules(pipe), modules(reference), strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize("parallel", [False, True])
def test_one_component(flux, stream, monkeypatch, parallel):
    want = painted(pipe := plain(flux))
    monkeypatch.setattr(diffusers.models.modeling_utils, "HF_ENABLE_PARALLEL_LOADING", parallel)
    options = {"subfolder": "transformer", "model_class": diffusers.AutoModel if parallel else None}
    before, pipe.transformer = live_bytes() - nbytes(pipe.transformer), stream(flux, **options)
    assert type(pipe.transformer) is diffusers.FluxTransformer2DModel
    assert live_bytes() - before < MIB
    assert torch.equal(painted(pipe), want)


def rewritten(folder, tmp_path, change):
    shutil.copytree(folder, copy := tmp_path / "changed")
    save_file(change(load_file(folder / WEIGHTS)), copy / WEIGHTS)
    return copy


def test_old_tensor_names(flux, stream, tmp_path, cache):
    folder = rewritten(flux / "vae", tmp_path, lambda all: {n.replace("to_q", "query"): t for n, t in all.items()})
    reference, latents = diffusers.AutoencoderKL.from_pretrained(flux / "vae"), torch.randn(1, 4, 8, 8)
    with init_empty_weights():
        empty = diffusers.AutoencoderKL.from_config(reference.config)
    for model in (stream(folder), tierstore.attach(empty, folder, device="cpu", cache_dir=cache)):
        torch.testing.assert_close(model.decode(latents).sample, reference.decode(latents).sample)


def test_tensors_that_do_not_fit(flux, stream, tmp_path):
    name = "encoder.conv_in.weight"
    lacking = rewritten(flux / "vae", tmp_path / "a", lambda all: {n: t for n, t in all.items() if n != name})
    with pytest.warns(UserWarning, match=f"lacks {name}"):
        assert stream(lacking).encoder.conv_in.weight.isnan().all()
    scaled = rewritten(flux / "vae", tmp_path / "b", lambda all: all | {f"{name}_scale": torch.ones(1)})
    with pytest.raises(tierstore.UnsupportedError, match="weight_scale"):
        stream(scaled)


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.usefixtures("without_cpu_repacking")  # which fails on layers this narrow
def test_a_quantized_denoiser(flux, stream, tmp_path, monkeypatch, bits, saved):
    pytest.importorskip("bitsandbytes")
    from diffusers.quantizers import bitsandbytes as quantizers

    for quantizer in (quantizers.BnB4BitDiffusersQuantizer, quantizers.BnB8BitDiffusersQuantizer):  # they ask for a GPU
        monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
        monkeypatch.setattr(quantizer, "update_device_map", lambda *_: {"": "cpu"})
    pipe, cls, folder = plain(flux), diffusers.FluxTransformer2DModel, flux / "transformer"
    options = {"quantization_config": diffusers.BitsAndBytesConfig(**{bits: True})}
    if saved:
        cls.from_pretrained(folder, dtype=torch.float32, **options).save_pretrained(folder := tmp_path / "quantized")
        options = {}
    full, pipe.transformer = nbytes(pipe.transformer), cls.from_pretrained(folder, dtype=torch.float32, **options)
    want, pipe.transformer = painted(pipe, num_inference_steps=1), None
    before, pipe.transformer = live_bytes(), stream(folder, dtype=torch.float32, **options)
    assert torch.equal(painted(pipe, num_inference_steps=1), want)
    held = sum(group.nbytes for group in pipe.transformer.tierstore.model.info.groups)
    assert held < full / 3
    assert live_bytes() - before < held / 5
    with pytest.raises(tierstore.UnsupportedError, match="loaded without tierstore"):
        pipe.transformer.dequantize()


def test_a_denoiser_that_the_pipeline_quantizes(flux, stream):
    pytest.importorskip("optimum.quanto")
    settings = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": diffusers.QuantoConfig("int8")})
    options = {"dtype": torch.float32, "quantization_config": settings}
    pipes = diffusers.FluxPipeline.from_pretrained(flux, **options), stream(flux, **options)
    torch.testing.assert_close(*(painted(pipe, num_inference_steps=1) for pipe in pipes))


@pytest.mark.parametrize("checkpoint", [False, True])
def test_attach(flux, cache, checkpoint):
    want, pipe = painted(plain(flux)), plain(flux)
    attach = functools.partial(tierstore.attach, pipe, flux if checkpoint else None, device="cpu", cache_dir=cache)
    with pytest.raises(tierstore.TooLargeError):  # for the denoiser alone
        attach(ram=128 << 10)
    assert not any(hasattr(each, "tierstore") for each in (pipe, *modules(pipe)))
    assert torch.equal(painted(pipe), want)

    assert attach(ram=size_of(pipe) // 2, pack=True) is pipe
    assert torch.equal(painted(pipe), want)
    with pytest.raises(tierstore.ArgumentError, match="attached already"):
        attach()


def test_the_handle_covers_all_components(flux, stream):
    pipe = stream(flux, device="sim", vram=64 * MIB)
    handle, want = pipe.tierstore, painted(pipe)
    handle.sleep("nvme")
    assert handle.stats()["vram_used_bytes"] == 0
    handle.wake()
    read = bytes_read(pipe)
    assert torch.equal(painted(pipe), want)
    assert bytes_read(pipe) == read
    with pytest.raises(tierstore.UnsupportedError, match="ask a component"):
        _ = handle.model
    handle.close()
    with pytest.raises(tierstore.ClosedError):
        painted(pipe)


def test_a_dropped_pipeline_frees_its_store(flux, stream):
    painted(pipe := stream(flux, device="sim", vram=4 * MIB))
    store = weakref.ref(pipe.tierstore.store)
    wait_for_fetches()
    del pipe
    gc.collect()  # a denoiser that has run refers to itself, in plain diffusers too
    assert store() is None


def test_a_pipeline_is_saved_as_it_was(flux, stream, tmp_path):
    stream(flux).save_pretrained(tmp_path / "again", max_shard_size="1MB")
    assert torch.equal(painted(plain(tmp_path / "again")), painted(plain(flux)))


@pytest.mark.parametrize("file", ["model_index.json", "vae/config.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_diffusers_cannot_read_is_named_with_the_cause(flux, stream, tmp_path, file, encoding):
    shutil.copytree(flux, folder := tmp_path / "edited")
    (folder / file).write_text((flux / file).read_text(), encoding=encoding)
    with pytest.raises(tierstore.CheckpointError, match=f"{file}.*byte-order mark"):
        stream(folder)


def test_refusals(flux, stream, tmp_path, cache):
    with pytest.raises(tierstore.UnsupportedError, match="graphs=True"):
        stream(flux, graphs=True)
    with pytest.raises(tierstore.ArgumentError, match="no dtype 'auto'"):
        stream(flux, dtype="auto")
    with pytest.raises(tierstore.ArgumentError, match="device_map"):
        stream(flux, device_map="balanced")
    with pytest.raises(tierstore.ArgumentError, match="not str"):
        tierstore.attach("pipe")

    pipe = plain(flux)
    pipe.vae.save_pretrained(folder := tmp_path / "pickled", safe_serialization=False)
    with pytest.raises(tierstore.CheckpointError, match="is a pickle"):
        stream(folder)
    (folder / "config.json").write_text(json.dumps({"_class_name": "Unheard"}))
    with pytest.raises(tierstore.CheckpointError, match="no model Unheard"):
        stream(folder)
    pipe.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    with pytest.raises(tierstore.ArgumentError, match="transformer is offloaded"):
        tierstore.attach(pipe, device="cpu", cache_dir=cache)
