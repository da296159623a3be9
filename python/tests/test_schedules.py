import pytest
import torch

import tierstore

MIB = 1 << 20


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request, layers_file):
    with tierstore.Store(request.param, vram=10 * MIB, ram=64 * MIB) as store:
        yield store.load(layers_file)


def a_pass(schedule):
    seen = {}
    for step, group in enumerate(schedule.order):
        schedule.step(step)
        seen |= {part.name: part.torch().clone() for part in schedule.tensors(group)}
    schedule.join()
    return seen


def test_each_step_has_its_weights_before_and_after_sleep(model, layers):
    with model.schedule() as schedule:
        assert schedule.status["streamed_bytes"] >= 8 * MIB
        torch.testing.assert_close(a_pass(schedule), layers, rtol=0, atol=0, check_device=False)
        schedule.sleep()
        assert model.store.stats()["scheduled_bytes"] == 0
        schedule.wake()
        torch.testing.assert_close(a_pass(schedule), layers, rtol=0, atol=0, check_device=False)
        assert model.store.stats()["schedule_passes"] == 2


def test_groups_of_ones_own_in_an_order_of_ones_own(model, layers):
    groups = [tierstore.Group(f"rows {at}", [tierstore.Part("layers.1.w", 0, at, at + 512)]) for at in (0, 512)]
    with model.schedule(["rows 512"], groups=groups, resident=["rows 0"]) as schedule:
        assert torch.equal(schedule.tensors("rows 0")[0].torch().cpu(), layers["layers.1.w"][:512])
        assert torch.equal(a_pass(schedule)["layers.1.w"].cpu(), layers["layers.1.w"][512:])


def test_misuse_is_refused(model):
    with pytest.raises(tierstore.ArgumentError, match="sequence"):
        model.schedule("layers.0")
    with pytest.raises(tierstore.ArgumentError, match="rows must map"):
        model.schedule(rows=[512])
    with pytest.raises(tierstore.TooLargeError):
        model.schedule(vram=2 * MIB)
    schedule = model.schedule()
    with pytest.raises(tierstore.ArgumentError, match="out of turn"):
        schedule.step(2)
    with pytest.raises(tierstore.BusyError):
        model.acquire("layers.0")
    part = schedule.tensors("layers.0")[0]
    view = part.torch()[1:]
    with pytest.raises(tierstore.LeasedError):
        schedule.close()
    del view
    schedule.close()
    with pytest.raises(tierstore.ClosedError):
        part.torch()
    model.acquire("layers.0").release()
