"""Tokens that come from a function: who waits for them, when they change, and who sees them."""

import asyncio
import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest
from fork_rig import ignores_threads, in_child
from support import ask, drop, make_agent, until, wait_for

from tallyloop import ConfigError, ErrorKind, ModelError, Session, Usage
from tallyloop.testing import FakeProvider, HttpError, call

SECRET = "s3cret-made-up-token"


class Tokens:
    """A token function that numbers its tokens, and waits while its gate is shut."""

    def __init__(self, lifetime=None, *, shut=False):
        self.lifetime, self.calls, self.error = lifetime, 0, None
        self.gate = threading.Event()
        if not shut:
            self.gate.set()

    def __call__(self):
        self.calls += 1
        number = self.calls
        assert self.gate.wait(60)
        if self.error:
            raise self.error
        token = f"{SECRET}-{number}"
        return token if self.lifetime is None else (token, time.time() + self.lifetime)

    async def awaited(self):
        self.calls += 1
        number = self.calls
        await until(self.gate.is_set)
        return f"{SECRET}-{number}", time.time() + 3600


def numbers(provider):
    return [int(seen.headers["Authorization"].rpartition("-")[2]) for seen in provider.requests]


def waiters(model):
    refresh = model.target.credentials._refresh
    return len(refresh.outcome._done_callbacks) if refresh else 0


@pytest.mark.parametrize(
    ("spec", "options", "header", "value"),
    [
        ("chat:m", {}, "Authorization", "Bearer t"),
        ("anthropic:m", {}, "x-api-key", "t"),
        ("anthropic:m", {"auth_header": "Authorization"}, "Authorization", "Bearer t"),
        ("gemini:m", {}, "x-goog-api-key", "t"),
        ("azure:m", {}, "Authorization", "Bearer t"),
        ("bedrock:m", {}, "Authorization", "Bearer t"),
        ("vertex:claude-m", {}, "Authorization", "Bearer t"),
    ],
)
async def test_any_model_takes_a_token_function(serve, spec, options, header, value):
    async def awaited():
        return "t\n"

    provider = serve(lambda _: "ok")
    for function in (lambda: "t", awaited, lambda: awaited()):
        await ask(make_agent(provider.model(spec, api_key=function, **options)))
    assert [seen.headers.getall(header) for seen in provider.requests] == [[value]] * 3


@pytest.mark.parametrize(("lifetime", "sent"), [(None, [1, 2]), (3600, [1, 1]), (200, [1, 2])])
async def test_a_token_is_kept_until_shortly_before_its_expiry(serve, lifetime, sent):
    provider = serve([call("echo"), "ok"])
    agent = make_agent(provider.model(api_key=Tokens(lifetime)))
    await ask(agent)
    assert numbers(provider) == sent and len(agent.events.rows) == 2


async def test_an_expiry_may_be_a_datetime(serve):
    calls, provider = count(1), serve([call("echo"), "ok"])
    expiry = datetime.now(UTC) + timedelta(hours=1)
    await ask(make_agent(provider.model(api_key=lambda: (f"t-{next(calls)}", expiry))))
    assert numbers(provider) == [1, 1]


async def test_a_token_that_is_still_valid_outlasts_a_failed_refresh(serve):
    provider, tokens = serve(lambda _: "ok"), Tokens(200)
    model = provider.model(api_key=tokens)
    await ask(make_agent(model))
    tokens.error = OSError()
    await ask(make_agent(model))
    assert numbers(provider) == [1, 1] and tokens.calls == 2


async def test_a_token_that_is_still_valid_does_not_wait_out_a_slow_refresh(serve, monkeypatch):
    provider, tokens = serve(lambda _: "ok"), Tokens(200)
    model = provider.model(api_key=tokens)
    await model.prepare()
    monkeypatch.setattr("tallyloop.models.credentials._WAIT_WHILE_VALID", 0.01)
    tokens.lifetime = 3600
    tokens.gate.clear()
    for _ in range(2):
        await ask(make_agent(model))
    tokens.gate.set()
    await until(lambda: model.target.credentials.secrets != (f"{SECRET}-1",))
    await ask(make_agent(model))
    assert numbers(provider) == [1, 1, 2] and tokens.calls == 2


