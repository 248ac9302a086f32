import collections
import copy
import runpy
from pathlib import Path

import pytest
import torch
from raw import is_pinned

import pinmem
import pinmem.torch

RACE = 256 << 20
# About 0.2 s, which keeps the next work on the stream queued while the host goes on.
CYCLES = 400_000_000


@pytest.mark.parametrize("size", [((),), (0, 2), (2, 3), ([1 << 20, 3],)])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_empty_is_pinned_and_like_pytorchs(size, dtype):
    ours, theirs = pinmem.torch.empty(*size, dtype=dtype), torch.empty(*size, dtype=dtype)
    assert (ours.shape, ours.dtype, ours.stride()) == (theirs.shape, theirs.dtype, theirs.stride())
    assert ours.untyped_storage().nbytes() == theirs.nbytes
    assert ours.numel() == 0 or is_pinned(ours.data_ptr())


@pytest.mark.parametrize("name", pinmem._memory.DTYPES)
def test_pytorch_sees_each_dtype_as_its_own(name):
    dtype = getattr(torch, name)
    ours = pinmem.empty((2, 3), dtype)
    source = torch.ones(2, 3 * dtype.itemsize, dtype=torch.uint8).view(dtype)
    pinmem.copy(ours, source)
    assert torch.from_dlpack(ours).dtype == dtype and bytes(ours) == b"\1" * source.nbytes


def test_a_lazy_conjugate_is_refused():
    with pytest.raises(ValueError, match="resolve_conj"):
        pinmem.copy(torch.zeros(1).cfloat(), torch.ones(1).cfloat().conj())


@pytest.mark.filterwarnings("ignore:This process", "ignore:This DataLoader")
def test_the_examples_forked_workers_fill_pinned_slots(capsys):
    runpy.run_path(
        str(Path(__file__).parent.parent / "examples/pinned_slots.py"), run_name="__main__"
    )
    assert "verified" in capsys.readouterr().out


def test_a_nest_that_is_in_place_keeps_its_types_and_its_tensors():
    point = collections.namedtuple("Point", "x y")(torch.ones(1), "text")
    nest = {"state": torch.nn.BatchNorm1d(2).state_dict(), "list": [point, (None,)]}
    moved = pinmem.torch.to(nest, "cpu")
    assert moved["list"][0].x is point.x and moved["list"] == nest["list"] and moved is not nest
    assert moved["state"]._metadata == nest["state"]._metadata


def model():
    torch.manual_seed(0)
    layers = torch.nn.ModuleDict(
        {
            "embed": torch.nn.Embedding(1000, 128),
            "head": torch.nn.Linear(128, 1000),
            "conv": torch.nn.Conv2d(64, 128, 3).to(memory_format=torch.channels_last),
            "norm": torch.nn.BatchNorm1d(3),
            "rnn": torch.nn.LSTM(4, 4),
        }
    )
    layers.head.weight = layers.embed.weight
    layers.head.bias.grad = torch.randn(1000)
    layers.register_buffer("gappy", torch.randn(10)[::2])
    layers.register_buffer("small floats", torch.randn(10).to(torch.float8_e5m2))
    return layers


def assert_moved(found, expected, device):
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        assert tensor.device.type == device and tensor.dtype == expected[key].dtype, key
        assert torch.equal(tensor.cpu().double(), expected[key].double()), key
    assert found["head.weight"].data_ptr() == found["embed.weight"].data_ptr()
    assert found["conv.weight"].stride() == expected["conv.weight"].stride()


@pytest.mark.gpu
def test_a_module_moves_there_and_back_in_place_and_still_trains():
    layers, expected = model(), model()
    weight = layers.embed.weight
    for device in ("cuda", "cpu"):
        assert pinmem.torch.to(layers, device) is layers
        assert_moved(layers.state_dict(), expected.state_dict(), device)
        assert layers.head.weight is weight and layers.head.bias.grad.device.type == device
        layers.head(layers.embed(torch.tensor([1], device=device))).sum().backward()
        layers.rnn(torch.ones(2, 4, device=device))


