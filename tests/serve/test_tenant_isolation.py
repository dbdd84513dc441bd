"""No route lets one tenant reach another's session, or learn that it exists."""

import json
import re
from urllib.parse import quote

from serve_rig import by_header
from service_rig import path_of, refusal, say, settled, shop_served, texts

import tallyloop as tl
from tallyloop.testing import ScriptedModel

PRIVATE = "ann's private matter"
# These need no credentials, so they must hold no data.
PUBLIC = {"GET /", "GET /static/{name}", "GET /healthz"}


def probes(session, call, run, event, message):
    """Return, for each route, requests that aim at a session: a path, a body and headers."""
    here = path_of(session)
    hello = {"id": "ann's key", "role": "user", "content": "hello"}
    said = {"id": "ann's key", "role": "user", "parts": [{"type": "text", "text": "hello"}]}
    approval = {"id": call, "approved": True}
    part = {"type": "tool-pay", "toolCallId": call, "state": "approval-responded"}
    approved = {"id": run, "role": "assistant", "parts": [part | {"approval": approval}]}
    thread = {"threadId": session, "runId": "r", "messages": []}
    resume = {"interruptId": call, "status": "resolved", "payload": {"approved": True}}
    completion = {"model": "agent", "messages": [{"role": "user", "content": "hello"}]}
    key, retry = {"Idempotency-Key": "ann's key"}, {"X-Stainless-Retry-Count": "1"}
    return {
        "GET /openapi.json": [("/openapi.json",)],
        "POST /markdown": [("/markdown", {"texts": [{"text": session}]})],
        "GET /sessions": [
            ("/sessions",),
            (f"/sessions?after={session}",),
            (f"/sessions?q={session}",),
            ("/sessions?q=private",),
            ("/sessions?status=paused",),
        ],
        "GET /sessions/{id}": [(here,), (f"{here}?events=true",)],
        "GET /sessions/{id}/events": [(f"{here}/events",), (f"{here}/events?after={event}",)],
        "POST /sessions/{id}/messages": [
            (f"{here}/messages", {"text": "hello", "key": "ann's key", "if_busy": "interrupt"}),
            (f"{here}/messages", {"text": "hello", "if_busy": "reject"}),
            (f"{here}/messages", {"text": "hello", "if_busy": "steer"}),
            (f"{here}/messages", {"text": "hello", "replaces": message}),
        ],
        "POST /sessions/{id}/decisions": [
            (f"{here}/decisions", {"call": call, "approve": True}),
            (f"{here}/decisions", {"call": call, "result": "Paid."}),
        ],
        "POST /sessions/{id}/cancel": [(f"{here}/cancel",)],
        "POST /sessions/{id}/resume": [(f"{here}/resume",)],
        "GET /vercel/chat/{id}": [(f"/vercel/chat/{session}",)],
        "GET /vercel/chat/{id}/stream": [(f"/vercel/chat/{session}/stream",)],
        "POST /vercel/chat": [
            ("/vercel/chat", {"id": session, "messages": [said]}),
            ("/vercel/chat", {"id": session, "messages": [said], "trigger": "regenerate-message"}),
            ("/vercel/chat", {"id": session, "messages": [approved]}),
        ],
        "POST /ag-ui": [
            ("/ag-ui", thread),
            ("/ag-ui", thread | {"messages": [hello]}),
            ("/ag-ui", thread | {"resume": [resume]}),
            ("/ag-ui", thread | {"resume": [{"interruptId": call, "status": "cancelled"}]}),
        ],
        "GET /v1/models": [("/v1/models",)],
        "POST /v1/chat/completions": [
            ("/v1/chat/completions", completion, {"X-Session-Id": session, **key}),
            ("/v1/chat/completions", completion, {"X-OpenWebUI-Chat-Id": session, **retry}),
        ],
    }


def routes_of(app):
    for route in app.routes:
        methods = getattr(route, "methods", None) or {"GET"}
        yield from (f"{method} {route.path}" for method in methods - {"HEAD"})


