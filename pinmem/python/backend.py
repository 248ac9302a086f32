"""Builds the wheel: maturin's, with the CLI and the library of its `run` command beside the module.

maturin builds one crate, and those two are others.
"""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

HERE = Path(__file__).parent
BUNDLED = ["pinmem-cli", "libpinmem_preload.so"]

prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel


class UnsupportedOperation(Exception):
    """Tells a build tool to make the wheel straight from the checkout."""


def build_sdist(*args: Any, **kwargs: Any) -> str:
    raise UnsupportedOperation("the sources are the whole repository, so build only the wheel")


def build_wheel(*args: Any, **kwargs: Any) -> str:
    if not shutil.which("cargo"):
        raise SystemExit("building pinmem needs Rust 1.88 or later: https://rustup.rs")
    command = "cargo build --release --locked -p pinmem-cli -p pinmem-preload".split()
    options = ["--config=profile.release.strip=true", "--message-format=json-render-diagnostics"]
    messages = subprocess.check_output(command + options, cwd=HERE.parent.parent, text=True)
    files = (
        file for line in messages.splitlines() for file in json.loads(line).get("filenames", [])
    )
    built = {Path(file).name: file for file in files}
    folder = HERE / "pinmem" / "bin"
    folder.mkdir(exist_ok=True)
    try:
        for name in BUNDLED:
            shutil.copy(built[name], folder)
        return str(maturin.build_wheel(*args, **kwargs))
    finally:
        shutil.rmtree(folder)
