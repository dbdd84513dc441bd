"""Runs the probes in order, and searches for the change that fixes each one that fails."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tallyloop import Cancelled, Totals
from tallyloop.cli.checking.findings import Finding, Fix, Report, Status
from tallyloop.cli.checking.probes import answers, cache, facts, images, plain, tools
from tallyloop.cli.checking.result import Probe, Result
from tallyloop.cli.checking.settings import Change, ModelSettings
from tallyloop.cli.checking.subject import Check, Subject
from tallyloop.cli.log_lines import hiding_warnings
from tallyloop.frontend import Endpoint, spec_of

# No further change is tried once a check has made this many calls. Most of those are rejected
# requests, which cost nothing.
MOST_CALLS = 60

_KEY = "key"
_REPLY = "reply"
_USAGE = "usage"
_TOOL_ROUND = "tool round"


class _Step(NamedTuple):
    name: str
    probe: Probe
    needs: str | None  # This step is skipped unless that one passed, or has been fixed.
    makes_calls: bool = True


class _Trial(NamedTuple):
    changes: tuple[Change, ...]
    subject: Subject
    result: Result


async def run_check(
    check: Check, settings: ModelSettings, on_probe: Callable[[str], None]
) -> Report:
    """Try a model, and return what was found.

    Args:
        check: The store, labels and cancel token to use.
        settings: The model and its settings.
        on_probe: Called with the name of each probe as it begins.

    Raises:
        ConfigError: A setting cannot be used.
        TallyloopError: The store has failed.
    """
    subject = Subject(check, settings)
    async with check.store, AsyncExitStack() as stack:
        stack.push_async_callback(subject.model.aclose)
        return await _Checklist(subject, stack).run(on_probe)


class _Checklist:
    """One pass through the probes. Each fix that is found stays in force for the later ones."""

    def __init__(self, subject: Subject, stack: AsyncExitStack) -> None:
        self._check = subject.check
        self._first = subject
        self._subject = subject
        self._stack = stack
        self._findings: dict[str, Finding] = {}
        self._working: set[str] = set()
        self._reported_changes: list[Change] = []
        self._ended_by = ""
        self._trial_met_outage = False

    def _steps(self) -> Iterator[_Step]:
        yield _Step(_REPLY, plain.reply, None)
        yield _Step("output cap", plain.output_cap, _REPLY)
        yield _Step("streaming", plain.streaming, _REPLY)
        yield _Step(_USAGE, plain.usage, _REPLY)
        yield _Step(_TOOL_ROUND, tools.tool_round, _REPLY)
        yield _Step("parallel calls", tools.parallel_calls, _TOOL_ROUND)
        yield _Step("tool schema", tools.tool_schema, _TOOL_ROUND)
        typed_answer = partial(answers.typed_answer, with_tool=_TOOL_ROUND in self._working)
        yield _Step("typed answer", typed_answer, _REPLY)
        yield _Step("image", images.image, _REPLY)
        yield _Step("caching", cache.caching, _USAGE)
        yield _Step("window", facts.window, None, makes_calls=False)
        yield _Step("price", facts.price, None, makes_calls=False)

    async def run(self, on_probe: Callable[[str], None]) -> Report:
        self._findings[_KEY] = Finding(_KEY, Status.SKIPPED, "No reply showed whether it works.")
        for step in self._steps():
            if self._can_perform(step):
                on_probe(step.name)
                self._check.probe = step.name
                try:
                    await self._perform(step)
                    continue
                except Cancelled:
                    self._ended_by = "The check was interrupted."
            reason = self._ended_by or f"It needs '{step.needs}' to work."
            self._findings[step.name] = Finding(step.name, Status.SKIPPED, reason)
        return self._report()

    def _can_perform(self, step: _Step) -> bool:
        if not step.makes_calls:
            return not self._check.cancel.cancelled
        return not self._ended_by and (step.needs is None or step.needs in self._working)

    async def _perform(self, step: _Step) -> None:
        self._trial_met_outage = False
        first = await step.probe(self._subject)
        learned = self._subject.learned_changes
        best = await self._search(step.probe, first)
        last = best.result
        if best.subject is not self._subject:
            learned += best.subject.learned_changes
            best.subject.plain_exchange = (
                best.subject.plain_exchange or self._subject.plain_exchange
            )
            self._subject = best.subject

        detail = first.detail
        if best.changes and last.failed:
            detail += f" With the changes below: {last.detail}"
        newly_learned = [each for each in learned if each not in self._reported_changes]
        changes = _distinct([*newly_learned, *best.changes])
        self._reported_changes += changes
        finding = Finding(step.name, first.status, detail, _fix(first, last, changes))
        self._record(finding, last)

    def _record(self, finding: Finding, last: Result) -> None:
        name = finding.name
        if last.status is Status.PASS:
            self._working.add(name)
        if last.ends_check or (name == _REPLY and last.failed):
            self._ended_by = f"The check stopped at '{name}'."
        if name == _REPLY and last.about_key:
            self._findings[_KEY] = Finding(_KEY, finding.status, finding.detail, finding.fix)
            self._ended_by = f"The check stopped at '{_KEY}'."
            finding = Finding(name, Status.SKIPPED, self._ended_by)
        elif name == _REPLY and not last.failed:
            endpoint = self._subject.endpoint
            if endpoint.credentials:
                detail = f"The server accepted the credentials from {endpoint.credentials}."
            elif endpoint.has_key:
                detail = "The server accepted the key."
            else:
                detail = "The server asked for none."
            self._findings[_KEY] = Finding(_KEY, Status.PASS, detail)
        self._findings[name] = finding

    async def _search(self, probe: Probe, result: Result) -> _Trial:
        """Return the changes that take the probe furthest, which may be none."""
        best = _Trial((), self._subject, result)
        while best.result.failed and not best.result.ends_check:
            better = await self._improve(best.result.retest or probe, best)
            if better is None:
                break
            best = better._replace(changes=(*best.changes, *better.changes))
        return best

    async def _improve(self, probe: Probe, base: _Trial) -> _Trial | None:
        """Try each suspect alone, and then all together in case the server objects to several.

        Returns:
            The first trial that does better, or `base` with no changes if the check must end, or
            None if no suspect helps.
        """
        suspects = base.result.suspects
        together = _distinct(suspects)
        attempts: list[tuple[Change, ...]] = [(each,) for each in suspects]
        if len(together) > 1:
            attempts.append(together)
        for changes in attempts:
            if not self._may_try:
                break
            trial = await self._try(probe, base.subject, changes)
            if _is_better(trial.result, base.result):
                trial = await self._with_fewest_changes(probe, base, trial)
                return await self._with_mildest_values(probe, base, trial)
            if trial.result.ends_check:
                advice = f"The search for a fix was cut short. {trial.result.advice}"
                return _Trial(
                    (), base.subject, replace(base.result, advice=advice, ends_check=True)
                )
        return None

    async def _with_fewest_changes(self, probe: Probe, base: _Trial, best: _Trial) -> _Trial:
        """Leave out each of several changes that the probe does as well without."""
        for change in best.changes:
            others = tuple(each for each in best.changes if each != change)
            if len(others) > 1 and self._may_try:  # Each has failed alone.
                trial = await self._try(probe, base.subject, others)
                if _is_as_good(trial.result, best.result):
                    best = trial
        return best

    async def _with_mildest_values(self, probe: Probe, base: _Trial, best: _Trial) -> _Trial:
        """Give each of several changes its first value that will do, such as the highest cap."""
        if len(best.changes) == 1:  # The values before it have failed alone.
            return best
        for change in best.changes:
            for other in base.result.suspects:
                if other == change or not self._may_try:
                    break
                if other.setting == change.setting:
                    changes = tuple(other if each == change else each for each in best.changes)
                    trial = await self._try(probe, base.subject, changes)
                    if _is_as_good(trial.result, best.result):
                        best = trial
                        break
        return best

    @property
    def _may_try(self) -> bool:
        return len(self._check.rows) < MOST_CALLS and not self._trial_met_outage

    async def _try(self, probe: Probe, subject: Subject, changes: tuple[Change, ...]) -> _Trial:
        changed = subject.changed(changes)
        self._stack.push_async_callback(changed.model.aclose)
        try:
            with hiding_warnings():  # They would be about settings that the user never gave.
                result = await probe(changed)
        finally:
            await changed.model.aclose()  # Each `local` model has a server of its own.
        self._trial_met_outage = result.ends_check
        return _Trial(changes, changed, result)

    def _report(self) -> Report:
        url = self._first.endpoint.url
        essential = (_REPLY, _TOOL_ROUND)
        return Report(
            id=self._check.id,
            model=spec_of(self._first.model),
            base_url=None if url is None else Endpoint.without_secrets(url),
            runs_tool_loop=all(self._findings[name].status is Status.PASS for name in essential),
            runs_when_fixed=self._working.issuperset(essential),
            interrupted=self._check.cancel.cancelled,
            findings=tuple(self._findings.values()),
            profile=self._first.profile,
            totals=Totals.of(self._check.rows),
        )


def _is_better(result: Result, before: Result) -> bool:
    if result.failed:
        return result.progress > before.progress
    return result.status is not Status.SKIPPED


def _is_as_good(result: Result, other: Result) -> bool:
    if result.ends_check or result.status is Status.SKIPPED:
        return False
    return not result.failed or (other.failed and result.progress >= other.progress)


def _distinct(changes: Sequence[Change]) -> tuple[Change, ...]:
    """Keep the last change to each setting."""
    return tuple({each.setting: each for each in changes}.values())


def _fix(first: Result, last: Result, changes: tuple[Change, ...]) -> Fix | None:
    """Return what to do about a probe that gave `first`, and with `changes` made gave `last`."""
    if last.advice:
        if last.suggestion is not None:
            changes = (*changes, last.suggestion)
        return Fix(last.advice, changes)
    if not changes:
        return None
    if first.failed:
        advice = "Use these settings. The rest of the check ran with them."
        return Fix(advice, changes, verified=True)
    advice = "A request was rejected, and then sent in another way. This saves that request."
    return Fix(advice, changes, verified=True)
