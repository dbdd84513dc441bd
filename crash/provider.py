"""The fake provider, in a process that no fault strikes, and the model that it plays."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import Pipe

from crash.faults import Case
from crash.hooks import SECRET
from crash.imports import heading
from crash.processes import Child
from crash.scenarios import ROOT, SEARCH, Use, tag, task, text_of, turn_of
from crash.witness import Note, Witness
from tallyloop import Price, ToolCall, Usage
from tallyloop.testing import FakeProvider, HttpError, Reply, SeenRequest, call
from tallyloop.testing.fake import WIRES

PRIMARY, BACKUP = "primary", "backup"
PRICE = Price(input="2.50", output="10")
_FRAME_SECONDS = 0.0002  # so that kills land between frames too
_FRAMES_AFTER_FINISH = 2


class Playwright:
    """Answers from what the request holds, as a model does, so any process may send it."""

    def __init__(self, case: Case) -> None:
        self.served: dict[int, Note] = {}
        self._scenario = case.scenario
        self._fault = case.stream_fault
        self._tries: Counter[tuple[str, int]] = Counter()

    def __call__(self, seen: SeenRequest) -> Reply | HttpError:
        summary = b"<conversation>" in seen.body
        path, number = _place(body := seen.body.decode())
        if path == ROOT:  # The turn before may have ended early.
            number = max(number, self._scenario.spans[turn_of(body) or 0].start)
        answer = Reply("Some tools ran.") if summary else self._turn(path, number, seen)
        served = self.served[seen.number] = {"summary": summary, "path": path, "step": number}
        served |= self._contents(body)
        served |= {"digest": hashlib.sha256(seen.body).hexdigest(), "is_primary": _is_primary(seen)}
        if isinstance(answer, HttpError):
            served["status"] = answer.status
            return answer
        # No two requests get the same counts, so a row cannot pass with another's.
        usage = Usage(len(seen.body) // 5, 10 + seen.number)
        if self._scenario.runs_out:
            usage = Usage(len(seen.body) // 20, self._scenario.longest_reply - seen.number)
        # Every other reply states its cost, which is below the price so that budgets still hold.
        billed = PRICE.cost(usage) / 2 if seen.number % 2 and not self._scenario.runs_out else None
        answer = replace(answer, usage=usage, delay=_FRAME_SECONDS, billed_usd=billed)
        if (fault := self._fault) and fault.request == seen.number:
            answer = replace(answer, fault=fault.how, after=fault.frames)
        frames = _count_frames(answer, seen)
        served |= {
            "usage": [usage.input_tokens, usage.output_tokens],
            "billed": None if billed is None else str(billed),
            "frames": frames,
            "fault": answer.fault,
            "finished": not answer.fault or answer.after >= frames - _FRAMES_AFTER_FINISH,
        }
        return answer

    def _contents(self, body: str) -> Note:
        fields, turns = json.loads(body), range(len(self._scenario.turns))
        tools = json.dumps(fields.get("tools") or fields.get("toolConfig", {}).get("tools"))
        return {
            "secret": SECRET in body,
            "systems": re.findall(r"You are \w+ (#\w+)", body),
            "tools": sorted(re.findall(r'"name": "(\w+)"', tools)),
            "imports": [turn for turn in turns for _ in range(body.count(heading(turn)))],
        }

    def _turn(self, path: str, number: int, seen: SeenRequest) -> Reply | HttpError:
        if number >= len(steps := self._scenario.scripts[path]):
            return HttpError(400, "The scenario was over.")
        step = steps[number]
        if step.primary_down and _is_primary(seen):
            return HttpError(503)
        if self._scenario.rejects_temperature and b'"temperature"' in seen.body:
            return HttpError(400, "Unsupported parameter: 'temperature'.")
        calls = [_call(use, tag(path, number, index)) for index, use in enumerate(step.uses)]
        calls += [call(SEARCH, query=query) for query in step.searches]
        reply = Reply(text_of(path, number, step), calls, step.thinking, step.stop)
        self._tries[path, number] += 1
        if (tries := self._tries[path, number]) > len(step.failures):
            return reply
        failure = step.failures[tries - 1]
        return HttpError(failure) if isinstance(failure, int) else replace(reply, fault=failure)


def _is_primary(seen: SeenRequest) -> bool:
    return PRIMARY in (seen.json.get("model") or seen.path)


def _place(body: str) -> tuple[str, int]:
    """Whose request it is, and the step that it asks for. A parent's holds its children's tasks."""
    paths = [] if "Task 0." in body else re.findall(task(r"([\d./]+/)"), body)
    path = min(paths, key=len, default=ROOT)
    return path, max(map(int, re.findall(rf"<{re.escape(path)}(\d+)>", body)), default=-1) + 1


def _call(use: Use, name: str) -> ToolCall:
    if use.script:
        return call(use.tool, task=task(f"{name}/"))
    return call(use.tool, tag=name, ms=use.ms, words=use.words)


def _count_frames(reply: Reply, seen: SeenRequest) -> int:
    path = seen.path.partition("?")[0]
    wire = next(wire for end, wire in WIRES.items() if path.endswith(end))
    return len(wire(seen.json, path, seen.number, {}).frames(reply))


@contextmanager
def serving(case: Case, log: Witness) -> Iterator[str]:
    """The provider's base URL. Its log is written when the block ends."""
    ours, theirs = Pipe()

    def serve() -> int:
        ours.close()
        with FakeProvider(playwright := Playwright(case)) as fake:
            theirs.send(fake.base_url)
            with suppress(EOFError):
                theirs.recv()
        for seen in fake.requests:
            log.note(id=seen.id, rejection=seen.rejection, **playwright.served.get(seen.number, {}))
        return 0

    with ours, Child(serve) as child:
        theirs.close()
        yield ours.recv()
        with suppress(BrokenPipeError):
            ours.send("stop")
        if child.wait() != 0:
            raise RuntimeError(f"The provider failed in the case {case}.")
