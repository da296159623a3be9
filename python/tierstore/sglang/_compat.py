"""Every name of SGLang's that we use. A version that lacks one stops the start, and only ours."""

from __future__ import annotations

import functools
import logging
import pkgutil
from typing import Any

import sglang

from .. import UnsupportedError

logger = logging.getLogger("tierstore.sglang")

_TESTED = "1.0"
_LOADER = "sglang.srt.model_loader.loader"
NAMES = {
    "HookRegistry": "sglang.srt.plugins.hook_registry.HookRegistry",
    "HookType": "sglang.srt.plugins.hook_registry.HookType",
    "add_load_formats": "sglang.srt.server_args.add_load_format_choices",
    "LoadFormat": "sglang.srt.configs.load_config.LoadFormat",
    "configure": "sglang.srt.configs.load_config.LoadConfig.__post_init__",
    "device_arguments": "sglang.srt.runtime_context.get_device",
    "is_mistral": "sglang.srt.hf_transformers.mistral_utils.is_mistral_native_checkpoint",
    "find_files": f"{_LOADER}.DefaultModelLoader._prepare_weights",
    "weights": f"{_LOADER}.DefaultModelLoader._get_weights_iterator",
    "read": f"{_LOADER}.safetensors_weights_iterator",
    "read_in_threads": f"{_LOADER}.buffered_multi_thread_safetensors_weights_iterator",
}


def get(name: str) -> Any:
    try:
        return pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"SGLang {sglang.__version__} lacks {NAMES[name]}, which tierstore needs: "
            f"install SGLang {_TESTED}, or upgrade tierstore"
        ) from error


@functools.cache
def check() -> None:
    for name in NAMES:
        get(name)
    if not sglang.__version__.startswith(f"{_TESTED}."):
        logger.warning(
            "tierstore has been tested with SGLang %s, and not with %s: compare its answers with the default loader's",
            _TESTED,
            sglang.__version__,
        )
