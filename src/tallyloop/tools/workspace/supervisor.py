"""A script that runs one shell command, and leaves none of its processes behind.

tallyloop cannot clean up after a command if it is killed itself, so this separate process does. It
kills the command's processes when the shell exits, or when its own standard input has data or is
closed. That pipe closes when tallyloop dies, however it dies.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

# The script starts without site-packages, so that it can import nothing from the workspace. Its
# second argument says where psutil is.
sys.path += sys.argv[2:]
import psutil

_PR_SET_CHILD_SUBREAPER = 36
_MAX_KILLING_SECONDS = 5.0


def main(command: str) -> int:
    """Run the command, kill whatever is left of it, and return its exit code."""
    if sys.platform == "linux":
        # A daemon that leaves its parent now becomes our child and not init's, so we can find it.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    shell = subprocess.Popen(
        command,
        shell=True,
        executable=None if sys.platform == "win32" else shutil.which("bash"),
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    over = threading.Event()

    def set_after(wait: Callable[[], object]) -> None:
        wait()
        over.set()

    for wait in (shell.wait, lambda: os.read(0, 1)):
        threading.Thread(target=set_after, args=(wait,), daemon=True).start()
    over.wait()
    _kill_descendants(shell.pid)
    code = shell.wait()
    if code < 0:  # it was killed by a signal, which shells report as 128 plus its number
        return 128 - code
    return code


def _kill_descendants(group: int) -> None:
    """Kill the shell's process group and every other descendant of this process.

    A process may fork while we look, so this repeats until it finds none or runs out of time.
    """
    deadline = time.monotonic() + _MAX_KILLING_SECONDS
    while True:
        descendants = psutil.Process().children(recursive=True)
        killed = False
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        for process in descendants:
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    killed = True
        if not killed or time.monotonic() > deadline:
            return


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
