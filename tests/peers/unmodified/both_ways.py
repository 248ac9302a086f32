"""Runs unmodified programs without and with `pinmem-cli run`, and sets times and results side by side.

    both_ways.py PINMEM_CLI [CLIENT]...     default: every client

It needs a GPU, nvcc, and a Python with PyTorch, transformers, accelerate, CuPy and JAX. The `cudarc`
client is the example beside PINMEM_CLI, as `tests/bundle` lays them out. It fails if a result differs,
or if `run` took nothing over.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).parent
PYTHON = [sys.executable, str(HERE / "clients.py")]
CLIENTS = "c one_core per_thread models loader graphs compiled ranks on_cupy on_jax cudarc".split()


def prepare(client: str, cli: Path, folder: Path) -> list[str]:
    """Builds what the client needs, and gives its command."""
    if client in ("c", "one_core", "per_thread"):
        program = str(folder / client)
        define = ["-DCUDA_API_PER_THREAD_DEFAULT_STREAM"] if client == "per_thread" else []
        subprocess.run(["nvcc", "-O2", *define, HERE / "copies.c", "-o", program], check=True)
        one_core = ["taskset", "-c", "0"] if client == "one_core" else []
        return [program] if client == "c" else [*one_core, program, "256"]
    if client == "models":
        subprocess.run([*PYTHON, "make_model", folder / "model"], check=True)
        return [*PYTHON, client, str(folder / "model")]
    if client == "ranks":
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        return [sys.executable, *launcher, "--nproc-per-node=2", PYTHON[1], client]
    if client == "cudarc":
        return [str(cli.parent / "examples" / "cudarc_loader")]
    return [*PYTHON, client]


def rows(command: list[str]) -> list[list[str]]:
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    ended = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
    found = [line.split("\t") for line in ended.stdout.splitlines() if line.count("\t") == 2]
    return found + ([["exit code", "-", str(ended.returncode)]] if ended.returncode else [])


def median_rows(runs: Sequence[list[list[str]]]) -> list[list[str]]:
    """Each row from the run with its median time, unless the runs differ in their results."""
    if len({str([(row[0], row[2]) for row in run]) for run in runs}) > 1:
        return [["results", "-", f"WRONG, since they vary: {runs}"]]
    by_time = (sorted(same, key=lambda row: float(row[1].strip("-") or 0)) for same in zip(*runs))
    return [same[len(same) // 2] for same in by_time]


def compare(client: str, cli: Path, folder: Path) -> bool:
    command, report = prepare(client, cli, folder), folder / "report.json"
    commands = [command, [str(cli), "run", "--quiet", "--report", str(report), "--", *command]]
    # The time of a short copy differs by several percent from one process to the next.
    runs = [[rows(it) for it in commands] for _ in range(3 if client == "c" else 1)]
    without, under_run = (median_rows(side) for side in zip(*runs))
    counts = json.loads(report.read_text())
    sped_up = counts["staged_bytes"] + counts["tuned"]["bytes"]
    print(f"== {client}: {counts['processes']} processes, {sped_up >> 20} MiB taken over")
    for (name, before, result), (_, after, other) in zip(without, under_run):
        times = ""
        if "-" not in (before, after):
            ratio = float(before) / float(after)
            times = f"{float(before) * 1e3:10.4f} {float(after) * 1e3:10.4f} ms {ratio:6.2f}x"
        print(f"{name:28} {times}  {result if result == other else f'{result} BUT {other}'}")
    results = [[(row[0], row[2]) for row in side] for side in (without, under_run)]
    failed = any(row[0] == "exit code" or "WRONG" in row[2] for row in without + under_run)
    # The example pins by pinmem and copies only pinned memory, so it is only to be seen.
    is_seen = counts["pinned_copy_bytes"] > 0 if client == "cudarc" else sped_up > 0
    is_right = results[0] == results[1] and not failed and bool(is_seen)
    print("right" if is_right else f"FAILED: {results}", flush=True)
    return is_right


def main() -> int:
    cli, clients = Path(sys.argv[1]).resolve(), sys.argv[2:] or CLIENTS
    with tempfile.TemporaryDirectory() as folder:
        return 0 if all([compare(client, cli, Path(folder)) for client in clients]) else 1


if __name__ == "__main__":
    sys.exit(main())
