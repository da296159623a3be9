"""vLLM's other features give the default loader's answers over streamed weights, or are refused by name."""

import importlib.metadata
from contextlib import nullcontext

import engines
import pytest
from engines import answer, figures, run, sim
from features import describe_images, speculate, with_adapter, write_adapter, write_vision_model

IS_OLDEST = importlib.metadata.version("vllm").startswith("0.26.")


def test_lora(child, llama, tmp_path):
    folder, size, _ = llama
    child(write_adapter, adapter := tmp_path / "adapter")
    (plain, adapted), _ = child(with_adapter, folder, None, adapter)
    got, (held,) = child(with_adapter, folder, sim(size // 2, 0.6), adapter)
    assert plain != adapted
    assert got == [plain, adapted]
    assert held["schedule_bytes_uploaded"] > 0


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculative_decoding(child, llama, tmp_path, method):
    folder, size, _ = llama
    how = {"method": method, "num_speculative_tokens": 2}
    if method == "ngram":
        how |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    elif IS_OLDEST:
        pytest.skip("0.26 drafts with CPU kernels that its wheel lacks")
    else:
        child(engines.write_model, tmp_path, num_hidden_layers=1)
        how |= {"model": str(tmp_path)}
    want, drafts, _ = child(speculate, folder, None, how)
    got, our_drafts, (held,) = child(speculate, folder, sim(size, 0.5), how)
    assert (got, our_drafts) == (want, drafts)
    assert drafts > 0
    assert held["schedule_bytes_uploaded"] > 0


def test_a_vision_model(child, tmp_path):
    size = child(write_vision_model, tmp_path)
    (red, blue), _ = child(describe_images, tmp_path, None)
    got, (held,) = child(describe_images, tmp_path, sim(size, 0.6))
    assert red != blue
    assert got == [red, blue]
    assert held["schedule_bytes_uploaded"] > 0


def sleep_and_wake(folder, settings):
    engine = engines.start(folder, settings, enable_sleep_mode=True)
    answers, held = [], []
    for level in (1, 2):
        engine.sleep(level)
        held += [rank["vram_leased_bytes"] + rank["scheduled_bytes"] for rank in figures(engine)]
        engine.wake_up()
        answers.append(answer(engine))
    return answers, held


@pytest.mark.parametrize("ram", [4, 0.25], ids=["scheduled", "leased"])
def test_a_wake_from_either_level_needs_no_reload(child, llama, ram):
    folder, size, want = llama
    assert child(sleep_and_wake, folder, sim(size, 0.5, ram=int(size * ram))) == ([want, want], [0, 0])


def test_a_reload_of_the_same_weights_is_refused_or_does_nothing(child, llama):
    folder, size, want = llama

    def reload():
        engine = engines.start(folder, sim(size, 0.5))
        with pytest.raises(Exception, match="wake_up alone") if IS_OLDEST else nullcontext():
            engine.collective_rpc("reload_weights")
        return answer(engine)

    assert child(reload) == want


def test_new_weights_are_refused(child, llama):
    folder, size, _ = llama

    def reload():
        engines.start(folder, sim(size, 0.5)).collective_rpc("reload_weights", kwargs={"weights_iterator": []})

    with pytest.raises(RuntimeError, match="reload_weights would write to weights that tierstore holds"):
        child(reload)


def test_a_vllm_that_lacks_a_hook_stops_the_start(child, llama):
    def start_without():
        from vllm.device_allocator import sleep_mode_backend
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        del sleep_mode_backend.SleepModeBackendFactory
        run(llama[0], {})

    with pytest.raises(RuntimeError, match=r"lacks vllm\S+SleepModeBackendFactory, which tierstore needs: install"):
        child(start_without)


@pytest.mark.parametrize("version", [None, (9, 1, 0)])
def test_only_an_unknown_version_gets_a_warning(child, version):
    def check():
        import logging.handlers

        import vllm

        from tierstore.vllm import _compat

        vllm.__version_tuple__ = version or vllm.__version_tuple__
        _compat.logger.addHandler(log := logging.handlers.BufferingHandler(10))
        _compat.check()
        return [record.getMessage() for record in log.buffer]

    assert ["was tested with vLLM" in line for line in child(check)] == ([True] if version else [])
