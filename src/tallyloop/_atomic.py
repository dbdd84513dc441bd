"""Replaces a file in one step, for which the standard library has no single call."""

import os
import shutil
from contextlib import suppress
from pathlib import Path


def write_atomically(file: Path, data: bytes) -> None:
    """Write a file so that a crash leaves the old content or the new, and never a part of it.

    A file that is replaced keeps its permissions, and its owner if this process may set that.
    """
    temporary = file.with_name(f".tallyloop-{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as stream:
            if file.exists():
                shutil.copymode(file, temporary)
                with suppress(OSError, AttributeError):  # chown needs privilege, and POSIX
                    os.chown(temporary, file.stat().st_uid, file.stat().st_gid)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, file)
    finally:
        temporary.unlink(missing_ok=True)
