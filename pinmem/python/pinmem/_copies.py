"""Copies of many arrays, or of their blocks, in one call."""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, SupportsIndex

from pinmem import _background, _native
from pinmem._arrays import Array, Arrays, Exporter

Numbers = Iterable[SupportsIndex] | Array


def copy(
    destinations: Arrays, sources: Arrays, stream: object = None, *, non_blocking: bool = False
) -> Future[None]:
    """Copies each source to its destination, which has its shape and dtype.

    >>> pinmem.copy([weight_on_gpu, bias_on_gpu], [weight, bias])

    Each side is one contiguous array or many, in ordinary memory, pinned memory or on one GPU. The
    copies follow the work so far on `stream`, by default the current one of the arrays' library.

    It returns once all have arrived. With `non_blocking`, those of pinned memory and within the GPU
    are only queued, and the future says when they have. The arrays are kept alive until then.

    Raises `ValueError`, before anything is written, for arrays that do not fit, are not contiguous or
    overlap a destination, and on a stream that is capturing a graph.
    """
    exporter = Exporter(stream)
    capsules = exporter.written("destinations", destinations), exporter.all("sources", sources)
    return _background.finish_copy(_native.copy(*capsules, exporter.stream), non_blocking)


def copy_blocks(
    destinations: Arrays,
    destination_blocks: Numbers,
    sources: Arrays,
    source_blocks: Numbers,
    stream: object = None,
    *,
    non_blocking: bool = False,
) -> Future[None]:
    """Copies numbered blocks, such as a KV cache's. Block `n` of an array is `array[n]`.

    >>> pinmem.copy_blocks(layers_on_host, [0, 5], layers_on_gpu, [7, 2])

    A number stands for that block of every array on its side, laid end to end. So the sides can have
    an array for each layer, or one can keep all the layers of a block together, as in
    `host[slot, layer]`. That layout costs the GPU's kernels least.

    The numbers are lists, or arrays of integers. All else is as for `copy`, and a number that is out
    of range or is written twice raises `ValueError` too.
    """
    exporter = Exporter(stream)
    running = _native.copy_blocks(
        exporter.written("destinations", destinations),
        _numbers("destination_blocks", destination_blocks),
        exporter.all("sources", sources),
        _numbers("source_blocks", source_blocks),
        exporter.stream,
    )
    return _background.finish_copy(running, non_blocking)


def _numbers(argument: str, numbers: Any) -> object:
    """A list, or the capsule of an array that can be read as it is, which is faster."""
    if not hasattr(numbers, "tolist"):
        return numbers if isinstance(numbers, list) else list(numbers)
    dtype = str(getattr(numbers, "dtype", "int")).removeprefix("torch.")
    if "int" not in dtype and len(numbers):
        raise ValueError(f"{argument} must be integers, not {dtype}")
    is_plain = getattr(numbers, "is_cpu", False) and numbers.is_contiguous()
    is_plain = is_plain or hasattr(numbers, "__array_interface__") and numbers.flags.carray
    return Exporter().one(numbers, argument) if is_plain and dtype == "int64" else numbers.tolist()
