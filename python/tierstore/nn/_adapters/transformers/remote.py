"""A local stand-in for a model at an hf:// or s3:// URL."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .... import ArgumentError, CheckpointError, Info, Store, UnsupportedError
from .repository import LOCATING

_FLOATS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"}


@contextmanager
def stand_in(url: str, store: Store, options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a folder from which transformers can build the model, with no weights in it, and the model's version."""
    for option in (*LOCATING, "variant"):
        if options.get(option):
            raise ArgumentError(
                f"{option}= does not apply to a URL: name a revision, folder or file in the URL, "
                "and set HF_TOKEN, HTTPS_PROXY or HF_HUB_OFFLINE for the rest"
            )
    with tempfile.TemporaryDirectory(prefix="tierstore-") as name:
        folder = Path(name)
        with store.load(url) as model:
            code = ("*.py", "custom_generate/*") if options.get("trust_remote_code") else ()
            index = (_index_name(url),) if len(model.info.files) > 1 else ()
            model.save_files(folder, "config.json", "generation_config.json", "adapter_config.json", *index, *code)
        if (folder / "adapter_config.json").exists():
            raise UnsupportedError(f"{url} has an adapter, which is not read from a URL: pass a folder or a hub id")
        if any(file.lower().endswith(".gguf") for file in model.info.files):
            raise UnsupportedError(f"{url} is GGUF: name safetensors weights, or use Store.load")
        if options.get("config") is None:
            _adapt_config(folder / "config.json", url)
        (folder / "model.safetensors").write_bytes(_empty_weights(_dtype(model.info, folder / _index_name(url))))
        yield name, model.info.version


def _adapt_config(path: Path, url: str) -> None:
    """Check that the config is there, and let it name no weights but the stand-in's."""
    try:
        config = dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise CheckpointError(f"{url} has no config.json: put one beside the weights, or pass config=") from None
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the config.json of {url} is not a JSON object ({error}): upload it again") from None
    if (weights := config.pop("transformers_weights", None)) and not url.endswith((".safetensors", ".json")):
        raise ArgumentError(f"the config of {url} names its weights: add /{weights} to the URL")
    path.write_text(json.dumps(config))


def _index_name(url: str) -> str:
    return url.rpartition("/")[2] if url.endswith(".json") else "model.safetensors.index.json"


def _dtype(info: Info, index_path: Path) -> str:
    """Return the dtype that transformers infers: the index's, or that of the first shard's first float."""
    shard_of: dict[str, str] = {}
    if index_path.exists():
        index = json.loads(index_path.read_bytes())
        if stated := _FLOATS.get((index.get("metadata") or {}).get("dtype", "")):
            return stated
        shard_of = index["weight_map"]
    names = sorted(info.tensors, key=lambda name: (name not in shard_of, shard_of.get(name), name))
    return next((dtype for name in names if (dtype := info.tensors[name].dtype) in _FLOATS.values()), "F32")


def _empty_weights(dtype: str) -> bytes:
    """Return a file from which transformers infers the checkpoint's dtype, should the config lack one."""
    tensor = {"dtype": dtype, "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps({"__metadata__": {"format": "pt"}, "empty": tensor}).encode()
    return len(header).to_bytes(8, "little") + header
