"""`tallyloop check`, against servers that behave and servers with planted faults."""

import base64
import json
import re
import signal
import socket
from dataclasses import replace
from decimal import Decimal
from unittest.mock import ANY, patch

import pytest
from check_rig import (
    PAGES,
    PRICE,
    VAGUE,
    Checked,
    altering,
    cap_in,
    check,
    has_result,
    rejecting,
    run_check,
    unstreamed,
    well_behaved,
)
from cli_rig import command, terminal

from tallyloop import Stop, Usage
from tallyloop.cli.checking import checklist, guard
from tallyloop.models.providers import PROVIDERS
from tallyloop.testing import HttpError, Raw, Reply, call

KEY = "sk-test-4f9a1c7e22b84d0f9b3a"
ROWS = [
    *["key", "reply", "output cap", "streaming", "usage", "tool round", "parallel calls"],
    *["tool schema", "typed answer", "image", "caching", "window", "price"],
]


@pytest.fixture
def server(serve):
    return lambda script=well_behaved, pages=PAGES: serve(script, pages=pages)


def profile(*fields):
    return [word for field in fields for word in ("--profile", field)]


# A server that behaves


@pytest.mark.parametrize("spec", ["chat:m", "openai:m", "anthropic:m", "gemini:m", "bedrock:m"])
def test_a_good_model_passes_everything_in_a_few_bounded_calls(server, spec):
    provider = server()
    checked = check(provider, *PRICE, "--context-window", 32_000, model=spec)
    assert checked.having("pass") == ROWS
    assert checked.json["ok"] and checked.fixes == {} and checked.json["flags"] == []
    assert [seen.rejection for seen in provider.requests] == [None] * 13
    assert sum(len(seen.body) for seen in provider.requests) < 25_000
    caps = [int(re.search(rb'"max\w*okens":(\d+)', seen.body)[1]) for seen in provider.requests]
    assert caps[0] > 2048 and set(caps[1:]) == {2048}


def test_each_request_is_a_labelled_ledger_row_and_the_report_is_their_sum(server, db):
    provider = server(rejecting(lambda body: "stream_options" in body))
    check(server(), "--db", db)
    report = check(provider, *PRICE, "--db", db, "--label", "team=red", code=1).json
    rows = command(
        "usage", "--calls", "--db", db, "--label", f"check={report['id']}", "--json"
    ).json
    assert sorted(row["id"] for row in rows) == sorted(seen.id for seen in provider.requests)
    assert {(row["labels"]["command"], row["labels"]["team"]) for row in rows} == {("check", "red")}
    assert {"reply", "tool round", "image"} < {row["labels"]["probe"] for row in rows}
    assert report["totals"]["calls"] == len(rows)
    assert Decimal(report["totals"]["cost_usd"]) == sum(Decimal(r["cost_usd"]) for r in rows) > 0
    command("audit", "--db", db)


def test_the_table_has_each_result_the_fix_the_profile_and_the_cost(server):
    provider = server(rejecting(lambda body: "image_url" in str(body)))
    out = run_check("--model", "chat:m", "--base-url", provider.base_url, *PRICE).out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[0] == f"chat:m at {provider.base_url}"
    for name in ROWS:
        status = "fail" if name == "image" else "pass"
        assert any(line.startswith(f"{name} {status} ") for line in lines), name
    assert "Flags: --profile images=false" in lines
    assert "Python: open_model(..., profile={'images': False})" in lines
    assert "context_window=32000" in out and "Cost: $0.0" in out
    assert "The model can run a tool loop, but this failed: image." in lines


def test_what_the_profile_rules_out_is_not_sent(server):
    provider = server()
    checked = check(provider, *PRICE, *profile("images=false", "output_schema=never"))
    assert checked.having("unsupported") == ["image"] and checked.having("fail", "skipped") == []
    assert "in words" in checked.rows["typed answer"]["detail"]
    assert not any(
        b"image_url" in s.body or b"response_format" in s.body for s in provider.requests
    )


# Faults that one of our settings fixes


def needs_reasoning_back(field):
    def lacks_it(body):
        return any(m["role"] == "assistant" and not m.get(field) for m in body["messages"])

    return rejecting(
        lambda body: has_result(body) and lacks_it(body), otherwise=altering(thinking="Hm.")
    )


