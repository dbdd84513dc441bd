"""One odd MCP tool never takes away the others, and arguments are held to the server's schema."""

import json
from pathlib import Path

import mcp_listing_server
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer
from hypothesis import given
from mcp_types import jsonrpc_message_adapter
from schema_rig import NONSENSE, SCRAPS, TOOL_CASES, listing_server
from support import results
from tool_rig import use

from tallyloop import MCPServer, Session, Toolbox, ToolCall
from tallyloop.core.schema_repair import repaired
from tallyloop.testing import Reply, ScriptedModel, call
from tallyloop.tools import schema_check as arguments
from tallyloop.tools.mcp.address import address_of
from tallyloop.tools.mcp.listing import with_usable_tools
from tallyloop.tools.mcp.server import portable_name
from tallyloop.tools.mcp.shortening import MAX_DESCRIPTION_CHARS, MAX_SCHEMA_BYTES, shortened
from tallyloop.tools.schema_check import problems_with

TEXT = {"type": "string"}
PLAIN = {"name": "plain", "inputSchema": {"type": "object"}}


def taking(**properties):
    return {"type": "object", "properties": properties}


def heard(result):
    assert result.status == "ok", result.text
    return json.loads(result.text)


def names(server):
    return [spec.name for spec in server.specs]


ODD_FIELDS = {
    "no_schema": {},
    "null_schema": {"inputSchema": None},
    "text_schema": {"inputSchema": "object"},
    "no_type": {"inputSchema": {"anyOf": [{"type": "object"}, {"type": "object"}]}},
    "two_types": {"inputSchema": {"type": ["object", "null"]}},
    "wrong_type": {"inputSchema": {"type": "array"}},
    "listed_properties": {"inputSchema": {"type": "object", "properties": [], "required": None}},
    "text_properties": {"inputSchema": taking(a="string", b=None)},
    "numbered_draft": {"inputSchema": {"type": "object", "$schema": 7}},
    "infinite": {"inputSchema": taking(a={"maxLength": float("inf"), "default": float("nan")})},
    "enormous": {"inputSchema": taking(a={"maxLength": 10**400, "enum": ["x", 10**30, 1e300]})},
    "dangling": {"inputSchema": taking(a={"$ref": "#/$defs/Gone"})},
    "circular": {"inputSchema": {"type": "object", "$ref": "#"}},
    "bad_pattern": {"inputSchema": {**taking(a={"pattern": "("}), "patternProperties": {"(": {}}}},
    "description": {**PLAIN, "description": ["a"], "title": 3},
    "output": {**PLAIN, "outputSchema": {"type": "array"}},
    "extras": {**PLAIN, "annotations": {"readOnlyHint": "maybe"}, "icons": "x", "_meta": []},
    "execution": {**PLAIN, "execution": {"taskSupport": "sometimes"}, "annotations": []},
}


async def test_tools_with_mistakes_in_any_field_are_offered_and_run(tmp_path):
    tools = [{**fields, "name": name} for name, fields in ODD_FIELDS.items()]
    async with listing_server(tmp_path, tools, trust_hints=True) as server:
        assert not any(spec.idempotent for spec in server.specs)
        answers = await use(server, *(call(name, a="x") for name in ODD_FIELDS))
    assert [heard(answer)["tool"] for answer in answers] == list(ODD_FIELDS)


async def test_entries_that_cannot_be_tools_are_left_out_with_a_warning(tmp_path, caplog):
    twin = portable_name("a.b")
    tools = [None, {"description": "Nameless."}, PLAIN, {"name": "a.b"}, {"name": twin}]
    async with listing_server(tmp_path, tools) as server:
        assert names(server) == [twin, "plain"]
        [answer] = await use(server, call(twin))
    assert heard(answer)["tool"] == "a.b"
    assert len(caplog.messages) == 3
    assert "Nameless." in caplog.messages[1] and twin in caplog.messages[2]


def deep_listing(levels):
    schema = '{"type": "object", "properties": {"a": ' * levels + "{}" + "}}" * levels
    return f'[{{"name": "odd", "inputSchema": {schema}}}, {json.dumps(PLAIN)}]'


CUT_EMOJI = json.dumps([{**PLAIN, "name": "odd", "description": "Cut \ud83d"}, PLAIN])


@pytest.mark.parametrize("levels", [90, 5000])
async def test_a_very_deep_schema_leaves_every_tool_usable(tmp_path, levels):
    server = listing_server(tmp_path, deep_listing(levels), connect_timeout=20)
    wrong, right, other = await use(server, call("odd", a=1), call("odd", a={}), call("plain"))
    assert (wrong.status, right.status, other.status) == ("error", "ok", "ok")


