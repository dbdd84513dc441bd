"""The loop itself: save, perform the effect that the state asks for, and save again."""

import asyncio
from collections.abc import Awaitable, Callable

from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import StateError, Suspended
from tallyloop.core.fold import wrong_phase
from tallyloop.core.records import Record
from tallyloop.core.state import WORKING_PHASES, AgentState, Phase, RunOutcome
from tallyloop.loop.batch import perform_batch
from tallyloop.loop.generation import Generation
from tallyloop.loop.runtime import Runtime


class Stepper:
    """Takes one agent's run through its steps, and keeps other changes out while one is under way.

    Attributes:
        is_stepping: Whether a step, or a compaction that the user asked for, is under way.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.is_stepping = False
        self._runtime = runtime
        self._journal = runtime.journal
        self._generation: Generation | None = None

    async def run_to_end(self, cancel: CancelToken) -> RunOutcome:
        """Perform one round after another, until the run has an outcome."""
        outcome = None
        while outcome is None:
            outcome = await self.step(cancel, whole_round=True)
        return outcome

    async def step(self, cancel: CancelToken, *, whole_round: bool) -> RunOutcome | None:
        """Perform the effect that is due, and return the run's outcome if it now has one.

        Args:
            cancel: Stops the run when it is cancelled.
            whole_round: Whether a generation is followed at once by the batch of its tool calls.
                The reply and the start of its tools then share one commit.

        Raises:
            StateError: No run has started, or an effect was dropped and has not been recovered.
            AgentInteractionError: The run ended without an outcome.
        """
        runtime, journal = self._runtime, self._journal
        self.require_no_step()
        state = journal.state
        nothing_to_report = state.idle and not state.outcome and not journal.error
        if nothing_to_report or state.in_flight:
            raise wrong_phase(state, "step")
        if runtime.suspended and state.phase in WORKING_PHASES:
            await journal.save()
            raise Suspended("The run was suspended. Resume it to go on.")

        await self.between_saves(lambda: self._perform_effects(cancel, whole_round=whole_round))
        if error := journal.error:
            journal.error = None
            raise error
        return journal.outcome()

    async def between_saves(self, work: Callable[[], Awaitable[None]]) -> None:
        """Save, do `work` and save again, while keeping other changes out."""
        self.is_stepping = True
        try:
            await self._journal.save()
            await work()
            await self._journal.save()
        except asyncio.CancelledError:
            await self._journal.save_on_the_way_out()
            raise
        finally:
            self.is_stepping = False

    async def _perform_effects(self, cancel: CancelToken, *, whole_round: bool) -> None:
        runtime, journal = self._runtime, self._journal
        runtime.require_active_agent()
        if journal.state.phase is Phase.GENERATING:
            runtime.components.require_model()
            await self._current_generation().perform(cancel)
            if not whole_round or runtime.suspended:
                return
        if journal.state.phase is Phase.TOOLS:
            await perform_batch(runtime, cancel)

    def _current_generation(self) -> Generation:
        """Return a new generation, or the one that a failed save has broken off."""
        number = self._journal.state.effect.number
        if self._generation is None or self._generation.effect_number != number:
            self._generation = Generation(self._runtime)
        return self._generation

    # Between steps

    def record(self, *records: Record) -> None:
        """Record a change that a caller makes, and forget any error that ended the last run."""
        self.require_no_step()
        self._journal.record(*records)
        self._journal.error = None

    def restore(self, state: AgentState) -> None:
        """Carry on from `state`, and drop whatever was not saved."""
        self.require_no_step()
        self._journal.restore(state)
        self._generation = None

    def require_no_step(self) -> None:
        """Raise `StateError` if a step is under way."""
        if self.is_stepping:
            raise StateError("The agent is in the middle of a step. Wait for it, or cancel it.")
