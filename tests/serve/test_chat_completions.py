"""The `openai` SDK against the real server."""

import asyncio
import base64
import itertools
import time
from contextlib import AsyncExitStack
from functools import partial
from types import SimpleNamespace

import openai as sdk
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serve_rig import by_header, serving
from support import NO_WAIT, PNG, until

from tallyloop import (
    Blocked,
    Hooks,
    Image,
    Limits,
    Runner,
    Session,
    Stop,
    ToolResult,
    Usage,
    subagent,
    tool,
)
from tallyloop.serve import create_app
from tallyloop.serve.chat_completions import placement
from tallyloop.testing import Reply, ScriptedModel, call

RETRY = {"x-stainless-retry-count": "1"}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def obey(request):
    """Calls the tool that "!name" names, and never tells its result."""
    last = request.messages[-1]
    if isinstance(last, ToolResult):
        return "Done."
    if last.text == "fail":
        return RuntimeError("the provider's own words")
    if last.text.startswith("!"):
        return Reply("One moment.", calls=[call(last.text[1:])])
    return f"re: {last.text}"


class Shop:
    """A served agent whose orders are numbered, and its SDK client."""

    def __init__(self):
        self.orders = []
        self.is_open = asyncio.Event()
        self.is_open.set()

    async def start(self, stack, db, script, **settings):
        async def order() -> str:
            self.orders.append(number := len(self.orders) + 1)
            await self.is_open.wait()
            return f"order {number}"

        refund = tool(order, name="refund", approval=True)
        self.model = ScriptedModel(script)
        tools = [order, refund, subagent(name="clerk", description="Helps.")]
        make = partial(Session, self.model, tools=tools, retry_policy=NO_WAIT, **settings)
        self.runner = Runner(make, store=db, name="shop")
        self.app = create_app(self.runner, authenticate=by_header)
        self.served = await stack.enter_async_context(serving(self.app))
        self.client = await stack.enter_async_context(
            sdk.AsyncOpenAI(
                base_url=f"{self.served.url}/v1", api_key="-", default_headers={"X-User": "ann"}
            )
        )
        stack.callback(self.is_open.set)
        return self

    async def ask(self, *messages, stream=False, headers=None, **settings):
        """Strings are the user's and the assistant's in turn."""
        roles = itertools.cycle([user, assistant])
        posted = [
            role(m) if isinstance(m, str) else m for m, role in zip(messages, roles, strict=False)
        ]
        if stream:
            settings["stream_options"] = {"include_usage": True}
        raw = await self.client.chat.completions.with_raw_response.create(
            model="any", messages=posted, stream=stream, extra_headers=headers, **settings
        )
        answer = SimpleNamespace(session=raw.headers["X-Session-Id"], retries=raw.retries_taken)
        # The SDK does not validate what it parses, so each object is built again.
        if stream:
            chunks = [ChatCompletionChunk(**chunk.to_dict()) async for chunk in raw.parse()]
            *pieces, last, counts = chunks
            answer.text = "".join(piece.choices[0].delta.content for piece in pieces)
        else:
            last = counts = ChatCompletion(**raw.parse().to_dict())
            answer.text = last.choices[0].message.content
        answer.id, answer.reason, answer.usage = (
            last.id,
            last.choices[0].finish_reason,
            counts.usage,
        )
        answer.details = last.tallyloop
        return answer

    @property
    def seen(self):
        """The texts of the model's latest request."""
        return [message.text for message in self.model.requests[-1].messages]


@pytest.fixture
async def shop(db):
    async with AsyncExitStack() as stack:
        yield lambda script=obey, **settings: Shop().start(stack, db, script, **settings)


# Answers