async def seen_by(served, user, method, path, body=None, headers=None):
    """Return a status and a body. A stream that never ends is not read."""
    async with served._open(method, path, body, user=user, headers=headers) as response:
        is_endless = response.status == 200 and "/events" in path
        return response.status, "" if is_endless else await response.text()


def without_chance(text, session):
    """Remove what differs between any two sessions: their ids, new ids and times."""
    text = re.sub(r"\d{4}-\d\d-\d\dT[\d:.]+Z|(?<=\"created\":)\d+", "TIME", text)
    return re.sub(r"[0-9a-v]{21,}", "ID", text.replace(session, "SESSION"))


async def test_v1_no_route_leads_to_another_tenants_session(db):
    async with shop_served(db, authenticate=by_header) as (shop, served):
        body = {"text": f"delegate {PRIVATE}", "key": "ann's key"}
        await served.post("/sessions/ann-chat/messages", body, user="ann")
        await settled(served, "ann-chat", user="ann")
        anns = await say(served, "ann-chat", f"pay {PRIVATE}", user="ann")
        subagent = anns["messages"][1]["tool_calls"][0]["id"]
        call, run = anns["pending"][0]["id"], anns["submissions"][0]["id"]
        known = call, run, anns["last_event_id"], anns["messages"][0]["id"]
        asked = len(shop.model.requests)
        before = [await shop.store.entries(each) for each in ("ann-chat", subagent)]
        submitted = await shop.runner.submissions("ann-chat")

        # A route that is added must be given its probes.
        assert set(routes_of(served.server.config.app)) == {*probes("", *known), *PUBLIC}
        for route in probes("", *known):
            method = route.split()[0]
            for number, probe in enumerate(probes("ann-chat", *known)[route]):
                assert (await seen_by(served, None, method, *probe))[0] == 401, route
                foreign = {"Origin": "https://other.test"}
                answer = await served.request(method, *probe[:2], user="ann", headers=foreign)
                assert answer.status == 403, route
                answers = []
                for target in ("ann-chat", subagent, f"unused-{len(await shop.store.sessions())}"):
                    user = f"{route} {number} {len(answers)}"
                    probe = probes(target, *known)[route][number]
                    status, text = await seen_by(served, user, method, *probe)
                    assert "private" not in text and "~" not in text, route
                    # A probe that is refused as malformed would show nothing.
                    is_well_formed = status in (200, 202, 204, 404, 409)
                    assert is_well_formed or "names no message" in text, (route, text)
                    answers.append((status, comparable(route, without_chance(text, target))))
                assert answers[0] == answers[1] == answers[2], (route, number)

        assert [await shop.store.entries(each) for each in ("ann-chat", subagent)] == before
        assert await shop.runner.submissions("ann-chat") == submitted and shop.paid == []
        for request in shop.model.requests[asked:]:
            assert PRIVATE not in str(request.messages)


async def test_a_completion_is_never_placed_in_another_tenants_conversation(db):
    body = {"model": "agent", "messages": [{"role": "user", "content": "hello"}]}
    retry = {"Idempotency-Key": "k", "X-Stainless-Retry-Count": "1"}
    async with shop_served(db, authenticate=by_header) as (shop, served):
        for user in ("ann", "bob"):
            answer = await served.post("/v1/chat/completions", body, user=user, headers=retry)
            assert answer.status == 200 and "~" not in answer.headers["X-Session-Id"]
        assert sorted(row.labels["user"] for row in await shop.store.calls()) == ["ann", "bob"]


def comparable(route, text):
    """Remove what depends on how far a run had come when its answer was written."""
    if text.startswith("data:"):
        return text.removesuffix("data: [DONE]\n\n").rpartition("data:")[2]
    if route == "POST /sessions/{id}/messages" and '"waits_for"' in text:
        return json.loads(text) | {"waits_for": None}
    return text


