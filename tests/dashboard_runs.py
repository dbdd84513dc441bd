"""Runs for the tests of live updates."""

import asyncio
import struct
import sys
import zlib
from contextlib import asynccontextmanager

from report_rig import metered

from tallyloop import AssistantMessage, Image, Session, UserMessage

_WAITS_IN_A_TOOL = """
import sys
from tallyloop import Session
from tallyloop.testing import ScriptedModel, call

def wait() -> str:
    print("waiting", flush=True)
    return sys.stdin.read()

model = ScriptedModel([call("wait")])
Session(model, tools=[wait], store=sys.argv[1], id=sys.argv[2]).ask_sync("go")
"""


@asynccontextmanager
async def running_elsewhere(db, session):
    """Has another process wait in a tool during the block, and then kills it."""
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _WAITS_IN_A_TOOL, str(db), session, **pipes
    )
    try:
        assert (await process.stdout.readline()).strip() == b"waiting"
        yield
    finally:
        process.kill()
        await process.communicate()


def grey_png(size):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", size, size, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + b"\x99" * size) * size))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


async def illustrated(db):
    """A session "long" of 250 messages. Every tenth question has an image, and the 86th is long."""
    session = Session(metered(["More."] * 9), store=db, id="long")
    messages = []
    for number in range(125):
        parts = [f"Question {number}." + " And so on." * (2000 if number == 85 else 0)]
        if number % 10 == 0:
            parts.append(Image(grey_png(300)))
        messages += [UserMessage(parts), AssistantMessage(f"Answer {number}.")]
    await session.add(*messages)
    return session
