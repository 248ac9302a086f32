"""Times the Python package beside PyTorch and the other loaders, each with 4 GB, taking turns.

    python3 python_package.py [PART]...     default: moves load saves blocks slots

It needs a GPU, 13 GB in TMPDIR, the wheel, PyTorch and safetensors. `load` also times instanttensor,
fastsafetensors and safetensors 0.9's prefetch, if they are installed.
"""

import importlib.util
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import loaders
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import pinmem.torch

EXAMPLE = Path(__file__).parent / "../../pinmem/python/examples/pinned_slots.py"
TENSORS, TENSOR_BYTES = 1200, 3_330_000
Ways = dict[str, Callable[[], Any]]


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def race(title: str, size: int, ways: Ways, check: Callable[[Any], bool], rounds: int = 3) -> None:
    """Prints each way's median rate, and how many times as fast the first way is."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(1 + rounds):
        for name, work in ways.items():
            taken, result = seconds(work)
            if number > 0:
                times[name].append(taken)
            elif result is not None and not check(result):
                raise SystemExit(f"{title}: {name} gave wrong bytes")
            del result
    medians = {name: statistics.median(it) for name, it in times.items()}
    ours = next(iter(medians.values()))
    for name, taken in medians.items():
        print(
            f"{title}, {name}: {size / taken / 1e9:.1f} GB/s; pinmem {taken / ours:.2f}x",
            flush=True,
        )


def state() -> dict[str, torch.Tensor]:
    size = (TENSOR_BYTES // 2,)
    return {
        f"layers.{it}": torch.full(size, it, dtype=torch.int16, device="cuda")
        for it in range(TENSORS)
    }


def link(size: int, up: bool) -> Callable[[], None]:
    """As many bytes by large pinned copies."""
    host = torch.empty(size // 4, dtype=torch.uint8, pin_memory=True)
    gpu = host.cuda()

    def copy() -> None:
        for _ in range(4):
            (gpu if up else host).copy_(host if up else gpu, non_blocking=True)

    return copy


def equal_to(expected: dict[str, torch.Tensor]) -> Callable[[Any], bool]:
    return lambda found: all(torch.equal(found[name].cuda(), it) for name, it in expected.items())


def moves(_: Path) -> None:
    on_gpu, size = state(), TENSORS * TENSOR_BYTES
    on_host = {name: it.cpu() for name, it in on_gpu.items()}
    for tensors, device in [(on_host, "cuda"), (on_gpu, "cpu")]:
        ways: Ways = {
            "pinmem": lambda: pinmem.torch.to(tensors, device),
            "PyTorch": lambda: {name: it.to(device) for name, it in tensors.items()},
            "the link": link(size, device == "cuda"),
        }
        race(
            f"1,200 tensors to {device}", size, ways, equal_to(on_gpu), 2 if device == "cpu" else 3
        )


def load(folder: Path) -> None:
    tensors, path, size = loaders.generate(), str(folder / "model.safetensors"), sum(loaders.SIZES)
    pinmem.torch.save_file(tensors, path, sync=False)
    peers = {
        f"safetensors {safetensors.__version__}": lambda it: safetensors.torch.load_file(it, "cuda")
    }
    if hasattr(safetensors.safe_open, "prefetch"):
        peers["its prefetch"] = loaders.safetensors_prefetch()
    if importlib.util.find_spec("instanttensor"):
        peers["InstantTensor"] = loaders.instanttensor_mmap()
    if importlib.util.find_spec("fastsafetensors"):
        peers["fastsafetensors"] = loaders.fastsafetensors_cached()
    ways: Ways = {"pinmem": lambda: pinmem.torch.load_file(path, "cuda")}
    ways |= {name: lambda it=it: it(path) for name, it in peers.items()}  # type: ignore[misc]
    race("load_file", size, ways | {"the link": link(size, True)}, equal_to(tensors))
    Path(path).unlink()


def saves(folder: Path) -> None:
    """The time until the GPU is free to train again, which includes the copy to the host."""
    tensors = state()
    writer = dcp.FileSystemWriter(folder / "theirs", sync_files=False, cache_staged_state_dict=True)
    ways: Ways = {
        "pinmem": lambda: pinmem.torch.save_async(tensors, folder / "ours", sync=False),
        "async_save": lambda: dcp.async_save(tensors, storage_writer=writer, no_dist=True),
    }
    for number in range(3):
        times = []
        for start in ways.values():
            taken, future = seconds(start)
            future.result()
            times.append(taken)
        ours, theirs = times
        print(
            f"save {number + 1}: pinmem {ours:.3f} s, async_save {theirs:.3f} s; {theirs / ours:.2f}x"
        )
    if not equal_to(tensors)(pinmem.torch.load_file(folder / "ours", "cuda")):
        raise SystemExit("the saved tensors are wrong")
    pinmem.free_caches()


def blocks(_: Path) -> None:
    """A quarter of the blocks of 64 layers, from and to random places."""
    layers, count, block = 64, 1024, 16 << 10
    gpu = list(torch.randint(100, (layers, count, block), dtype=torch.uint8, device="cuda"))
    host = list(pinmem.torch.empty(layers, count, block, dtype=torch.uint8))
    pages, slots = (torch.randperm(count)[: count // 4].tolist() for _ in range(2))
    size = layers * len(pages) * block

    def check(_: Any) -> bool:
        return all(torch.equal(a[slots], b[pages].cpu()) for a, b in zip(host, gpu))

    down: Ways = {"pinmem": lambda: pinmem.copy_blocks(host, slots, gpu, pages)}
    race("16 KiB blocks down", size, down | {"the link": link(size, False)}, check, 15)
    up: Ways = {"pinmem": lambda: pinmem.copy_blocks(gpu, pages, host, slots)}
    race("16 KiB blocks up", size, up | {"the link": link(size, True)}, check, 15)


def slots(_: Path) -> None:
    """Batches of 256 images of 3 x 224 x 224 floats, from 8 workers."""
    batches, batch, workers = 80, 256, 8
    images: Any = torch.rand(1, 3, 224, 224).expand(batches * batch, -1, -1, -1)
    ours = runpy.run_path(str(EXAMPLE))["SlotLoader"](images, batch, workers, "cuda")
    theirs = torch.utils.data.DataLoader(
        images,
        batch,
        shuffle=True,
        num_workers=workers,
        pin_memory=True,
        multiprocessing_context="fork",
    )
    rates = []
    for loader in (ours, theirs):
        # The workers' start and first round are left out.
        for number, found in enumerate(loader, 1):
            found = found.cuda(non_blocking=True)
            if number == 3 * workers:
                torch.cuda.synchronize()
                start = time.perf_counter()
            elif number == batches:
                torch.cuda.synchronize()
                rates.append(
                    (batches - 3 * workers) * found.nbytes / (time.perf_counter() - start) / 1e9
                )
        if not torch.equal(found.cpu(), images[:batch]):
            raise SystemExit("a batch arrived wrong")
    print(
        f"DataLoader: slots {rates[0]:.1f} GB/s, pin_memory {rates[1]:.1f}; {rates[0] / rates[1]:.2f}x"
    )


def main() -> None:
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    for part in sys.argv[1:] or "moves load saves blocks slots".split():
        with tempfile.TemporaryDirectory() as folder:
            globals()[part](Path(folder))


if __name__ == "__main__":
    main()
