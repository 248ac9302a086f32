"""Loads and saves one checkpoint with pinmem and with the Python libraries that do the same.

    python3 loaders.py CHECKPOINT_LOADER PINMEM_CLI

The arguments are release builds of that example and of the CLI. It needs a GPU, 13 GB in TMPDIR,
torch, safetensors 0.9, instanttensor and fastsafetensors. Every figure is in GB/s, from opening
a cached file until all tensors are on the GPU, or from the GPU until the disk has them.
"""

import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

KIB, MIB = 1 << 10, 1 << 20
SIZES = [3 * MIB] * 1040 + [4 * KIB] * 32 + [500 * MIB] * 2
SHARDS = 8
# A process has only one first load, and a shared host's speed drifts. So the loaders take turns,
# each in a new process, for this many rounds.
ROUNDS = 3
REPEATS = 2

Tensors = dict[str, Any]
Figures = dict[str, list[float]]
Loader = Callable[[str], Tensors]


def instanttensor_mmap() -> Loader:
    os.environ["INSTANTTENSOR_CACHE_BUFFER"] = "1"
    from instanttensor import Backend, safe_open

    def load(path: str) -> Tensors:
        with safe_open(path, framework="pt", device=0, backend=Backend.MMAP) as file:
            return dict(file.tensors())

    return load


def safetensors_prefetch() -> Loader:
    def load(path: str) -> Tensors:
        with safetensors.safe_open(path, framework="pt", device="cuda:0") as file:
            with file.prefetch(threads=16) as tensors:
                return dict(tensors)

    return load


def fastsafetensors_cached() -> Loader:
    # By default it reads past the page cache, at the speed of the disk.
    os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
    from fastsafetensors import fastsafe_open

    def load(path: str) -> Tensors:
        # It gives each block to one thread, and by default the whole file is one block.
        with fastsafe_open(
            path, device="cuda:0", nogds=True, max_copy_block_size=256 * MIB
        ) as file:
            return {name: file.get_tensor(name) for name in file.keys()}

    return load


def speed(work: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return sum(SIZES) / (time.perf_counter() - start) / 1e9, result


def in_process(work: Callable[..., Any], *args: object) -> Any:
    """Runs `work` in a process that has not used CUDA yet, since this one never does."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *args).result()


def generate() -> Tensors:
    torch.manual_seed(1)
    return {
        f"layers.{number}.weight": torch.randn(size // 2, dtype=torch.bfloat16, device="cuda")
        for number, size in enumerate(SIZES)
    }


def verify(what: str, tensors: Tensors) -> None:
    expected = generate()
    if tensors.keys() != expected.keys():
        raise RuntimeError(f"{what} has the wrong names")
    if not all(torch.equal(tensors[name], tensor) for name, tensor in expected.items()):
        raise RuntimeError(f"{what} has wrong bytes")


def verify_files(paths: list[Path]) -> None:
    load = safetensors_prefetch()
    verify("pinmem's copy", {k: v for path in paths for k, v in load(str(path)).items()})


def measure_loader(prepare: Callable[[], Loader], path: Path) -> Figures:
    """The first load, repeats that allocate, and repeats that reuse PyTorch's cached memory."""
    load = prepare()
    # Making the context is not part of a load.
    torch.zeros(1, device="cuda")
    figures = []
    for number in range(1 + 2 * REPEATS):
        tensors = None
        if number <= REPEATS:
            torch.cuda.empty_cache()
        figure, tensors = speed(lambda: load(str(path)))
        figures.append(figure)
    verify(prepare.__name__, tensors or {})
    return {
        f"first load: {prepare.__name__}": figures[:1],
        f"repeated load: {prepare.__name__}": figures[1 : 1 + REPEATS],
        f"repeated load: {prepare.__name__}, memory kept": figures[1 + REPEATS :],
    }


def measure_link() -> list[float]:
    host = torch.empty(sum(SIZES) // 8, dtype=torch.uint8, pin_memory=True)
    gpu = host.cuda()
    return [speed(lambda: [gpu.copy_(host, non_blocking=True) for _ in range(8)])[0]]


def save_to_disk(tensors: Tensors, path: Path) -> None:
    """Waits for the disk, as pinmem's save does."""
    safetensors.torch.save_file(tensors, path)
    with path.open("rb") as file:
        os.fsync(file)


def measure_save_file(path: Path) -> Figures:
    """Times the link and `save_file`, and leaves the checkpoint at `path`."""
    tensors = generate()
    shards: list[Tensors] = [{} for _ in range(SHARDS)]
    for name in sorted(tensors, key=lambda name: -tensors[name].nbytes):
        min(shards, key=lambda shard: sum(t.nbytes for t in shard.values()))[name] = tensors[name]
    paths = [path.with_name(f"shard-{number}") for number in range(SHARDS)]

    def save(parts: list[Tensors], paths: list[Path], threads: int) -> float:
        with ThreadPoolExecutor(threads) as pool:
            figure, _ = speed(lambda: list(pool.map(save_to_disk, parts, paths)))
        for saved in set(paths) - {path}:
            saved.unlink()
        return figure

    return {
        "link: pinned upload": measure_link(),
        "save one file: save_file": [save([tensors], [path], 1)],
        f"save {SHARDS} shards: save_file, in turn": [save(shards, paths, 1)],
        f"save {SHARDS} shards: save_file, on threads": [save(shards, paths, SHARDS)],
    }


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure_pinmem(example: str, cli: str, path: Path, check: bool) -> Figures:
    """The example gives a first load and a save, and the CLI repeated loads."""
    figures: Figures = defaultdict(list)
    for what, name, *count in [
        ("one file", "copy.safetensors"),
        (f"{SHARDS} shards", "copy.safetensors.index.json", str(SHARDS)),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            output = run(example, path, Path(folder, name), *count)
            loaded, saved = map(float, re.findall(r"at ([\d.]+) GB/s", output))
            figures["first load: pinmem"].append(loaded)
            figures[f"save {what}: pinmem"].append(saved)
            if check:
                in_process(verify_files, list(Path(folder).glob("*.safetensors")))
    results = json.loads(run(cli, "bench", "load", "--file", path, "--json"))["results"]
    figures["repeated load: pinmem"] = [
        r["median"] for r in results if r["id"] == "load/checkpoint"
    ]
    return figures


def main(example: str, cli: str) -> None:
    libraries = ("torch", "safetensors", "instanttensor", "fastsafetensors")
    print(", ".join(f"{name} {version(name)}" for name in libraries))
    print(f"{len(SIZES)} tensors, {sum(SIZES) / 1e9:.2f} GB")
    figures: Figures = defaultdict(list)

    def add(more: Figures) -> None:
        for what, values in more.items():
            print(f"{what}: {' '.join(f'{value:.2f}' for value in values)}", file=sys.stderr)
            figures[what] += values

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        add(in_process(measure_save_file, path))
        # The kernel promotes pages on their first reads, which should not fall to the first loader.
        with path.open("rb") as file:
            for _ in range(2):
                file.seek(0)
                while file.read(16 * MIB):
                    pass

        for number in range(ROUNDS):
            add(measure_pinmem(example, cli, path, check=number == 0))
            for prepare in (instanttensor_mmap, safetensors_prefetch, fastsafetensors_cached):
                add(in_process(measure_loader, prepare, path))
    for what, values in sorted(figures.items()):
        median, low, high = statistics.median(values), min(values), max(values)
        print(f"{what:<56} {median:>6.2f}  ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
