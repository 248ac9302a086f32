"""Pinned tensors, moving modules and state dicts, and checkpoints, for PyTorch.

`load_file` and `save_file` stand in for those of `safetensors.torch`.
"""

from pinmem.torch._files import load_file, save_async, save_file
from pinmem.torch._memory import empty
from pinmem.torch._moving import to

__all__ = ["empty", "load_file", "save_async", "save_file", "to"]
