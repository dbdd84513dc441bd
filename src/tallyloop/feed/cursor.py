"""Event ids. Each says how far a reader has come, so that any process can go on from it.

An id is a few parts, joined by "_". The first is the place in the session's own journal. There is
one more for each sub-agent that is under way, as "ID:place", and "eN" once N submissions have ended
without a run. A place is written in one of three ways:

    12      All the events of the entries up to number 12 have been given.
    12.1    And so has the first event of entry 13, which has more.
    12-40   And so have the first 40 pieces of the draft that is open there.

An id may end in "~N", which only keeps it apart from the one before.
"""

import re
from typing import NamedTuple

from tallyloop.core.errors import InputError
from tallyloop.core.text import quoted

_PLACE = r"(\d{1,15})(?:\.(\d{1,2})|-(\d{1,15}))?"
_OWN = re.compile(_PLACE, re.ASCII)
_SUBAGENT = re.compile(rf"([^:]{{1,256}}):{_PLACE}", re.ASCII)
_ENDINGS = re.compile(r"e(\d{1,15})", re.ASCII)


class Place(NamedTuple):
    """How far one journal has been read.

    Attributes:
        seq: The number of the last entry whose events have all been given.
        events: How many of the next entry's have been.
        pieces: How many pieces of the open draft have been.
    """

    seq: int = 0
    events: int = 0
    pieces: int = 0


class Cursor(NamedTuple):
    """What an event's id says.

    Attributes:
        own: The place in the session's own journal.
        subagents: The place in that of each sub-agent that is under way, by its id.
        endings: The `end_order` of the last submission whose end has been given.
    """

    own: Place
    subagents: dict[str, Place]
    endings: int


def place_text(seq: int, events: int, pieces: int) -> str:
    if events:
        return f"{seq}.{events}"
    if pieces:
        return f"{seq}-{pieces}"
    return str(seq)


def event_id(own: str, endings: int, subagents: dict[str, str] | None = None) -> str:
    """Return the id that has these places, each as `place_text` writes it."""
    id = own
    for session, place in sorted((subagents or {}).items()):
        id += f"_{session}:{place}"
    if endings:
        id += f"_e{endings}"
    return id


def parse(id: object) -> Cursor:
    """Return what an event's id says. `None` and "" stand for the start.

    Raises:
        InputError: It is not an event's id.
    """
    if id is None or id == "":
        return Cursor(Place(), {}, 0)
    if not isinstance(id, str):
        raise not_an_id(id)
    first, *others = id.partition("~")[0].split("_")
    own = _OWN.fullmatch(first)
    if own is None:
        raise not_an_id(id)
    subagents, endings = {}, 0
    for part in others:
        if match := _ENDINGS.fullmatch(part):
            endings = int(match[1])
        elif match := _SUBAGENT.fullmatch(part):
            subagents[match[1]] = _place(match.groups()[1:])
        else:
            raise not_an_id(id)
    return Cursor(_place(own.groups()), subagents, endings)


def _place(numbers: tuple[str | None, ...]) -> Place:
    return Place(*(int(number or 0) for number in numbers))


def not_an_id(id: object) -> InputError:
    return InputError(
        f"{quoted(id)} is not the id of one of this session's events. "
        "Give the id of the last event that you had, or none to read from the start."
    )
