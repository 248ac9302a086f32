"""The `pinmem` command, which hands its process over to the CLI in the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these, and a program under `pinmem run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).with_name("bin") / "pinmem-cli", ["pinmem", *sys.argv[1:]])


if __name__ == "__main__":
    main()
