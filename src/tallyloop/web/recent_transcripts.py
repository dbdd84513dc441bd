"""Lets the requests for a session's texts and files share one reading of its journal.

A page may have hundreds of images, each with a request of its own, and finding any one of them
takes a fold of the whole journal.
"""

import asyncio
from typing import NamedTuple

from tallyloop import Store, reports
from tallyloop.web.transcript import Transcript

_KEPT_SECONDS = 10  # A transcript has all of its session's files in memory.


class _Reading(NamedTuple):
    change_marker: str
    task: "asyncio.Task[Transcript]"


class RecentTranscripts:
    """Keeps each transcript for a few seconds, and gives it out until its session changes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._readings: dict[str, _Reading] = {}

    async def get(self, session: str) -> Transcript:
        """Return a session's transcript. No call is charged, so its blocks have no shares."""
        marker = await reports.change_marker(self._store, session)
        reading = self._readings.get(session)
        if reading is None or reading.change_marker != marker:
            reading = _Reading(marker, asyncio.create_task(self._read(session)))
            self._readings[session] = reading
            reading.task.add_done_callback(lambda task: self._schedule_drop(session, marker, task))
        return await asyncio.shield(reading.task)  # Other requests may be waiting for it too.

    async def _read(self, session: str) -> Transcript:
        entries = await self._store.entries(session)
        return await asyncio.to_thread(
            lambda: Transcript(reports.SessionAnalysis(session, entries, rows=()))
        )

    def _schedule_drop(self, session: str, marker: str, task: "asyncio.Task[Transcript]") -> None:
        if task.cancelled() or task.exception():
            self._drop(session, marker)
        else:
            task.get_loop().call_later(_KEPT_SECONDS, self._drop, session, marker)

    def _drop(self, session: str, marker: str) -> None:
        if session in self._readings and self._readings[session].change_marker == marker:
            del self._readings[session]
