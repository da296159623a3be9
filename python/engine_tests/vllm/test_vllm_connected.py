"""Engines whose weights belong to one `tierctl serve`."""

import multiprocessing

import engines
import pytest
import torch
from engines import answer, run
from safetensors.torch import save_file

import tierstore


def test_replicas_share_one_copy_and_a_restart_finds_it_in_place(begin, child, llama, serve):
    folder, size, want = llama
    settings = serve(ram=size * 3 // 2)  # too little for two
    has_answered, may_go_on = (multiprocessing.get_context("fork").Event() for _ in range(2))

    def replica():
        engine = engines.start(folder, settings)
        has_answered.set()
        may_go_on.wait(240)
        return answer(engine)

    first = begin(replica)
    try:
        assert has_answered.wait(120)
        got, (beside,) = child(run, folder, settings)
    finally:
        may_go_on.set()
        got_first = first()
    assert got == got_first == want
    assert size * 0.9 < beside["ram_leased_bytes"] < size * 1.25

    got, (restarted,) = child(run, folder, settings)
    assert got == want
    assert restarted["nvme_bytes"] == beside["nvme_bytes"]


def test_a_wake_with_no_room_is_refused_until_there_is(child, llama, serve, tmp_path):
    folder, size, want = llama
    settings = serve(ram=size * 3 // 2)
    save_file({"other": torch.zeros(size, dtype=torch.uint8)}, path := tmp_path / "other.safetensors")

    def wake_beside_another():
        engine = engines.start(folder, settings, enable_sleep_mode=True)
        engine.sleep(1)
        with tierstore.connect(settings["connect"]) as store:
            (other := store.load(path)).pin()
            with pytest.raises(Exception, match="Put another engine to sleep first"):
                engine.wake_up()
            other.unpin()
        engine.wake_up()
        return answer(engine)

    assert child(wake_beside_another) == want


def test_a_model_that_does_not_fit_the_server_is_refused(child, llama, serve):
    folder, size, _ = llama
    with pytest.raises(RuntimeError, match=r"holds its whole model while it is awake.*leave 'connect' out"):
        child(run, folder, serve(ram=size // 2))