@pytest.mark.parametrize("is_async", [False, True])
async def test_one_refresh_serves_all_waiters_though_the_first_is_cancelled(serve, is_async):
    provider, tokens = serve(lambda _: "ok"), Tokens(shut=True)
    model = provider.model(api_key=tokens.awaited if is_async else tokens)
    first = make_agent(model)
    tasks = [asyncio.create_task(ask(agent)) for agent in (first, *map(make_agent, [model] * 9))]
    await until(lambda: waiters(model) == 10)  # So the loop runs while the function blocks.
    tasks[0].cancel()
    await asyncio.wait(tasks[:1])
    tokens.gate.set()
    assert [outcome.text for outcome in await asyncio.gather(*tasks[1:])] == ["ok"] * 9
    assert (tokens.calls, numbers(provider), first.events.rows) == (1, [1] * 9, [])


def test_one_refresh_serves_all_threads_and_loops(serve):
    provider, tokens = serve(lambda _: "ok"), Tokens(shut=True)
    model = provider.model(api_key=tokens)
    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(asyncio.run, ask(make_agent(model))) for _ in range(4)]
        wait_for(lambda: waiters(model) == 4)
        tokens.gate.set()
        assert [each.result().text for each in asked] == ["ok"] * 4
    assert tokens.calls == 1


def test_another_loop_takes_over_the_refresh_of_one_that_ends(serve):
    provider, tokens = serve(["ok"]), Tokens(shut=True)
    model = provider.model(api_key=tokens.awaited)
    with ThreadPoolExecutor(2) as pool:
        ending = pool.submit(asyncio.run, drop(model.prepare(), lambda: waiters(model) == 2))
        wait_for(lambda: tokens.calls)
        asked = pool.submit(asyncio.run, ask(make_agent(model)))
        ending.result()
        tokens.gate.set()
        assert asked.result().text == "ok" and numbers(provider) == [2]


@ignores_threads
def test_a_forked_child_does_not_wait_for_its_parents_refresh(serve):
    parent, tokens = os.getpid(), Tokens(shut=True)

    def function():
        return tokens() if os.getpid() == parent else "child"

    def in_the_child():
        return asyncio.run(model.target.credentials.fresh(5)).secrets

    model = serve([]).model(api_key=function)
    with ThreadPoolExecutor(1) as pool:
        prepared = pool.submit(asyncio.run, model.prepare())
        wait_for(lambda: tokens.calls)
        try:
            assert list(in_child(in_the_child)) == ["child"]
        finally:
            tokens.gate.set()
        prepared.result()


async def test_a_rejected_token_is_replaced_once_and_each_request_has_its_row(serve):
    provider = serve([HttpError(401), call("echo"), HttpError(401), HttpError(401)])
    agent = make_agent(provider.model(api_key=Tokens(3600)))
    with pytest.raises(ModelError, match="came from the api_key function") as raised:
        await ask(agent)
    assert raised.value.kind is ErrorKind.AUTH and numbers(provider) == [1, 2, 2, 3]
    rows = agent.events.rows
    assert [row.source for row in rows] == ["none", "provider", "none", "none"]
    assert [row.id for row in rows] == [r.headers["X-Client-Request-Id"] for r in provider.requests]


async def test_sessions_that_are_rejected_together_share_the_new_token(serve):
    provider = serve(lambda seen: HttpError(401) if "-1" in seen.headers["Authorization"] else "ok")
    tokens = Tokens(3600)
    model = provider.model(api_key=tokens)
    outcomes = await asyncio.gather(*(ask(make_agent(model)) for _ in range(10)))
    assert {outcome.text for outcome in outcomes} == {"ok"} and tokens.calls == 2


async def test_a_lack_of_permission_is_not_retried(serve):
    provider = serve([HttpError(403)])
    with pytest.raises(ModelError):
        await ask(make_agent(provider.model(api_key=Tokens(3600))))
    assert numbers(provider) == [1]


