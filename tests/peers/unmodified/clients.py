"""Python programs that know nothing of pinmem. `both_ways.py` runs them with and without `run`.

    clients.py CLIENT [FOLDER]

Each line is a name, a time in seconds or `-`, and a result that must be the same both ways.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy
import torch


def show(name: str, result: object, seconds: list[float] | None = None) -> None:
    print(name, statistics.median(seconds) if seconds else "-", result, sep="\t", flush=True)


def timed(times: list[float], work: Callable[[], Any]) -> Any:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    times.append(time.perf_counter() - start)
    return result


def digest(tensors: Any) -> int:
    """An exact sum of the tensors' bits, made on the device that they are on."""
    return sum(int(it.detach().view(torch.int32).sum()) for it in tensors)


def make_model(folder: str) -> None:
    """Saves a Llama of 4 GB with seeded weights."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    config = LlamaConfig(num_hidden_layers=8, vocab_size=46_000)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def models(folder: str) -> None:
    from transformers import AutoModelForCausalLM

    loads: list[float] = []
    downs: list[float] = []
    ups: list[float] = []
    for _ in range(3):
        model: Any = None
        model = timed(
            loads, lambda: AutoModelForCausalLM.from_pretrained(folder, device_map="cuda")
        )
    show("from_pretrained", digest(model.parameters()), loads)
    timed(downs, model.cpu)
    timed(ups, model.cuda)
    result = digest(model.parameters())
    show("model.cpu()", result, downs)
    show("model.cuda()", result, ups)

    del model
    tensors = [torch.full((3 << 18,), index, dtype=torch.int32) for index in range(1100)]
    times: list[float] = []
    for _ in range(3):
        moved: Any = None
        moved = timed(times, lambda: [tensor.to("cuda") for tensor in tensors])
    show("1,100 tensors of 3 MiB", digest(moved), times)


def loader() -> None:
    """Forked workers read a pinned dataset."""
    data = torch.arange(16 << 20, dtype=torch.int32).reshape(64, -1).pin_memory()
    dataset = torch.utils.data.TensorDataset(data)
    batches = torch.utils.data.DataLoader(
        dataset, 8, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    show("DataLoader", digest(batch.cuda(non_blocking=True) for (batch,) in batches))


def graphs() -> None:
    host = torch.ones(4 << 20, dtype=torch.int32).pin_memory()
    gpu, graph = torch.zeros_like(host, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gpu += host.to("cuda", non_blocking=True)
    for value in [2, 3]:
        host.fill_(value)
        graph.replay()
        torch.cuda.synchronize()
    show("CUDA graph", digest([gpu.cpu()]))


def compiled() -> None:
    values = torch.arange(4 << 20, dtype=torch.int32).cuda()
    show("torch.compile", digest([torch.compile(lambda x: x * 3 + 1)(values).cpu()]))


def ranks() -> None:
    """Each rank of torchrun's sends its own values through the GPU, and they are added up."""
    torch.distributed.init_process_group("gloo")
    values = (torch.arange(8 << 20, dtype=torch.int32).cuda() + torch.distributed.get_rank()).cpu()
    torch.distributed.all_reduce(values)
    if torch.distributed.get_rank() == 0:
        show("torchrun", digest([values]))
    torch.distributed.destroy_process_group()


def on_cupy() -> None:
    import cupy

    show("CuPy", (cupy.asarray(numpy.arange(8 << 20)) + 1).get().sum())


def on_jax() -> None:
    import jax

    on_gpu = jax.device_put(numpy.arange(8 << 20, dtype=numpy.int32), jax.devices("gpu")[0])
    show("JAX", numpy.asarray(on_gpu + 1).sum(dtype=numpy.int64))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
