"""The checks behind `AgentConfig.preflight`, which find what would stop a run before it starts."""

import asyncio
from collections.abc import Mapping
from typing import Literal

from tallyloop.context.recall import SPEC as RECALL_TOOL
from tallyloop.core.errors import ConfigError
from tallyloop.core.hosted import HostedTool, fit, most_searches
from tallyloop.core.limits import Limits
from tallyloop.core.output import ANSWER_TOOL
from tallyloop.core.protocols import GenerativeModel, MinimalExecutor, spec_of
from tallyloop.core.state import AgentState
from tallyloop.core.usage import Usage
from tallyloop.tools.toolbox import first_that_needs_deps


class PreflightError(ConfigError):
    """A run cannot go ahead with its configuration.

    The message is `problem`, followed by advice for a Python programmer. A front end can give its
    own advice instead, such as the flag to pass.

    Attributes:
        problem: What is wrong, as a sentence.
        setting: The field of `AgentConfig` that has to change, or "agent" if one that a handoff
            names is lacking.
        subject: The label that is lacking, the spec of the model that has no price, or the names
            of the tools or of the agent that are lacking, or of a tool that needs `deps`. It is
            empty if there is no model.
    """

    def __init__(
        self,
        problem: str,
        advice: str = "",
        *,
        setting: Literal["model", "fallback", "labels", "tools", "deps", "agent"] = "model",
        subject: str = "",
    ) -> None:
        super().__init__(f"{problem} {advice}".strip())
        self.problem = problem
        self.setting = setting
        self.subject = subject


def no_model(who: str = "The agent") -> PreflightError:
    return PreflightError(
        f"{who} was opened without a model, so it cannot run.", "Give it one, such as 'local'."
    )


def no_agent(name: str, *, is_active: bool) -> PreflightError:
    if is_active:
        problem = f"The conversation was handed to {name!r}, which this configuration cannot reach."
        advice = "Use one that has a handoff to it, or move the conversation with `hand_to`."
    else:
        problem = f"There is a handoff to {name!r}, but no configuration has that name."
        advice = "Give the session's own that name, or give `handoff` the whole configuration."
    return PreflightError(problem, advice, setting="agent", subject=name)


def require_deps(executor: MinimalExecutor) -> None:
    """For an agent without `deps`, raise `PreflightError` if one of its tools needs them.

    The tool would fail, and that would use up a call that had been approved.
    """
    if name := first_that_needs_deps(executor):
        raise PreflightError(
            f"The tool {name} needs deps, and none were given.",
            "Pass deps=. They are never stored, so a resumed run needs them too.",
            setting="deps",
            subject=name,
        )


def labels_for_caps(
    given: Mapping[str, str] | None, state: AgentState, resuming: bool
) -> dict[str, str]:
    """Return the labels that may choose whose spending cap applies.

    In a journal of format 1, a run that stopped before its first call has stored none. Those of the
    run before it may be another customer's, so they will not do.
    """
    if resuming and not state.run_has_labels:
        return dict(given or {})
    return state.labels_for(given, new_run=not resuming)


def require_labels(limits: Limits, labels: Mapping[str, str]) -> None:
    """Raise `PreflightError` unless `labels` has the label of each spending cap."""
    for cap in limits.caps:
        if cap.label not in labels:
            raise PreflightError(
                f"There is a spending cap on the label {cap.label!r}, which this session lacks.",
                f"Pass labels={{{cap.label!r}: ...}}.",
                setting="labels",
                subject=cap.label,
            )


async def require_price(
    model: GenerativeModel, setting: Literal["model", "fallback"] = "model"
) -> None:
    """Raise `PreflightError` if the model's price, which a limit on cost needs, is unknown."""
    sample = Usage(input_tokens=1, output_tokens=1)
    if model.prices_loaded:
        cost = model.cost(sample)
    else:
        cost = await asyncio.to_thread(model.cost, sample)
    if cost is None:
        raise PreflightError(
            f"There is a limit on cost, but the price of {spec_of(model)} is unknown.",
            "Give it one with open_model(..., price=Price(...)), or a `cost` method if the model "
            "is your own. Or limit tokens instead.",
            setting=setting,
            subject=spec_of(model),
        )


def require_search_fee(model: GenerativeModel, offered: tuple[HostedTool, ...]) -> None:
    """Raise `ConfigError` if the model may search for an unknown fee. Prices must be loaded."""
    if most_searches(offered) and model.search_fee(1) is None:
        raise ConfigError(
            f"There is a limit on cost, but the fee of {spec_of(model)} for a web search is "
            "unknown. Give it with open_model(..., price=Price(..., searches=...)), or to the "
            "command with --price or --fallback-price IN,OUT,searches=FEE."
        )


def require_hosted_tools(
    model: GenerativeModel, offered: tuple[HostedTool, ...], *, has_functions: bool
) -> None:
    """Raise `ConfigError` unless the model honours every hosted tool and option on offer."""
    _, unmet = fit(offered, model.hosted_support, has_functions=has_functions)
    if unmet:
        raise ConfigError(
            f"The model {spec_of(model)} {unmet[0].problem}. Leave {unmet[0].left_out} out, or "
            "use another model."
        )


def require_tools(executor: MinimalExecutor, state: AgentState, *, deciding: bool) -> None:
    """Raise `PreflightError` if the tool of an open call is lacking, as that call would fail."""
    called = {slot.call.name for slot in state.unsettled if deciding or not slot.waiting}
    if not called:
        return
    # A name that the model made up was never on offer, and is owed its error result.
    offered = {spec.name for spec in state.prefix.tools if spec != RECALL_TOOL}
    available = {spec.name for spec in executor.specs}
    available.add(ANSWER_TOOL)
    lacking = (called & offered) - available
    if lacking:
        from tallyloop.context.tool_catalogue import is_search_tool  # Few runs come this far.

        lacking -= {spec.name for spec in state.prefix.tools if is_search_tool(spec)}
    if missing := ", ".join(sorted(lacking)):
        raise PreflightError(
            f"The run is waiting to run {missing}, which it was not given.",
            "Resume it with the tools that it ran with.",
            setting="tools",
            subject=missing,
        )
