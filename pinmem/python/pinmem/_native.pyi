import os
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, final

__all__ = [
    "VERSION",
    "Checkpoint",
    "Pin",
    "PinnedArray",
    "Running",
    "Snapshot",
    "before_exit",
    "copy",
    "copy_blocks",
    "free_stagers",
    "has_context",
    "save",
]

_Path: TypeAlias = str | os.PathLike[str]
_Stream: TypeAlias = tuple[int, int | None]
_Progress: TypeAlias = Callable[[int], object] | None
_Given: TypeAlias = tuple[list[tuple[str, str, Sequence[int], object]], dict[str, str], bool]
_Target: TypeAlias = tuple[_Path, int | None, _Progress]

VERSION: str

@final
class PinnedArray:
    def __new__(
        cls, shape: Sequence[int], dtype: tuple[str, int, int, str], gpu: int | None
    ) -> Self: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class Pin:
    def __new__(cls, capsule: object, gpu: int | None) -> Self: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Running:
    def wait(self) -> None: ...

@final
class Checkpoint:
    def __new__(cls, path: _Path) -> Self: ...
    def entries(self) -> dict[str, tuple[str, list[int]]]: ...
    def read(self, name: str, capsule: object, progress: _Progress) -> None: ...
    def check_unchanged(self) -> None: ...
    def load(
        self,
        wanted: list[tuple[str, list[tuple[int, int]], object]],
        stream: _Stream,
        progress: _Progress,
    ) -> None: ...

@final
class Snapshot:
    def __new__(cls) -> Self: ...
    def take(self, given: _Given, stream: _Stream) -> Running: ...
    def save(self, target: _Target) -> None: ...

def copy(destinations: list[object], sources: list[object], stream: _Stream) -> Running: ...
def copy_blocks(
    destinations: list[object],
    destination_blocks: object,
    sources: list[object],
    source_blocks: object,
    stream: _Stream,
) -> Running: ...
def before_exit() -> None: ...
def has_context() -> bool: ...
def free_stagers() -> None: ...
def save(given: _Given, target: _Target, stream: _Stream) -> None: ...
