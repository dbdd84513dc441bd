"""The model that is being checked, and the sessions in which it is asked things."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec

from tallyloop import (
    AgentInteractionError,
    AssistantMessage,
    CallRow,
    Cancelled,
    CancelToken,
    CheckpointError,
    ConfigError,
    ContextPolicy,
    Event,
    GenerativeModel,
    Limits,
    ModelError,
    RetryPolicy,
    RunOutcome,
    Session,
    Store,
    TextDelta,
    ThinkingDelta,
    Tools,
    UserMessage,
)
from tallyloop.cli.checking.guard import LONGEST_REPLY_CHARS, GuardedModel, SeenCall
from tallyloop.cli.checking.settings import Change, ModelSettings
from tallyloop.frontend import Endpoint, new_id

# A failed call gets one more attempt, unless the provider asks for a longer wait than this.
_RETRIES = RetryPolicy(max_attempts=2, max_delay=5.0)
_LIMITS = Limits(max_rounds=3)
# A budget makes each request carry an output cap. Under one this large, it is the highest cap.
_LARGE_BUDGET = Limits(max_rounds=3, max_tokens=10_000_000)


@dataclass
class Check:
    """What all the sessions of one check share.

    Attributes:
        store: Where they are kept.
        labels: The user's labels for their ledger rows.
        cancel: Stops the check.
        id: The check's id.
        probe: The name of the probe that is running.
        sessions: How many sessions have been started.
        rows: Their ledger rows.

    Raises:
        ConfigError: One of the user's labels has the name of one of the check's own.
    """

    store: Store
    labels: Mapping[str, str]
    cancel: CancelToken
    id: str = field(default_factory=new_id)
    probe: str = ""
    sessions: int = 0
    rows: list[CallRow] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in self.own_labels:
            if name in self.labels:
                raise ConfigError(f"A check sets the label {name!r} itself. Choose another name.")

    @property
    def own_labels(self) -> dict[str, str]:
        """The labels by which the rows of every check, of this one and of a probe are found."""
        return {"command": "check", "check": self.id, "probe": self.probe}


@dataclass(frozen=True)
class Exchange:
    """One session of a probe, after its last prompt or its first failure.

    Attributes:
        outcome: How its last run ended, or None if that failed.
        error: Why it failed, or None if it did not.
        calls: What was seen of each call.
        rows: The ledger row of each call.
        replies: The model's replies.
    """

    outcome: RunOutcome | None
    error: AgentInteractionError | None
    calls: list[SeenCall]
    rows: list[CallRow]
    replies: list[AssistantMessage]

    @property
    def text(self) -> str:
        """The last run's answer, which is empty if that run failed."""
        return self.outcome.text if self.outcome else ""

    @property
    def model_error(self) -> ModelError | None:
        """The error, if the model could not be called or its last call failed."""
        if not isinstance(self.error, ModelError) or (self.calls and not self.calls[-1].error):
            return None  # The loop may also give up on a model whose replies are of no use.
        return self.error


class Subject:
    """A model with one set of settings. Each change that is tried makes another of these.

    Attributes:
        check: The check that it is part of.
        settings: What the model was opened with.
        model: The model.
        endpoint: Its server.
        plain_exchange: The latest exchange in which it replied to a plain prompt.
        output_cap: The cap that keeps each probe cheap, once the server is known to take one.

    Raises:
        ConfigError: A setting cannot be used.
    """

    def __init__(self, check: Check, settings: ModelSettings) -> None:
        self.check = check
        self.settings = settings
        self.model = settings.open()
        self.endpoint = Endpoint(settings.model, settings.base_url)
        self.plain_exchange: Exchange | None = None
        self.output_cap: int | None = None

    @property
    def profile(self) -> dict[str, Any]:
        """The fields of the profile in use, as JSON data."""
        return self.model.profile.as_dict()

    @property
    def learned_changes(self) -> list[Change]:
        """The changes to its profile that the model has learned from rejections."""
        lessons = msgspec.json.decode(msgspec.json.encode(self.model.lessons))
        return [Change.of_profile(name, value) for name, value in lessons.items()]

    def changes_to(self, **fields: Any) -> list[Change]:
        """Return the changes that give the profile these values, where it has others."""
        profile = self.profile
        return [
            Change.of_profile(name, value)
            for name, value in fields.items()
            if profile[name] != value
        ]

    def changed(self, changes: Iterable[Change]) -> "Subject":
        """Return the same model with these changes, and with what this one has learned."""
        other = Subject(self.check, self.settings.changed([*self.learned_changes, *changes]))
        other.output_cap = self.output_cap
        return other

    async def ask(
        self,
        *prompts: str | UserMessage,
        system: str | None = None,
        tools: Tools = (),
        output: Any = None,
        under_budget: bool = False,
    ) -> Exchange:
        """Give the prompts to a new session in turn, until one of their runs fails.

        Args:
            *prompts: The inputs.
            system: The system prompt.
            tools: The tools to offer.
            output: The type of the answer.
            under_budget: Whether to send the highest output cap that a budget would.

        Raises:
            Cancelled: The check was stopped.
            CheckpointError: The store failed, which says nothing about the model.
        """
        check = self.check
        check.cancel.raise_if_cancelled()
        check.sessions += 1
        output_cap = None if under_budget else self.output_cap
        model = GuardedModel(self.model, self.endpoint.mask, self.settings.timeout, output_cap)
        stopper = _RunawayStopper()
        session = Session(
            cast(GenerativeModel, model),
            id=f"check-{check.id}-{check.sessions}",
            store=check.store,
            system=system,
            tools=tools,
            output=output,
            labels={**check.labels, **check.own_labels},
            limits=_LARGE_BUDGET if under_budget else _LIMITS,
            retry_policy=_RETRIES,
            context_policy=ContextPolicy(recall=False),  # A probe chooses the tools on offer.
            max_truncated_resumes=0,
            sink=stopper,
        )
        outcome, error = None, None
        async with session:
            try:
                with check.cancel.passing_to(stopper.cancel):
                    for prompt in prompts:
                        outcome = await session.ask(prompt, stopper.cancel)
            except CheckpointError:
                raise
            except AgentInteractionError as failure:
                outcome, error = None, failure
            replies = [each for each in session.history if isinstance(each, AssistantMessage)]
        rows = await session.calls()
        check.rows += rows
        check.cancel.raise_if_cancelled()
        if isinstance(error, Cancelled):
            error = AgentInteractionError(
                f"The reply went on for over {LONGEST_REPLY_CHARS:,} characters, and was stopped."
            )
        return Exchange(outcome, error, model.seen, rows, replies)


class _RunawayStopper:
    """A sink that cancels a session's run when the model will not stop writing."""

    def __init__(self) -> None:
        self.cancel = CancelToken()
        self._characters = 0

    def emit(self, event: Event) -> None:
        if isinstance(event, TextDelta | ThinkingDelta):
            self._characters += len(event.text)
            if self._characters > LONGEST_REPLY_CHARS:
                self.cancel.cancel()
