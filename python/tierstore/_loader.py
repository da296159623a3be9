"""Loading tensors that the caller owns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

import torch

from ._batches import BATCH_BYTES, cleaning_up, copies
from ._calls import Path
from ._errors import ArgumentError
from ._store import Store


def load_file(
    filename: Path, device: str | int | torch.device = "cpu", *, pack: bool = False
) -> dict[str, torch.Tensor]:
    """Load the tensors of one file, as `safetensors.torch.load_file` does.

    With `pack`, a GPU is sent what `tierctl pack` has left in the cache folder.
    """
    return dict(_load(filename, _resolve(device), BATCH_BYTES, alone=True, ahead=None, pack=pack))


def iter_tensors(
    path: Path, device: str | int | torch.device = "cpu", *, batch_bytes: int = BATCH_BYTES, pack: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the name and tensor of each weight in a checkpoint, in the order of its files.

    The tensors are the caller's to keep. While it works through one batch, the next is being read. A batch has at most
    batch_bytes, or is one tensor.
    """
    return _load(path, _resolve(device), batch_bytes, alone=False, ahead=1, pack=pack)


def _resolve(device: str | int | torch.device) -> torch.device:
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"the device {device!r} is invalid: {error}") from None


def _load(
    path: Path, device: torch.device, batch_bytes: int, *, alone: bool, ahead: int | None, pack: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """Load through a store that lasts for this one checkpoint."""
    on_gpu = device.type == "cuda"
    pack = pack and on_gpu
    # Copies take no VRAM of the store's, but for the share of its budget that decoding gets.
    store = Store(device if on_gpu else "cpu", vram=2 << 30 if pack else 1, pack=pack)
    try:
        model = store._open(path, alone)
    except BaseException:
        store.close()
        raise
    with cleaning_up(lambda: model.store.close()), closing(copies(model, batch_bytes, ahead)) as tensors:
        for name, tensor in tensors:
            yield name, tensor if on_gpu else tensor.to(device)
