"""What one case is made of: its agent's features, its users and how hard its faults strike."""

from dataclasses import dataclass, fields
from random import Random

from tallyloop import Limits, SpendingCap

TOOLS = ("pay", "look_up", "refund", "migrate", "conclude", "ask_user", "ship", "start_job")
FAULTS = (
    "failed writes",
    "slow writes",
    "freezes",
    "power cuts",
    "clock jumps",
    "drains",
    "lost snapshots",
)


@dataclass(frozen=True)
class Plan:
    """A case turns on only some features and faults, so that no common one hides a rare one.

    Attributes:
        tools: The names of the agent's tools, from `application/tools.py`.
        subagent_depth: How many levels of sub-agents it has.
        notices: Whether it has a `before_generation_notice`.
        output_mode: How a typed answer is asked for, or `None` for answers in text.
        fallback_window: The context window of its fallback model, if it has one. Many requests are
            too large for the smaller one, which is then skipped.
        window: The primary model's context window, in tokens.
        files: Whether inputs and results have images and documents.
        snapshot_every: How many entries make a snapshot due.
        model_failures: The share of requests that the provider fails.
        leases_expire: Whether the processes are on different machines, as they may be with
            PostgreSQL. Otherwise a death is seen at once, and a frozen holder keeps its leases.
        direct_sessions: How many sessions are used through `Session`.
        served_sessions: How many are used through `Runner`.
        forgets_all: Whether the case ends by forgetting every session.
        crash_rate: The share of writes at which a process crashes.
        faults: The other kinds of fault that strike.
    """

    tools: tuple[str, ...]
    subagent_depth: int
    subagent_timeout: float | None
    web_search: bool
    notices: bool
    handoffs: bool
    hooks: bool
    on_unknown: str
    output_mode: str | None
    limits: Limits
    fallback_window: int | None
    max_in_flight: int | None
    window: int
    keep_results: int | None
    tool_search: bool
    files: bool
    snapshot_every: int
    model_failures: float
    processes: int
    concurrency: int
    leases_expire: bool
    direct_sessions: int
    served_sessions: int
    forgets_all: bool
    crash_rate: float
    faults: tuple[str, ...]

    def __str__(self) -> str:
        return ", ".join(f"{field.name}={getattr(self, field.name)}" for field in fields(self))


def random_plan(random: Random) -> Plan:
    def chance(share: float) -> bool:
        return random.random() < share

    direct, served = random.choice([(2, 0), (3, 0), (1, 1), (1, 2), (0, 2)])
    return Plan(
        tools=tuple(name for name in TOOLS if name == "pay" or chance(0.6)),
        subagent_depth=random.choice([0, 0, 1, 1, 2]),
        subagent_timeout=random.choice([None, None, 0.5, 2.0]),
        notices=chance(0.2),
        web_search=chance(0.2),
        handoffs=chance(0.35),
        hooks=chance(0.5),
        on_unknown=random.choice(["report", "report", "pause"]),
        output_mode=random.choice(["auto", "prompt", "tool"]) if chance(0.3) else None,
        limits=_random_limits(random),
        fallback_window=random.choices([None, 900, 3500], [2, 1, 1])[0],
        max_in_flight=random.choice([None, None, 1, 2]),
        window=random.choice([3000, 4000, 100_000]),
        keep_results=random.choice([None, None, 0, 1]),
        tool_search=chance(0.25),
        files=chance(0.4),
        snapshot_every=random.choice([4, 16, 128]),
        model_failures=random.choice([0, 0.1, 0.3]),
        processes=random.choice([1, 2, 2, 3]),
        concurrency=random.choice([1, 100, 100]),
        leases_expire=chance(0.4),
        direct_sessions=direct,
        served_sessions=served,
        forgets_all=chance(0.3),
        crash_rate=random.choice([0.01, 0.05, 0.1, 0.2]),
        faults=tuple(fault for fault in FAULTS if chance(0.5)),
    )


def _random_limits(random: Random) -> Limits:
    """Each limit is low enough to be met in some runs. A call costs about a tenth of a cent."""
    choices = {
        "max_rounds": random.randint(1, 3),
        "max_tool_calls": random.randint(2, 6),
        "max_tokens": random.randint(3000, 12_000),
        "max_cost_usd": random.randint(5, 20) / 1000,
        "max_seconds": random.randint(2, 20),
    }
    limits = {name: value for name, value in choices.items() if random.random() < 0.15}
    if random.random() < 0.3:
        limits["caps"] = [SpendingCap("customer", usd=random.randint(10, 80) / 1000, per="month")]
    return Limits(**limits)
