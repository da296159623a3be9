"""Plain values that describe checkpoints and define groups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._abi import library
from ._calls import Path, call, encode_path, receive
from ._errors import ArgumentError, NotFoundError


@dataclass(frozen=True)
class TensorInfo:
    """A tensor. Its dtype is spelled as in the file: "BF16", "Q4_K"."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class GroupInfo:
    """What is acquired together."""

    name: str
    nbytes: int
    expert: bool


@dataclass(frozen=True)
class Info:
    """A checkpoint. Its version changes when any of its files does, and its groups are in the order of a pass."""

    name: str
    version: str
    nbytes: int
    files: list[str]
    tensors: dict[str, TensorInfo] = field(repr=False)
    groups: list[GroupInfo] = field(repr=False)
    metadata: dict[str, str] = field(repr=False)
    warnings: list[str]


@dataclass(frozen=True)
class Part:
    """A tensor or, with dim, the indices from start up to stop in that dimension. A slice is delivered contiguous."""

    tensor: str
    dim: int | None = None
    start: int = 0
    stop: int | None = None

    def __post_init__(self) -> None:
        if self.dim is None and (self.start != 0 or self.stop is not None):
            raise ArgumentError(f"the slice of {self.tensor!r} has a start or stop but no dim")


@dataclass(frozen=True)
class Group:
    """A group's definition. An expert is kept by how often it is used, and its address can change between leases."""

    name: str
    parts: Sequence[Part | str]
    expert: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.parts, str):
            raise ArgumentError(f"the parts of group {self.name!r} must be a sequence, such as [{self.parts!r}]")


def inspect(path: Path) -> Info:
    """Read and validate a checkpoint's headers, with no store or device."""
    return parse_info(receive(lambda text: call(library().tierstore_inspect, encode_path(path), out=text)))


def parse_tensor(raw: dict[str, Any]) -> TensorInfo:
    return TensorInfo(raw["name"], raw["dtype"], tuple(raw["shape"] or ()), raw["bytes"])


def parse_info(raw: dict[str, Any]) -> Info:
    return Info(
        name=raw["name"],
        version=raw["version"],
        nbytes=raw["bytes"],
        files=raw["files"],
        tensors={tensor["name"]: parse_tensor(tensor) for tensor in raw["tensors"]},
        groups=[GroupInfo(group["name"], group["bytes"], group.get("expert", False)) for group in raw["groups"]],
        metadata=raw.get("metadata", {}),
        warnings=raw.get("warnings", []),
    )


def bounds(part: Part | str, info: Callable[[], Info]) -> tuple[str, tuple[int, int, int] | None]:
    """Return a part's tensor and its slice's dim, start and stop. Only a missing stop asks for the info."""
    if not isinstance(part, Part):
        return part, None
    if part.dim is None:
        return part.tensor, None
    if part.stop is not None:
        return part.tensor, (part.dim, part.start, part.stop)
    tensor = info().tensors.get(part.tensor)
    if tensor is None:
        raise NotFoundError(f"tensor {part.tensor!r} not found in {info().name}; `tierctl inspect` lists the names")
    if not 0 <= part.dim < len(tensor.shape):
        raise ArgumentError(f"{part.tensor!r} has the shape {tensor.shape}, and so no dimension {part.dim}")
    return part.tensor, (part.dim, part.start, tensor.shape[part.dim])


def define(group: Group, info: Callable[[], Info]) -> dict[str, object]:
    """Return a group as the library's options have it."""
    parts = [
        {"tensor": tensor, "slice": span and dict(zip(("dim", "start", "stop"), span, strict=True))}
        for tensor, span in (bounds(part, info) for part in group.parts)
    ]
    return {"name": group.name, "parts": parts, "expert": bool(group.expert)}
