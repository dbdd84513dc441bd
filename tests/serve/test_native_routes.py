"""The routes under /sessions, on a real server."""

import asyncio
import base64
import json
from dataclasses import make_dataclass
from functools import partial
from urllib.parse import unquote

import jsonschema
import pytest
from serve_rig import by_header, serving
from service_rig import SECRET, path_of, refusal, say, settled, shop_served, texts

import tallyloop as tl
from tallyloop.serve import Identity, RequestLimits, create_app
from tallyloop.serve.attachments import File, user_message
from tallyloop.serve.caller import Caller
from tallyloop.serve.decisions import Decision
from tallyloop.serve.drafts import SentText
from tallyloop.testing import ScriptedModel

PNG = b"\x89PNG\r\n\x1a\n" + b"\0" * 20
MESSAGES = "/sessions/s/messages"
DECISIONS = "/sessions/s/decisions"


def encoded(data):
    return base64.b64encode(data).decode()


async def test_a_message_is_answered_once_and_its_events_resume_from_any_id(any_db):
    async with shop_served(any_db) as (shop, served):
        first = await served.post(MESSAGES, {"text": "hello", "key": "k"})
        again = await served.post(MESSAGES, {"text": "hello"}, headers={"Idempotency-Key": "k"})
        assert (first.status, again.status, again.json["id"]) == (202, 202, first.json["id"])
        session = await settled(served, "s")
        assert (session["status"], session["submissions"]) == ("finished", [])
        assert texts(session) == ["hello", "You said hello"] and len(shop.model.requests) == 1
        assert "events" not in session
        listed = (await served.get("/sessions")).json["sessions"]
        assert [(each["id"], each["status"]) for each in listed] == [("s", "finished")]

        async with served.stream("/sessions/s/events") as stream:
            assert stream.headers["Content-Type"].startswith("text/event-stream")
            events = await stream.until("run_stopped")
            assert stream.last_id == events[-1]["id"]
        for place, event in enumerate(events[:-1], 1):
            path = f"/sessions/s/events?after={events[0]['id']}"
            async with served.stream(path, headers={"Last-Event-ID": event["id"]}) as stream:
                assert await stream.until("run_stopped") == events[place:]

        async with served.stream(f"/sessions/s/events?after={session['last_event_id']}") as stream:
            await served.post(MESSAGES, {"text": "more"})
            events = await stream.until("run_stopped")
        assert (events[0]["text"], events[-1]["text"]) == ("more", "You said more")


async def test_a_session_with_a_queued_message_does_not_look_finished(db):
    async with shop_served(db) as (_, served):
        await say(served, "s", "hello")
        await say(served, "other", "hello")
        await tl.Runner(None, store=db, name="unattended").submit("later", session="s")
        session = (await served.get("/sessions/s")).json
        assert (session["status"], len(session["submissions"])) == ("queued", 1)
        for status, expected in (("queued", "s"), ("finished", "other")):
            listed = (await served.get(f"/sessions?status={status}")).json["sessions"]
            assert [(each["id"], each["status"]) for each in listed] == [(expected, status)]


async def test_a_busy_session_queues_rejects_fills_up_cancels_and_resumes(db):
    async with shop_served(db, limits=RequestLimits(max_waiting=1)) as (shop, served):
        await served.post(MESSAGES, {"text": "work"})
        await shop.is_working.wait()
        assert (await served.get("/sessions/s")).json["status"] == "running"
        assert (await served.post(MESSAGES, {"text": "no", "if_busy": "reject"})).status == 409
        assert (await served.post(MESSAGES, {"text": "next", "key": "k"})).status == 202
        full = await served.post(MESSAGES, {"text": "too many"})
        assert full.status == 429 and int(full.headers["Retry-After"]) > 0

        [queued] = (await served.post("/sessions/s/cancel", {"key": "k"})).json["submissions"]
        assert (queued["key"], queued["status"]) == ("k", "cancelled")
        assert (await served.post("/sessions/s/cancel")).status == 200
        assert (await settled(served, "s"))["status"] == "cancelled"
        assert (await served.post("/sessions/s/resume")).status == 200
        assert (await settled(served, "s"))["status"] == "finished"


async def test_a_message_replaces_an_earlier_one(db):
    async with shop_served(db) as (_, served):
        first = (await say(served, "s", "one"))["messages"][0]["id"]
        edit = {"text": "two", "replaces": first, "key": "k"}
        sent = await served.post(MESSAGES, edit)
        session = await settled(served, "s")
        assert texts(session) == ["two", "You said two"]
        assert (await served.post(MESSAGES, edit)).json["id"] == sent.json["id"]
        for path, id in (
            (MESSAGES, first),
            (MESSAGES, session["messages"][1]["id"]),
            ("/sessions/new/messages", first),
        ):
            refused = await served.post(path, {"text": "three", "replaces": id})
            assert refusal(refused) == (422, "replaces")