async def test_two_tenants_with_one_id_each_see_only_their_own_under_that_id(any_db):
    ids = ["s", "a/events", "100%2F", "../x", "two words?", "née 😀", "x" * 231]
    async with shop_served(any_db, authenticate=by_header) as (shop, served):
        for user in ("ann", "bob"):
            for id in ids:
                session = await say(served, id, user, user=user)
                assert (session["id"], texts(session)) == (id, [user, f"You said {user}"])
        listed, after = [], ""
        while after is not None:
            page = (await served.get(f"/sessions?limit=2&after={quote(after)}", user="bob")).json
            listed += [(each["id"], each["title"]) for each in page["sessions"]]
            after = page["next"]
        assert sorted(listed) == sorted((id, "bob") for id in ids)
        assert {row.labels["user"] for row in await shop.store.calls("s")} == {"ann"}


async def test_an_alias_never_shows_and_cannot_be_probed(db):
    async with shop_served(db, authenticate=by_header) as (shop, served):
        await say(served, "s", "hello", user="ann")
        [call] = (await say(served, "s", "pay", user="bob"))["pending"]
        [alias] = [each.id for each in await shop.store.sessions(labels={"user": "bob"})]
        suffix = alias.removeprefix("s")
        assert suffix.startswith("~")

        for user in ("ann", "bob"):
            for id in (alias, f"unused{suffix}", "x" * 232, ".."):
                assert (await served.get(path_of(id), user=user)).status == 404
                posted = await served.post(path_of(id, "/messages"), {"text": "a"}, user=user)
                assert refusal(posted) == (422, "id")
        for search in ("~", "s~", suffix[3:12]):
            assert (await served.get(f"/sessions?q={search}", user="bob")).json["sessions"] == []

        await served.post(
            "/sessions/s/decisions", {"call": call["id"], "approve": True}, user="bob"
        )
        await settled(served, "s", user="bob")
        assert [each.by for each in await shop.store.decisions(alias)] == ["user=bob"]
        await served.post("/sessions/s/messages", {"text": "about ~5", "key": "k"}, user="bob")
        for path, body in (("messages", {"text": "b", "key": "k"}), ("cancel", {"key": "none"})):
            refused = await served.post(f"/sessions/s/{path}", body, user="bob")
            assert "Session s " in refused.text and "~" not in refused.text
        await settled(served, "s", user="bob")
        assert (await served.get("/sessions?q=~", user="bob")).json["sessions"][0]["id"] == "s"

        await tl.forget(shop.store, "s")
        assert texts(await say(served, "s", "still mine", user="bob"))[0] == "pay"
        await say(served, "s", "hello", user="cat")
        [cats] = (await served.get("/sessions", user="cat")).json["sessions"]
        assert cats["spent"]["calls"] == 1


async def test_a_search_finds_the_same_text_whether_or_not_its_session_has_an_alias(db):
    async with shop_served(db, authenticate=by_header) as (_, served):
        for user in ("ann", "bob"):
            await say(served, "caf\u00e9", "at the cafe\u0301~", user=user)
            found = await served.get("/sessions?q=caf%C3%A9~", user=user)
            assert [each["id"] for each in found.json["sessions"]] == ["caf\u00e9"]


async def test_a_caller_with_fewer_labels_can_use_every_session_that_it_lists(db):
    async def by_team(request):
        user = request.headers["x-user"]
        return {"team": "red"} if user == "boss" else {"team": "red", "user": user}

    long_id = "y" * 256
    await tl.Session(ScriptedModel(["Hi."]), id=long_id, store=db, labels={"team": "red"}).ask("a")
    await tl.Session(ScriptedModel(["Hi."]), id="nobody's", store=db).ask("a")
    async with shop_served(db, authenticate=by_team) as (_, served):
        await say(served, "s", "delegate", user="ann")
        await say(served, "s", "bob", user="bob")
        listed = (await served.get("/sessions", user="boss")).json["sessions"]
        assert sorted(each["title"] for each in listed) == ["a", "bob", "delegate"]
        for each in listed:
            session = await say(served, each["id"], "boss", user="boss")
            assert texts(session)[0] == each["title"]
        assert texts(await settled(served, "s", user="bob"))[-1] == "You said boss"
        assert (await served.get(path_of(long_id), user="ann")).status == 404
