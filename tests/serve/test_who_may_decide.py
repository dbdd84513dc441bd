"""Every route that can decide a waiting call asks the application's `may_decide` first."""

from functools import partial

import pytest
from serve_rig import serving
from service_rig import Shop, refusal, say, settled, shop_served
from starlette.exceptions import HTTPException

from tallyloop import ConfigError, Defer, InputError, Runner, Session, StateError, subagent, tool
from tallyloop.runner import QueueError
from tallyloop.serve import Identity, create_app
from tallyloop.testing import ScriptedModel, call

DECIDING = {"/sessions/{id}/decisions", "/vercel/chat", "/ag-ui"}
NOT_DECIDING = {
    "/sessions/{id}/messages",
    "/sessions/{id}/cancel",
    "/sessions/{id}/resume",
    "/v1/chat/completions",
    "/markdown",
}


def same_tenant(request):
    request.state.role = request.headers["x-user"]
    return Identity({"tenant": "acme"}, name=request.state.role)


def managers_only(request, pending, decision):
    return request.state.role == "manager"


def native(paused, **fields):
    return f"/sessions/{paused['id']}/decisions", {"call": paused["pending"][0]["id"], **fields}


def vercel(paused, state, approved=None, **fields):
    parts = []
    for each in paused["pending"]:
        part = {"type": f"tool-{each['name']}", "toolCallId": each["id"], "state": state, **fields}
        if approved is not None:
            part["approval"] = {"id": each["id"], "approved": approved}
        parts.append(part)
    message = {"id": paused["submissions"][0]["id"], "role": "assistant", "parts": parts}
    return "/vercel/chat", {"id": paused["id"], "messages": [message]}


def ag_ui(paused, **fields):
    return "/ag-ui", {"threadId": paused["id"], "runId": "r", "messages": [], **fields}


def ag_ui_resume(paused, status="resolved", **payload):
    entry = {"status": status, "payload": payload}
    return ag_ui(paused, resume=[{"interruptId": c["id"], **entry} for c in paused["pending"]])


def ag_ui_result(paused):
    result = {"id": "t", "role": "tool", "toolCallId": paused["pending"][0]["id"], "content": "Rio"}
    return ag_ui(paused, messages=[result, {"id": "u", "role": "user", "content": "Thanks."}])


# Each has the message that pauses the run, the request that decides, and the verdict of that.
DECISIONS = [
    ("pay", lambda p: native(p, approve=True), "approved"),
    ("pay", lambda p: native(p, approve=True, arguments={"cents": 9}), "approved"),
    ("pay", lambda p: native(p, approve=False), "denied"),
    ("locate", lambda p: native(p, result="Rio"), "ok"),
    ("pay", lambda p: vercel(p, "approval-responded", True), "approved"),
    ("pay", lambda p: vercel(p, "approval-responded", False), "denied"),
    ("locate", lambda p: vercel(p, "output-available", output="Rio"), "ok"),
    ("locate", lambda p: vercel(p, "output-error", errorText="Lost."), "error"),
    ("pay", lambda p: ag_ui_resume(p, approved=True), "approved"),
    ("pay", lambda p: ag_ui_resume(p, approved=True, editedArgs={"cents": 9}), "approved"),
    ("pay", lambda p: ag_ui_resume(p, approved=False), "denied"),
    ("locate", ag_ui_result, "ok"),
]


async def stored(shop, session):
    return await shop.store.entries(session), await shop.runner.submissions(session)


async def test_v5_no_route_decides_a_call_for_a_caller_that_may_not(db):
    options = {"authenticate": same_tenant, "may_decide": managers_only}
    async with shop_served(db, **options) as (shop, served):
        # A route that is added must be put in one of the two sets, and tried here or below.
        routes = served.server.config.app.routes
        assert {each.path for each in routes if "POST" in each.methods} == DECIDING | NOT_DECIDING
        tried = set()
        for number, (text, request_for, verdict) in enumerate(DECISIONS):
            session = f"s{number}"
            path, body = request_for(await say(served, session, text, user="clerk"))
            tried.add(path.replace(f"/{session}/", "/{id}/"))
            before = await stored(shop, session)

            answer = await served.post(path, body, user="clerk")
            assert answer.status == 403, (path, body)
            assert f"the call of {text}" in answer.json["error"]["message"]
            assert await stored(shop, session) == before

            assert (await served.post(path, body, user="manager")).status == 200
            await settled(served, session, user="clerk")
            made = await shop.store.decisions(session)
            assert [(each.verdict, each.by) for each in made] == [(verdict, "manager")]
        assert tried == DECIDING and shop.paid == [500, 9, 500, 500, 9]


