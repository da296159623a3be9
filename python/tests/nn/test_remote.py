"""Models at s3:// URLs, from a bucket on loopback."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import torch
from nn_models import build, config_of
from safetensors.torch import save_file

import tierstore


class Bucket(BaseHTTPRequestHandler):
    """Serves the server's folder as the bucket "b"."""

    def do_GET(self):
        url, root = urlsplit(self.path), self.server.root
        bucket, _, key = url.path[1:].partition("/")
        if bucket != "b":
            return self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        if not key:
            prefix = parse_qs(url.query)["prefix"][0]
            sizes = {f"{prefix}{path.name}": path.stat().st_size for path in root.glob(f"{prefix}*")}
            rows = (f"<Contents><Key>{k}</Key><Size>{n}</Size><ETag>e</ETag></Contents>" for k, n in sizes.items())
            return self.answer(200, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode())
        if not (root / key).is_file():
            return self.answer(404, b"")
        data = (root / key).read_bytes()
        if self.command == "HEAD":
            return self.answer(200, data)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        return self.answer(206, data[first : last + 1], f"bytes {first}-{last}/{len(data)}")

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, span=""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "ETag": '"e"', "Content-Range": span}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Yield the bucket's folder. Only a new process sees the settings."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.root = tmp_path / "bucket"
        for name in [name for name in os.environ if name.startswith(("AWS_", "TIERSTORE_S3_"))]:
            monkeypatch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "id",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.root
        server.shutdown()


def test_every_call_takes_a_url(bucket, run_python):
    folder = bucket / "llama"
    source = build(config_of("llama", "cpu")).to(torch.float16)
    source.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"]  # which must then come from the weights
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copytree(folder, bucket / "adapted")
    (bucket / "adapted/adapter_config.json").write_text("{}")

    # transformers takes the dtype from the first shard, and this head is first by name alone.
    sharded, weights = bucket / "sharded", source.state_dict()
    shards = {"b.safetensors": {"lm_head.weight": weights.pop("lm_head.weight").float()}, "a.safetensors": weights}
    sharded.mkdir()
    for file, tensors in shards.items():
        save_file(tensors, sharded / file)
    index = {"metadata": {}, "weight_map": {name: file for file in shards for name in shards[file]}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    (sharded / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")

    (folder / "generation_config.json").write_text('{"max_new_tokens": 3}')
    shutil.copytree(folder, bucket / "bare", ignore=shutil.ignore_patterns("*.json"))
    script = """
        import pathlib, sys, pytest, tierstore, torch, transformers
        from safetensors.torch import load_file

        folder, url = pathlib.Path(sys.argv[1]), "s3://b/llama"
        weights, ids = load_file(folder / "model.safetensors"), torch.tensor([[1, 2, 3]])
        plain = transformers.AutoModelForCausalLM.from_pretrained(folder)

        with tierstore.Store("cpu") as store:
            model = tierstore.from_pretrained(url, store=store)
            assert store.stats()["origin_bytes"] < tierstore.inspect(folder).nbytes / 2
            assert (model.dtype, model.name_or_path, model.generation_config.max_new_tokens) == (torch.float16, url, 3)
            torch.testing.assert_close(model(ids).logits, plain(ids).logits)

        assert tierstore.from_pretrained("s3://b/sharded", device="cpu").dtype == torch.float16
        with pytest.raises(tierstore.UnsupportedError, match="adapter"):
            tierstore.from_pretrained("s3://b/adapted", device="cpu")

        with torch.device("meta"):
            built = transformers.AutoModelForCausalLM.from_config(plain.config)
        torch.testing.assert_close(tierstore.attach(built, url, device="cpu")(ids).logits, plain(ids).logits)
        torch.testing.assert_close(tierstore.load_file(url + "/model.safetensors"), weights, rtol=0, atol=0)
        torch.testing.assert_close(dict(tierstore.iter_tensors(url + "/")), weights, rtol=0, atol=0)
        assert tierstore.inspect(url).tensors.keys() == weights.keys()

        with tierstore.Store("cpu") as store, store.load("s3://b/bare") as bare:
            bare.pull()
            assert store.stats()["origin_bytes"] >= bare.info.nbytes
        with pytest.raises(tierstore.CheckpointError, match="no config.json"):
            tierstore.from_pretrained("s3://b/bare", device="cpu")
        with pytest.raises(FileNotFoundError, match="nothing at or under"):
            tierstore.inspect("s3://b/absent")
        with pytest.raises(tierstore.OriginError, match="s3:ListBucket"):
            tierstore.inspect("s3://private/llama")
    """
    run_python(script, folder)


def test_a_url_is_refused_as_a_path_object_or_with_a_revision():
    for call in (tierstore.inspect, tierstore.from_pretrained):
        with pytest.raises(tierstore.ArgumentError, match="pathlib"):
            call(Path("s3://b/llama"))
    with pytest.raises(tierstore.ArgumentError, match="revision= does not apply"):
        tierstore.from_pretrained("hf://org/name", device="cpu", revision="v1")