async def cancels_itself():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda: {}[SECRET], r"\(KeyError\)"),
        (cancels_itself, r"\(CancelledError\)"),
        (lambda: None, "returned NoneType"),
        (lambda: SECRET.encode(), "returned bytes"),
        (lambda: " ", "empty token"),
        (lambda: f"{SECRET}\r\nX-Other: 1", "cannot carry"),
        (lambda: (SECRET, datetime(2030, 1, 1)), "time zone"),
    ],
)
async def test_a_failing_function_sends_nothing_and_opens_no_row(serve, function, problem):
    provider = serve([])
    agent = make_agent(provider.model(api_key=function))
    with pytest.raises(ModelError, match=f"{problem}.*Call the api_key function") as raised:
        await ask(agent)
    error = raised.value
    assert error.kind is ErrorKind.AUTH and SECRET not in repr((error, error.__context__))
    assert provider.requests == provider.gets == agent.events.rows == []


async def test_a_run_falls_back_or_resumes_when_there_is_no_token(serve):
    provider, tokens = serve(["fallback", "resumed"]), Tokens()
    tokens.error = OSError()
    model = provider.model(api_key=tokens)
    with_fallback = Session(model, fallback=provider.model(), store=":memory:")
    assert (await with_fallback.ask("go")).text == "fallback"
    session = Session(model, store=":memory:")
    with pytest.raises(ModelError):
        await session.ask("go")
    tokens.error = None
    assert (await session.resume()).text == "resumed" and len(await session.calls()) == 1


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_function_that_hangs_is_given_up_on_and_called_again(serve, is_async):
    tokens = Tokens(shut=True)
    model = serve([]).model(api_key=tokens.awaited if is_async else tokens, progress_timeout=0.02)
    try:
        for _ in range(2):
            with pytest.raises(ModelError, match="in 0.02 s"):
                await model.prepare()
        await until(lambda: tokens.calls == 2)
    finally:
        tokens.gate.set()


async def test_a_call_that_is_cancelled_while_its_token_is_renewed_costs_nothing(serve):
    calls = count()

    async def expired_then_stuck():
        if next(calls):
            await asyncio.Event().wait()
        return SECRET, 0

    provider = serve([])
    model = provider.model(api_key=expired_then_stuck, context_window=9000)
    agent = make_agent(model)
    await drop(ask(agent), lambda: agent.state.open_call and waiters(model))
    [row] = agent.events.rows
    assert (row.status, row.source, row.usage) == ("cancelled", "none", Usage())
    assert provider.requests == []


async def test_x1_a_token_is_never_shown_logged_or_stored(serve, db, caplog):
    caplog.set_level(logging.DEBUG)
    provider = serve(lambda seen: HttpError(401, f"Bad: {seen.headers['Authorization']}"))
    model = provider.model(api_key=Tokens(3600))
    with pytest.raises(ModelError, match=r"Bad: Bearer \[hidden\]") as raised:
        await Session(model, store=db).ask("go")
    source = model.target.credentials
    shown = repr((raised.value, model, model.target, source, await source.fresh(30)))
    stored = b"".join(file.read_bytes() for file in db.parent.iterdir() if file.is_file())
    assert SECRET not in shown + caplog.text and stored and SECRET.encode() not in stored


async def test_the_request_for_a_listing_carries_the_token(serve, monkeypatch):
    seen, handle = [], FakeProvider._handle_get

    async def noting(self, request):
        seen.append(request.headers["Authorization"])
        return await handle(self, request)

    monkeypatch.setattr(FakeProvider, "_handle_get", noting)
    await serve([]).model(api_key=lambda: "t").find_window()
    assert set(seen) == {"Bearer t"}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"api_key": 7}, "not int"),
        ({"api_key": lambda scope: ""}, "no arguments"),
        ({"api_key": lambda: "", "auth_header": "a b"}, "header's name"),
        ({"region": "us-east-1"}, "only for bedrock"),
        ({"project": "p"}, "only for vertex"),
    ],
)
def test_a_bad_way_to_sign_in_is_refused_at_once(serve, options, problem):
    with pytest.raises(ConfigError, match=problem):
        serve([]).model(**options)