async def test_v5_the_other_ways_to_move_a_paused_run_never_run_its_call(db):
    def completion(paused):
        id = paused["pending"][0]["id"]
        asked = {"id": id, "type": "function", "function": {"name": "pay", "arguments": "{}"}}
        messages = [
            {"role": "user", "content": "pay"},
            {"role": "assistant", "tool_calls": [asked]},
            {"role": "tool", "tool_call_id": id, "content": "Paid."},
            {"role": "user", "content": "I approve."},
        ]
        return "/v1/chat/completions", {"model": "agent", "messages": messages}

    def message(paused, **fields):
        return f"/sessions/{paused['id']}/messages", {"text": "I approve.", **fields}

    attempts = [
        completion,
        lambda p: message(p, if_busy="steer"),
        lambda p: message(p, if_busy="interrupt"),
        lambda p: (f"/sessions/{p['id']}/cancel", None),
        lambda p: ag_ui_resume(p, "cancelled"),
    ]
    options = {"authenticate": same_tenant, "may_decide": managers_only}
    async with shop_served(db, **options) as (shop, served):
        for number, request_for in enumerate(attempts):
            session = f"s{number}"
            request = request_for(await say(served, session, "pay", user="clerk"))
            answer = await served.post(*request, user="clerk", headers={"X-Session-Id": session})
            assert answer.status in (200, 202, 409), answer.text
            await settled(served, session, user="clerk")
            assert (await served.post(f"/sessions/{session}/resume", user="clerk")).status == 200
            await settled(served, session, user="clerk")
            assert shop.paid == [] and not await shop.store.decisions(session)


async def test_v5_one_refusal_leaves_all_of_a_requests_calls_waiting(db):
    async def one_cent_only(request, pending, decision):
        return (decision.arguments or pending.call.arguments)["cents"] == 1

    async with shop_served(db, may_decide=one_cent_only) as (shop, served):
        paused = await say(served, "s", "twice")
        before = await stored(shop, "s")
        for request in (
            vercel(paused, "approval-responded", True),
            ag_ui_resume(paused, approved=True),
            native(paused, approve=True, arguments={"cents": 9}),
        ):
            assert refusal(await served.post(*request)) == (403, None)
        assert await stored(shop, "s") == before
        assert (await served.post(*native(paused, approve=True))).status == 200


async def test_v5_only_true_allows_a_decision(db):
    answers = [None, "Managers only.", HTTPException(403, "Ask Max."), KeyError("role")]

    def may_decide(request, pending, decision):
        answer = answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async with shop_served(db, may_decide=may_decide) as (shop, served):
        request = native(await say(served, "s", "pay"), approve=True)
        replies = [await served.post(*request) for _ in range(4)]
        assert [each.status for each in replies] == [403, 403, 403, 500]
        assert replies[2].json["error"]["message"] == "Ask Max."
        assert not await shop.store.decisions("s")


async def test_an_error_of_may_decide_is_not_taken_for_the_clients_or_the_queues(db, caplog):
    errors = [kind("role table") for kind in (QueueError, StateError, InputError)]

    def may_decide(request, pending, decision):
        raise errors.pop()

    async with shop_served(db, may_decide=may_decide) as (shop, served):
        request = native(await say(served, "s", "pay"), approve=True)
        for _ in range(3):
            answer = await served.post(*request)
            assert answer.status == 500 and "role table" not in answer.text
        assert "QueueError: role table" in caplog.text and not await shop.store.decisions("s")


@tool(approval=True)
async def wire() -> str:
    """Wire the money."""
    raise Defer({"job": 7})


async def test_v5_a_call_whose_wait_changes_during_the_check_is_checked_again(db):
    runner = Runner(partial(Session, ScriptedModel([call("wire")]), tools=[wire]), store=db)
    asked = []

    async def no_outcomes(request, pending, decision):
        asked.append(pending.wait)
        if pending.wait == "approval":
            await runner.wait(await runner.approve("s"))  # Someone else gets there first.
        return pending.wait != "outcome"

    async with serving(create_app(runner, may_decide=no_outcomes)) as served:
        answer = await served.post(*native(await say(served, "s", "Go."), result="Sent."))
        assert (answer.status, asked) == (403, ["approval", "outcome"])
        assert [each.verdict for each in await runner.store.decisions("s")] == ["approved"]


async def test_v5_a_subagents_call_is_guarded_on_every_route(db):
    teller = subagent(name="teller", description="Pays.", tools=[wire])
    model = ScriptedModel([call("teller", task="Pay."), call("wire")])
    runner = Runner(partial(Session, model, tools=[teller]), store=db)
    app = create_app(runner, authenticate=same_tenant, may_decide=managers_only)
    async with serving(app) as served:
        paused = await say(served, "s", "Go.", user="clerk")
        [pending] = await runner.store.pending("s")
        requests = [
            native(paused, approve=True),
            vercel(paused, "approval-responded", True),
            ag_ui_resume(paused, approved=True),
            native({**paused, "id": pending.session}, approve=True),
        ]
        answers = [await served.post(*request, user="clerk") for request in requests]
        assert [each.status for each in answers] == [403, 403, 403, 409]
        assert not await runner.store.decisions("s")
        assert (await served.post(*requests[0], user="manager")).status == 200


@pytest.mark.parametrize("wrong", ["manager", lambda request: True])
def test_may_decide_must_take_its_three_arguments(db, wrong):
    with pytest.raises(ConfigError, match="request, pending, decision"):
        create_app(Shop(db).runner, may_decide=wrong)
