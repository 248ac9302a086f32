"""New tensors: pinned ones, and those that a copy or a load is about to fill."""

import itertools
import math
import mmap
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

import pinmem

Device = torch.device | str | int
Spec = tuple[Sequence[int], torch.dtype]

# Below this size a tensor's own pages cost less than the Python that would give it others.
LARGE = 256 << 10


def device_of(device: Device) -> torch.device:
    """The device with its index. A number is a GPU's, as in safetensors."""
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type == "cuda" and not torch.cuda.is_available():
        raise OSError("PyTorch has no GPU; run `pinmem probe` to see whether the machine has one")
    if found.type == "cuda" and found.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    if found.type not in ("cpu", "cuda"):
        raise ValueError(f"pinmem moves memory between the host and CUDA devices, not to {found}")
    return found if found.type == "cuda" else torch.device("cpu")


def empty(*size: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A new tensor in pinned memory of just its size. It starts as zeros.

    >>> batch = pinmem.torch.empty(256, 3, 224, 224, dtype=torch.uint8)

    It can be dropped straight after `.to("cuda", non_blocking=True)`: that waits for the GPU, so keep
    and reuse it where you can. Forked workers share it. It fails as `pinmem.empty` does.
    """
    # This checks the arguments as PyTorch does.
    like = torch.empty(*size, dtype=dtype, device="meta")
    # PyTorch's `is_pinned` is true only once it has started CUDA.
    gpu = torch.cuda.current_device() if torch.cuda.is_available() else None
    if like.numel() == 0:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    memory = pinmem.empty(like.nbytes, "uint8", gpu=gpu)
    return _on_buffer(memory, like.shape, like.dtype)


def allocate(specs: Sequence[Spec], device: torch.device) -> list[torch.Tensor]:
    """Contiguous tensors with arbitrary contents, each of which gives its memory back when it goes.

    The first write to host memory is bound by page faults, so large tensors lie side by side in one
    mapping of huge pages.
    """
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
    is_mapped = device.type == "cpu"
    pages = [-(-it // mmap.PAGESIZE) * mmap.PAGESIZE * (is_mapped and it >= LARGE) for it in sizes]
    region = _huge_pages(sum(pages)) if any(pages) else None
    tensors = []
    for (shape, dtype), size, room, end in zip(specs, sizes, pages, itertools.accumulate(pages)):
        if region is None or not room:
            tensors.append(torch.empty(shape, dtype=dtype, device=device))
            continue
        part = memoryview(region)[end - room : end - room + size]
        release: Any = weakref.finalize(part, region.madvise, mmap.MADV_DONTNEED, end - room, room)
        # At exit, a handler that runs after this one might still use the tensor.
        release.atexit = False
        tensors.append(_on_buffer(part, shape, dtype))
    return tensors


def _huge_pages(size: int) -> mmap.mmap:
    try:
        region = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"the host has no room for {size:,} bytes: {error}") from None
    try:
        region.madvise(mmap.MADV_HUGEPAGE)
    except OSError:
        pass  # The kernel has no huge pages, and small ones are only slower.
    return region


def _on_buffer(buffer: Any, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    # Detached, it is no view, and so can become a parameter's data.
    return torch.frombuffer(buffer, dtype=dtype).view(shape).detach()


def exportable(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a type that DLPack has in every PyTorch, which its small floats are not."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def memory_of(tensor: torch.Tensor) -> Hashable:
    """What tied tensors have in common. In a state dict they are separate objects."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
