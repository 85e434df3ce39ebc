"""The `runnel` command: runs the native executable that is bundled with this package."""

import os
import signal
import subprocess
import sys
from pathlib import Path


def main() -> None:
    program = str(Path(__file__).with_name("native") / "runnel")
    if sys.platform != "win32":
        os.execv(program, [program, *sys.argv[1:]])
    else:  # Windows has no exec; the console sends Ctrl-C to both processes
        for interrupt in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(interrupt, lambda *_: None)
        sys.exit(subprocess.call([program + ".exe", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
