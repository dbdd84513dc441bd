"""Clients of the native routes."""

import asyncio
from contextlib import aclosing, suppress
from typing import Any

from crash.served.client import BROKEN, Client, Surprise, frames, is_approved, is_served
from crash.served.model import origin_of
from crash.witness import Note

_STEPS = 3
_DROP_RATE = 0.02  # How often a client drops its own connection after an event.
_REPEAT_RATE = 0.2  # How often it sends a message again that was acknowledged.
_CONFLICT = 409


class View:
    """A conversation as its events tell it.

    Attributes:
        events: All that have come, saved or live.
        last_id: The id of the last.
        stops: The run and the status of each `run_stopped` that is not a sub-agent's.
    """

    def __init__(self) -> None:
        self.events: list[Note] = []
        self.last_id: str | None = None
        self.stops: set[tuple[str, str]] = set()
        self._runs: dict[str, str] = {}  # by submission
        self._ended: set[str] = set()

    def add(self, id: str | None, event: Note) -> None:
        self.events.append(event)
        self.last_id = id or self.last_id
        if event["subagent"]:
            return
        if event["type"] == "run_stopped":
            self.stops.add((event["run"], event["status"]))
        if event["type"] == "input":
            self._runs[event["submission"]] = event["run"]
        elif event["type"] in ("run_stopped", "submission_ended") and event["status"] != "paused":
            self._ended.add(event["run"])

    def has_ended(self, submissions: set[str]) -> bool:
        return all(self._runs.get(each, each) in self._ended for each in submissions)


class Poster(Client):
    """Sends messages, each under its tag as the key, until they are acknowledged."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._submissions: set[str] = set()

    async def _send(self, if_busy: str = "queue") -> str:
        tag, text = self._write()
        body = {"text": text, "key": tag, "if_busy": if_busy}
        submission = (await self._post("messages", body))["id"]
        self.accepted.add(tag)
        self._submissions.add(submission)
        if self._repeats() and (await self._post("messages", body))["id"] != submission:
            raise Surprise(f"the key {tag} has two submissions")
        return tag

    def _repeats(self) -> bool:
        return False

    async def _post(self, route: str, body: Note, about: str = "") -> Note:
        """Post until a server answers. A request `about` a cancelled message may be too late."""
        while True:
            with suppress(*BROKEN):
                async with self._request(f"/sessions/{self.name}/{route}", body) as response:
                    if response.status == _CONFLICT and about in self.disturbed:
                        return {}
                    if await is_served(response):
                        return await response.json()
            await self._back_off("Requests sent again")


class Walker(Poster):
    """Posts one message, and is never heard from again."""

    kind = "Clients that walked away"
    can_approve = False

    async def converse(self) -> None:
        await self._send()


class Listener(Poster):
    """Follows the events, decides on what waits, and sometimes acts while a run is under way.

    Attributes:
        view: What it was told, over any number of connections.
        replay: What one new connection was told afterwards.
    """

    kind = "Clients of the native routes"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.view = View()
        self.replay = View()
        self._changed = asyncio.Event()

    async def converse(self) -> None:
        tag = await self._send()
        async with asyncio.TaskGroup() as self._tasks:
            listening = self._tasks.create_task(self._listen())
            for step in range(1, _STEPS + 1):
                await self._meddle(tag)
                while not self.view.has_ended(self._submissions):
                    self._changed.clear()
                    await self._changed.wait()
                if step < _STEPS:
                    tag = await self._send()
            listening.cancel()

    async def read_replay(self) -> None:
        """Read all the events again. No process may be killed meanwhile.

        A run that is cancelled just as it finishes stops twice, so its first stop is not the end.
        """
        async with self._request(f"/sessions/{self.name}/events") as response:
            await is_served(response)
            async with aclosing(frames(response)) as events:
                async for id, event in events:
                    self.replay.add(id, event)
                    has_every_stop = self.replay.stops >= self.view.stops
                    if has_every_stop and self.replay.has_ended(self._submissions):
                        return

    def _repeats(self) -> bool:
        return self._random.random() < _REPEAT_RATE

    async def _meddle(self, running: str) -> None:
        action = self._random.choice([None, None, "queue", "steer", "steer", "interrupt", "cancel"])
        if action is None:
            return
        await asyncio.sleep(self._random.uniform(0, 0.4))
        if action in ("interrupt", "cancel"):
            self.disturbed.add(running)
        if action == "cancel":
            await self._post("cancel", {})
        else:
            await self._send(action)
        self.counts[f"Requests to {action}"] += 1

    async def _listen(self) -> None:
        while True:
            with suppress(*BROKEN):
                await self._read_one_connection()
            await self._back_off("Reconnections")

    async def _read_one_connection(self) -> None:
        headers = {"Last-Event-ID": self.view.last_id} if self.view.last_id else {}
        async with self._request(f"/sessions/{self.name}/events", headers=headers) as response:
            if not await is_served(response):
                return
            async with aclosing(frames(response)) as events:
                async for id, event in events:
                    self.view.add(id, event)
                    self._changed.set()
                    if event["type"] == "run_stopped" and not event["subagent"]:
                        self._tasks.create_task(self._decide(event["pending"]))
                    if self._random.random() < _DROP_RATE:
                        return

    async def _decide(self, pending: list[Note]) -> None:
        for call in pending:
            tag = call["arguments"]["tag"]
            await self._post(
                "decisions",
                {"call": call["id"], "approve": is_approved(tag)},
                about=origin_of(tag),
            )
            self.counts["Decisions"] += 1