async def test_null_for_an_optional_field_counts_as_absent(db):
    async with shop_served(db) as (shop, served):
        nothing = dict.fromkeys(["text", "key", "if_busy", "files", "replaces"])
        file = {"data": encoded(b"a,b"), "media_type": None, "name": None}
        for given in ({"files": [file]}, {"text": "twice"}):
            assert (await served.post(MESSAGES, nothing | given)).status == 202
        calls = (await settled(served, "s"))["pending"]
        nothing = dict.fromkeys(["approve", "arguments", "reason", "result", "error"])
        for call, approve in [*zip(calls, (True, False), strict=True)] * 2:
            decision = nothing | {"call": call["id"], "approve": approve}
            assert (await served.post(DECISIONS, decision)).status == 200
        await settled(served, "s")
        [call] = (await say(served, "s", "locate"))["pending"]
        assert (await served.post(DECISIONS, nothing | {"call": call["id"]})).status == 200
        assert shop.paid == [1]


async def test_a_session_says_why_its_last_message_got_no_answer(db):
    class Screen(tl.Hooks):
        def on_input(self, message, context):
            if message.text == "forbidden":
                raise tl.Blocked("Not that.")

    settings = {"hooks": [Screen()], "limits": tl.Limits(max_rounds=1)}
    async with shop_served(db, settings) as (_, served):
        assert (await say(served, "paused", "pay"))["last_ended"] is None
        failed = (await say(served, "s", "fail"))["last_ended"]
        assert failed["status"] == "failed" and failed["error"] and SECRET not in str(failed)
        blocked = (await say(served, "s", "forbidden"))["last_ended"]
        assert (blocked["blocked"], blocked["error"]) == (True, "Not that.")
        assert "round" in (await say(served, "s", "crash"))["last_ended"]["limit"]


async def test_a_repeated_decision_succeeds_at_once_and_a_conflicting_one_is_refused(db):
    async with shop_served(db) as (shop, served):
        [call] = (await say(served, "s", "pay and work"))["pending"]
        assert (call["name"], call["wait"]) == ("pay", "approval")
        approval = {"call": call["id"], "approve": True, "arguments": {"cents": 7}}
        wrong = await served.post(DECISIONS, approval | {"arguments": {"cents": "many"}})
        assert refusal(wrong) == (422, "arguments")

        async def check_repeats():
            assert (await served.post(DECISIONS, approval)).status == 200
            for other in (
                approval | {"arguments": {"cents": 8}},
                {"call": call["id"], "approve": False},
                {"call": call["id"], "result": "Paid."},
                {"call": "stale", "approve": True},
            ):
                assert (await served.post(DECISIONS, other)).json["error"]["code"] == "conflict"

        twins = await asyncio.gather(*(served.post(DECISIONS, approval) for _ in range(4)))
        assert [each.status for each in twins] == [200] * 4
        await shop.is_working.wait()
        await check_repeats()
        shop.may_finish.set()
        await settled(served, "s")
        await say(served, "s", "hello")
        await check_repeats()
        assert (await served.post(DECISIONS, approval)).json["id"] == twins[0].json["id"]
        assert shop.paid == [7]


@pytest.mark.parametrize("result", ["Lyon", {"city": "Lyon"}, None])
async def test_a_client_supplies_a_result_and_may_repeat_it(db, result):
    async with shop_served(db) as (_, served):
        [call] = (await say(served, "s", "locate"))["pending"]
        for _ in range(2):
            answer = await served.post(DECISIONS, {"call": call["id"], "result": result})
            assert answer.status == 200
            assert (await settled(served, "s"))["messages"][2]["status"] == "ok"
        assert (await served.post(DECISIONS, {"call": call["id"], "result": "Paris"})).status == 409


async def test_a_typed_answer_is_given_as_plain_json(db):
    booked, declined = (make_dataclass(name, [("ref", str)]) for name in ("Booked", "Declined"))
    text = 'Sure:\n```json\n{"value": {"Declined": {"ref": "B1"}}}\n```'
    config = tl.AgentConfig(ScriptedModel([text]), output=booked | declined)
    async with serving(create_app(tl.Runner(partial(tl.Session, config), store=db))) as served:
        body = {"text": "Book.", "key": "k"}
        assert (await served.post(MESSAGES, body)).json["output"] is None
        ended = (await settled(served, "s"))["last_ended"]
        assert (ended["output"], ended["output_member"]) == ({"ref": "B1"}, "Declined")
        assert ended["text"] == text
        assert (await served.post(MESSAGES, body)).json == ended


