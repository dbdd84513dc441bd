"""Stores for the tests of reports and of the dashboard."""

import asyncio
import base64
import csv
import io
import json
import random
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser

import aiohttp
import pytest
from support import NO_WAIT

from tallyloop import (
    AssistantMessage,
    Citation,
    ContextPolicy,
    Document,
    ErrorKind,
    Image,
    ModelError,
    Opaque,
    Price,
    Session,
    Text,
    ToolCall,
    Usage,
    UserMessage,
    open_store,
    subagent,
    tool,
)
from tallyloop.store.accounting import ledger
from tallyloop.store.sql import to_ms
from tallyloop.testing import Reply, ScriptedModel, call

PRICE = Price("3", "15", cache_read="0.3")
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
# Markup that would run or fetch, in a text, an attribute, a script, a template or a chart's label.
# Its address is a closed port on this machine.
MARKUP = (
    "'\"></script></pre></title><img src=x onerror=window.hit=1><b id=planted>{{7*7}}%{y}"
    "<a href='//127.0.0.1:9'>![i](http://127.0.0.1:9/i.png)[j](javascript:hit=1)"
)
FORMULAS = ("=1+1", "+1+1", "-1+1", "@SUM(1)", " =1+1", "＝1+1")
# New York's clocks went forward on 8 March 2026, and back on 1 November.
CHANGES = (datetime(2026, 3, 8, 7, tzinfo=UTC), datetime(2026, 11, 1, 6, tzinfo=UTC))


