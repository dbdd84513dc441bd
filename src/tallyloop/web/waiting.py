"""What a session waits for, as templates/waiting.html shows it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from tallyloop.web.pages import Site
from tallyloop.web.transcript import Transcript


@dataclass(frozen=True)
class Waiting:
    """A session's state, and the calls in it or its sub-agents whose outcome nobody saw."""

    session: str
    state: Any
    unknown: list[Any]


async def read_waiting(
    site: Site, request: web.Request, session: str, family: Iterable[Transcript]
) -> Waiting:
    """Reads what a session waits for. `family` is its transcript, and then its sub-agents'."""
    transcripts = list(family)
    unknown = [outcome for member in transcripts for outcome in member.unknown_outcomes()]
    return Waiting(session, transcripts[0].state, unknown)
