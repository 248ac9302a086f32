import importlib.metadata
import json
import signal
import subprocess
import sys
from pathlib import Path

import pinmem

PINMEM = Path(sys.executable).with_name("pinmem")
COMMAND = [PINMEM] if PINMEM.exists() else [sys.executable, "-P", "-m", "pinmem"]


def run(*args):
    return subprocess.run([*COMMAND, *args], capture_output=True, text=True, timeout=100)


def test_the_package_its_module_and_its_command_have_one_version():
    assert importlib.metadata.version("pinmem") == pinmem.__version__
    assert run("--version").stdout.split()[1] == pinmem.__version__


def test_probe_finds_the_gpu():
    ended = run("probe")
    assert ended.returncode == 0 and "Pinned memory works" in ended.stdout, ended


def test_run_takes_over_an_allocation_and_leaves_the_exit_code_and_signals_alone(tmp_path):
    program = """
import ctypes as c, sys
cuda, context, memory = c.CDLL("libcuda.so.1"), c.c_void_p(), c.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0), cuda.cuCtxSetCurrent(context)
sys.exit(7 + cuda.cuMemHostAlloc(c.byref(memory), c.c_size_t(8 << 20), 0))
"""
    ended = run("run", "--report", tmp_path / "report", "--", sys.executable, "-c", program)
    assert ended.returncode == 7, ended
    assert json.loads((tmp_path / "report").read_text())["tuned"]["bytes"] == 8 << 20
    assert run("run", "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
