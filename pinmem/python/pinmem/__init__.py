"""Fast CUDA pinned host memory, and copies of many arrays at once.

Arrays are anything that has DLPack: PyTorch's, NumPy's, CuPy's or JAX's. `pinmem.torch` adds modules,
state dicts and checkpoints. Failures are `ValueError`, `MemoryError` or `OSError`.
"""

import atexit

from pinmem import _background, _native
from pinmem._copies import copy, copy_blocks
from pinmem._memory import empty, pin
from pinmem._native import Pin, PinnedArray

__all__ = ["Pin", "PinnedArray", "copy", "copy_blocks", "empty", "free_caches", "pin"]
__version__: str = _native.VERSION

atexit.register(_native.before_exit)


def free_caches() -> None:
    """Frees the pinned memory that is kept between calls, once any `save_async` has ended.

    That is the snapshot of the last `save_async`, and 32 MiB for staging on each GPU.
    """
    _background.wait_for_saves()
    _background.spare_snapshots.clear()
    _native.free_stagers()