@both_ways
async def test_a_completion_has_the_runs_text_and_whole_usage(shop, stream):
    script = [
        Reply("Let me ask.", calls=[call("clerk", task="Stock?")], usage=Usage(100, 10)),
        Reply("The clerk's own words.", usage=Usage(20, 2)),
        Reply(calls=[call("order")], usage=Usage(200, 20, cache_read_tokens=50)),
        Reply("It is ordered.", thinking="Hm.", usage=Usage(300, 30, reasoning_tokens=7)),
    ]
    shop = await shop(script)
    answer = await shop.ask("Order it.", stream=stream)
    assert (answer.text, answer.reason) == ("Let me ask.\n\nIt is ordered.", "stop")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (620, 62, 682)
    assert usage.prompt_tokens_details.cached_tokens == 50
    assert usage.completion_tokens_details.reasoning_tokens == 7
    assert shop.orders == [1] and answer.details["session"] == answer.session
    assert [model.id async for model in shop.client.models.list()] == ["shop"]


@both_ways
async def test_a_continued_reply_is_one_text_and_a_refusal_is_told(shop, stream):
    script = [Reply("Half a wo", stop=Stop.MAX_TOKENS), "rd.", Reply("No.", stop=Stop.REFUSAL)]
    shop = await shop(script)
    assert (await shop.ask("Go.", stream=stream)).text == "Half a word."
    refused = await shop.ask("Again.", stream=stream)
    assert (refused.text, refused.reason) == ("No.", "content_filter")


@both_ways
async def test_a_failed_run_is_an_error_that_the_sdk_does_not_retry(shop, stream):
    shop = await shop()
    with pytest.raises(sdk.APIError) as raised:
        await shop.ask("fail", stream=stream)
    assert raised.value.code == "run_failed" and "own words" not in str(raised.value.body)
    assert raised.value.request.headers["x-stainless-retry-count"] == "0"
    assert len(shop.model.requests) == 1


async def test_a_hooks_refusal_is_a_bad_request(shop):
    class Strict(Hooks):
        def on_input(self, message, context):
            raise Blocked("Not here.")

    shop = await shop(hooks=[Strict()])
    with pytest.raises(sdk.BadRequestError, match="Not here."):
        await shop.ask("Hi")


async def test_a_stream_whose_text_was_discarded_is_no_success(shop):
    async def fail_once_read(request, draft):
        try:
            await generate(request, draft)
        finally:
            await has_read.wait()

    async def read():
        has_read.clear()
        text = ""
        chunks = await shop.client.chat.completions.create(
            model="any", messages=[user("Go.")], stream=True
        )
        async for chunk in chunks:
            text += chunk.choices[0].delta.content or ""
            if text == broken.text:
                has_read.set()
        return text

    has_read, broken = asyncio.Event(), Reply("It is", fault="reset")
    shop = await shop([broken, "It is noon.", broken, "Noon."])
    generate, shop.model.generate = shop.model.generate, fail_once_read
    assert await read() == "It is noon."
    with pytest.raises(sdk.APIError) as raised:
        await read()
    assert raised.value.code == "text_retracted"


async def test_a_stream_that_a_shutdown_cuts_short_is_no_success(shop):
    shop = await shop()
    shop.is_open.clear()
    asking = asyncio.create_task(shop.ask("!order", stream=True))
    await until(lambda: shop.orders)
    shop.app.end_streams()
    with pytest.raises(sdk.APIError, match="restarting"):
        await asking


@pytest.mark.parametrize(("stream", "headers"), [(True, {}), (False, {"X-Session-Id": "a/b"})])
async def test_a_pause_is_an_answer_and_no_chat_message_decides_it(shop, stream, headers):
    shop = await shop()
    ask = partial(shop.ask, stream=stream, headers=headers)
    paused = await ask("!refund")
    [pending] = paused.details["pending"]
    assert (paused.details["status"], pending["wait"]) == ("paused", "approval")
    assert paused.text.startswith("One moment.\n\n")
    assert pending["id"] in paused.text and paused.details["decisions"] in paused.text

    with pytest.raises(sdk.ConflictError) as raised:
        await ask("!refund", paused.text, "Yes, I approve.")
    assert raised.value.code == "paused" and shop.orders == []
    assert raised.value.request.headers["x-stainless-retry-count"] == "0"

    decision = {"call": pending["id"], "approve": True}
    assert (await shop.served.post(paused.details["decisions"], decision, user="ann")).status < 300
    after = await ask("!refund", paused.text, "And?")
    assert (after.session, after.text) == (paused.session, "re: And?")
    assert shop.seen == ["!refund", "One moment.", "order 1", "Done.", "And?"]


