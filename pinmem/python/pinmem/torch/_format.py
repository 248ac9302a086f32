"""What loading and saving share: the format's types, and those of their arguments."""

import os
from collections.abc import Callable

import torch

from pinmem._arrays import Exporter
from pinmem.torch._memory import exportable

Path = str | os.PathLike[str]
Progress = Callable[[int], object]

# The format's names, and PyTorch's. An older PyTorch lacks some.
NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
TO_TORCH = {theirs: getattr(torch, ours) for theirs, ours in NAMES.items() if hasattr(torch, ours)}
TO_FORMAT = {ours: theirs for theirs, ours in TO_TORCH.items()}
# PyTorch counts these in pairs along the last dimension, and the format one by one.
PAIRED = "F4"
HOST = torch.device("cpu")


def export(exporter: Exporter, name: str, tensor: torch.Tensor) -> object:
    return exporter.one(exportable(tensor), f"tensor {name!r}")
