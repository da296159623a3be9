"""SGLang's loader with our hooks, in this process."""

import dataclasses
import subprocess
import sys
import threading

import pytest
import safetensors
import sglang
import torch
from safetensors.torch import save_file
from servers import write_model
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader import loader as loaders
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs

import tierstore
from tierstore.sglang import _compat


@pytest.fixture(scope="module", autouse=True)
def _engine(tmp_path_factory):
    load_plugins()
    write_model(folder := tmp_path_factory.mktemp("model"))
    publish(ServerArgs(model_path=str(folder), device="cpu", attention_backend="torch_native"), role="tokenizer")


def ours(settings="{}", **options):
    return LoadConfig("tierstore", model_loader_extra_config=settings, **options)


def read(folder, config, **source):
    loader = loaders.get_model_loader(config)
    tensors = list(loader._get_weights_iterator(loader.Source(str(folder), None, **source)))
    for thread in threading.enumerate():
        if thread.name == "tierstore-close":
            thread.join()
    return sorted((name, tensor.dtype, tensor.tolist()) for name, tensor in tensors)


def assert_reads_as(folder, default, config, **source):
    expected = read(folder, default, **source)
    assert expected
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(safetensors, "safe_open")
        assert read(folder, config, **source) == expected
        with pytest.raises(AttributeError, match="safe_open"):
            read(folder, default, **source)


def test_reads_only_the_files_in_the_index(tmp_path):
    write_model(tmp_path)
    save_file({"stray": torch.ones(2)}, tmp_path / "consolidated.safetensors")
    assert_reads_as(tmp_path, LoadConfig(), ours(), prefix="vision.")


def test_reads_mistrals_own_files_where_sglang_would(tmp_path):
    (folder := tmp_path / "mistral-small-4").mkdir()
    (folder / "params.json").write_text("{}")
    save_file({"native": torch.ones(2)}, folder / "consolidated.safetensors")
    save_file({"converted": torch.ones(2)}, folder / "model.safetensors")
    assert_reads_as(folder, LoadConfig("mistral"), ours())


def test_a_copied_configuration_reads_one_draft_layer(tmp_path):
    save_file({f"model.mtp.layers.{n}.w": torch.full([2], n) for n in range(3)}, tmp_path / "model.safetensors")
    assert_reads_as(tmp_path, LoadConfig(draft_model_idx=1), dataclasses.replace(ours(), draft_model_idx=1))


def test_reads_beside_sglangs_prefetch_flag(tmp_path):
    from sglang.srt.runtime_context import get_model

    write_model(tmp_path)
    with get_model().override(weight_loader_prefetch_checkpoints=True):  # which picks its other reader
        assert_reads_as(tmp_path, LoadConfig(), ours())


def test_leaves_pickles_to_sglang_and_says_so(tmp_path, caplog):
    torch.save({"w": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    assert read(tmp_path, ours()) == [("w", torch.float32, [1, 1])]
    assert f"SGLang reads {tmp_path} itself" in caplog.text


def test_refuses_a_single_file(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(tierstore.UnsupportedError, match="leave --load-format out"):
        read(tmp_path / "model.gguf", ours())


def test_packs_into_the_cache_folder_that_the_start_gave(tmp_path):
    write_model(tmp_path)
    ours({"pack": True, "cache_dir": str(tmp_path / "packed"), "cache_size": "1GiB", "reads": None})
    assert_reads_as(tmp_path, LoadConfig(), LoadConfig("tierstore"))  # as an update from disk asks
    assert sum(file.stat().st_size for file in (tmp_path / "packed").rglob("*") if file.is_file()) > 1 << 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('{"cachedir": "x"}', "did you mean 'cache_dir'"),
        ('{"num_threads": 4}', "no setting 'num_threads'.*may give pack, cache_dir, cache_size, reads"),
        ('{"pack": "false"}', "give true or false"),
        ('{"reads": "fast"}', "nomap"),
        ('{"cache_size": "lots"}', "lots"),
        ("[1]", "must be a JSON object"),
        ("pack", "must be a JSON object"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(tierstore.ArgumentError, match=message):
        read(tmp_path, ours(settings))


@pytest.mark.parametrize(("version", "warns"), [(sglang.__version__, False), ("1.1.0", True)])
def test_a_version_that_we_have_not_met_gets_a_warning(monkeypatch, caplog, version, warns):
    monkeypatch.setattr(sglang, "__version__", version)
    _compat.check.cache_clear()
    ours()
    assert (f"not with {version}" in caplog.text) == warns


def test_registering_loads_no_library_and_a_missing_hook_stops_only_our_format():
    script = """if True:
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.model_loader import loader
        from sglang.srt.plugins import load_plugins
        del loader.buffered_multi_thread_safetensors_weights_iterator
        load_plugins()
        assert "libtierstore" not in open("/proc/self/maps").read()
        loader.get_model_loader(LoadConfig("auto"))
        print("the default loader is there")
        LoadConfig("tierstore")
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "the default loader is there" in result.stdout, result.stderr
    error = result.stderr.rpartition("UnsupportedError: ")[2]
    assert "lacks sglang.srt.model_loader.loader.buffered_multi_thread_safetensors_weights_iterator" in error
    assert "install SGLang 1.0, or upgrade tierstore" in error