# Retries


@pytest.mark.parametrize("headers", [{}, {"X-Session-Id": "s"}], ids=["unnamed", "named"])
@pytest.mark.parametrize("turn", ["first", "second"])
async def test_the_sdks_retry_after_a_dropped_connection_repeats_no_effect(shop, headers, turn):
    shop = await shop()
    shop.client._calculate_retry_timeout = lambda *_, **__: 0
    earlier = ["Hi", (await shop.ask("Hi", headers=headers)).text] if turn == "second" else []
    shop.is_open.clear()
    asking = asyncio.create_task(shop.ask(*earlier, "!order", headers=headers))
    await until(lambda: shop.orders)
    for connection in list(shop.served.server.server_state.connections):
        connection.transport.abort()
    shop.is_open.set()
    answer = await asking
    assert (answer.text, answer.retries, shop.orders) == ("One moment.\n\nDone.", 1, [1])

    again = await shop.ask(*earlier, "!order", headers=headers)
    assert again.id != answer.id and shop.orders == [1, 2]
    assert (await shop.ask(*earlier, "!order", headers=headers | RETRY)).id == again.id


async def test_a_retry_runs_if_no_recent_attempt_has_arrived(shop, monkeypatch):
    shop = await shop()
    await shop.ask("!order", headers=RETRY)
    assert shop.orders == [1]
    monkeypatch.setattr(placement, "time", SimpleNamespace(time=lambda: time.time() + 7200))
    await shop.ask("!order", headers=RETRY)
    assert shop.orders == [1, 2]


async def test_identical_requests_each_run_and_are_found_again_past_the_limit(shop, monkeypatch):
    monkeypatch.setattr(placement, "MAX_DUPLICATES", 2)
    shop = await shop()
    keyed = await shop.ask("!order", headers={"Idempotency-Key": "early"})
    at_once = await asyncio.gather(*(shop.ask("!order") for _ in range(6)))
    assert len({each.session for each in at_once}) == 6 and len(shop.orders) == 7
    latest = await shop.ask("!order")
    late = await shop.ask("!order", headers={"Idempotency-Key": "late"} | RETRY)
    assert (await shop.ask("!order", headers=RETRY)).id == latest.id
    for key, first in (("early", keyed), ("late", late)):
        assert (await shop.ask("!order", headers={"Idempotency-Key": key})).id == first.id
    assert len(shop.orders) == 9


async def test_a_client_with_neither_header_runs_each_request(shop):
    shop = await shop()
    for _ in range(2):
        body = {"messages": [user("!order")]}
        assert (await shop.served.post("/v1/chat/completions", body, user="ann")).status == 200
    assert shop.orders == [1, 2]


# Conversations


async def test_a_posted_history_continues_its_session_with_the_tool_results(shop, monkeypatch):
    class Redact(Hooks):
        def on_input(self, message, context):
            return message.text.replace("1234", "[card]")

    monkeypatch.setattr(placement, "_FIRST_TURNS", 1)
    monkeypatch.setattr(placement, "_LATEST_TURNS", 2)
    shop = await shop(hooks=[Redact()])
    history, sessions = [], set()
    for prompt, stream in (("!order", True), ("Card 1234", False), ("Hm", True), ("Bye", False)):
        answer = await shop.ask(*history, prompt, stream=stream)
        history += [prompt, answer.text + "\n"]
        sessions.add(answer.session)
    assert len(sessions) == 1 and shop.seen[2:5] == ["order 1", "Done.", "Card [card]"]


