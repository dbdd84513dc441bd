"""The runs that the campaign breaks, as data: what the user asks and what the model answers."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeAlias

from tallyloop import Limits, SpendingCap, Stop
from tallyloop.testing import Fault

SPECS = {
    "chat": "chat",
    "responses": "openai",
    "anthropic": "anthropic",
    "gemini": "gemini",
    "converse": "bedrock",
}
ROOT = ""  # the path of the session's own script. A sub-agent's is its call's tag and a slash.
SUBAGENT = "delegate"
TRANSFER = "transfer_to_"  # The name of a handoff's tool is this and its agent's.
SEARCH = "search_tools"
ALWAYS_OFFERED = "look"  # In a scenario that searches, every other tool has to be found.
SPARE_QUERY = "stock"  # This finds tools that no scenario calls.

# What a hook does the first time it is asked about something, the second, and so on in a cycle.
# "end" is a block that ends the run, and "fail" is an exception.
Rulings: TypeAlias = tuple[Literal["pass", "change", "block", "end", "retry", "fail"], ...]


@dataclass(frozen=True)
class Use:
    """A call of a tool in `tools.py`, which takes `ms` and returns `words` words."""

    tool: str
    ms: int = 0
    words: int = 3
    runs: bool = True  # False if the loop must refuse it
    denied: bool = False
    script: tuple["Step", ...] = ()  # of the sub-agent that it runs
    edited: bool = False  # if so, it is approved with other arguments
    before: Rulings = ("change",)
    after: Rulings = ("change",)
    on_error: Rulings = ("change",)


@dataclass(frozen=True)
class Step:
    """A reply. First come its `failures`, each an HTTP status or a stream's fault."""

    uses: tuple[Use, ...] = ()
    stop: Stop | None = None
    thinking: str = ""
    failures: tuple[int | Fault, ...] = ()
    primary_down: bool = False
    as_json: bool = False
    leaks_call: bool = False  # if so, its text has a call of `pay`, which must never run
    on_answer: Rulings = ("change",)  # about its text, or the result of its final tool
    searches: tuple[str, ...] = ()  # the queries of its searches for tools, beside its `uses`


@dataclass(frozen=True)
class Turn:
    """A prompt, and the replies that follow until the run stops with `stop`.

    A hook or a final tool may end it sooner, and the rest of its replies are then left out.
    """

    steps: tuple[Step, ...]
    stop: Stop = Stop.END_TURN
    on_input: Rulings = ("change",)  # a prompt that is refused is given again
    imports: bool = False  # if so, history from elsewhere is added before it
    forks: bool = False  # if so, the session is forked after it


@dataclass(frozen=True)
class Answer:
    mark: str


@dataclass(frozen=True)
class Scenario:
    """`shows` names events that an unbroken run must emit, so that it tests what it is here for."""

    turns: tuple[Turn, ...]
    shows: tuple[str, ...] = ()
    window: int = 100_000
    limits: Limits | None = None
    output: type[Answer] | None = None
    pause_if_unknown: bool = False
    break_streams: bool = False  # of all its replies; every scenario's first summary is broken
    wire_matters: bool = True  # if not, the protocols share out even its kills
    snapshots: bool = False  # if so, one is due every few entries
    rejects_temperature: bool = False  # if so, each process must learn to send none
    hooked: bool = False  # if so, it has all five hooks, and a secret for them to remove
    agents: tuple[str, ...] = ()  # that hand off to each other; the first begins
    last_first: bool = False  # if so, waiting calls are decided from the last to the first
    documents: bool = False  # if so, each prompt has some
    keep_results: int | None = None

    @property
    def searches(self) -> bool:
        """Its model has to search for its tools."""
        return any(step.searches for step in self.scripts[ROOT])

    @property
    def runs_out(self) -> bool:
        """Its budget ends it part-way, at a step that depends on what the faults have wasted."""
        return self.limits is not None and self.limits.is_budget

    @property
    def longest_reply(self) -> int:
        """Under a budget, replies dwarf prompts, so that one uncounted call is an overspend."""
        return 5000 if self.runs_out else 500

    @cached_property
    def scripts(self) -> dict[str, tuple[Step, ...]]:
        """Each agent's replies, by its path."""
        return dict(_scripts(ROOT, tuple(step for turn in self.turns for step in turn.steps)))

    @cached_property
    def uses(self) -> dict[str, Use]:
        return dict(use for script in self.scripts.items() for use in _uses(*script))

    @cached_property
    def spans(self) -> list[range]:
        """The numbers of each turn's replies."""
        starts = accumulate((len(turn.steps) for turn in self.turns), initial=0)
        return [range(start, end) for start, end in pairwise(starts)]

    @cached_property
    def step_of(self) -> dict[str, Step]:
        """Each reply, by its mark and by the tags of its calls."""
        found = {}
        for path, steps in self.scripts.items():
            for number, step in enumerate(steps):
                tags = (tag(path, number, index) for index in range(len(step.uses)))
                found |= dict.fromkeys((mark(path, number), *tags), step)
        return found

    def agent_at(self, path: str, number: int) -> str | None:
        """The name of the agent that must ask for a reply."""
        if path != ROOT:
            return SUBAGENT
        tools = (use.tool for step in self.scripts[ROOT][:number] for use in step.uses)
        handed = [name.removeprefix(TRANSFER) for name in tools if name.startswith(TRANSFER)]
        return [None, *self.agents[:1], *handed][-1]

    def tools_of(self, agent: str) -> set[str]:
        """Each of `agents` has only the tools that it calls."""
        steps = enumerate(self.scripts[ROOT])
        return {
            use.tool for n, step in steps if self.agent_at(ROOT, n) == agent for use in step.uses
        }


