import random
import weakref

import numpy
import pytest
from raw import OnGpu, Stream, cu, pattern, python

import pinmem


def pinned(values):
    array = numpy.asarray(pinmem.empty(values.shape, values.dtype))
    array[...] = values
    return array


PLACES = [numpy.array, pinned, OnGpu]


def values_of(array):
    return array.get() if isinstance(array, OnGpu) else array


@pytest.mark.parametrize("seed", range(4))
def test_any_mixture_of_places_shapes_and_dtypes_arrives(seed):
    rng = random.Random(seed)
    shapes = [(), (0,), (3, 0, 2), (1,), (7, 3), (5000,), (600, 1000)]
    dtypes = ["bool", "uint8", "float16", "int32", "complex128"]
    data = [pattern(rng.choice(shapes), rng.choice(dtypes), it) for it in range(40)]
    sources = [rng.choice(PLACES)(it) for it in data]
    destinations = [rng.choice(PLACES)(numpy.zeros_like(it)) for it in data]
    pinmem.copy(destinations, iter(sources), non_blocking=seed % 2 == 1).result()
    for found, expected in zip(destinations, data):
        assert values_of(found).tobytes() == expected.tobytes()


@pytest.mark.parametrize("place", [numpy.array, pinned])
def test_a_download_follows_the_given_stream_which_the_arrays_library_is_told(place):
    stream, gpu, host = Stream(), OnGpu(pattern(1 << 20)), place(pattern(1 << 20))
    cu("cuMemsetD8Async", gpu.address, 200, host.nbytes, stream.handle)
    pinmem.copy(host, gpu, stream)
    assert (host == 200).all() and gpu.streams_asked == [stream.handle]
    pinmem.copy(host, gpu)
    assert gpu.streams_asked[1] == 1


def test_a_copy_that_is_only_queued_keeps_its_arrays_until_it_ends_and_no_longer():
    data = pattern(8 << 20)
    host, gpu = pinned(data), OnGpu(data * 0)
    alive = weakref.ref(host)
    future = pinmem.copy(gpu, host, Stream(), non_blocking=True)
    del host
    assert not future.cancel()
    future.result()
    assert (gpu.get() == data).all() and alive() is None


@pytest.mark.simulator
@pytest.mark.parametrize("work, call", [("free", "cuCtxSynchronize"), ("copy", "cuEventQuery")])
def test_other_threads_run_while_a_call_waits(work, call):
    ended = python(
        """
        import os, sys, threading, time, numpy, pinmem
        host = pinmem.empty(1, "uint8")
        def hangs():
            global host
            if sys.argv[1] == "free":
                host = None
            pinmem.copy(host, numpy.zeros(1, "uint8"))
        threading.Thread(target=hangs).start()
        time.sleep(0.5)
        os._exit(threading.active_count())
    """,
        work,
        CUDA_SIM=f"hang={call}",
    )
    assert ended.returncode == 2, ended


def read_only(array):
    array.flags.writeable = False
    return array


WHOLE = numpy.zeros(8, "uint8")


@pytest.mark.parametrize(
    "destinations, sources, words",
    [
        ([numpy.zeros(2)], [], "2 destinations but 1 sources"),
        ([numpy.zeros((2, 3))], [numpy.ones((3, 2))], r"destinations\[1\] has the shape \[2, 3\]"),
        ([numpy.zeros(2, "int64")], [numpy.ones(2)], "different dtypes"),
        ([numpy.zeros(2)], [numpy.ones(4)[::2]], r"sources\[1\] is not contiguous"),
        ([read_only(numpy.zeros(2))], [numpy.ones(2)], r"destinations\[1\] is read-only"),
        ([WHOLE[:4]], [WHOLE[3:7]], "share memory"),
        ([WHOLE, WHOLE[2:3]], [WHOLE + 1, WHOLE[:1] + 1], "share memory"),
        ([numpy.zeros(2)], [[1.0, 2.0]], r"sources\[1\] cannot be used: a list has no DLPack"),
        ([numpy.zeros(2)], [numpy.ones(2, ">f8")], r"sources\[1\] cannot be used: .*byte order"),
    ],
)
def test_a_bad_pair_is_named_and_nothing_is_written(destinations, sources, words):
    first = numpy.zeros(3)
    with pytest.raises(ValueError, match=words):
        pinmem.copy([first, *destinations], [numpy.ones(3), *sources])
    assert not first.any()