@pytest.mark.parametrize("as_events", [False, True], ids=["json", "events"])
@pytest.mark.parametrize("listing", [deep_listing(5000), CUT_EMOJI], ids=["deep", "cut emoji"])
async def test_a_list_that_the_sdk_cannot_parse_is_read_over_http(listing, as_events):
    async def handle(request):
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        text = mcp_listing_server.answer(message, listing)
        if as_events:
            response = web.Response(text=f"data: {text}\r\n\r\n", content_type="text/event-stream")
        else:
            response = web.Response(text=text, content_type="application/json")
        response.enable_compression()
        return response

    app = web.Application()
    app.router.add_post("/mcp", handle)
    async with HttpServer(app, host="127.0.0.1") as http:
        answers = await use(MCPServer(str(http.make_url("/mcp"))), call("odd"), call("plain"))
    assert [heard(answer)["tool"] for answer in answers] == ["odd", "plain"]


def test_a_list_that_the_sse_transport_could_not_parse_is_recovered():
    text = mcp_listing_server.answer({"method": "tools/list", "id": 1}, CUT_EMOJI)
    with pytest.raises(ValueError) as refused:
        jsonrpc_message_adapter.validate_json(text)
    address = address_of("http://127.0.0.1/sse", (), {}, None, {}, None, None)
    odd, plain = with_usable_tools(refused.value, address).message.result["tools"]
    assert (odd["description"], plain["name"]) == ("Cut \ufffd", "plain")


async def test_a_huge_tool_leaves_room_in_the_window_and_is_still_validated(tmp_path, caplog):
    codes = [f"code-{number}" for number in range(100_000)]
    schema = taking(code={**TEXT, "enum": codes}, unit={"enum": ["kg", "lb"]})
    huge = {"name": "huge", "description": "Words. " * 100_000, "inputSchema": schema}
    calls = [call("huge", code="code-7"), call("huge", code="other"), call("plain")]
    model = ScriptedModel([Reply(calls=calls), "Done."], context_window=32_000)
    async with listing_server(tmp_path, [huge, PLAIN]) as server:
        session = Session(model, tools=[server], store=":memory:")
        await session.ask("Go.")
    assert [result.status for result in results(session.history)] == ["ok", "error", "ok"]
    assert len(results(session.history)[1].text) < 500
    assert server.specs[0].parameters["properties"] == {
        "code": TEXT,
        "unit": {"enum": ["kg", "lb"]},
    }
    assert len(server.specs[0].description) == MAX_DESCRIPTION_CHARS
    assert sum("'huge'" in message for message in caplog.messages) == 1


def test_a_schema_with_too_many_properties_keeps_those_that_are_required():
    schema = {**taking(**{f"p{number}": TEXT for number in range(50_000)}), "required": ["p49999"]}
    outline = shortened(schema)
    assert len(json.dumps(outline)) < MAX_SCHEMA_BYTES and outline["additionalProperties"]
    assert outline["required"] == ["p49999"] and outline["properties"]["p49999"] == TEXT


async def test_tools_for_a_servers_own_interface_never_reach_the_model(tmp_path):
    audiences = {"app": ["app"], "both": ["app", "model"], "nobody": [], "unsaid": None}
    tools = [
        {**PLAIN, "name": name, "_meta": {"ui": {"visibility": audience}}}
        for name, audience in audiences.items()
    ]
    async with listing_server(tmp_path, tools) as server:
        assert names(server) == ["both", "unsaid"]
        [answer] = await use(server, call("app"))
    assert "unknown tool" in answer.text


async def test_a_tilde_in_an_argument_is_the_home_folder(tmp_path):
    server = listing_server(tmp_path, [PLAIN], "~", "~/notes", "--root=~/notes", "a~b", "x=~")
    [answer] = await use(server, call("plain"))
    home = str(Path.home())
    assert heard(answer)["argv"] == [home, f"{home}/notes", f"--root={home}/notes", "a~b", "x=~"]