async def test_several_decisions_are_made_together_under_the_deciders_name(db):
    async with shop_served(db, authenticate=by_header) as (shop, served):
        first, second = (await say(served, "s", "twice", user="ann"))["pending"]
        service = served.server.config.app.state.service
        caller = Caller(service, None, Identity({"user": "ann"}, name="Ann's manager"))
        await caller.decide("s", Decision(first["id"], False), Decision(second["id"], True))
        await settled(served, "s", user="ann")
        assert shop.paid == [2]
        assert [each.by for each in await shop.store.decisions("s")] == ["Ann's manager"] * 2


async def test_files_are_images_or_text_and_nothing_is_fetched(db):
    limits = RequestLimits(max_files=3, max_file_bytes=100)
    async with shop_served(db, limits=limits) as (shop, served):
        files = [
            {"data": f"data:image/png;base64,{encoded(PNG)}"},
            {"data": encoded("café".encode()), "media_type": "text/csv", "name": "a.csv"},
            {"data": "data:,two%20words"},
        ]
        assert (await served.post(MESSAGES, {"text": "see", "files": files})).status == 202
        message = (await settled(served, "s"))["messages"][0]
        assert message["attachments"] == [{"media_type": "image/png", "data": encoded(PNG)}]
        assert "a.csv:\ncafé" in message["text"] and "two words" in message["text"]

        for file, status in (
            ({"data": f"{served.url}/healthz"}, 422),
            ({"data": "é"}, 422),
            ({"data": encoded(b"not one"), "media_type": "application/pdf"}, 415),
            ({"data": encoded(b"not one"), "media_type": "image/png"}, 415),
            ({"data": encoded(b"\xff\xfe"), "media_type": "text/plain"}, 415),
            ({"data": encoded(b"x" * 101)}, 413),
        ):
            assert refusal(await served.post(MESSAGES, {"files": [file]})) == (status, "files[0]")
        assert refusal(await served.post(MESSAGES, {"files": files * 2})) == (413, "files")
        assert len(await shop.runner.submissions("s")) == 1


@pytest.mark.parametrize("data", ["a%20b%c3%A9 é", "%%41%4%zz%", "\\x41\\%41%5Cn\\\n\\"])
def test_a_data_url_may_be_percent_encoded(data):
    message = user_message("", [File(f"data:,{data}")], RequestLimits())
    assert message.text.endswith(f":\n{unquote(data)}")


async def test_a_bad_request_names_its_field_and_stores_nothing(db):
    async with shop_served(db) as (shop, served):
        await say(served, "s", "hello")
        for path, body, field in (
            (MESSAGES, {"text": 3}, "text"),
            (MESSAGES, {"text": " "}, "text"),
            (MESSAGES, {"text": "a", "if_busy": "maybe"}, "if_busy"),
            (MESSAGES, {"text": "a", "if_busy": "x" * 1000}, "if_busy"),
            (MESSAGES, {"text": "a", "if_busy": "steer", "replaces": "m"}, "replaces"),
            (MESSAGES, {"text": "a", "key": "\n"}, "key"),
            (MESSAGES, {"text": "a", "labels": {"user": "bob"}}, "labels"),
            (MESSAGES, {"text": "a", "role": "system"}, "role"),
            (MESSAGES, {"files": [{}]}, "files[0].data"),
            (MESSAGES, [], None),
            ("/sessions/%00/messages", {"text": "a"}, "id"),
            (DECISIONS, {"approve": True}, "call"),
            (DECISIONS, {"call": "c"}, "approve"),
            (DECISIONS, {"call": "c", "approve": True, "result": 1}, "approve"),
            (DECISIONS, {"call": "c", "approve": False, "arguments": {}}, "arguments"),
            (DECISIONS, {"call": "c", "approve": True, "by": "the boss"}, "by"),
            ("/sessions/s/cancel", {"key": ""}, "key"),
        ):
            assert refusal(await served.post(path, body)) == (422, field), body
        for path, field in (
            ("/sessions?limit=0", "limit"),
            ("/sessions?limit=many", "limit"),
            ("/sessions?status=lost", "status"),
            (f"/sessions?q={'x' * 1001}", "q"),
            ("/sessions/s?events=perhaps", "events"),
            ("/sessions/s/events?after=nonsense", "after"),
            ("/sessions/s/events?after=9999", "after"),
        ):
            assert refusal(await served.get(path)) == (422, field), path
        # A quadratic search of this name for the field's path would take minutes.
        assert refusal(await served.post(MESSAGES, {" - at `$" * 100_000 + "\n": 1}))[0] == 422
        deep = b'{"call": "c", "result": %b}' % (b"[" * 100_000 + b"]" * 100_000)
        for data in (b"{", b"", b'{"call": "\xff"}', b'{"call": "c", "result": NaN}', deep):
            headers = {"Content-Type": "application/json"}
            assert refusal(await served.post(DECISIONS, data=data, headers=headers)) == (400, None)
        assert refusal(await served.get("/nowhere")) == (404, None)
        assert refusal(await served.get(MESSAGES)) == (405, None)
        assert refusal(await served.get("/sessions/unused/events")) == (404, None)
        assert len(await shop.runner.submissions("s")) == 1


