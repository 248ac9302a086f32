"""Loading and saving safetensors checkpoints."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from pinmem import _background, _native, _streams
from pinmem._arrays import Exporter
from pinmem.torch._memory import Device, allocate, device_of, exportable, memory_of
from pinmem.torch._moving import to

Path = str | os.PathLike[str]
Progress = Callable[[int], object]
Slices = slice | Sequence[slice]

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


def load_file(
    filename: Path,
    device: Device = "cpu",
    *,
    names: Iterable[str] | None = None,
    slices: Mapping[str, Slices] | None = None,
    into: Mapping[str, torch.Tensor] | None = None,
    progress: Progress | None = None,
) -> dict[str, torch.Tensor]:
    """Loads a safetensors file, the index of shards, or a model's folder.

    >>> weights = pinmem.torch.load_file("model.safetensors", "cuda")
    >>> pinmem.torch.load_file(folder, into=model.state_dict())
    >>> pinmem.torch.load_file(folder, "cuda", slices={"proj": (slice(None), slice(0, 1024))})

    It loads `names`, by default those of `into` or else all. A tensor in `into` is filled where it is,
    and the others are new, on `device`. `slices` narrows a tensor as indexing would, with no steps.
    `progress` is told of each number of bytes that has arrived, as tqdm's `update` expects.

    Raises `OSError` if a file cannot be read, and `ValueError` if it is malformed or does not have what
    is asked for. After a failure or Ctrl-C nothing is in flight, but `into` may be partly written.
    """
    target, checkpoint = device_of(device), _native.Checkpoint(filename)
    entries, slices, given = checkpoint.entries(), slices or {}, into or {}
    if not isinstance(given, Mapping) or not all(map(torch.is_tensor, given.values())):
        raise TypeError("into must be a dict of tensors, such as `model.state_dict()`")
    if isinstance(names, str):
        raise TypeError("names must be a list of names, not one string")
    wanted = dict.fromkeys(names if names is not None else entries if into is None else into)
    absent = [name for name in [*wanted, *slices] if name not in entries]
    # A checkpoint usually has tied weights under one of their names.
    filled = {memory_of(given[name]) for name in wanted if name in given and name in entries}
    tied = {name for name in absent if name in given and memory_of(given[name]) in filled}
    if missing := [name for name in absent if name not in tied]:
        raise ValueError(f"{os.fspath(filename)!r} has no tensor {missing[0]!r}")
    selected = {
        it: _select(it, *entries[it], slices.get(it, ())) for it in wanted if it not in tied
    }
    in_place = {memory_of(given[it]): it for it in selected if it in given}
    for name in selected.keys() & given.keys():
        _check_fits(name, given[name], *selected[name][1])
    new = [name for name in selected if name not in given]
    tensors = dict(zip(new, allocate([selected[it][1] for it in new], target)))
    # One that is not contiguous, as in `channels_last`, is filled by way of the host.
    detours = [it for it in in_place.values() if not given[it].is_contiguous()]
    by_detour = dict(zip(detours, allocate([selected[it][1] for it in detours], HOST)))
    filled_now = {it: given[it] for it in in_place.values()} | by_detour | tensors
    torch.autograd.graph.increment_version([given[it] for it in in_place.values()])
    _fill(checkpoint, {k: (selected[k][0], v) for k, v in filled_now.items()}, progress)
    for name, data in by_detour.items():
        given[name].detach().copy_(data)
    tensors = {**given, **tensors}
    return {name: tensors[name] for name in wanted}


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    *,
    shards: int | None = None,
    sync: bool = True,
    progress: Progress | None = None,
) -> None:
    """Saves tensors, from the host or from GPUs, after the current stream's work.

    >>> pinmem.torch.save_file(model.state_dict(), "model.safetensors")
    >>> pinmem.torch.save_file(model.state_dict(), "model.safetensors.index.json", shards=8)

    When it returns, the checkpoint is on the disk. If it fails, is interrupted or loses power, the
    earlier one or the new one is whole. It first waits for any `save_async`. `sync=False` ends when the page cache has the data, and gives up that promise
    for a power cut. Tied weights are written under each name. `progress` is as for `load_file`.

    Raises `OSError` if a file cannot be written, and `ValueError` for what the format cannot hold.
    """
    target, exporter = _target(filename, shards, progress), Exporter()
    _background.wait_for_saves()
    _native.save(_contents(exporter, tensors, metadata, sync), target, exporter.stream)


def save_async(
    tensors: Mapping[str, torch.Tensor],
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    *,
    shards: int | None = None,
    sync: bool = True,
    progress: Progress | None = None,
    stream: torch.cuda.Stream | None = None,
) -> Future[None]:
    """Like `save_file`, but returns once training may go on, and saves in the background.

    >>> saving = pinmem.torch.save_async(model.state_dict(), "model.safetensors")
    >>> train()
    >>> saving.result()

    It queues a copy to pinned memory on the current stream, so later work there cannot change what is
    saved. With a `stream` of PyTorch's the copy runs there instead, after the current stream's work so
    far, and you must have the current stream wait for it before the tensors change.

    The pinned memory is reused, so a call first waits for the save before it. `pinmem.free_caches`
    frees it. A failure of the save is in the future, and is logged. Python waits for it at exit.
    """
    target, exporter = _target(filename, shards, progress), Exporter()
    if not os.path.isdir(folder := os.path.dirname(target[0])):
        raise FileNotFoundError(f"there is no folder {folder!r} to save in")
    if stream is not None and not isinstance(stream, torch.cuda.Stream):
        raise TypeError(f"stream must be a `torch.cuda.Stream`, not {stream!r}")
    _background.wait_for_saves()
    try:
        snapshot = _background.spare_snapshots.pop()
    except IndexError:
        snapshot = _native.Snapshot()
    contents, on = _contents(exporter, tensors, metadata, sync), exporter.stream
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        on = _streams.handle_of(stream), stream.device.index
    copying = snapshot.take(contents, on)

    def finish() -> None:
        try:
            copying.wait()
            snapshot.save(target)
        finally:
            _background.spare_snapshots[:] = [snapshot]

    return _background.start_save(f"saving {target[0]!r}", finish)


def _fill(
    checkpoint: _native.Checkpoint,
    wanted: dict[str, tuple[list[tuple[int, int]], torch.Tensor]],
    progress: Progress | None,
) -> None:
    by_gpu = defaultdict(list)
    for name, (_, tensor) in wanted.items():
        by_gpu[tensor.get_device()].append(name)
    if len(by_gpu) > 1:
        # The host's tensors go with a GPU's, so as to need no other.
        by_gpu[max(by_gpu)] += by_gpu.pop(-1, [])
    for group in by_gpu.values():
        exporter = Exporter()
        capsules = [(it, wanted[it][0], _export(exporter, it, wanted[it][1])) for it in group]
        checkpoint.load(capsules, exporter.stream, progress)


def _select(
    name: str, dtype: str, shape: list[int], slices: Slices
) -> tuple[list[tuple[int, int]], tuple[list[int], torch.dtype]]:
    """The ranges of a tensor's first dimensions in the file, and the shape and dtype in PyTorch."""
    if dtype not in TO_TORCH or dtype == PAIRED and (not shape or shape[-1] % 2):
        raise ValueError(f"tensor {name!r} is {dtype} {shape}, which this PyTorch cannot hold")
    shape, ranges = list(shape), []
    if dtype == PAIRED:
        shape[-1] //= 2
    for dim, part in enumerate(slices if isinstance(slices, Sequence) else [slices]):
        if not isinstance(part, slice) or part.step not in (None, 1) or dim >= len(shape):
            raise ValueError(f"tensor {name!r} takes up to {len(shape)} slices with no steps")
        kept = range(shape[dim])[part]
        start, shape[dim] = kept.start, len(kept)
        scale = 2 if dtype == PAIRED and dim == len(shape) - 1 else 1
        ranges.append((start * scale, (start + len(kept)) * scale))
    return ranges, (shape, TO_TORCH[dtype])


