"""A client that submits its inputs to a `Runner`, and never resumes an interrupted run itself."""

import asyncio
from contextlib import suppress
from functools import partial

from simulation.clients.client import Client
from simulation.clients.reader import Reader
from simulation.machine.process import Process
from simulation.verdicts import saves
from simulation.witness import Violation
from simulation.world import World
from tallyloop import Pending, StateError
from tallyloop.runner import Submission


class ServedClient(Client):
    """Queues, steers, interrupts and cancels, while a reader follows the session's events."""

    def __init__(self, world: World, session: str) -> None:
        super().__init__(world, session)
        self._reader = Reader(world, session)

    async def run(self) -> None:
        world = self.world
        for _ in range(world.random.randint(2, 5)):
            submission = await self._submit()
            await world.pause(1.0)
            if world.chance(0.15):
                await self._cancel(world.random.choice([submission.key, None]))
            if world.chance(0.5):
                await self._see_all_through()
                if world.chance(0.3):
                    world.witness.requeued.add(self.session)
                    await self.insist("resume", lambda at: at.runner.resume(self.session))
        await self._see_all_through()

    async def finish(self) -> None:
        await self._see_all_through()
        await self._reader.catch_up()

    async def _submit(self) -> Submission:
        world, witness = self.world, self.world.witness
        prompt, key = self.new_prompt(), witness.new_name("key")
        if_busy = world.random.choice(["queue", "steer", "steer", "interrupt"])
        options = {} if if_busy == "steer" else self._random_options()

        def submit(process: Process):
            return process.runner.submit(
                prompt, session=self.session, key=key, if_busy=if_busy, **options
            )

        was_running = self.session in witness.latest and not witness.latest[self.session].state.idle
        submission = await self.insist(f"submit {key} to {if_busy}", submit)
        witness.accepted[self.session, key] = prompt.text
        if submission.waits_for in ("turn", "decision"):
            witness.count("Inputs queued behind a run", self.session)
        if if_busy == "interrupt" and was_running:
            witness.count("Inputs sent to interrupt a run", self.session)
        if world.chance(0.2):
            await world.pause(1.0)
            again = await self.insist(f"submit {key} again", submit)
            witness.count("Keys sent again", self.session)
            if again.id != submission.id:
                witness.judge([Violation("S1", self.session, f"Key {key} was taken twice.")])
        return submission

    def _random_options(self) -> dict:
        """Sometimes bring an earlier history, or replace an input that the reader has seen."""
        if self.world.chance(0.3):
            return {"earlier": self.history_to_import()}
        inputs = self._reader.input_ids()
        if inputs and self.world.chance(0.3):
            return {"replaces": self.world.random.choice(inputs)}
        return {}

    async def _cancel(self, key: str | None) -> None:
        if await self.insist("cancel", lambda at: at.runner.cancel(self.session, key=key)):
            self.world.witness.count("Submissions cancelled", self.session)

    async def _see_all_through(self) -> None:
        """Wait for every submission to end, and decide on whatever their runs wait for."""
        while submission := await self.insist("wait", self._wait_for_first_open):
            if submission.outcome:
                self.world.witness.judge(
                    saves.of_outcome(self.world, self.session, submission.outcome)
                )
            waiting = submission.outcome.pending if submission.status == "paused" else ()
            if submission.waits_for == "decision":
                waiting = await self.insist("list", lambda at: at.store.pending(self.session))
            if waiting:
                pending = self.world.random.choice(waiting)
                with suppress(StateError):  # It was decided before a crash, or has been cancelled.
                    await self.insist("decide", partial(self._decide, pending))

    async def _wait_for_first_open(self, process: Process) -> Submission | None:
        for submission in await process.runner.submissions(self.session):
            if submission.status in ("queued", "running", "paused"):
                # One that is queued may come to wait behind a rival's run that pauses.
                with suppress(TimeoutError):
                    async with asyncio.timeout(2 if submission.status == "queued" else None):
                        return await self._wait(submission, process)
                return submission
        return None

    async def _wait(self, submission: Submission, process: Process) -> Submission:
        if self.world.chance(0.3):
            async for _ in process.runner.follow(submission):
                pass  # This too must end when the submission stops.
        return await process.runner.wait(submission)

    async def _decide(self, pending: Pending, process: Process) -> None:
        await process.runner.decide(self.session, lambda session: self.decide(session, pending))
