"""Models at s3:// and hf:// URLs, which vLLM takes only for loaders that it knows by name."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .. import ArgumentError, OriginError
from .._calls import is_url

_NOTE = "tierstore-origin.json"
_SMALL_FILES = ("*.json", "*.model", "*.txt", "*.jinja", "*.tiktoken", "*.py")
_SAVE = """
import sys, tierstore
try:
    with tierstore.Store("cpu", cache_dir=sys.argv[3] or None) as store:
        store.load(sys.argv[1]).save_files(sys.argv[2], *sys.argv[4:])
except tierstore.Error as error:
    sys.exit(str(error))
"""


def accept_url(arguments: Any) -> None:
    """Have vLLM read the config and the tokenizer from a folder that stands in for the URL, if the model is one."""
    if is_url(url := arguments.model):
        cache = arguments.model_loader_extra_config.get("cache_dir") or os.environ.get("TIERSTORE_CACHE_DIR", "")
        arguments.model, arguments.served_model_name = _stand_in(url, cache), arguments.served_model_name or url
        if arguments.tokenizer == url:
            arguments.tokenizer = None


def _stand_in(url: str, cache_dir: str) -> str:
    from vllm import envs

    root = Path(envs.VLLM_CACHE_ROOT, "tierstore")
    root.mkdir(parents=True, exist_ok=True)
    folder = root / hashlib.sha256(url.encode()).hexdigest()[:16]  # the same each time, since caches are keyed by it
    with tempfile.TemporaryDirectory(dir=root) as fresh:
        # In another process, because this one is yet to fork its workers.
        done = subprocess.run(
            [sys.executable, "-c", _SAVE, url, fresh, cache_dir, *_SMALL_FILES], stderr=subprocess.PIPE
        )
        if done.returncode:
            raise OriginError(done.stderr.decode(errors="replace").strip())
        if not Path(fresh, "config.json").exists():
            raise ArgumentError(f"{url} has no config.json: put one beside the weights")
        Path(fresh, _NOTE).write_text(json.dumps(url))
        folder.mkdir(exist_ok=True)
        names = {file.name for file in Path(fresh).iterdir() if file.is_file()}
        for name in names:
            os.replace(Path(fresh, name), folder / name)
        for stale in (file for file in folder.iterdir() if file.name not in names):
            stale.unlink(missing_ok=True)
    return str(folder)


def url_of(model: str) -> str | None:
    """Return the URL that a folder stands in for, if it does."""
    note = Path(model, _NOTE)
    return str(json.loads(note.read_text())) if note.is_file() else None
