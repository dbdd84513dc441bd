"""A client whose application uses `Session` itself, and so has to resume its own runs."""

import asyncio
from contextlib import aclosing, suppress
from functools import partial

from simulation.application.content import ALLOWED_LIVE
from simulation.clients.client import Client, Interrupted
from simulation.machine.process import Process
from simulation.verdicts import saves
from simulation.world import World
from tallyloop import (
    Blocked,
    Cancelled,
    CancelToken,
    ConfigError,
    ModelError,
    OutputError,
    Pending,
    RunOutcome,
    Session,
    StateError,
    Stop,
    UnknownSession,
    UserMessage,
)
from tallyloop.replay import go_live, read_recording

# With these a run ends, as it may.
_ENDINGS = (Blocked, Cancelled, ModelError, OutputError)


class DirectClient(Client):
    """Takes turns in a session, and edits its history between them."""

    def __init__(self, world: World, session: str) -> None:
        super().__init__(world, session)
        self._forks: list[DirectClient] = []

    async def run(self, most_turns: int = 5) -> None:
        world = self.world
        for _ in range(world.random.randint(1, most_turns)):
            await self._ask()
            if world.chance(0.85):  # Otherwise what comes next finds the run unfinished.
                await self._finish_run()
            if world.chance(0.5):
                await self._edit()

    async def finish(self) -> None:
        await self._finish_run()
        for fork in self._forks:
            await fork.finish()

    async def _ask(self) -> None:
        try:
            with suppress(Interrupted, TimeoutError, *_ENDINGS):
                await self.once("ask", partial(self._run_once, self.new_prompt()))
        except StateError as error:
            if "waits for its" not in str(error):  # A decision has to come first.
                raise

    async def _finish_run(self) -> None:
        """Resume and decide until the run has ended. One that has failed may be tried again."""
        while True:
            try:
                outcome = await self.insist("resume", partial(self._run_once, None))
                if outcome.stop is not Stop.PAUSED:
                    return
                pending = self.world.random.choice(outcome.pending)
                with suppress(StateError):  # A rival may have decided, or given up the run.
                    await self.insist("decide", partial(self._decide, pending))
            except TimeoutError:
                continue
            except _ENDINGS:
                if self.world.chance(0.6):
                    return
            except UnknownSession:
                return
            except StateError as error:
                if "no run to resume" not in str(error):
                    raise
                return

    async def _decide(self, pending: Pending, process: Process) -> None:
        await self.decide(process.session(self.session), pending)

    async def _run_once(self, prompt: UserMessage | None, process: Process) -> RunOutcome:
        """Ask or resume, and sometimes cancel that in one of the three ways that there are."""
        world, session = self.world, process.session(self.session)
        way = None
        if not world.faults.are_over and world.chance(0.25):
            way = world.random.choice([self._under_token, self._under_timeout, self._left_early])
        if way:
            outcome = await way(session, prompt, world.random.uniform(0, 0.6))
        elif world.chance(0.3):
            async with session:
                outcome = await _ask_or_resume(session, prompt)
        else:
            outcome = await _ask_or_resume(session, prompt)
        world.witness.judge(saves.of_outcome(world, self.session, outcome))
        return outcome

    async def _under_token(self, session: Session, prompt, seconds: float) -> RunOutcome:
        token = CancelToken()
        asyncio.get_running_loop().call_later(seconds, token.cancel)
        try:
            return await _ask_or_resume(session, prompt, token)
        except Cancelled:
            self.world.witness.count("Runs cancelled by a token", self.session)
            raise

    async def _under_timeout(self, session: Session, prompt, seconds: float) -> RunOutcome:
        try:
            async with asyncio.timeout(seconds):
                return await _ask_or_resume(session, prompt)
        except TimeoutError:
            self.world.witness.count("Tasks cancelled by a timeout", self.session)
            raise

    async def _left_early(self, session: Session, prompt, seconds: float) -> RunOutcome:
        leaves_at = self.world.scheduler.now + seconds
        async with aclosing(session.stream(prompt)) as events:
            async for event in events:
                if self.world.scheduler.now > leaves_at:
                    self.world.witness.count("Streams left early", self.session)
                    raise TimeoutError
                last = event
        return last.outcome

    async def _edit(self) -> None:
        edits = {
            "add history": lambda at: at.session(self.session).add(*self.history_to_import()),
            "rewind": lambda at: at.session(self.session).rewind(),
            "compact": lambda at: at.session(self.session).compact(),
            "abandon": lambda at: at.session(self.session).abandon(),
            "fork": self._fork,
            "go live": self._go_live,
        }
        # Forgetting would lift a live fork's restriction, and cut off a served session's client.
        if self.session.startswith(("direct", "fork")):
            edits["forget"] = self.forget
        name = self.world.random.choice(list(edits))
        try:
            result = await self.once(name, edits[name])
        except (Interrupted, StateError, UnknownSession, ModelError):
            return  # A refusal is fine here, as of a rewind of a session that has no turn.
        if isinstance(result, DirectClient):
            await result.run(most_turns=2)

    async def _fork(self, process: Process) -> "DirectClient":
        fork = self._client_of_copy("live" if self.session.startswith("live") else "fork")
        await process.session(self.session).fork(
            fork.session, rewind=self.world.random.randrange(2)
        )
        return fork

    async def _go_live(self, process: Process) -> "DirectClient | None":
        store, fork = process.store, self._client_of_copy("live")
        recording = await read_recording(store, self.session)
        try:
            await go_live(
                recording, process.config, store=store, turn=1, allow=ALLOWED_LIVE, id=fork.session
            )
        except ConfigError:  # The session has no turn of its own.
            return None
        return fork

    def _client_of_copy(self, prefix: str) -> "DirectClient":
        """Name a copy of the session, which is finished at the end even if a fault hides it."""
        self.world.witness.copied.add(self.session)
        self._forks.append(DirectClient(self.world, self.world.witness.new_name(prefix)))
        return self._forks[-1]


async def _ask_or_resume(
    session: Session, prompt: UserMessage | None, cancel: CancelToken | None = None
) -> RunOutcome:
    if prompt is None:
        return await session.resume(cancel)
    return await session.ask(prompt, cancel)
