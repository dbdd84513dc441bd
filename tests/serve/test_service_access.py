"""Who may reach the service, how much they may send, and what they see when it fails."""

import asyncio

import pytest
from serve_rig import by_header
from service_rig import SECRET, Shop, refusal, say, settled, shop_served, texts
from starlette.exceptions import HTTPException

import tallyloop as tl
from tallyloop.runner import QueueError
from tallyloop.serve import RequestLimits, create_app

TOKEN = "a-token-of-enough-length"
MESSAGES = "/sessions/s/messages"
# uvicorn believes this header from a proxy on loopback, and gives the application that address.
REMOTE = {"X-Forwarded-For": "192.0.2.1"}


async def status_with(served, headers, path="/sessions"):
    return (await served.get(path, headers=headers)).status


async def test_v2_without_credentials_only_this_machine_is_answered(db):
    async with shop_served(db) as (_, served):
        for host in ("localhost:8000", "LOCALHOST", "127.0.0.1", "[::1]:80"):
            assert await status_with(served, {"Host": host}) == 200
        for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com"):
            assert await status_with(served, {"Host": host}) == 421
        assert await status_with(served, REMOTE) == 403
    async with shop_served(db, allowed_hosts=["Chat.test"]) as (_, served):
        assert await status_with(served, {"Host": "chat.test:443"}) == 200
        assert await status_with(served, {"Host": "other.test"}) == 421
        assert await status_with(served, {"Host": "chat.test", **REMOTE}) == 403


async def test_a_token_admits_any_host_and_nothing_else_does(db):
    async with shop_served(db, token=TOKEN) as (_, served):
        elsewhere = {"Host": "example.com", **REMOTE}
        assert await status_with(served, {"Authorization": f"bearer {TOKEN}", **elsewhere}) == 200
        assert await status_with(served, elsewhere, "/healthz") == 200
        for wrong in ("", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer é"):
            answer = await served.get("/sessions", headers={"Authorization": wrong})
            assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")


async def test_v2_a_foreign_page_is_refused_unless_its_origin_is_named(db):
    named = "https://app.test"
    async with shop_served(db, allowed_origins=[named]) as (shop, served):
        for headers in (
            {"Origin": "https://other.test"},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"},
        ):
            for path in ("/sessions", "/healthz"):
                assert await status_with(served, headers, path) == 403
            assert (await served.post(MESSAGES, {"text": "a"}, headers=headers)).status == 403
        assert (await served.post(MESSAGES, data='{"text": "a"}')).status == 415
        assert await shop.store.sessions() == []

        link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
        assert await status_with(served, link, "/") != 403
        assert await status_with(served, {"Origin": served.url}) == 200
        asking = {"Origin": named, "Access-Control-Request-Method": "POST"}
        preflight = await served.request("OPTIONS", MESSAGES, headers=asking)
        refused = await served.post(MESSAGES, {}, headers={"Origin": named})
        assert (preflight.status, refused.status) == (200, 422)
        for answer in (preflight, refused):
            assert answer.headers["Access-Control-Allow-Origin"] == named


async def test_a_large_body_is_refused_before_it_has_all_arrived(db):
    async with shop_served(db, limits=RequestLimits(max_body_bytes=1000)) as (_, served):
        start = f"POST {MESSAGES} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        for rest in (
            "Content-Length: 1001\r\n\r\n",
            "Transfer-Encoding: chunked\r\n\r\n" + f"258\r\n{' ' * 600}\r\n" * 2,
        ):
            reader, writer = await asyncio.open_connection(*served.url[7:].split(":"))
            writer.write((start + rest).encode())
            assert b" 413 " in await reader.readline()
            writer.close()
            await writer.wait_closed()


