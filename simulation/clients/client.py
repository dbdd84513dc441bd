"""What every client does: reach a process, write prompts, and decide on waiting calls."""

from collections.abc import Awaitable, Callable
from typing import Any

from simulation.application.content import EDITED, FILES, FORBIDDEN, SECRET
from simulation.machine.process import ConnectionLost, Process
from simulation.verdicts import saves
from simulation.witness import Decision
from simulation.world import World
from tallyloop import (
    AssistantMessage,
    CheckpointError,
    Message,
    Pending,
    Session,
    SessionBusy,
    StoreDamaged,
    StoreError,
    Text,
    ToolCall,
    ToolResult,
    UnknownSession,
    UserMessage,
    forget,
)

Work = Callable[[Process], Awaitable]


class Interrupted(Exception):
    """A fault or another writer has got in the way. What was asked for may have been done."""


class Client:
    """The user of one session."""

    def __init__(self, world: World, session: str) -> None:
        self.world = world
        self.session = session

    async def once(self, what: str, work: Work) -> Any:
        """Do some work in any process that is awake.

        Raises:
            Interrupted: It is worth trying again.
        """
        world = self.world
        while not (awake := [each for each in world.running if each.silent_since is None]):
            await world.pause(0.5)
        process = world.random.choice(awake)
        world.witness.note(self.session, f"the client asks {process.name} to {what}")
        try:
            return await process.call(work)
        except (StoreDamaged, UnknownSession):
            raise
        except (ConnectionLost, StoreError, CheckpointError) as error:
            world.witness.note(self.session, f"the client gets {error!r}")
            world.witness.reached["Writers turned away as busy"] += isinstance(error, SessionBusy)
            await world.pause(1.0)
            raise Interrupted from error

    async def insist(self, what: str, work: Work) -> Any:
        """Do `once` until it is not interrupted."""
        while True:
            try:
                return await self.once(what, work)
            except Interrupted:
                continue

    def new_prompt(self) -> UserMessage:
        """Return a prompt whose first sentence no other has."""
        world = self.world
        text = f"Prompt {world.witness.new_name('p')} of {self.session}. "
        if world.plan.hooks:
            text += f"{SECRET} {FORBIDDEN if world.chance(0.05) else ''} "
        parts = [Text(text + "Some background. " * world.random.choice([0, 0, 40, 120]))]
        if world.plan.files and world.chance(0.4):
            parts.append(world.random.choice(FILES))
        return UserMessage(parts)

    def history_to_import(self) -> list[Message]:
        """Return a turn from elsewhere. Its call names a real tool, which must never run for it."""
        name = self.world.witness.new_name("imported")
        return [
            UserMessage(f"The question {name}."),
            AssistantMessage([ToolCall("pay", {"tag": "t0"}, name)]),
            ToolResult("Paid elsewhere.", name),
            AssistantMessage("It is paid."),
        ]

    async def forget(self, process: Process) -> None:
        witness, session = self.world.witness, self.session
        witness.erasures.add(session)
        saved_before = len(witness.saved)
        await forget(process.store, session)
        witness.count("Sessions forgotten", session)
        # A rival may have begun the session anew meanwhile.
        if not any(saved.root == session for saved in witness.saved[saved_before:]):
            witness.judge(saves.of_erasure(self.world, session))

    async def decide(self, session: Session, pending: Pending) -> None:
        """Answer a waiting call. Whoever is asked about it again gives the same answer."""
        witness = self.world.witness
        verdicts = ["approve", "edit", "deny"] if pending.wait == "approval" else ["supply"]
        new = Decision(self.world.random.choice(verdicts), witness.new_name("person"))
        verdict, by = witness.decisions.setdefault((pending.id, pending.wait), new)
        if verdict == "approve":
            await session.approve(pending, by=by)
        elif verdict == "edit":
            arguments = {**pending.call.arguments, "note": EDITED}
            await session.approve(pending, arguments=arguments, by=by)
        elif verdict == "deny":
            await session.deny(pending, by=by)
        else:
            await session.supply(pending, f"Supplied by {by}.", by=by)
        witness.judge(saves.of_decision(self.world, self.session, pending))
