"""A model at an s3:// URL, from a bucket on loopback. A fork would not see the bucket's settings."""

import json
import re
import shutil
import subprocess

import pytest
from engines import run_afresh
from safetensors.torch import load_file
from test_remote import bucket  # noqa: F401


@pytest.mark.parametrize("streams", [False, True])
def test_a_model_comes_from_a_bucket(llama, bucket, streams):  # noqa: F811
    folder, size, want = llama
    shutil.copytree(folder, bucket / "llama")
    shards = {name: path.name for path in folder.glob("*.safetensors") for name in load_file(path)}
    (bucket / "llama/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    got, (figures,) = run_afresh("s3://b/llama", {"ram": size // 2} if streams else {})
    assert got == want
    assert not streams or figures["origin_bytes"] > size * 0.9


def test_a_url_with_no_model_stops_the_start(bucket, capfd):  # noqa: F811
    with pytest.raises(subprocess.CalledProcessError):
        run_afresh("s3://b/absent", {})
    assert re.search(r"OriginError.*nothing at or under", capfd.readouterr().err)