def metered(steps, *, cache=0.0, name="model", price=PRICE, window=1_000_000):
    """A scripted model whose counts follow its requests, as a provider's do."""
    steps, before = iter(steps), [0]

    def play(request):
        tokens = sum(len(m.text) // 3 + 20 for m in request.messages) + 100 * len(request.tools)
        tokens += len(request.system) // 3
        if not request.tools and not request.allow_tool_calls:
            return Reply("The logs were read.", usage=Usage(tokens, 9))
        step = next(steps)
        if isinstance(step, Exception | Reply):
            return step
        usage = Usage(tokens, 40, int(min(before[0], tokens) * cache))
        before[0] = tokens
        if isinstance(step, str):
            return Reply(step, usage=usage)
        return Reply(calls=step if isinstance(step, list) else [step], usage=usage)

    return ScriptedModel(play, name=name, price=price, context_window=window)


def read_log(name: str, lines: int = 20) -> str:
    """Read a log file."""
    return "".join(f"{name} line {n}: the request was served in good time\n" for n in range(lines))


def clock() -> str:
    """The time of day."""
    return "noon"


@tool(approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return "refunded"


@tool(timeout=0.01)
async def send_mail(to: str) -> str:
    """Send a mail."""
    await asyncio.Event().wait()


async def eventful(db, id="eventful"):
    """One session with a cut, a compaction, a retry, a fallback, a sub-agent and a pause."""
    helper = subagent(
        metered([call("read_log", name="db.log"), "The database is well."], name="small"),
        name="investigate",
        description="Look into something.",
        tools=[read_log],
    )
    steps = [
        call("clock"),
        call("read_log", name="huge.log", lines=5000),
        Reply("half a rep", fault="cut"),
        *(call("read_log", name=f"web{n}.log", lines=70) for n in range(9)),
        call("investigate", task="Check the database."),
        ModelError("No credit.", ErrorKind.QUOTA, turned_away=True),
        call("send_mail", to="ops"),
        call("refund", order="A-17"),
    ]
    session = Session(
        metered(steps, cache=0.6, name="large", window=16_000),
        fallback=metered(["It was **the cache**:\n\n- it was cold\n- see `web3.log`"], price=None),
        tools=[read_log, clock, helper, send_mail, refund],
        system="You look after a web shop.",
        labels={"customer": "acme"},
        retry_policy=NO_WAIT,
        store=db,
        id=id,
    )
    await session.ask("Why was the shop slow last night?")
    await session.ask(UserMessage(["Tell ops, and refund this order.", Image(PIXEL)]))
    return session


async def planted(db, text):
    """A session with `text` in every field that a user, a model or a tool controls."""

    @tool(name="echo", description=text)
    def echo(said: str) -> str:
        return said * 300

    @tool(approval=True)
    def ask_first(said: str) -> str:
        return said

    steps = [
        Reply(text, [call("echo", said=text), ToolCall(text, None, raw_arguments=text)], text),
        ModelError(text, ErrorKind.AUTH, turned_away=True),
        call("ask_first", said=text),
    ]
    model = metered(steps, name=text)
    model.provider = text
    session = Session(
        model,
        tools=[echo, ask_first],
        system=text,
        labels={text.replace("=", ":"): text},
        context_policy=ContextPolicy(tool_result_max_tokens=200),
        store=db,
        id=text,
    )
    cited = Text("Cited.", citations=(Citation(text, text, text), Citation("javascript:hit=1")))
    await session.add(UserMessage(text), AssistantMessage([Opaque({}, text, text), cited]))
    with pytest.raises(ModelError):
        await session.ask(UserMessage([text, Document(text.encode(), name=text)]))
    return session


async def generated(db, seed, around=CHANGES, count=400):
    """Random rows in the days around each moment, some on the very edge of an hour."""
    chance, rows = random.Random(seed), []
    for number in range(count):
        hour = chance.choice(around) + timedelta(hours=chance.randint(-60, 60))
        root = f"s{chance.randint(0, 6)}"
        session = chance.choice([root, root, f"{root}-child"])
        source = chance.choice(["provider"] * 5 + ["estimate", "none"])
        tokens = [0 if source == "none" else chance.randint(0, 10**n) for n in (9, 5, 6, 3, 3)]
        labels = {"team": chance.choice("ab"), 'a "b".c': chance.choice(["x", "é%_"])}
        rows.append(
            dict.fromkeys(ledger.ALL_COLUMNS)
            | dict(zip(Usage.__struct_fields__, tokens, strict=True))
            | {
                "id": f"c{number}",
                "session": session,
                "root_session": root,
                "parent_session": None if session == root else root,
                "run": f"r{number}",
                "provider": chance.choice(["openai", "chat"]),
                "model": chance.choice(["big", "small", "Big"]),
                "purpose": chance.choice(["turn", "turn", "summary"]),
                "attempt": 1,
                "fallback": 0,
                "started_at": to_ms(hour) + chance.choice([-1, 0, chance.randrange(10**6)]),
                "labels": json.dumps(dict(chance.sample([*labels.items()], chance.randint(0, 2)))),
                "status": chance.choice(["ok"] * 6 + ["open", "failed", "interrupted"]),
                "source": source,
                "cost": chance.choice([None, 0, chance.randrange(10**15)]),
                "billed": number % 3 // 2,
                "searches": 0,
                "prior_input": chance.randint(0, 10**9),
                "tool_calls": chance.randint(0, 3),
                "run_status": chance.choice([None, None, "end_turn", "failed", "limit", "open"]),
            }
        )
    store = open_store(db)
    for root in {row["root_session"] for row in rows}:
        for session, parent in ((root, None), (f"{root}-child", root)):
            await (await store.acquire(session, parent=parent)).release()
    await store._engine.write("s0", lambda db: ledger.import_rows(db, rows))
    return rows


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


class Page(HTMLParser):
    """What the server sent, with no script run."""

    def __init__(self, response, body):
        super().__init__()
        self.status, self.headers, self.body = response.status, response.headers, body
        self.tags, self.words = [], []
        if response.content_type == "text/html":
            self.feed(body.decode())
        else:
            self.words.append(body.decode(errors="replace"))

    def handle_starttag(self, tag, attributes):
        self.tags.append({"tag": tag, **dict(attributes)})

    def handle_data(self, data):
        self.words.append(data)

    @property
    def text(self):
        return "".join(self.words)

    @property
    def figures(self):
        return {tag["data-figure"]: tag.get("value") for tag in self.tags if "data-figure" in tag}

    def chart(self, id):
        return next(json.loads(tag["data-chart"]) for tag in self.tags if tag.get("id") == id)

    def links(self, start):
        targets = (tag.get("href") or tag.get("src") or "" for tag in self.tags)
        return list(dict.fromkeys(target for target in targets if target.startswith(start)))


async def get(origin, path="/", query=None, *, method="GET", **options):
    url = origin.rstrip("/") + path
    async with aiohttp.request(method, url, params=query, **options) as response:
        return Page(response, await response.read())