def _check_fits(name: str, tensor: torch.Tensor, shape: list[int], dtype: torch.dtype) -> None:
    if (tensor.dtype, list(tensor.shape)) != (dtype, shape):
        found = f"{tensor.dtype} {list(tensor.shape)}"
        raise ValueError(f"tensor {name!r} is {dtype} {shape} in the file, but {found} in `into`")


def _export(exporter: Exporter, name: str, tensor: torch.Tensor) -> object:
    return exporter.one(exportable(tensor), f"tensor {name!r}")


def _target(
    filename: Path, shards: int | None, progress: Progress | None
) -> tuple[str, int | None, Progress | None]:
    # A save in the background must not follow a change of the working folder.
    path = os.fspath(filename) if os.path.isabs(filename) else os.path.join(os.getcwd(), filename)
    if path.endswith(".json") != (shards is not None) or shards is not None and shards < 1:
        raise ValueError(
            "to save shards, pass `shards=N` and a name like model.safetensors.index.json"
        )
    return path, shards, progress


def _contents(
    exporter: Exporter,
    tensors: Mapping[str, torch.Tensor],
    metadata: Mapping[str, str] | None,
    sync: bool,
) -> tuple[list[tuple[str, str, Sequence[int], object]], dict[str, str], bool]:
    if not isinstance(tensors, Mapping):
        raise ValueError(f"expected a dict of tensors, not a {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name!r} is a {type(tensor).__name__}; save a flat dict of tensors")
        if tensor.dtype not in TO_FORMAT or tensor.layout is not torch.strided:
            raise ValueError(
                f"tensor {name!r} is {tensor.layout} {tensor.dtype}, which the format lacks"
            )
    if not all(isinstance(it, str) for pair in (metadata or {}).items() for it in pair):
        raise ValueError("the metadata must have strings as its keys and values")
    # A save uses one GPU, so what is on others comes to the host first. So does what is not contiguous,
    # for whose copies the GPU may have no room.
    gpu = min({it.get_device() for it in tensors.values()} - {-1}, default=-1)
    odd = {
        k: v
        for k, v in tensors.items()
        if v.is_cuda and (v.get_device() != gpu or not v.is_contiguous())
    }
    fetched = to({name: it.detach() for name, it in odd.items()}, HOST)
    listed: list[tuple[str, str, Sequence[int], object]] = []
    for name, tensor in {**tensors, **fetched}.items():
        dtype, shape = TO_FORMAT[tensor.dtype], list(tensor.shape)
        if dtype == PAIRED and shape:
            shape[-1] *= 2
        plain = exportable(tensor.detach().resolve_conj().resolve_neg()).contiguous()
        listed.append((name, dtype, shape, exporter.one(plain, f"tensor {name!r}")))
    return listed, dict(metadata or {}), sync
