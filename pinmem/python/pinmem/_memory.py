"""Pinning new arrays, and those that exist."""

import functools
import operator
import weakref
from collections.abc import Iterable
from typing import Any, SupportsIndex

from pinmem._arrays import Array, Exporter
from pinmem._native import Pin, PinnedArray

# DLPack's code for each type, its bits, and its format for the buffer protocol. That has none for
# bfloat16 and the 8-bit floats, so it shows their bits as unsigned integers.
DTYPES = {
    "bool": (6, 8, "?"),
    "int8": (0, 8, "b"),
    "int16": (0, 16, "h"),
    "int32": (0, 32, "i"),
    "int64": (0, 64, "l"),
    "uint8": (1, 8, "B"),
    "uint16": (1, 16, "H"),
    "uint32": (1, 32, "I"),
    "uint64": (1, 64, "L"),
    "float16": (2, 16, "e"),
    "float32": (2, 32, "f"),
    "float64": (2, 64, "d"),
    "bfloat16": (4, 16, "H"),
    "complex64": (5, 64, "Zf"),
    "complex128": (5, 128, "Zd"),
    "float8_e4m3fn": (10, 8, "B"),
    "float8_e4m3fnuz": (11, 8, "B"),
    "float8_e5m2": (12, 8, "B"),
    "float8_e5m2fnuz": (13, 8, "B"),
    "float8_e8m0fnu": (14, 8, "B"),
}
PYTHON_TYPES = {"int": "int64", "float": "float64", "complex": "complex128", "bool_": "bool"}
MOST_DIMENSIONS = 64


def empty(
    shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any, *, gpu: int | None = None
) -> PinnedArray:
    """A new array in pinned memory of just its size. It starts as zeros.

    >>> batch = numpy.asarray(pinmem.empty((256, 1024), "float32"))

    `dtype` is a name, or a type of NumPy, PyTorch or CuPy. Every GPU can use the memory, and forked
    workers share it. It is placed near `gpu`, by default the thread's current one or else the first.

    Raises `MemoryError` if there is no room, and `OSError` if there is no GPU.
    """
    name = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).removeprefix("torch.")
    name = PYTHON_TYPES.get(name, name)
    if name not in DTYPES:
        raise ValueError(f"the dtype {dtype!r} is not one of {', '.join(DTYPES)}")
    lens: Any = shape if isinstance(shape, Iterable) else [shape]
    lens = [operator.index(it) for it in lens]
    if len(lens) > MOST_DIMENSIONS or any(abs(it) >= 1 << 63 for it in lens):
        raise ValueError("the shape is too large")
    return PinnedArray(lens, (name, *DTYPES[name]), _checked(gpu))


def pin(array: Array, *, gpu: int | None = None) -> Pin:
    """Pins a contiguous array where it is, until the result is closed or dropped.

    >>> with pinmem.pin(dataset):
    ...     pinmem.copy(on_gpu, dataset)

    It pays for an array that is copied several times. Do not resize the array meanwhile. A tensor
    that moves to shared memory, as it does for a spawned worker, is unpinned first.

    Raises `ValueError` if any of it is pinned already, and otherwise as `empty` does.
    """
    pinned = Pin(Exporter().one(array, "the array"), _checked(gpu))
    if (storage := getattr(array, "untyped_storage", None)) and not storage().is_shared():
        _pins_of(storage()).add(pinned)
    return pinned


def _pins_of(storage: Any) -> "weakref.WeakSet[Pin]":
    """The pins of a storage of PyTorch's, which are closed before it moves to shared memory.

    It does so for a spawned process, and frees the memory that it had. If that stayed pinned, CUDA
    would copy the old pages for whatever came to live at the address.
    """
    pins: weakref.WeakSet[Pin] = vars(storage).setdefault("_pinmem_pins", weakref.WeakSet())
    owner = weakref.ref(storage)

    def share(method: str, *args: Any, **kwargs: Any) -> Any:
        for pin in list(pins):
            pin.close()
        return getattr(type(owner()), method)(owner(), *args, **kwargs)

    for method in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(storage, method, functools.partial(share, method))
    return pins


def _checked(gpu: int | None) -> int | None:
    if gpu is not None and not 0 <= gpu < 1 << 31:
        raise ValueError(f"there is no GPU {gpu}; they are numbered from 0")
    return gpu
