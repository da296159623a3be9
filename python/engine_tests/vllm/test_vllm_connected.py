"""Engines whose weights belong to one `tierctl serve`."""

import multiprocessing

import engines
import pytest
from engines import answer, run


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


def test_a_model_that_does_not_fit_the_server_is_refused(child, llama, serve):
    folder, size, _ = llama
    with pytest.raises(RuntimeError, match=r"holds its whole model while it is awake.*leave 'connect' out"):
        child(run, folder, serve(ram=size // 2))
