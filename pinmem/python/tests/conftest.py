"""The tests run on the simulator that CUDA_SYS_DRIVER_LIB names, or with PINMEM_TEST_GPU=1 on a GPU."""

import gc
import os
import tempfile

import pytest
from raw import ON_GPU, cu, start

VIOLATIONS = tempfile.NamedTemporaryFile("r")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU, since PyTorch or CuPy runs on it")
    config.addinivalue_line("markers", "simulator: needs the simulator's deferred work or controls")
    if not ON_GPU:
        os.environ["CUDA_SIM"] = f"gpus=2,log={VIOLATIONS.name}"
    start()


def pytest_collection_modifyitems(config, items):
    other = "simulator" if ON_GPU else "gpu"
    config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker(other)])
    items[:] = [it for it in items if not it.get_closest_marker(other)]


@pytest.fixture(autouse=True)
def no_misuse_of_cuda():
    yield
    gc.collect()
    cu("cuCtxSynchronize")
    assert VIOLATIONS.read() == ""