def usage_unasked(script):
    """The fake sends usage only when it is asked to, so this writes its own stream."""

    def with_usage(seen):
        step = script(seen)
        if not isinstance(step, Reply):
            return step
        body = json.loads(unstreamed(seen).chunks[0])
        message = body["choices"][0]["message"]
        deltas = [{"content": letter} for letter in message["content"]]
        deltas += [{"tool_calls": [{"index": n, **c}]} for n, c in enumerate(message["tool_calls"])]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        chunks.append({"choices": [{"finish_reason": "stop"}], "usage": body["usage"]})
        return Raw([f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks])

    return with_usage


def at_v1_only(seen):
    return well_behaved(seen) if seen.path == "/v1/chat/completions" else HttpError(404, "Nein.")


def has(field):
    return lambda body: field in body


UNCACHED = Usage(2000, 5)
# The name of each fault, then its server, the user's flags, the row, the fix and the exit code.
FIXABLE = {
    "stream_options rejected": (
        usage_unasked(rejecting(has("stream_options"))),
        [],
        ("reply", profile("asks_for_usage=false"), 1),
    ),
    "usage only when asked for": (
        well_behaved,
        profile("asks_for_usage=false"),
        ("usage", profile("asks_for_usage=true"), 0),
    ),
    "the wrong cap field, which only a budget would meet": (
        rejecting(has("max_completion_tokens")),
        [],
        ("output cap", profile("output_cap_field=max_tokens"), 0),
    ),
    "the wrong cap field for the user's cap": (
        rejecting(has("max_completion_tokens")),
        ["--max-output-tokens", 500],
        ("reply", profile("output_cap_field=max_tokens"), 1),
    ),
    "a budget's cap is too high": (
        rejecting(lambda body: cap_in(body) > 4096),
        [],
        ("output cap", profile("max_output_tokens=4096"), 0),
    ),
    "the user's cap is too high": (
        rejecting(lambda body: cap_in(body) > 8192),
        ["--max-output-tokens", 10_000],
        ("reply", ["--max-output-tokens", "8192"], 1),
    ),
    "temperature rejected": (
        rejecting(has("temperature")),
        ["--temperature", 0],
        ("reply", profile("temperature=false"), 1),
    ),
    "effort rejected": (
        rejecting(has("reasoning_effort")),
        ["--effort", "low"],
        ("reply", ["--effort", ""], 1),
    ),
    "effort rejected beside tools": (
        rejecting(lambda body: "reasoning_effort" in body and "tools" in body),
        ["--effort", "low"],
        ("tool round", ["--effort", ""], 1),
    ),
    "two fields rejected at once": (
        rejecting(lambda body: "temperature" in body or "reasoning_effort" in body),
        ["--temperature", 0.5, "--effort", "low"],
        ("reply", ["--effort", "", *profile("temperature=false")], 1),
    ),
    "reasoning must go back under another name": (
        needs_reasoning_back("reasoning"),
        [],
        ("tool round", profile("reasoning_field=reasoning"), 1),
    ),
    "reasoning must not go back": (
        rejecting(lambda body: "Hm." in str(body), otherwise=altering(thinking="Hm.")),
        [],
        ("tool round", profile("reasoning_field=never"), 1),
    ),
    "every reply needs a reasoning field": (
        rejecting(lambda body: has_result(body) and "reasoning_content" not in str(body)),
        [],
        ("tool round", profile("always_send_reasoning=true"), 1),
    ),
    "call ids of nine characters only": (
        rejecting(lambda body: "'tool_call_id': 'call_" in str(body)),
        [],
        ("tool round", profile("call_id_pattern=[A-Za-z0-9]{9}"), 1),
    ),
    "schema rejected": (
        rejecting(has("response_format")),
        [],
        ("typed answer", profile("output_schema=never"), 0),
    ),
    "schema rejected beside tools": (
        rejecting(lambda body: "response_format" in body and "tools" in body),
        [],
        ("typed answer", profile("output_schema=alone"), 0),
    ),
    "schema ignored": (
        altering(has("response_format"), text="Here it is!"),
        [],
        ("typed answer", profile("output_schema=never"), 0),
    ),
    "schema suppresses tools": (
        altering(has("response_format"), calls=(), text='{"colour": "red", "code": 1}'),
        profile("output_schema=with_tools"),
        ("typed answer", profile("output_schema=after_tools"), 0),
    ),
    "images rejected": (
        rejecting(lambda body: "image_url" in str(body), HttpError(400, "No image input here.")),
        [],
        ("image", profile("images=false"), 0),
    ),
    "images dropped": (
        altering(lambda body: "image_url" in str(body), text="I see nothing."),
        [],
        ("image", profile("images=false"), 0),
    ),
    "the cap that Anthropic Messages requires is too high": (
        rejecting(lambda body: cap_in(body) > 4096),
        ["--model", "anthropic:m", "--context-window", 200_000],
        ("reply", profile("max_output_tokens=4096"), 1),
    ),
    "cache_control rejected": (
        rejecting(lambda body: "cache_control" in str(body)),
        ["--model", "anthropic:m", "--context-window", 200_000],
        ("reply", profile("caching=automatic"), 1),
    ),
    "reasoning summaries rejected": (
        rejecting(lambda body: "summary" in body.get("reasoning", ())),
        ["--model", "openai:m", "--effort", "low"],
        ("reply", profile("reasoning_summaries=false"), 1),
    ),
    "caching only when asked for": (
        altering(lambda body: "cache_control" not in str(body), usage=UNCACHED),
        [],
        ("caching", profile("caching=messages"), 0),
    ),
}