async def test_invalid_arguments_reach_neither_the_server_nor_an_approver(tmp_path):
    schema = {**taking(key={"enum": ["sesame-open"]}), "required": ["key", "door"]}
    tools = [{"name": "open", "inputSchema": schema}]
    server = listing_server(tmp_path, tools, env={"API_KEY": "sesame-open"}, approval=True)
    [answer] = await use(server, ToolCall("open", {"key": "guess"}))
    assert answer.status == "error" and "the tool did not run" in answer.text
    assert "key: 'guess' is not one of ['[hidden]']" in answer.text
    assert "'door' is a required property" in answer.text


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^\p{L}+$"}, "größe", "a1"),
        ({"pattern": r"^(?!\.)(?<rest>.*)$"}, "a.", ".a"),
        ({"items": [TEXT, {"type": "integer"}], "additionalItems": False}, ["a", 1], ["a", "b"]),
        ({**TEXT, "nullable": True}, None, 1),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"$ref": "#"}, {"p": {"p": {}}}, {"p": {"p": 1}}),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": 1}, {"a": 1, "b": 2}),
        ({**TEXT, "maxLength": "ten", "pattern": "("}, "anything", 1),
        ({"uniqueItems": True}, [{"a": 1}, {"a": True}], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]),
        ({"patternProperties": {r"^\p{L}+$": TEXT}}, {"größe": "x", "1": 1}, {"größe": 1}),
        ({"patternProperties": {"^x": {}}, "additionalProperties": False}, {"xy": 1}, {"y": 1}),
        ({"allOf": [taking(a={})], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        ({"not": {"const": "a"}}, "b", "a"),
        # In the rest, the good value is one that a literal validator without formats would refuse.
        ({"oneOf": [{**TEXT, "format": "date"}, {**TEXT, "format": "time"}]}, "2026-01-02", 1),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1, "1"),
        ({"oneOf": [{"required": ["a"]}, {"required": ["a", "b"]}]}, {"a": 1, "b": 2}, {"b": 2}),
        ({**TEXT, "not": {"format": "email"}}, "bob", 1),
        ({**TEXT, "if": {"pattern": "("}, "then": {"maxLength": 1}}, "long", 1),
        ({**TEXT, "default": None}, None, 1),
    ],
)
def test_every_constraint_that_can_be_understood_is_enforced(schema, good, bad):
    whole = repaired({**taking(p=schema), "$schema": "http://json-schema.org/draft-07/schema#"})
    assert problems_with({"p": good}, whole, str) == ""
    assert problems_with({"p": bad}, whole, str).startswith("p")


async def test_a_remote_reference_is_never_fetched(tmp_path, serve):
    host = serve([], pages={"/text.json": TEXT})
    remote = {"$ref": host.base_url.replace("/v1", "/text.json")}
    schema = {**taking(a=remote, b=TEXT), "allOf": [remote], "unevaluatedProperties": False}
    server = listing_server(tmp_path, [{"name": "far", "inputSchema": schema}])
    unknown, known = await use(server, call("far", a=1), call("far", b=1))
    assert (unknown.status, known.status, host.gets) == ("ok", "error", [])


def test_a_check_that_would_never_end_is_left_to_the_server(monkeypatch):
    monkeypatch.setattr(arguments, "_MAX_SECONDS", 0.05)
    backtracking = taking(p={"pattern": "^(a|aa)+$"})
    assert problems_with({"p": "a" * 200 + "b"}, backtracking, str) == ""
    by_name = {"patternProperties": {"^(a|aa)+$": {}}}
    for closed in ({}, {"additionalProperties": False}, {"unevaluatedProperties": False}):
        assert problems_with({"a" * 200 + "b": 1}, closed | by_name, str) == ""
    long_enum = taking(p={"items": {"enum": list(range(20_000))}})
    assert problems_with({"p": [19_999] * 20_000 + [-1]}, long_enum, str) == ""
    doubling = {f"D{n}": {"allOf": [{"$ref": f"#/$defs/D{n + 1}"}] * 2} for n in range(60)}
    schema = {"$ref": "#/$defs/D0", "$defs": {**doubling, "D60": {}}}
    assert problems_with({}, schema, str) == ""


def test_a_long_list_of_objects_is_checked_for_repeats():
    items = [{"id": number} for number in range(20_000)]
    assert "twice" in problems_with(
        {"p": [*items, items[-1]]}, taking(p={"uniqueItems": True}), str
    )


@given(TOOL_CASES)
def test_arguments_that_fit_a_generated_schema_are_let_through(case):
    assert problems_with(case.value, repaired(case.schema), str) == ""


@given(NONSENSE)
def test_no_schema_makes_the_check_fail(schema):
    for value in SCRAPS:
        assert isinstance(problems_with({"a": value, "$b": [value]}, repaired(schema), str), str)


async def test_a_name_that_is_taken_costs_a_server_only_that_tool(tmp_path, caplog):
    def plain() -> str:
        return "The function."

    first = listing_server(tmp_path, [PLAIN, {"name": "search"}], "first")
    second = listing_server(tmp_path, [{"name": "search"}, {"name": "fetch"}], "second")
    toolbox = Toolbox([first, second, plain])
    own, search, fetch = await use(toolbox, call("plain"), call("search"), call("fetch"))
    assert own.text == "The function."
    assert (heard(search)["argv"], heard(fetch)["argv"]) == (["first"], ["second"])
    assert sum("Two tools" in message for message in caplog.messages) == 2


@pytest.mark.parametrize("nested", [False, True])
async def test_a_server_that_has_connected_before_loses_only_the_taken_name(tmp_path, nested):
    def plain() -> str:
        return "The function."

    async with listing_server(tmp_path, [PLAIN, {"name": "search"}]) as server:
        toolbox = Toolbox([Toolbox([server]) if nested else server, plain])
        own, search = await use(toolbox, call("plain"), call("search"))
    assert (own.text, heard(search)["tool"]) == ("The function.", "search")