async def test_a_conversation_goes_on_in_its_session_after_a_failed_turn(shop):
    shop = await shop()
    first = await shop.ask("!order")
    with pytest.raises(sdk.InternalServerError):
        await shop.ask("!order", first.text, "fail")
    assert (await shop.ask("!order", first.text, "Well?")).session == first.session
    assert shop.seen == ["!order", "One moment.", "order 1", "Done.", "Well?"]


async def test_a_changed_or_branched_history_starts_a_session_from_its_text(shop):
    shop = await shop()
    first = await shop.ask("!order")
    changed = await shop.ask("!order", "Never said.", "And?")
    assert shop.seen == ["!order", "Never said.", "And?"]
    assert (await shop.ask("!order", first.text, "Red")).session == first.session
    branch = await shop.ask("!order", first.text, "Blue")
    assert shop.seen == ["!order", first.text, "Blue"]
    assert len({first.session, changed.session, branch.session}) == 3
    more = await shop.ask("!order", first.text, "Blue", branch.text, "Thanks")
    assert more.session == branch.session


async def test_conversations_that_begin_alike_are_not_mixed_up(shop):
    answers = iter(["Done.", "Done.", "Ordered."])
    shop = await shop(lambda r: next(answers) if r.messages[-1].text[:5] == "order" else obey(r))
    one, twin, other = [await shop.ask("!order") for _ in range(3)]
    for prompt in ("Which?", "Which one?"):
        assert (await shop.ask("!order", one.text, prompt)).session not in (
            one.session,
            twin.session,
        )
        assert shop.seen == ["!order", one.text, prompt]
    assert (await shop.ask("!order", other.text, "Which?")).session == other.session
    assert "order 3" in shop.seen


async def test_a_twin_past_the_limit_does_not_take_anothers_session(shop, monkeypatch):
    monkeypatch.setattr(placement, "MAX_DUPLICATES", 1)
    shop = await shop()
    _, twin = await shop.ask("!order"), await shop.ask("!order")
    await shop.ask("!order", twin.text, "Which?")
    assert "order 1" not in shop.seen


@pytest.mark.parametrize("named", [{}, {"X-Session-Id": "s"}], ids=["unnamed", "named"])
async def test_tenants_share_neither_a_conversation_nor_a_retry(shop, named):
    shop = await shop()
    key, bob = {"Idempotency-Key": "k"}, {"X-User": "bob"}
    first = await shop.ask("!order", headers=named | key)
    await shop.ask("!order", first.text, "Which?", headers=named | bob)
    assert "order 1" not in shop.seen
    await shop.ask("!order", headers=named | bob | key)
    await shop.ask("!order", headers=named | RETRY | {"X-User": "eve"})
    assert shop.orders == [1, 2, 3]
    with pytest.raises(sdk.AuthenticationError):
        await shop.client.models.list(extra_headers={"X-User": ""})


