"""Device arrays, streams and graphs by raw driver calls, which the simulator has too."""

import ctypes
import os
import subprocess
import sys
import textwrap
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy

ON_GPU = os.environ.get("PINMEM_TEST_GPU") == "1"
driver = ctypes.CDLL("libcuda.so.1" if ON_GPU else os.environ["CUDA_SYS_DRIVER_LIB"])

capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def status(name, *args):
    return getattr(driver, name)(*(c_size_t(it) if isinstance(it, int) else it for it in args))


def cu(name, *args):
    assert status(name, *args) == 0, name


def made(name, *args):
    """The handle that a call gives through its first argument."""
    handle = c_size_t()
    cu(name, byref(handle), *args)
    return handle.value


def start():
    cu("cuInit", 0)
    cu("cuCtxSetCurrent", made("cuDevicePrimaryCtxRetain", 0))


def is_pinned(address):
    return status("cuMemHostGetFlags", byref(c_int()), address) == 0


class Stream:
    def __init__(self):
        self.handle = made("cuStreamCreate", 1)

    def __cuda_stream__(self):
        return 0, self.handle

    def begin_capture(self):
        cu("cuStreamBeginCapture_v2", self.handle, 0)

    def end_capture(self):
        """The executable graph."""
        graph = c_size_t()
        cu("cuStreamEndCapture", self.handle, byref(graph))
        executable = made("cuGraphInstantiateWithFlags", graph, 0)
        cu("cuGraphDestroy", graph)
        return executable


class OnGpu:
    """A copy of a NumPy array on the GPU. Its memory is never freed."""

    def __init__(self, values, gpu=0):
        self.values, self.gpu, self.streams_asked = numpy.array(values, order="C"), gpu, []
        self.address = made("cuMemAlloc_v2", self.values.nbytes + 1)
        cu("cuMemcpyHtoD_v2", self.address, self.values.ctypes.data, self.values.nbytes)
        cu("cuCtxSynchronize")

    def get(self):
        found = numpy.empty_like(self.values)
        cu("cuMemcpyDtoH_v2", found.ctypes.data, self.address, found.nbytes)
        return found

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, stream=None):
        """NumPy's capsule, with another address and device in its first fields."""
        self.streams_asked.append(stream)
        capsule = self.values.__dlpack__()
        tensor = capsule_pointer(capsule, b"dltensor")
        c_size_t.from_address(tensor).value = self.address
        (c_int * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule


def pattern(shape, dtype="uint8", seed=0):
    dtype = numpy.dtype(dtype)
    count = int(numpy.prod(shape)) * dtype.itemsize
    data = numpy.random.default_rng(seed).integers(
        0, 2 if dtype.kind == "b" else 100, count, "uint8"
    )
    return data.view(dtype).reshape(shape)


def python(code, *args, **env):
    """Runs a program in a new process."""
    command = [sys.executable, "-P", "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=200
    )