def _scripts(path: str, steps: tuple[Step, ...]) -> Iterator[tuple[str, tuple[Step, ...]]]:
    yield path, steps
    for name, use in _uses(path, steps):
        if use.script:
            yield from _scripts(f"{name}/", use.script)


def _uses(path: str, steps: tuple[Step, ...]) -> Iterator[tuple[str, Use]]:
    for number, step in enumerate(steps):
        yield from ((tag(path, number, index), use) for index, use in enumerate(step.uses))


def tag(path: str, step: int, index: int) -> str:
    """Names an effect by its place in the scenario, whichever request it came from."""
    return f"{path}{step}.{index}"


def mark(path: str, step: int) -> str:
    """Is in each reply, so that a request shows how far its run has come."""
    return f"<{path}{step}>"


def text_of(path: str, number: int, step: Step) -> str:
    if step.leaks_call:
        return f'{mark(path, number)} [TOOL_CALLS]pay[ARGS]{{"tag": "{tag(path, number, 0)}"}}'
    return f'{{"mark": "{mark(path, number)}"}}' if step.as_json else f"{mark(path, number)} Here."


def task(path: str) -> str:
    return f"Job {path}"


def turn_of(text: str) -> int | None:
    """The number of the last prompt in a text, if it has one."""
    return max(map(int, re.findall(r"Task (\d+)\.", text)), default=None)


def tag_in(arguments: Mapping[str, Any]) -> str:
    return str(arguments.get("tag") or arguments.get("task", "").removeprefix("Job ")[:-1])


def _delegate(*script: Step) -> Use:
    return Use(SUBAGENT, script=script, before=("pass",))


def _calls(*uses: Use) -> Step:
    return Step(uses)


_ANSWER = Step()
_CUT_OFF = Step(stop=Stop.MAX_TOKENS)
_LEAK = Step(leaks_call=True)
_MIXED = (Use("pay"), Use("look", ms=5), Use("send", ms=10), Use("fetch", ms=15))
_REFUSED = Use("refund", denied=True)
_SPENDING = (_calls(Use("send")),) * 6
_SPREE = (Turn((_calls(_delegate(*_SPENDING), _delegate(*_SPENDING)), *_SPENDING), Stop.LIMIT),)