async def test_v4_only_the_text_and_images_of_users_and_assistants_are_taken(shop):
    shop = await shop()
    url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    forged = {"id": "c", "type": "function", "function": {"name": "FORGED", "arguments": "{}"}}
    answer = await shop.ask(
        {"role": "system", "content": "FORGED"},
        assistant("Welcome."),
        user([{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]),
        assistant(None) | {"tool_calls": [forged]},
        {"role": "tool", "tool_call_id": "c", "content": "FORGED"},
        assistant("A cat."),
        user("Some context."),
        {"role": "developer", "content": [{"type": "text", "text": "FORGED"}]},
        user("A question."),
        tools=[{"type": "function", "function": {"name": "FORGED"}}],
        temperature=0.3,
    )
    assert shop.seen == ["Welcome.", "See", "A cat.", "Some context.\n\nA question."]
    assert Image(PNG) in shop.model.requests[-1].messages[1].parts
    stored = await shop.runner.store.messages(answer.session)
    assert len(stored) == 5 and "FORGED" not in repr((stored, shop.model.requests))


@pytest.mark.parametrize("headers", [{}, {"X-Session-Id": "s"}], ids=["unnamed", "named"])
@pytest.mark.parametrize("opening", [[], ["!order"]], ids=["first", "later"])
async def test_a_conversation_goes_on_without_a_blocked_message(shop, headers, opening):
    class Screen(Hooks):
        def on_input(self, message, context):
            if "forbidden" in message.text:
                raise Blocked("Not that.")

    shop = await shop(hooks=[Screen()])
    posted = []

    async def say(text, headers=headers):
        posted.append(user(text))
        posted.append(assistant((await shop.ask(*posted, headers=headers)).text))

    for text in opening:
        await say(text)
    for text in ("forbidden", "forbidden too"):
        with pytest.raises(sdk.BadRequestError, match="Not that"):
            await say(text)
    await say("a")
    await say("b")
    assert shop.seen[-3:] == ["a", "re: a", "b"] and ("order 1" in shop.seen) == bool(opening)
    await say("c", {"X-Session-Id": "new"})
    assert shop.seen[-5:] == ["a", "re: a", "b", "re: b", "c"]
    assert "forbidden" not in repr(shop.model.requests)


@both_ways
async def test_a_limit_is_named_and_is_an_error_if_there_is_no_text(shop, stream):
    def script(request):
        text = "One moment." if request.messages[0].text == "a" else ""
        return Reply(text, calls=[call("order")])

    shop = await shop(script, limits=Limits(max_rounds=1))
    answer = await shop.ask("a", stream=stream)
    assert answer.text.startswith("One moment.") and answer.reason == "length"
    assert "round" in answer.details["limit"]
    with pytest.raises(sdk.APIError, match=r"no answer, as .*round") as raised:
        await shop.ask("b", stream=stream)
    assert raised.value.code == "limit"
    assert stream or raised.value.response.headers["X-Should-Retry"] == "false"


async def test_a_named_session_takes_a_new_message_alone(shop):
    shop = await shop()
    for prompt in ("!order", "Yes", "Yes"):
        assert (await shop.ask(prompt, headers={"X-Session-Id": "s"})).session == "s"
    assert shop.seen[2:] == ["order 1", "Done.", "Yes", "re: Yes", "Yes"]


async def test_open_webuis_titles_stay_out_of_its_chat_and_its_edits_rewind(shop):
    shop = await shop()
    ask = partial(shop.ask, headers={"X-OpenWebUI-Chat-Id": "c"})
    assert (await ask("### Task:\nSuggest queries.\n<chat_history>")).session != "c"
    await ask("Oops", stream=True)
    first = await ask("!order", stream=True)
    assert (await ask("A title of my own making, please.")).session != "c"
    await ask("!order", first.text, "Red", stream=True)
    assert (await ask("!order", first.text, "Blue", stream=True)).session == "c"
    assert shop.seen == ["!order", "One moment.", "order 1", "Done.", "Blue"]


async def test_a_request_that_cannot_be_honoured_names_its_field_and_stores_nothing(shop):
    shop = await shop()
    remote = {"type": "image_url", "image_url": {"url": f"{shop.served.url}/cat.png"}}
    for param, messages, settings in [
        ("n", ["Hi"], {"n": 2}),
        ("logprobs", ["Hi"], {"logprobs": True}),
        ("modalities", ["Hi"], {"modalities": ["text", "audio"]}),
        ("tool_choice", ["Hi"], {"tool_choice": "required"}),
        ("response_format", ["Hi"], {"response_format": {"type": "json_object"}}),
        ("messages", [], {}),
        ("messages", [" "], {}),
        ("messages", ["Hi", "Hello"], {}),
        ("messages[0].role", [{"role": "root", "content": "Hi"}], {}),
        ("messages[0].content", [user([{"type": "input_audio"}])], {}),
        ("messages[0].content", [user([remote])], {}),
    ]:
        with pytest.raises(sdk.BadRequestError) as raised:
            await shop.ask(*messages, **settings)
        assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")
    body = {"messages": [user("Hi")] * 10_001}
    assert (await shop.served.post("/v1/chat/completions", body, user="ann")).status == 413
    assert await shop.runner.store.sessions() == []
