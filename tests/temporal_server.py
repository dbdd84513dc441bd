"""Temporal's own development server, for tests, benchmarks and the crash campaign.

The fixture `temporal` in conftest.py shares one. This needs no pytest.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

# Where .ci/run installs it.
_OWN = Path(__file__).resolve().parent.parent / ".temporal" / "bin"


def program():
    return shutil.which("temporal") or shutil.which("temporal", path=_OWN)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


class Server:
    """It listens on a free loopback port, and keeps its state in memory."""

    def __enter__(self):
        if program() is None:
            raise RuntimeError(
                "Temporal is not installed. docs/guides/workers.md says how to get it."
            )
        self.address = free_address()
        self._folder = tempfile.TemporaryDirectory(prefix="tallyloop-temporal-")
        self._env = {
            "HOME": self._folder.name,
            "PATH": os.environ["PATH"],
            "TEMPORAL_VERSION_CHECK_DISABLED": "1",
        }
        self._process = None
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def start(self):
        host, port = self.address.split(":")
        command = [program(), "server", "start-dev", "--ip", host, "--port", port, "--headless"]
        command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
        # With several partitions, a task that one test has left can wait minutes for a lone worker.
        for setting in ("numTaskqueueReadPartitions", "numTaskqueueWritePartitions"):
            command += ["--dynamic-config-value", f"matching.{setting}=1"]
        log = Path(self._folder.name, "log")
        with log.open("ab") as file:
            self._process = subprocess.Popen(command, stdout=file, stderr=file, env=self._env)
        probe = [program(), "workflow", "count", "--address", self.address]
        deadline = time.monotonic() + 90
        while subprocess.run(probe, capture_output=True, env=self._env).returncode:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(log.read_text()[-2000:])
            time.sleep(0.2)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()


async def histories(client, workflow_id):
    """Those of a workflow's latest run and of each run that it continues, newest first."""
    found, run = [], None
    while run != "":
        found.append(await client.get_workflow_handle(workflow_id, run_id=run).fetch_history())
        run = found[-1].events[0].workflow_execution_started_event_attributes
        run = run.continued_execution_run_id
    return found


def as_bytes(histories):
    return b"".join(event.SerializeToString() for each in histories for event in each.events)
