import sys
import types
import weakref

import numpy
import pytest
from raw import OnGpu, Stream, cu, is_pinned, pattern, python

import pinmem


@pytest.mark.parametrize("shape", [(), 5, (0, 3), (2, 3, 4), (3 << 20,)])
@pytest.mark.parametrize("dtype", ["bool", "int64", numpy.float16, numpy.dtype("complex64"), float])
def test_both_protocols_view_the_same_pinned_zeros(shape, dtype):
    array, like = pinmem.empty(shape, dtype), numpy.zeros(shape, dtype)
    assert (array.shape, array.dtype, array.nbytes) == (like.shape, like.dtype.name, like.nbytes)
    by_buffer, by_dlpack = numpy.asarray(array), numpy.from_dlpack(array)
    del array
    numpy.testing.assert_array_equal(by_dlpack, like, strict=True)
    by_buffer[...] = 1
    numpy.testing.assert_array_equal(by_buffer, by_dlpack, strict=True)
    assert like.size == 0 or is_pinned(by_dlpack.ctypes.data) and by_dlpack.all()


def test_memory_goes_with_its_last_view_and_plain_bytes_can_fill_it(tmp_path):
    array = pinmem.empty((1 << 20, 1), "float32")
    (tmp_path / "data").write_bytes(numpy.ones(1 << 20, "float32").tobytes())
    with open(tmp_path / "data", "rb") as file:
        assert file.readinto(array) == array.nbytes
    view = numpy.from_dlpack(array)
    address = view.ctypes.data
    del array
    assert is_pinned(address) and view.sum() == 1 << 20
    del view
    assert not is_pinned(address)


@pytest.mark.parametrize(
    "shape, dtype, error, words",
    [
        (-1, "uint8", ValueError, "negative"),
        ((-1, 0), "uint8", ValueError, "negative"),
        ((1 << 40, 1 << 40), "uint8", ValueError, "too large"),
        (1 << 70, "uint8", ValueError, "too large"),
        (1.5, "uint8", TypeError, "integer"),
        (1, ">f4", ValueError, "float32"),
        pytest.param(1 << 46, "uint8", MemoryError, "TiB", marks=pytest.mark.simulator),
    ],
)
def test_a_bad_request_says_why(shape, dtype, error, words):
    with pytest.raises(error, match=words):
        pinmem.empty(shape, dtype)


def test_pin_lasts_until_it_is_closed_and_keeps_its_array():
    array = pattern(1 << 20).copy()
    address, alive = array.ctypes.data, weakref.ref(array)
    with pinmem.pin(array) as pin:
        with pytest.raises(ValueError, match="overlaps"):
            pinmem.pin(array[5:])
        del array
        assert is_pinned(address) and alive() is not None
    assert not is_pinned(address) and alive() is None
    pin.close()
    pinmem.pin(numpy.zeros(0)).close()


def test_a_read_only_mapping_can_be_pinned_and_uploaded(tmp_path):
    data = pattern(1 << 16)
    data.tofile(tmp_path / "data")
    mapped, gpu = numpy.memmap(tmp_path / "data", mode="r"), OnGpu(data * 0)
    with pinmem.pin(mapped):
        pinmem.copy(gpu, mapped)
    assert (gpu.get() == data).all()


@pytest.mark.parametrize(
    "array, words",
    [
        (lambda: OnGpu([1]), "on a GPU"),
        (lambda: numpy.zeros(9)[::2], "not contiguous"),
        (list, "no DLPack"),
    ],
)
def test_what_cannot_be_pinned_is_named(array, words):
    with pytest.raises(ValueError, match=words):
        pinmem.pin(array())


@pytest.mark.parametrize("in_place", [False, True])
def test_memory_is_not_released_under_another_librarys_copy(in_place):
    data, stream = pattern(4 << 20), Stream()
    host = numpy.empty_like(data) if in_place else numpy.asarray(pinmem.empty(data.shape, "uint8"))
    pin, gpu = in_place and pinmem.pin(host), OnGpu(data * 0)
    host[:] = data
    cu("cuMemcpyHtoDAsync_v2", gpu.address, host.ctypes.data, host.nbytes, stream.handle)
    del host, pin
    assert (gpu.get() == data).all()


def test_memory_that_is_dropped_during_a_capture_lasts_as_long_as_the_graph(monkeypatch):
    data, stream = pattern(4 << 20), Stream()
    cuda = types.SimpleNamespace(get_current_stream=lambda: stream)
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
    gpu = OnGpu(data * 0)
    stream.begin_capture()
    host = numpy.asarray(pinmem.empty(data.shape, "uint8"))
    host[:], address = data, host.ctypes.data
    cu("cuMemcpyHtoDAsync_v2", gpu.address, address, host.nbytes, stream.handle)
    del host
    graph = stream.end_capture()
    pinmem.empty(1, "uint8")
    cu("cuGraphLaunch", graph, stream.handle)
    cu("cuStreamSynchronize", stream.handle)
    assert (gpu.get() == data).all()
    cu("cuGraphExecDestroy", graph)
    # CUDA tells of the graph's end on a thread of its own.
    assert any(pinmem.empty(1, "uint8") and not is_pinned(address) for _ in range(2000))


def test_a_drop_keeps_the_exception_that_caused_it():
    with pytest.raises(ZeroDivisionError):
        (pinmem.empty(1, "uint8"), 1 / 0)


def test_a_forked_child_shares_arrays_is_refused_cuda_and_exits_quietly():
    ended = python(
        """
        import os, sys, numpy, pinmem
        arrays = [numpy.asarray(pinmem.empty(size, "uint8")) for size in (10, 4 << 20)]
        plain = numpy.ones(1 << 20)
        pin = pinmem.pin(plain)
        pinmem.copy(arrays[1], numpy.ones(4 << 20, "uint8"), non_blocking=True).result()
        if os.fork() == 0:
            arrays[0][:], arrays[1][:] = 7, arrays[1] + 6
            try:
                pinmem.empty(1, "uint8")
            except OSError as error:
                sys.exit("spawn" not in str(error))
            sys.exit("it allocated")
        assert os.wait()[1] == 0 and all((it == 7).all() for it in arrays)
    """,
        PYTHONWARNINGS="ignore:This process",
    )
    assert (ended.returncode, ended.stderr) == (0, "")


def test_importing_needs_no_gpu_and_no_pytorch():
    ended = python(
        """
        import sys, pinmem
        assert not {"torch", "numpy"} & sys.modules.keys()
        try:
            pinmem.empty(1, "uint8")
        except OSError as error:
            print(error)
    """,
        CUDA_SYS_DRIVER_LIB="/no/libcuda.so",
    )
    assert ended.returncode == 0 and "/no/libcuda.so" in ended.stdout, ended


@pytest.mark.simulator
def test_ctrl_c_during_a_free_is_not_lost():
    ended = python(
        """
        import signal, time, pinmem
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        arrays = [pinmem.empty(1, "uint8") for _ in range(3)]
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        try:
            del arrays
            for _ in range(100):
                time.sleep(0.01)
        except KeyboardInterrupt:
            print("interrupted")
    """,
        CUDA_SIM="delay=cuCtxSynchronize:100",
    )
    assert (ended.stdout, ended.stderr) == ("interrupted\n", "")