async def test_lone_surrogates_and_nul_come_back_as_they_were_stored(db):
    text = "a\ud83d b\0 c\u2028\r\n\ndata: x"
    async with shop_served(db) as (_, served):
        assert texts(await say(served, "s", text)) == [text, f"You said {text}"]
        async with served.stream("/sessions/s/events") as stream:
            assert (await stream.until("run_stopped"))[-1]["text"] == f"You said {text}"
        assert (await served.get("/sessions?q=%00")).json["sessions"][0]["id"] == "s"


async def everything_shown(served, text):
    """Return all that a client can read of a new session whose message is `text`."""
    await say(served, text, text)
    async with served.stream(path_of(text, "/events")) as stream:
        events = await stream.until("run_stopped")
    body = {"text": text, "key": events[0]["submission"]}
    whole = await served.get(path_of(text, "?events=true"))
    [submission] = await served.server.config.app.state.service.scheduler.submissions(text)
    repeat = await served.post(path_of(text, "/messages"), body | {"key": submission.key})
    assert repeat.json["id"] == submission.id
    return events[-1], json.dumps(events) + whole.text + repeat.text


async def test_v3_clients_never_read_a_providers_error_or_a_tools_exception(db):
    settings = {"limits": tl.Limits(max_seconds=100)}
    async with shop_served(db, settings) as (shop, served):
        stopped, shown = await everything_shown(served, "fail")
        assert (stopped["status"], stopped["error_kind"]) == ("failed", "auth") and stopped["error"]
        assert SECRET not in shown and SECRET in (await shop.runner.submissions("fail"))[0].error
        _, shown = await everything_shown(served, "crash")
        assert SECRET not in shown and "The tool failed." in shown
        stopped, shown = await everything_shown(served, "wait")
        assert "max_seconds" in stopped["limit"] and SECRET not in shown


async def test_a_hooks_reason_is_shown_and_tool_errors_are_if_asked_for(db):
    class Polite(tl.Hooks):
        def on_input(self, message, context):
            if message.text == "rude":
                raise tl.Blocked("Please be polite.")

    async with shop_served(db, {"hooks": [Polite()]}, show_tool_errors=True) as (_, served):
        assert SECRET in (await everything_shown(served, "crash"))[1]
        await served.post(MESSAGES, {"text": "rude"})
        async with served.stream("/sessions/s/events") as stream:
            assert (await stream.until("submission_ended"))[-1]["error"] == "Please be polite."


async def test_the_openapi_description_has_every_native_route_and_fits_their_answers(db):
    async with shop_served(db) as (_, served):
        description = (await served.get("/openapi.json")).json
        routes = {route.path for route in served.server.config.app.routes}
        assert {path for path in routes if path.startswith("/sessions")} < set(description["paths"])

        def check(method, path, status, value):
            [content] = description["paths"][path][method]["responses"][status]["content"].values()
            jsonschema.validate(
                value, content["schema"] | {"components": description["components"]}
            )

        sent = await served.post(MESSAGES, {"text": "pay"})
        check("post", "/sessions/{id}/messages", "202", sent.json)
        [call] = (await settled(served, "s"))["pending"]
        check("get", "/sessions/{id}", "200", (await served.get("/sessions/s?events=true")).json)
        decided = await served.post(DECISIONS, {"call": call["id"], "approve": True})
        check("post", "/sessions/{id}/decisions", "200", decided.json)
        check("get", "/sessions/{id}", "200", await settled(served, "s"))
        check("get", "/sessions", "200", (await served.get("/sessions")).json)
        check("get", "/sessions/{id}", "default", (await served.get("/sessions/unused")).json)
        with pytest.raises(jsonschema.ValidationError):
            check("get", "/sessions", "200", sent.json)


def test_sent_text_is_completed_or_retracted():
    sent = SentText()
    assert [sent.add("Hi \ud83d"), sent.add("\ude00")] == ["Hi ", "😀"]
    assert sent.finish("Hi 😀!") == (False, "!")
    assert sent.finish("Unsent") == (False, "Unsent")
    sent.add("Hello")
    assert sent.finish("Help") == (True, "Help")
    sent.add("Hello")
    assert (sent.discard(), sent.discard()) == (True, False)


@pytest.mark.parametrize("stated", ["application/vnd.ms-excel", "video/mp2t", "image/svg+xml"])
def test_a_text_file_is_known_by_its_content(stated):
    message = user_message("", [File(encoded("é,b".encode()), stated)], RequestLimits())
    assert message.text.endswith("é,b")