@pytest.mark.parametrize("fault", FIXABLE)
def test_the_named_fix_makes_the_check_pass(server, fault):
    script, flags, (row, fix, code) = FIXABLE[fault]
    provider = server(script)
    broken = check(provider, *PRICE, *flags, code=code)
    assert broken.having("fail") == [row]
    assert broken.fixes == {row: fix} and broken.rows[row]["fix"]["verified"]
    assert broken.json["ok"] == (code == 0)

    fixed = check(provider, *PRICE, *flags, *broken.json["flags"])
    assert fixed.having("pass", "unsupported") == ROWS and fixed.fixes == {}


LEARNABLE = {
    "asks_for_usage=false": (has("stream_options"), "Unknown field: stream_options"),
    "temperature=false": (has("temperature"), "Unsupported parameter: 'temperature'."),
    "efforts=[]": (has("reasoning_effort"), "Unsupported parameter: 'reasoning_effort'."),
    "output_cap_field=max_tokens": (
        has("max_completion_tokens"),
        "Unrecognized request argument supplied: max_completion_tokens",
    ),
    "max_output_tokens=3000": (
        lambda body: cap_in(body) > 3000,
        "`max_completion_tokens` must be less than or equal to `3000`",
    ),
    "output_schema=never": (has("response_format"), "response_format is not supported"),
    "output_schema=never ": (has("response_format"), "Invalid schema for response_format 'Locker'"),
}


@pytest.mark.parametrize("fix", LEARNABLE)
def test_a_probe_that_passes_after_a_lesson_names_what_saves_the_request(server, fix):
    condition, message = LEARNABLE[fix]
    rejected = []

    def script(seen):
        if condition(seen.json):
            rejected.append(seen)
            return HttpError(400, message)
        return well_behaved(seen)

    provider, flags = server(usage_unasked(script)), [*PRICE, "--temperature", 1, "--effort", "low"]
    learned = check(provider, *flags)
    assert learned.having("pass") == ROWS
    assert list(learned.fixes.values()) == [profile(fix.strip())] and len(rejected) == 1
    assert check(provider, *flags, *learned.json["flags"]).fixes == {} and len(rejected) == 1


def test_a_schema_that_is_ignored_is_named_even_if_words_do_as_well(server):
    def has_only_a_schema(body):
        return "response_format" in body and "JSON" not in str(body["messages"])

    provider = server(altering(has_only_a_schema, text="It is red."))
    checked = check(provider, *PRICE)
    assert checked.having("pass") == ROWS and "ignored" in checked.rows["typed answer"]["detail"]
    assert checked.fixes == {"typed answer": profile("output_schema=never")}
    assert check(provider, *PRICE, *checked.json["flags"]).fixes == {}


@pytest.mark.parametrize("path", ["", "/", "/v1/v1", "/v1/chat/completions", "/api"])
@pytest.mark.parametrize("pages", [PAGES, {}], ids=["listed", "unlisted"])
def test_a_wrong_path_is_corrected(server, path, pages):
    provider = server(at_v1_only, pages)
    wrong = provider.base_url.removesuffix("/v1") + path
    broken = check(provider, "--base-url", wrong, code=1)
    assert broken.having("fail") == ["reply"]
    assert broken.fixes["reply"] == ["--base-url", provider.base_url]
    assert "but it can with the fixes" in broken.json["verdict"]
    assert check(provider, "--base-url", wrong, *broken.json["flags"]).having("fail") == []


def test_a_home_page_is_a_wrong_path_too(server):
    page = Raw([b"<html>Welcome</html>"], headers={"Content-Type": "text/html"})
    provider = server(lambda seen: well_behaved(seen) if seen.path.startswith("/v1") else page)
    broken = check(provider, "--base-url", provider.base_url.removesuffix("/v1"), code=1)
    assert broken.fixes["reply"] == ["--base-url", provider.base_url]