@pytest.mark.gpu
def test_a_nest_moves_there_and_back_with_its_tied_weights():
    layers = model()
    expected = copy.deepcopy(layers.state_dict())
    odd = [torch.tensor(1), torch.zeros(0), torch.eye(2).to_sparse(), layers.head.bias * 2]
    nest = {"state": layers.state_dict(), "odd": odd, "parameter": layers.head.bias, "step": 7}
    for device in ("cuda", "cpu"):
        nest = pinmem.torch.to(nest, device)
        assert_moved(nest["state"], expected, device)
        assert {it.device.type for it in nest["odd"]} == {device} and nest["odd"][3].grad_fn
        assert isinstance(nest["parameter"], torch.nn.Parameter) and nest["step"] == 7
    assert layers.embed.weight.is_cpu


@pytest.mark.gpu
@pytest.mark.parametrize("new", [torch.zeros, pinmem.torch.empty])
def test_a_download_follows_the_current_stream_or_a_given_one(new):
    gpu, host, side = torch.zeros(1 << 20, device="cuda"), new(1 << 20), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(CYCLES)
        gpu += 1
        pinmem.copy(host, gpu)
        assert host.min() == 1
        torch.cuda._sleep(CYCLES)
        gpu += 1
    pinmem.copy(host, gpu, side)
    assert host.min() == 2


@pytest.mark.gpu
def test_cupy_follows_its_current_stream_and_pytorchs():
    import cupy
    import numpy

    slow = cupy.RawKernel(
        'extern "C" __global__ void slow(long long n) { n += clock64(); while (clock64() < n); }',
        "slow",
    )
    theirs, host = cupy.zeros(1 << 20, "float32"), numpy.asarray(pinmem.empty(1 << 20, "float32"))
    tensor = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for expected, destination in enumerate([host, tensor], 1):
            slow((1,), (1,), (numpy.int64(CYCLES),))
            theirs += 1
            pinmem.copy(destination, theirs)
            assert destination.min() == expected
        pinmem.copy_blocks(
            theirs.reshape(4, -1), cupy.array([3]), host.reshape(4, -1), torch.tensor([0])
        )
        assert float(theirs[-1]) == 1


@pytest.mark.gpu
def test_a_queued_copy_keeps_pytorch_from_reusing_its_memory():
    host, gpu = (
        pinmem.torch.empty(RACE, dtype=torch.uint8),
        torch.ones(RACE, dtype=torch.uint8, device="cuda"),
    )
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(CYCLES)
    future = pinmem.copy(host, gpu, side, non_blocking=True)
    del gpu
    torch.zeros(RACE, dtype=torch.uint8, device="cuda")
    assert not future.done()
    future.result()
    assert host.min() == 1


@pytest.mark.gpu
def test_a_tensor_that_is_dropped_under_pytorchs_copy_is_not_reused():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        host = pinmem.torch.empty(RACE, dtype=torch.uint8).fill_(1)
        assert host.is_pinned()
        torch.cuda._sleep(CYCLES)
        gpu = host.to("cuda", non_blocking=True)
    del host
    pinmem.torch.empty(RACE, dtype=torch.uint8).fill_(2)
    side.synchronize()
    assert gpu.max() == gpu.min() == 1


@pytest.mark.gpu
def test_a_tensor_that_is_dropped_in_a_capture_serves_every_replay():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        host = pinmem.torch.empty(RACE, dtype=torch.uint8).fill_(1)
        gpu, address = host.to("cuda", non_blocking=True), host.data_ptr()
        del host
    for _ in range(2):
        pinmem.torch.empty(RACE, dtype=torch.uint8).fill_(2)
        gpu.zero_()
        graph.replay()
        assert gpu.max() == gpu.min() == 1
    del graph
    assert any(pinmem.empty(1, "uint8") and not is_pinned(address) for _ in range(2000))


def test_a_pinned_tensor_is_unpinned_before_it_moves_to_shared_memory():
    tensor = torch.ones(1 << 20)
    address = tensor.data_ptr()
    with pinmem.pin(tensor[: 1 << 10]), pinmem.pin(tensor[1 << 19 :]):
        assert is_pinned(address) and copy.deepcopy(tensor).min() == 1
        tensor.share_memory_()
        assert not is_pinned(address) and not is_pinned(address + (2 << 20))
    with pinmem.pin(tensor):
        assert tensor.share_memory_().min() == 1 and is_pinned(tensor.data_ptr())
