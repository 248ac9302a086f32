"""Pinned tensors, moving modules and state dicts, and checkpoints, for PyTorch.

`load_file` and `save_file` stand in for those of `safetensors.torch`.
"""

from pinmem.torch._loading import load_file
from pinmem.torch._memory import empty
from pinmem.torch._moving import to
from pinmem.torch._saving import save_async, save_file

__all__ = ["empty", "load_file", "save_async", "save_file", "to"]