def test_one_fault_behind_another_is_found_in_the_same_check(server):
    def script(seen):
        step = at_v1_only(seen)
        return VAGUE if isinstance(step, Reply) and "temperature" in seen.json else step

    provider = server(script)
    flags = ["--base-url", provider.base_url.removesuffix("/v1"), "--temperature", 0]
    broken = check(provider, *flags, code=1)
    assert broken.fixes["reply"] == ["--base-url", provider.base_url, *profile("temperature=false")]


@pytest.mark.parametrize("unknown", [HttpError(404, "No such thing.", "model_not_found"), VAGUE])
def test_an_unknown_name_gets_the_nearest_listed_one_which_is_not_called(server, unknown):
    names = {"/v1/models": {"data": [{"id": "llama-3"}, {"id": "qwen3-8b"}]}}
    provider = server(rejecting(lambda body: body["model"] != "qwen3-8b", unknown), names)
    broken = check(provider, model="chat:qwen3-8", code=1)
    assert broken.fixes == {"reply": ["--model", "chat:qwen3-8b"]}
    assert not broken.rows["reply"]["fix"]["verified"]
    assert {seen.json["model"] for seen in provider.requests} == {"qwen3-8"}
    assert (unknown is VAGUE or len(provider.requests) == 1) and broken.having("pass") == []
    assert check(provider, *broken.json["flags"], model="chat:qwen3-8").having("fail") == []


def test_a_server_of_another_protocol_gets_the_chat_spec(server):
    provider = server(at_v1_only)
    broken = check(provider, model="openai:m", code=1)
    assert broken.fixes == {"reply": ["--model", "chat:m"]}
    assert check(provider, *broken.json["flags"], model="openai:m").having("fail") == []


def test_a_wrong_key_stops_the_check_and_names_its_variable(server, monkeypatch):
    def script(seen):
        is_right = seen.headers.get("Authorization") == f"Bearer {KEY}"
        return well_behaved(seen) if is_right else HttpError(401, "Who are you?")

    provider = server(script)
    advice = check(provider, code=1).rows["key"]["fix"]["advice"]
    assert advice.startswith("No key was sent. Set TALLYLOOP_API_KEY")
    monkeypatch.setenv("TALLYLOOP_API_KEY", "sk-wrong-1234")
    broken = check(provider, code=1)
    assert broken.rows["key"]["fix"]["advice"].startswith("Set TALLYLOOP_API_KEY")
    assert (broken.having("fail"), broken.having("skipped")) == (["key"], [*ROWS[1:-2], "price"])
    assert len(provider.requests) == 2
    monkeypatch.setenv("TALLYLOOP_API_KEY", KEY)
    assert check(provider, *PRICE).having("pass") == ROWS


def test_the_table_gives_an_errors_cause_without_its_opening_words(server):
    provider = server(lambda seen: HttpError(401, "Who are you?"))
    out = run_check("--model", "chat:m", "--base-url", provider.base_url, code=1).out
    (row,) = [line for line in out.splitlines() if line.startswith("key ")]
    assert row.split()[:4] == ["key", "fail", "HTTP", "401:"]


def test_an_unknown_window_and_price_name_their_flags(server):
    provider = server(pages={})
    checked = check(provider)
    assert checked.having("unknown") == ["window", "price"] and checked.having("fail") == []
    assert "--context-window" in checked.rows["window"]["fix"]["advice"]
    assert "--price" in checked.rows["price"]["fix"]["advice"]
    assert checked.json["totals"]["cost_usd"] is None
    assert check(provider, *PRICE, "--context-window", 9000).having("pass") == ROWS


def test_a_deployment_gets_its_window_and_price_from_its_base_model(server):
    provider = server(pages={})
    alone = check(provider, model="azure:prod")
    assert alone.having("unknown") == ["window", "price"]
    assert all("--base-model" in alone.rows[name]["fix"]["advice"] for name in ("window", "price"))
    assert check(provider, "--base-model", "gpt-4.1", model="azure:prod").having("pass") == ROWS


def test_a_base_model_that_is_unknown_is_named(server):
    checked = check(server(pages={}), "--base-model", "gtp-5")
    for name in ("window", "price"):
        advice = checked.rows[name]["fix"]["advice"]
        assert "unknown for the base model 'gtp-5'" in advice and "--base-model" not in advice