def test_just_the_overlaps_that_involve_a_destination_are_refused():
    rng, whole = random.Random(1), numpy.zeros(40, "uint8")
    for _ in range(300):
        lens = [rng.randrange(7) for _ in range(3)]
        ranges = [range(start := rng.randrange(33), start + it) for it in lens * 2]
        overlaps = any({*ranges[a]} & {*ranges[b]} for a in range(3) for b in range(a + 1, 6))
        arrays = [whole[it.start : it.stop] for it in ranges]
        try:
            pinmem.copy(arrays[:3], arrays[3:])
        except ValueError:
            assert overlaps, ranges
        else:
            assert not overlaps, ranges


@pytest.mark.simulator
def test_two_gpus_a_capture_and_a_bad_stream_are_refused():
    with pytest.raises(ValueError, match="a call for each GPU"):
        pinmem.copy(OnGpu([1]), OnGpu([2], gpu=1))
    with pytest.raises(TypeError, match="__cuda_stream__"):
        pinmem.copy([], [], "cuda")
    stream, gpu = Stream(), OnGpu([1])
    stream.begin_capture()
    with pytest.raises(ValueError, match="capturing"):
        pinmem.copy(gpu, numpy.array([2]), stream)
    cu("cuGraphExecDestroy", stream.end_capture())


@pytest.mark.parametrize("place", [numpy.array, pinned])
@pytest.mark.parametrize("numbers", [list, numpy.array, lambda it: numpy.array(it, "int32"), iter])
def test_blocks_go_to_slots_of_all_their_layers_and_back(place, numbers):
    layers = pattern((5, 20, 4, 8), "float16")
    gpu, tier = [OnGpu(it) for it in layers], place(numpy.zeros((9, 5, 32), "float16"))
    pinmem.copy_blocks(tier, numbers([8, 0, 3]), gpu, numbers([19, 2, 2]))
    assert tier[[8, 0, 3]].tobytes() == layers[:, [19, 2, 2]].swapaxes(0, 1).tobytes()
    assert not tier[[1, 2, 4, 5, 6, 7]].any()
    pinmem.copy_blocks(gpu, numbers([0, 7]), [tier], numbers([3, 8]))
    pinmem.copy_blocks(gpu, numbers([]), [tier], numbers([]))
    layers[:, [0, 7]] = layers[:, [2, 19]]
    assert numpy.stack([it.get() for it in gpu]).tobytes() == layers.tobytes()


@pytest.mark.parametrize(
    "shape, written, read, words",
    [
        ((4, 2), [4], [0], "no block 4"),
        ((4, 2), [-1], [0], "negative"),
        ((4, 2), [1, 1], [0, 1], "overlap"),
        ((4, 2), [1], [0, 1], "1 destination blocks but 2"),
        ((4, 2), numpy.array([1.5]), [0], "integers"),
        ((4, 3), [1], [0], "24 bytes in all the destinations but 16"),
        ((), [0], [0], "has no blocks"),
    ],
)
def test_bad_blocks_are_refused(shape, written, read, words):
    host = pinned(numpy.zeros(shape))
    with pytest.raises(ValueError, match=words):
        pinmem.copy_blocks(host, written, OnGpu(numpy.ones((4, 2))), read)
    assert not host.any()


def test_a_dimension_of_one_element_can_have_any_stride():
    for source in (numpy.arange(3)[None], numpy.arange(8).reshape(2, 4)[:1, :3]):
        gpu = OnGpu(source * 0)
        pinmem.copy(gpu, source)
        assert gpu.get().tolist() == [[0, 1, 2]]


def test_a_copy_within_the_host_follows_the_streams_work_on_pinned_memory():
    stream, gpu, out = Stream(), OnGpu(pattern(32 << 20)), numpy.zeros(32 << 20, "uint8")
    host = pinned(out)
    cu("cuMemcpyDtoHAsync_v2", host.ctypes.data, gpu.address, host.nbytes, stream.handle)
    pinmem.copy(out, host, stream)
    assert (out == gpu.values).all()
