"""`--load-format tierstore` on SGLang's command line."""

import pytest
from servers import serve, write_model


@pytest.mark.timeout(900)
def test_answers_as_the_default_loader_does_before_and_after_an_update(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    tensors = write_model(first)
    write_model(second, seed=1)

    def answers(server):
        before = server.answer()
        assert server.post("/update_weights_from_disk", model_path=str(second))["success"]
        return before, server.answer()

    with serve(first) as default:
        expected = answers(default)
    assert len(expected[0]) == 8
    assert expected[0] != expected[1]
    assert "tierstore read" not in default.log

    flags = "--load-format", "tierstore", "--model-loader-extra-config", '{"reads": "nomap"}'
    with serve(first, *flags, FORBID_SAFETENSORS="1") as ours:
        assert answers(ours) == expected
    assert f"tierstore read {len(tensors)} tensors ({sum(each.nbytes for each in tensors.values())} bytes)" in ours.log


def test_an_unknown_key_stops_the_start(tmp_path):
    write_model(tmp_path)
    flags = "--load-format", "tierstore", "--model-loader-extra-config", '{"vram": "1GiB"}'
    with pytest.raises(RuntimeError, match=r"no setting 'vram'.*may give pack, cache_dir"), serve(tmp_path, *flags):
        pass