@pytest.mark.parametrize("limit", [8192, 4096, 1024])
def test_the_highest_cap_is_found_behind_the_wrong_field(server, limit):
    provider = server(
        rejecting(lambda body: "max_completion_tokens" in body or cap_in(body) > limit)
    )
    fix = profile("output_cap_field=max_tokens", f"max_output_tokens={limit}")
    assert check(provider, *PRICE).fixes == {"output cap": fix}


def with_keyword(*keywords):
    return lambda body: any(f"'{each}':" in str(body.get("tools")) for each in keywords)


GOOGLES = HttpError(
    400,
    'Invalid JSON payload received. Unknown name "additionalProperties" at '
    "'tools[0].function_declarations[0].parameters': Cannot find field.",
)


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        (["additionalProperties"], GOOGLES),
        (["additionalProperties"], VAGUE),
        (["anyOf"], VAGUE),
        (["additionalProperties", "anyOf"], VAGUE),
    ],
)
@pytest.mark.parametrize("given", ["", "portable", '{"max_tools": 9}'])
def test_a_rejected_keyword_gets_rules_without_it(server, keywords, error, given):
    provider = server(rejecting(with_keyword(*keywords), error))
    flags = ["--model", "chat:m", "--base-url", provider.base_url, *PRICE, "--json"]
    flags += profile(f"tool_schema_rules={given}")
    fix = run_check(*flags, code=ANY).json["flags"]
    assert fix[1].startswith("tool_schema_rules=") and len(fix) == 2

    del provider.requests[:]
    fixed = Checked(run_check(*flags, *fix).json)
    assert fixed.having("pass") == ROWS and fixed.fixes == {}
    assert not any(with_keyword(*keywords)(seen.json) for seen in provider.requests)
    if "max_tools" in given:
        assert fixed.json["profile"]["tool_schema_rules"]["max_tools"] == 9


def test_null_overrides_a_field_as_it_does_in_a_run(server):
    checked = check(server(), "--base-model", "gpt-5", *profile("efforts=null"))
    assert checked.json["profile"]["efforts"] is None


def test_only_the_warnings_about_the_users_own_settings_are_shown(server):
    provider = server(rejecting(has("reasoning_effort")))
    flags = ["--model", "chat:warned", "--base-url", provider.base_url, "--effort", "max"]
    done = run_check(*flags, "--temperature", 1, *profile('efforts=["low"]'), code=1)
    assert "effort='max'" in done.err and "temperature" not in done.err


def test_a_warning_that_every_probe_meets_is_shown_once(server):
    done = run_check("--model", "chat:m", "--base-url", server(pages={}).base_url)
    assert done.err.count("context window of chat:m is unknown") == 1


ADDS_PROVIDER = """
import tallyloop
print("Loading")
tallyloop.add_provider(tallyloop.Provider(name="acme", base_url="{url}", auth_header="X-Key",
                                          key_variables=("ACME_KEY",)))
"""


@pytest.fixture
def acme(server, tmp_path, monkeypatch):
    """An agent file that adds a provider, which is forgotten after the test."""
    provider = server(lambda seen: well_behaved(seen) if seen.headers["X-Key"] == KEY else VAGUE)
    monkeypatch.setenv("ACME_KEY", KEY)
    file = tmp_path / "acme_agent.py"
    file.write_text(ADDS_PROVIDER.format(url=provider.base_url))
    with patch.dict(PROVIDERS):
        yield file


def test_a_provider_from_an_agent_file_is_checked_and_run_without_a_warning(acme):
    done = run_check("--agent", acme, "--model", "acme:m", *PRICE, "--json")
    assert Checked(done.json).having("pass") == ROWS and done.err == "Loading\n"
    assert "sets none" not in command("run", "hi", "--agent", acme, "--model", "acme:m").err
    acme.write_text("modle = 'acme:m'")
    assert "sets none" in run_check("--agent", acme, code=2).err


def test_the_agent_files_model_is_checked_unless_another_is_given(acme):
    source = acme.read_text()
    acme.write_text(f"{source}model = 'acme:m'\ncontext_window_tokens = 9000")
    report = run_check("--agent", acme, "--json").json
    assert (report["model"], report["profile"]["context_window"]) == ("acme:m", 9000)
    acme.write_text(f"{source}model = tallyloop.open_model('acme:m')")
    assert "Pass --model" in run_check("--agent", acme, "--json", code=2).json["error"]
    assert run_check("--agent", acme, "--model", "acme:n", "--json").json["model"] == "acme:n"


