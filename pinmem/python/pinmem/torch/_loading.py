"""Loading safetensors checkpoints."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from pinmem import _native
from pinmem._arrays import Exporter
from pinmem.torch._format import HOST, PAIRED, TO_FORMAT, TO_TORCH, Path, Progress, export
from pinmem.torch._memory import Device, allocate, device_of, exportable, memory_of

Slices = slice | Sequence[slice]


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

    A load to the host does not start CUDA. Until something else has, it reads on one thread.

    Raises `OSError` if a file cannot be read, and `ValueError` if it is malformed or does not have what
    is asked for. After a failure or Ctrl-C nothing is in flight, but `into` may be partly written.
    """
    target, checkpoint = device_of(device), _native.Checkpoint(filename)
    entries, slices, given = checkpoint.entries(), slices or {}, {} if into is None else into
    if not isinstance(given, Mapping) or not all(map(torch.is_tensor, given.values())):
        raise TypeError("into must be a dict of tensors, such as `model.state_dict()`")
    if isinstance(names, str):
        raise TypeError("names must be a list of names, not one string")
    wanted = dict.fromkeys(names if names is not None else entries if into is None else into)
    # Tied weights are filled once, and a checkpoint usually has them under only one of their names.
    owners = {memory_of(given[it]): it for it in wanted if it in given and it in entries}
    for name in [*wanted, *slices]:
        if name not in entries and not (name in given and memory_of(given[name]) in owners):
            raise ValueError(f"{os.fspath(filename)!r} has no tensor {name!r}")
    parts = {it: _Part.of(it, *entries[it], slices.get(it, ())) for it in wanted if it in entries}
    for name in parts.keys() & given.keys():
        parts[name].check_fits(given[name])

    def allocated(names: list[str], device: torch.device) -> dict[str, torch.Tensor]:
        return dict(
            zip(names, allocate([(parts[it].shape, parts[it].dtype) for it in names], device))
        )

    new = allocated([it for it in parts if it not in given], target)
    own = {name: given[name] for name in owners.values()}
    # One that is not contiguous, as in `channels_last`, is filled by way of the host.
    detours = allocated([name for name, it in own.items() if not it.is_contiguous()], HOST)
    work = [(parts[name], it) for name, it in (new | own | detours).items()]
    torch.autograd.graph.increment_version(list(own.values()))
    # Starting CUDA would take memory of a GPU that the program may not have chosen yet.
    is_started = torch.cuda.is_initialized() or _native.has_context()  # type: ignore[no-untyped-call]
    (_stage if is_started else _read)(checkpoint, work, progress)
    for name, data in detours.items():
        own[name].detach().copy_(data)
    return {name: new[name] if name in new else given[name] for name in wanted}


@dataclass
class _Part:
    """What is wanted of one tensor, in PyTorch's elements."""

    name: str
    dtype: torch.dtype
    whole: list[int]
    shape: list[int]
    # Of the first dimensions.
    ranges: list[tuple[int, int]]

    @staticmethod
    def of(name: str, dtype: str, whole: list[int], slices: Slices) -> "_Part":
        if dtype not in TO_TORCH or dtype == PAIRED and (not whole or whole[-1] % 2):
            raise ValueError(f"tensor {name!r} is {dtype} {whole}, which this PyTorch cannot hold")
        whole = [*whole[:-1], whole[-1] // 2] if dtype == PAIRED else whole
        shape, ranges = list(whole), []
        for dim, part in enumerate(slices if isinstance(slices, tuple | list) else [slices]):
            if not isinstance(part, slice) or part.step not in (None, 1) or dim >= len(shape):
                raise ValueError(f"tensor {name!r} takes up to {len(shape)} slices with no steps")
            kept = range(shape[dim])[part]
            shape[dim] = len(kept)
            ranges.append((kept.start, kept.start + len(kept)))
        return _Part(name, TO_TORCH[dtype], whole, shape, ranges)

    def check_fits(self, tensor: torch.Tensor) -> None:
        if (tensor.dtype, list(tensor.shape)) != (self.dtype, self.shape):
            theirs, ours = f"{self.dtype} {self.shape}", f"{tensor.dtype} {list(tensor.shape)}"
            raise ValueError(f"tensor {self.name!r} is {theirs} in the file, but {ours} in `into`")

    def ranges_in_file(self) -> list[tuple[int, int]]:
        if len(self.ranges) < len(self.shape) or TO_FORMAT[self.dtype] != PAIRED:
            return self.ranges
        *outer, (start, end) = self.ranges
        return [*outer, (2 * start, 2 * end)]


Work = list[tuple[_Part, torch.Tensor]]


def _stage(checkpoint: _native.Checkpoint, work: Work, progress: Progress | None) -> None:
    by_gpu: dict[int, Work] = defaultdict(list)
    for part, tensor in work:
        by_gpu[tensor.get_device()].append((part, tensor))
    if len(by_gpu) > 1:
        # The host's tensors go with a GPU's, so as to need no other.
        by_gpu[max(by_gpu)] += by_gpu.pop(-1, [])
    for group in by_gpu.values():
        exporter = Exporter()
        wanted = [(it.name, it.ranges_in_file(), export(exporter, it.name, to)) for it, to in group]
        checkpoint.load(wanted, exporter.stream, progress)


def _read(checkpoint: _native.Checkpoint, work: Work, progress: Progress | None) -> None:
    """Fills host tensors without CUDA. A slice is cut from its whole tensor."""
    for part, tensor in work:
        whole = allocate([(part.whole, part.dtype)], HOST)[0] if part.ranges else tensor
        checkpoint.read(
            part.name, export(Exporter(), part.name, whole), None if part.ranges else progress
        )
        if part.ranges:
            kept = exportable(whole)[tuple(slice(*it) for it in part.ranges)]
            exportable(tensor.detach()).copy_(kept)
            if progress:
                progress(tensor.nbytes)
    checkpoint.check_unchanged()
