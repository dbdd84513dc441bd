"""Starts and stops the child process that runs `server.py`."""

import asyncio
import json
import subprocess
import sys
import threading
import weakref
from importlib.util import find_spec

from tallyloop import _fork
from tallyloop.core.errors import ErrorKind, ModelError
from tallyloop.core.extras import describe_missing_extra

_REQUIRED_PACKAGES = ("xllamacpp", "huggingface_hub", "gguf")
_SECONDS_TO_EXIT = 2


class ServerProcess:
    """One child process, which is started at once.

    The child exits when its standard input closes, so it cannot outlive even a killed parent.

    Args:
        source: What follows `local:` in the model's spec.
        window: The size of the context window in tokens.

    Attributes:
        stop: Call this to end the child and wait for it. It is also called when this object is
            collected, and when Python exits.

    Raises:
        ModelError: The `local` extra is not installed.
    """

    def __init__(self, source: str, window: int) -> None:
        for package in _REQUIRED_PACKAGES:
            if find_spec(package) is None:
                raise _cannot_start(
                    describe_missing_extra("it", "local", f"{package} is not installed")
                )
        # -P keeps the working folder off its import path, and its own session keeps Ctrl-C away.
        command = [sys.executable, "-P", "-m", "tallyloop.models.local.server", source, str(window)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._report: bytes | None = None
        self.stop = weakref.finalize(self, _stop, self._process)
        threading.Thread(target=self._read_report, daemon=True).start()
        _fork.in_child(self, ServerProcess._disown)

    def _disown(self) -> None:
        """In a forked child, treat the parent's server as ended, and do not keep it running."""
        assert self._process.stdin
        self.stop.detach()
        self._process.stdin.close()
        self._process.returncode = 0

    @property
    def has_exited(self) -> bool:
        """Whether the child has ended, for whatever reason."""
        return self._process.poll() is not None

    async def address(self) -> str:
        """Wait until the server is listening, and return its URL.

        Raises:
            ModelError: The server could not start.
        """
        # Polling lets any number of tasks and event loops wait, and lets each be cancelled.
        while self._report is None:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        report = json.loads(self._report or b"{}")  # A child that has crashed reports nothing.
        if "address" in report:
            return str(report["address"])
        await asyncio.to_thread(self.stop)
        crash = f"llama.cpp exited with code {self._process.returncode}. Check for free memory."
        raise _cannot_start(report.get("error", crash))

    def _read_report(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            self._report = pipe.readline()


def _stop(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin
    process.stdin.close()
    try:
        process.wait(_SECONDS_TO_EXIT)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _cannot_start(reason: str) -> ModelError:
    message = f"The local model cannot start: {reason}"
    return ModelError(message, ErrorKind.NOT_FOUND, turned_away=True)