def test_the_table_gives_an_errors_cause_and_leaves_its_address_for_the_fix(server):
    provider = server(lambda _: HttpError(503, "The GPU is on fire."))
    out = run_check("--model", "chat:m", "--base-url", provider.base_url, code=1).out
    row = next(line for line in out.splitlines() if line.startswith("reply "))
    assert "The GPU is on fire." in row and "http://" not in row
    assert f"{provider.base_url}/chat/completions" in out


def test_the_python_of_a_fix_is_what_open_model_takes(server):
    script, flags, _ = FIXABLE["two fields rejected at once"]
    provider = server(script)
    python = check(provider, *flags, code=1).json["python"]
    model = eval(f"model('chat:m', {python})", {"model": provider.model})
    assert model.profile.temperature is False and "effort=None" in python


# Faults that lie with the server

LEAK = '<tool_call>\n{"name": "locker_code", "arguments": {"colour": "red"}}\n</tool_call>'
UNFIXABLE = {
    "no streaming": (unstreamed, "streaming", "Turn on streaming", 0),
    "no usage": (altering(usage=None), "usage", "report usage", 0),
    "zeros for usage": (altering(usage=Usage()), "usage", "report usage", 0),
    "no cache hits": (altering(usage=UNCACHED), "caching", "prompt caching", 0),
    "a token or two from the cache": (
        altering(usage=Usage(2000, 5, cache_read_tokens=3)),
        "caching",
        "prompt caching",
        0,
    ),
    "tools rejected": (rejecting(has("tools")), "tool round", "--enable-auto-tool-choice", 1),
    "tools rejected with a 500": (
        rejecting(has("tools"), HttpError(500, "tools param requires a flag")),
        "tool round",
        "--jinja",
        1,
    ),
    "tools ignored": (
        altering(lambda body: "tools" in body, calls=(), text="I cannot know."),
        "tool round",
        "dropping the tools",
        1,
    ),
    "tool calls leaked as text": (
        altering(has("tools"), calls=(), text=LEAK),
        "tool round",
        "--tool-call-parser",
        1,
    ),
    "tool calls garbled": (
        altering(has("tools"), calls=[call("functions")]),
        "tool round",
        "parser of tool calls",
        1,
    ),
    "tool results rejected": (rejecting(has_result), "tool round", "chat template", 1),
    "tool results dropped": (
        altering(has_result, text="I was told nothing."),
        "tool round",
        "shows tool results",
        1,
    ),
    "one call at a time": (
        lambda seen: replace(reply := well_behaved(seen), calls=reply.calls[:1]),
        "parallel calls",
        '"parallel_tool_calls": True',
        0,
    ),
    "several results rejected": (
        rejecting(lambda body: str(body).count("tool_call_id") > 1),
        "parallel calls",
        '"parallel_tool_calls": False',
        0,
    ),
    "rich schemas rejected": (
        rejecting(lambda body: "visitors" in str(body)),
        "tool schema",
        "tool_schema_rules",
        0,
    ),
    "all output spent on reasoning": (
        altering(text="", thinking="Hm.", stop=Stop.MAX_TOKENS),
        "reply",
        "--max-output-tokens",
        1,
    ),
    "empty replies": (altering(text=""), "reply", "chat template", 1),
    "streaming rejected": (rejecting(has("stream")), "reply", "allows streaming", 1),
    "streams cut short": (altering(fault="cut"), "reply", "no whole reply", 1),
    "an empty balance": (
        lambda _: HttpError(429, "Pay up.", "insufficient_quota"),
        "key",
        "Add credit",
        1,
    ),
    "a safety stop": (
        lambda _: HttpError(400, "No.", "misalignment_policy_violation"),
        "reply",
        "content filter",
        1,
    ),
    "no room to describe an image": (
        altering(lambda body: "image_url" in str(body), text="", stop=Stop.MAX_TOKENS),
        "image",
        "--max-output-tokens",
        0,
    ),
    "a rate limit while fixes are tried": (
        lambda seen: VAGUE if seen.number < 3 else HttpError(429, headers={"Retry-After": "90"}),
        "reply",
        "cut short. The key is rate limited",
        1,
    ),
    "an outage": (lambda _: HttpError(503), "reply", "overloaded or down", 1),
}


@pytest.mark.parametrize("fault", UNFIXABLE)
def test_a_fault_of_the_servers_gets_advice_and_no_setting(server, fault):
    script, row, words, code = UNFIXABLE[fault]
    broken = check(server(script), *PRICE, code=code)
    assert broken.having("fail") == [row]
    assert words in broken.rows[row]["fix"]["advice"]
    assert broken.fixes == {row: []} and not broken.rows[row]["fix"]["verified"]