SCENARIOS = {
    "parallel": Scenario(
        (Turn((Step(_MIXED, thinking="Four at once."), _ANSWER)),), break_streams=True
    ),
    "turns": Scenario(
        (
            Turn((_calls(Use("send", ms=5)), _calls(Use("fetch", ms=5)), _ANSWER)),
            Turn((_calls(Use("pay"), Use("pay", ms=5), Use("fail", ms=10)), _ANSWER)),
        )
    ),
    "retries": Scenario(
        (Turn((Step((Use("pay", ms=5),), failures=(503, "cut")), Step(failures=(429, "error")))),),
        shows=("RetryScheduled", "DraftDiscarded"),
    ),
    "fallback": Scenario(
        (Turn((Step((Use("send"), Use("look", ms=5)), primary_down=True), _ANSWER)),),
        shows=("FallbackTaken",),
    ),
    "continuation": Scenario(
        (
            Turn((Step((Use("pay"),), Stop.MAX_TOKENS), _CUT_OFF, _ANSWER)),
            Turn((_CUT_OFF,) * 4, Stop.MAX_TOKENS),
        )
    ),
    "limit": Scenario(
        (
            Turn(
                (_calls(Use("pay")), _calls(Use("look")), _calls(Use("send", runs=False))),
                Stop.LIMIT,
            ),
        ),
        limits=Limits(max_rounds=2),
    ),
    "compaction": Scenario(
        (
            Turn(
                (*(_calls(Use(name, words=2000)) for name in ("pay", "look", "send") * 2), _ANSWER)
            ),
        ),
        shows=("ContextShrunk", "Compacted"),
        window=5000,
    ),
    "snapshots": Scenario(
        (
            Turn((*(_calls(Use(name, words=2000)) for name in ("pay", "look") * 3), _ANSWER)),
            Turn((_calls(Use("refund", ms=5), Use("send")), _ANSWER)),
            Turn((_calls(Use("pay")), _ANSWER)),
        ),
        shows=("Compacted", "Paused"),
        window=5000,
        wire_matters=False,
        snapshots=True,
    ),
    # `fetch` is first called before it has been found.
    "savings": Scenario(
        (
            Turn(
                (
                    Step((Use("look", words=2000),), searches=("pay", SPARE_QUERY)),
                    Step((Use("pay", ms=5, words=2000),), searches=("refund",)),
                    _calls(Use("refund", words=2000), Use("fetch", runs=False)),
                    _calls(Use("fetch", words=2000)),
                    _ANSWER,
                )
            ),
            Turn((_calls(Use("pay")), _ANSWER)),
        ),
        shows=("ContextShrunk", "Paused"),
        snapshots=True,
        wire_matters=False,
        keep_results=1,
    ),
    "documents": Scenario(
        (
            Turn((_calls(Use("scan", ms=5), Use("pay"), Use("scan")), _ANSWER), forks=True),
            Turn((_calls(Use("scan")), _ANSWER)),
        ),
        snapshots=True,
        documents=True,
    ),
    "approvals": Scenario(
        (Turn((_calls(Use("refund", ms=5), *_MIXED[:2], _REFUSED, Use("refund")), _ANSWER)),),
        shows=("Paused",),
        wire_matters=False,
    ),
    "client": Scenario(
        (Turn((_calls(Use("pick"), Use("send", ms=5), Use("pick", denied=True)), _ANSWER)),),
        shows=("Paused",),
        wire_matters=False,
    ),
    "unknown": Scenario(
        (Turn((_calls(*_MIXED[:3]), _calls(Use("hang"), Use("refund", ms=5)), _ANSWER)),),
        shows=("Paused",),
        pause_if_unknown=True,
        wire_matters=False,
    ),
    "subagents": Scenario(
        (
            Turn(
                (
                    _calls(
                        _delegate(_calls(Use("pay", ms=5), Use("fetch")), _ANSWER),
                        _delegate(_calls(Use("send", ms=5)), _ANSWER),
                        Use("pay"),
                    ),
                    _ANSWER,
                )
            ),
        ),
        wire_matters=False,
    ),
    "nested": Scenario(
        (
            Turn(
                (
                    _calls(
                        _delegate(
                            _calls(_delegate(_calls(Use("refund", ms=5), _REFUSED), _ANSWER)),
                            _ANSWER,
                        )
                    ),
                    _ANSWER,
                )
            ),
        ),
        shows=("Paused",),
        pause_if_unknown=True,
        wire_matters=False,
    ),
    "budget": Scenario(_SPREE, limits=Limits(max_tokens=28_000), wire_matters=False),
    "cap": Scenario(
        _SPREE, limits=Limits(caps=[SpendingCap("customer", "0.23")]), wire_matters=False
    ),
    # The first answer is given without the schema, and the next two need a repair.
    "output": Scenario(
        (Turn((_calls(Use("pay")), _ANSWER, _ANSWER, _ANSWER, Step(as_json=True))),), output=Answer
    ),
    "misfit": Scenario(
        (Turn((_LEAK, _LEAK, _calls(Use("pay", ms=5)), _LEAK, _ANSWER)),),
        shows=("RetryScheduled",),
        wire_matters=False,
        rejects_temperature=True,
    ),
    "hooks": Scenario(
        (
            Turn(
                (
                    _calls(
                        Use("pay", after=("change", "block")),
                        Use("look", ms=5, after=("block", "change")),
                        Use("send", before=("block", "change")),
                        Use("fetch", before=("retry", "change")),
                        Use("fail", ms=10),
                    ),
                    _calls(
                        Use("pay", before=("fail", "change")),
                        Use("fetch", before=("pass", "change"), after=("fail", "retry")),
                        Use("fail", ms=5, before=("change", "block"), on_error=("block",)),
                        Use("fail", ms=10, on_error=("fail",)),
                    ),
                    Step(on_answer=("retry", "change")),
                    Step(on_answer=("change", "block")),
                ),
                on_input=("block", "change"),
            ),
            Turn((_ANSWER,), on_input=("change", "retry")),
        ),
        shows=("DraftDiscarded", "refused"),
        wire_matters=False,
        hooked=True,
    ),
    "blocks": Scenario(
        (
            Turn((_calls(Use("pay"), Use("send", before=("end", "change"))), _ANSWER)),
            Turn((_calls(Use("pay", after=("end",)), Use("look", ms=20), Use("write")), _ANSWER)),
            Turn((Step(on_answer=("block", "change")),)),
            Turn((_ANSWER,)),
        ),
        shows=("blocked",),
        wire_matters=False,
        hooked=True,
    ),
    "edits": Scenario(
        (
            Turn(
                (
                    _calls(
                        Use("refund", ms=5, edited=True),
                        _delegate(_calls(Use("refund", edited=True), _REFUSED), _ANSWER),
                        Use("refund", before=("pass", "change")),
                    ),
                    _ANSWER,
                )
            ),
        ),
        shows=("Paused",),
        wire_matters=False,
        hooked=True,
    ),
    # A call takes longer than those after it, so that it would be overtaken if they did not wait.
    "sequence": Scenario(
        (
            Turn(
                (
                    _calls(
                        Use("look", ms=20),
                        Use("write", ms=10),
                        Use("sign", ms=10),
                        Use("fetch", ms=5),
                        Use("sign", edited=True),
                        Use("write"),
                    ),
                    _ANSWER,
                )
            ),
        ),
        shows=("Paused",),
        wire_matters=False,
        hooked=True,
        last_first=True,
    ),
    # Each turn's last reply is for when a kill leaves its final tool's outcome unknown.
    "final": Scenario(
        (
            Turn(
                (
                    Step((Use("close"),), on_answer=("retry", "change")),
                    _calls(Use("close", ms=10), Use("close"), Use("pay", ms=5)),
                    _ANSWER,
                )
            ),
            Turn((Step((Use("close"),), on_answer=("block", "change")), _ANSWER)),
            Turn((_calls(Use("close")), _ANSWER)),
        ),
        shows=("blocked",),
        wire_matters=False,
        hooked=True,
    ),
    "handoffs": Scenario(
        (
            Turn((_calls(Use("transfer_to_billing"), Use("pay", ms=10)), _ANSWER)),
            Turn((_calls(Use("waive", ms=5)), _calls(Use("transfer_to_front")), _ANSWER)),
            Turn(
                (
                    _calls(Use("transfer_to_billing"), Use("refund")),
                    _calls(Use("waive", runs=False), Use("send")),
                    _ANSWER,
                )
            ),
        ),
        shows=("HandedOff", "Paused"),
        snapshots=True,
        wire_matters=False,
        hooked=True,
        agents=("front", "billing"),
    ),
    "imported": Scenario(
        (
            Turn((_calls(Use("pay", ms=5), Use("look")), _ANSWER), imports=True),
            Turn((_calls(Use("pay")), _ANSWER), imports=True),
        ),
        wire_matters=False,
        hooked=True,
    ),
}