async def test_a_tenants_listeners_are_bounded_and_freed_when_they_leave(db):
    limits = RequestLimits(max_listeners_per_tenant=1)
    async with shop_served(db, authenticate=by_header, limits=limits) as (_, served):

        async def listening(user):
            async with served.stream("/sessions/s/events", user=user) as stream:
                return stream.status

        for user in ("ann", "bob"):
            await say(served, "s", "hello", user=user)
        async with served.stream("/sessions/s/events", user="ann"):
            assert (await listening("ann"), await listening("bob")) == (429, 200)
        while await listening("ann") != 200:
            await asyncio.sleep(0.01)


async def test_authenticate_may_refuse_and_its_mistakes_admit_nobody(db, caplog):
    def authenticate(request):
        case = request.headers["x-user"]
        if case == "forbidden":
            raise HTTPException(403, "Your plan has ended.", {"X-Plan": "none"})
        if case == "unpaid":
            raise HTTPException(402, {"why": "pay"})
        if case == "broken":
            raise RuntimeError(SECRET)
        return {"none": None, "false": False, "empty": {}, "true": True, "number": {"user": 7}}[
            case
        ]

    async with shop_served(db, authenticate=authenticate) as (_, served):
        assert (await served.get("/sessions", user="none")).status == 401
        assert (await served.get("/sessions", user="false")).status == 401
        unpaid = await served.get("/sessions", user="unpaid")
        assert (unpaid.status, unpaid.json["error"]["message"]) == (402, '{"why":"pay"}')
        answer = await served.get("/sessions", user="forbidden")
        assert (answer.status, answer.headers["X-Plan"]) == (403, "none")
        assert answer.json["error"]["message"] == "Your plan has ended."
        for case in ("empty", "true", "number", "broken"):
            answer = await served.get("/sessions", user=case)
            assert refusal(answer) == (500, None) and SECRET not in answer.text
    assert SECRET in caplog.text and "would see every session" in caplog.text


async def test_a_store_that_is_down_gives_503_without_its_name(db, monkeypatch):
    async with shop_served(db) as (shop, served):
        await say(served, "s", "hello")

        async def down(*_):
            raise tl.StoreError(f"The store {db} cannot be reached.")

        with monkeypatch.context() as patch:
            patch.setattr(shop.store, "_read", down)
            for answer in (
                await served.get("/healthz"),
                await served.get("/sessions"),
                await served.get("/sessions/s/events"),
                await served.post(MESSAGES, {"text": "a"}),
            ):
                assert answer.status == 503 and answer.headers["Retry-After"]
                assert str(db) not in answer.text
        assert (await served.get("/healthz")).status == 200


async def test_a_change_counts_as_accepted_if_only_waking_a_worker_fails(db, monkeypatch):
    async with shop_served(db) as (shop, served):
        wake = shop.runner._wake

        async def wake_and_fail(*arguments, **options):
            await wake(*arguments, **options)
            raise QueueError("Temporal cannot be reached.")

        monkeypatch.setattr(shop.runner, "_wake", wake_and_fail)
        [call] = (await say(served, "s", "pay and work"))["pending"]
        decided = await served.post("/sessions/s/decisions", {"call": call["id"], "approve": True})
        await shop.is_working.wait()
        cancelled = await served.post("/sessions/s/cancel")
        await settled(served, "s")
        resumed = await served.post("/sessions/s/resume")
        assert [each.status for each in (decided, cancelled, resumed)] == [200] * 3
        assert texts(await settled(served, "s"))[-1] == "Done."


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"token": "short"}, "token"),
        ({"token": ""}, "token"),
        ({"authenticate": {"user": "ann"}}, "authenticate"),
        ({"allowed_origins": "https://app.test"}, "allowed_origins"),
        ({"allowed_origins": ["*"]}, "allowed_origins"),
        ({"allowed_origins": ["https://app.test/"]}, "allowed_origins"),
        ({"allowed_hosts": ["chat.test:80"]}, "allowed_hosts"),
        ({"limits": tl.Limits()}, "RequestLimits"),
    ],
)
def test_a_wrong_setting_is_named(options, named):
    with pytest.raises(tl.ConfigError, match=named):
        create_app(Shop(":memory:").runner, **options)