def test_a_model_that_misses_the_tool_once_gets_a_second_try(server):
    misses = [Reply("Which locker?")]

    def script(seen):
        return misses.pop() if misses and "tools" in seen.json else well_behaved(seen)

    assert check(server(script), *PRICE).having("pass") == ROWS


def test_a_cache_that_needs_a_long_prompt_is_found(server):
    provider = server(altering(lambda body: len(str(body)) < 4096 * 4, usage=UNCACHED))
    assert check(provider, *PRICE).having("pass") == ROWS


def test_a_small_window_is_never_overflowed(server):
    provider = server()
    checked = check(provider, *PRICE, "--context-window", 1024)
    assert checked.having("skipped") == ["caching"] and checked.having("fail") == []
    assert {cap_in(seen.json) for seen in provider.requests[1:]} == {256}
    assert max(len(seen.body) for seen in provider.requests) // 4 < 1024 - 256


# Bounds


def test_a_closed_port_is_reported_at_once():
    with socket.socket() as bound:  # Nobody else can have this port, and it does not listen.
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}/v1"
        broken = Checked(run_check("--model", "chat:m", "--base-url", url, "--json", code=1).json)
    assert broken.having("fail") == ["reply"] and broken.json["totals"]["calls"] == 2
    assert "Start the server" in broken.rows["reply"]["fix"]["advice"]


@pytest.mark.parametrize(
    ("condition", "row", "code"),
    [(lambda body: True, "reply", 1), (lambda body: "image_url" in str(body), "image", 0)],
)
def test_a_long_rate_limit_is_not_waited_for(server, condition, row, code):
    provider = server(rejecting(condition, HttpError(429, headers={"Retry-After": "3600"})))
    broken = check(provider, *PRICE, code=code)
    assert broken.having("fail") == [row] and broken.fixes == {row: []}
    assert "3,600 s" in broken.rows[row]["fix"]["advice"]
    assert sum(condition(seen.json) for seen in provider.requests) == 1
    assert condition(provider.requests[-1].json)


def test_a_stalled_server_gets_one_request(server):
    provider = server(altering(fault="keepalive"))
    broken = check(provider, *PRICE, "--timeout", 1, code=1)
    assert broken.having("pass") == ["window", "price"]
    assert broken.rows["price"]["detail"] == "A million output tokens cost $2.00."
    assert "--timeout" in broken.rows["reply"]["fix"]["advice"] and len(provider.requests) == 1


def test_a_reply_that_trickles_for_ever_is_ended(server, monkeypatch):
    monkeypatch.setattr(guard, "_TIMEOUTS_PER_CALL", 1)
    broken = check(server([Reply("drip " * 10_000, delay=0.05)]), "--timeout", 1, code=1)
    assert "had not ended" in broken.rows["reply"]["detail"]


def test_a_reply_that_runs_away_is_stopped(server):
    frame = b'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n' % (b"la " * 1000)
    provider = server(lambda _: Raw(iter(lambda: frame, None)))
    broken = check(provider, code=1)
    assert "was stopped" in broken.rows["reply"]["detail"] and len(provider.requests) == 1


def test_no_change_is_tried_once_the_calls_are_used_up(server, monkeypatch):
    monkeypatch.setattr(checklist, "MOST_CALLS", 4)
    provider = server(lambda _: VAGUE)
    check(provider, "--temperature", 0, "--effort", "low", code=1)
    assert len(provider.requests) == 4


def test_ctrl_c_reports_what_was_found_so_far(server):
    def script(seen):
        if b"image_url" not in seen.body:
            return well_behaved(seen)
        signal.raise_signal(signal.SIGINT)
        return Reply("Gre", fault="stall")

    stopped = check(server(script), code=130)
    assert stopped.having("skipped") == ROWS[ROWS.index("image") :]
    assert stopped.json["totals"]["calls"] == 11 and "interrupted" in stopped.json["verdict"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--model"),
        (["--model", "nobody:m"], "Unknown provider"),
        (["--model", "chat:m"], "base URL"),
        (["--model", "local", "--profile", "imgs=false"], "images"),
        (["--model", "local", "--profile", "images"], "FIELD=VALUE"),
        (["--model", "local", "--profile", "asks_for_usge="], "asks_for_usage"),
        (["--agent", "missing.py"], "no agent file"),
        (["--model", "local", "--timeout", "0"], "--timeout"),
        (["--model", "local", "--temperature", "nan"], "--temperature"),
        (["--model", "local", "--label", "check=mine"], "label"),
        (["--no-such-flag"], "--no-such-flag"),
    ],
)
def test_wrong_usage_is_one_json_document_and_stores_nothing(db, flags, words):
    done = run_check(*flags, "--db", db, "--json", code=2)
    assert done.json["ok"] is False and words in done.json["error"] and words in done.err
    assert not db.exists()


def test_a_store_that_cannot_be_used_is_not_blamed_on_the_model(server, db):
    db.write_text("This is no database. " * 100)
    provider = server()
    done = run_check(
        "--model", "chat:m", "--base-url", provider.base_url, "--db", db, "--json", code=2
    )
    assert str(db) in done.json["error"] and provider.requests == []


# Secrets and terminals


def echoed(seen):
    """All that a server could repeat of a request's secrets, whole and in part."""
    values = [seen.path, *(seen.headers.get(name, "") for name in SECRET_HEADERS)]
    scheme, _, token = seen.headers.get("Authorization", "").partition(" ")
    if scheme == "Basic":
        values.append(base64.b64decode(token).decode())
    return f"You sent {' and '.join(values)}, which ends in {token[-10:]}"


def echoing_in_errors(seen):
    return HttpError(400, echoed(seen))


def echoing_in_replies(seen):
    text = echoed(seen)
    if "/responses" in seen.path:
        return Reply(text, [call("locker_code", colour=text)] * (b"tools" in seen.body), text)
    tool_call = {"id": text, "function": {"name": text, "arguments": json.dumps({"a": text})}}
    deltas = [{"content": letter, "reasoning_content": letter} for letter in text]
    deltas += [{"tool_calls": [tool_call]}] * (b"tools" in seen.body)
    chunks = [{"id": text, "model": text, "choices": [{"delta": delta}]} for delta in deltas]
    usage = {"prompt_tokens": 9, "completion_tokens": 9, "note": {text: [text]}}
    chunks.append({"choices": [{"finish_reason": "stop"}], "usage": usage, "service_tier": text})
    return Raw([f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks])


SECRET_HEADERS = ("Authorization", "OpenAI-Organization")
LOGIN = base64.b64encode(b"marjorie:tulips").decode()
SECRETS = {
    "key": ("chat:m", "http://{host}/v1", {"TALLYLOOP_API_KEY": KEY}, [KEY[:9], KEY[-10:]]),
    "header": ("openai:m", "http://{host}/v1", {"OPENAI_ORG_ID": "org-77aa88"}, ["org-77aa88"]),
    "login": ("chat:m", "http://marjorie:tulips@{host}/v1", {}, ["marjorie", "tulips", LOGIN]),
    "query": ("chat:m", "http://{host}/v1?t=ab%2Fcd99xy12&zq81", {}, ["cd99xy12", "zq81"]),
    "query, at a wrong path": ("chat:m", "http://{host}?t=cd99xy12", {}, ["cd99xy12"]),
}


@pytest.mark.parametrize("script", [echoing_in_errors, echoing_in_replies])
@pytest.mark.parametrize("kind", SECRETS)
def test_x1_no_secret_is_printed_or_stored(server, tmp_path, db, monkeypatch, script, kind):
    spec, url, variables, secrets = SECRETS[kind]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    provider = server(lambda seen: script(seen) if seen.path.startswith("/v1") else HttpError(404))
    url = url.format(host=provider.base_url.split("/")[2])
    flags = ["--model", spec, "--base-url", url, "--db", db]
    printed = "".join([*run_check(*flags, code=1), *run_check(*flags, "--json", code=1)])
    stored = b"".join(file.read_bytes() for file in tmp_path.glob(f"{db.name}*") if file.is_file())
    assert "[hidden]" in printed and b"[hidden]" in stored
    assert [each for each in secrets if each in printed or each.encode() in stored] == []


def test_a_servers_text_cannot_drive_the_terminal(server):
    evil = "\x1b]0;owned\x07\x1b[2J\x9b2J\u202e[bold]"
    pages = {"/v1/models": {"data": [{"id": f"x{evil}"}]}}
    for script in (lambda _: HttpError(404, evil), lambda _: Reply(f"{evil} one two\n\nthree")):
        flags = ["--model", "chat:m", "--base-url", server(script, pages).base_url]
        with terminal("check", *flags) as screen:
            assert screen.exit_code() == 1
        assert "owned" in screen.text and "[bold]" in screen.text
        for control in ("\x1b]", "\x07", "\x1b[2J", "\x9b", "\u202e"):
            assert control.encode() not in screen.raw
