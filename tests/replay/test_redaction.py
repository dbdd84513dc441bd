"""Redaction reaches every text of a recording, and what it leaves still replays."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal, get_args

import msgspec
import pytest
from msgspec import inspect as types
from pdf_rig import already_read
from pydantic import Field
from support import PNG

from tallyloop import (
    AgentConfig,
    AssistantMessage,
    Blocked,
    Citation,
    ConfigError,
    ContextPolicy,
    Document,
    Entry,
    Hooks,
    Image,
    Limits,
    Location,
    Session,
    Stop,
    SystemMessage,
    Text,
    UserMessage,
    WebSearch,
    records,
    subagent,
    tool,
)
from tallyloop.convert import from_openai
from tallyloop.replay import (
    Recording,
    dump_recording,
    load_recording,
    read_recording,
    redact_patterns,
    redact_recording,
    replay_recording,
    save_recording,
)
from tallyloop.testing import Reply, ScriptedModel, call

SECRET = "sk-Zq7Xw9Kv3Jy5Hb1Gd8Ft6"
KEYS = redact_patterns(r"\bsk-\w{21}\b")
CARD = "4111 2222 3333 4444"


def parts_left(recording, secret=SECRET):
    """Return each run of four of the secret's characters that is still in the recording."""
    text = dump_recording(recording) + "".join(str(each.data) for each in recording.files)
    text = re.sub(r'"(id|call|call_id|run|at|started_at|session|journal|file)":[^,]*', "", text)
    return [secret[at : at + 4] for at in range(len(secret) - 3) if secret[at : at + 4] in text]


def of_records(*given):
    return Recording("s", {"s": tuple(Entry(n, f"e{n}", 0, r) for n, r in enumerate(given, 1))})


async def recorded(db, config, script, *prompts, id="s", **settings):
    session = Session(config, model=ScriptedModel(script), id=id, store=db, **settings)
    for prompt in prompts or ["go"]:
        if (await session.ask(prompt)).pending:
            await session.approve(by=f"ann {SECRET}")
            await session.resume()
    return await read_recording(db, id)


# These check their own fields, so they cannot have the secret in all.
MADE = {
    Image: Image(PNG),
    Document: Document(SECRET.encode(), SECRET),
    Limits: Limits(),
    SystemMessage: SystemMessage(SECRET),
    WebSearch: WebSearch(location=Location(city=SECRET)),
}


def planted(kind):
    """Return values of a type, with the secret in every string. Each member of a union is used."""
    match kind:
        case types.StructType(cls=cls) if cls in MADE:
            return [MADE[cls]]
        case types.StructType(cls=cls, fields=fields):
            choices = {field.name: planted(field.type) for field in fields}
            most = max(map(len, choices.values()), default=1)
            return [cls(**{k: v[n % len(v)] for k, v in choices.items()}) for n in range(most)]
        case types.UnionType(types=members):
            return [value for member in members for value in planted(member) if value is not None]
        case types.VarTupleType(item_type=item) | types.ListType(item_type=item):
            return [tuple(planted(item))]
        case types.TupleType(item_types=items):
            return [tuple(planted(item)[0] for item in items)]
        case types.DictType(key_type=key, value_type=value):
            return [{planted(key)[0]: each} for each in planted(value)]
        case types.AnyType():
            return [[{SECRET: [SECRET, json.dumps({"a": f"\n{SECRET}"})]}]]
        case types.StrType():
            return [SECRET]
        case types.EnumType(cls=cls):
            return [next(iter(cls))]
        case types.LiteralType(values=values):
            return [values[0]]
        case types.DateTimeType():
            return [datetime.now(UTC)]
        case types.NoneType():
            return [None]
    return [1]


def fields_with_secret(value, name=""):
    if isinstance(value, msgspec.Struct):
        for field in value.__struct_fields__:
            yield from fields_with_secret(getattr(value, field), f"{type(value).__name__}.{field}")
    elif isinstance(value, dict | tuple | list):
        for item in value.items() if isinstance(value, dict) else value:
            yield from fields_with_secret(item, name)
    elif SECRET in str(value):
        yield name


NO_TEXT = """
    AssistantMessage.origin CallClosed.call CallRow.agent CallRow.id CallRow.model CallRow.provider
    CallRow.purpose CallRow.run Cut.model Cut.reason Decision.call Delegated.call Forked.handoffs
    HandoffMade.agent Imported.format InputAppended.changed_by InputAppended.submission
    Replied.changed_by RunStarted.agent RunStarted.run Skipped.model ToolCall.id ToolChecked.call
    ToolDispatched.call ToolRestriction.allowed ToolResult.call_id ToolResult.type_name
    ToolSettled.changed_by ToolSettled.error_seen_by ToolSpec.handoff ToolSpec.name ToolWaiting.call
    View.cuts_for WindowLearned.model
"""


def test_x3_a_secret_in_every_field_of_every_record_is_left_only_in_ids_and_names_from_code():
    kinds = get_args(records.Record)
    given = [record for kind in kinds for record in planted(types.type_info(kind))]
    # Each is alone, since a call's name is kept if a tool of that name was on offer.
    recordings = [of_records(record) for record in given]
    assert len(set(fields_with_secret(given))) > 90
    left = [redact_recording(each, KEYS).journals["s"][0].record for each in recordings]
    # In a fork's record, the secret is also the name of such a tool.
    assert set(fields_with_secret(left)) == {*NO_TEXT.split(), "ToolCall.name", "RecordedCall.name"}


async def test_a_session_full_of_secrets_loses_them_all_and_replays_unchanged(db, tmp_path):
    @dataclass
    class Answer:
        key: Annotated[str, Field(pattern="^sk-")]

    @tool(approval=lambda key: key.startswith("sk-"))
    def use(key: Annotated[str, Field(pattern="^sk-")], more: dict) -> str:
        return f"{key} " + "filler " * 500

    use.__doc__ = f"Uses a key such as {SECRET}."

    class Tenant(Hooks):
        def before_tool(self, call, context):
            return call.arguments | {"more": {"tenant": SECRET}} if call.name == "use" else None

    config = AgentConfig(
        system=lambda context: f"You run a desk.\nThe key is {SECRET}.\nBe brief.",
        tools=[use, subagent(name="clerk", description="Helps.", system=f"Use {SECRET}.")],
        hooks=[Tenant()],
        output=Answer,
        context_policy=ContextPolicy(tool_result_max_tokens=200),
    )
    answer = json.dumps({"key": SECRET})
    script = [call("use", key=SECRET, more={SECRET: 1}), call("clerk", task=SECRET), SECRET, answer]
    prompt = UserMessage([SECRET, Document(SECRET.encode("utf-16"), f"{SECRET}.txt")])
    name = f"chat {SECRET}"
    recording = await recorded(db, config, script, prompt, id=name, labels={"user": SECRET})
    assert (await replay_recording(recording, config)).same

    save_recording(redact_recording(recording, KEYS), tmp_path / "a.jsonl")
    safe = load_recording(tmp_path / "a.jsonl")
    assert (parts_left(safe), safe.session) == ([], "chat [redacted]")
    report = await replay_recording(safe, config)
    assert report.same, str(report)
    assert report.steps == 4
    assert {(each.what, each.step) for each in report.unchecked if "redact" in each.why} == {
        ("Some words of the system prompt, examples or tools", 1),
        ("Whether a call's arguments validate", 1),
        ("Cuts and compactions", 2),
        ("Whether an answer parses", 3),
    }

    changed = config.replace(system=f"You run a desk.\nThe key is {SECRET}.\nBe rude.")
    difference = (await replay_recording(safe, changed)).difference
    assert (difference.kind, difference.step) == ("system", 1)
    assert "+Be rude." in difference.diff


class Guard(Hooks):
    def on_input(self, message, context):
        return message.text.upper() if message.text == "two" else None


class NoDumps(Hooks):
    def before_tool(self, call, context):
        if call.name == "dump":
            raise Blocked("No.")


def charge(card: str) -> str:
    return f"Charged {card}."


def dump() -> str:
    return "filler " * 500


CHANGES = {
    "text after a gap": ({"system": f"Ask {CARD} now. Or not."}, "system", 1),
    "more words in a gap": ({"system": f"Ask {CARD} 5 now."}, "system", 1),
    "approval on redacted call": ({"tools": [tool(approval=True)(charge), dump]}, "approval", 1),
    "hook on an intact call": ({"hooks": [Guard(), NoDumps()]}, "hook", 2),
    "cap on an intact result": (
        {"context_policy": ContextPolicy(tool_result_max_tokens=99)},
        "cut",
        3,
    ),
    "limit": ({"limits": Limits(max_rounds=1)}, "limit", 2),
    "hook removed": ({"hooks": []}, "hook", 4),
}


async def test_real_changes_are_still_found_in_a_redacted_recording(db):
    config = AgentConfig(system=f"Ask {CARD} now.", tools=[charge, dump], hooks=[Guard()])
    script = [call("charge", card=CARD), call("dump"), "One.", "Two."]
    recording = await recorded(db, config, script, CARD, "two")
    safe = redact_recording(recording, lambda text: text.replace(CARD, ""))
    assert (await replay_recording(safe, config)).same
    for name, (change, kind, step) in CHANGES.items():
        difference = (await replay_recording(safe, config.replace(**change))).difference
        assert difference, name
        assert (difference.kind, difference.step) == (kind, step), name


@pytest.mark.parametrize("source", ["labels", "history"])
async def test_a_hook_that_reads_redacted_context_is_listed_as_unchecked(db, source):
    class Known(Hooks):
        def before_tool(self, call, context):
            if SECRET not in str(list(context.history) if source == "history" else context.labels):
                raise Blocked("Who are you?")

    config = AgentConfig(tools=[dump], hooks=[Known()])
    recording = await recorded(db, config, [call("dump"), "Ok."], SECRET, labels={"key": SECRET})
    report = await replay_recording(redact_recording(recording, KEYS), config)
    assert report.same, str(report)
    [unchecked] = [each for each in report.unchecked if "redact" in each.why]
    assert (unchecked.what, source in unchecked.why) == ("What a hook decides", True)


@pytest.mark.parametrize("source", ["labels", "history"])
async def test_so_is_a_system_or_enabled_function_that_looks_something_up_by_it(db, source):
    def is_known(context):
        return SECRET in str(list(context.history) if source == "history" else context.labels)

    config = AgentConfig(
        system=lambda context: "Be generous." if is_known(context) else "Be wary.",
        tools=[tool(enabled=is_known)(dump)],
    )
    recording = await recorded(db, config, [call("dump"), "Ok."], SECRET, labels={"key": SECRET})
    report = await replay_recording(redact_recording(recording, KEYS), config)
    assert report.same, str(report)
    unchecked = {each.what for each in report.unchecked if source in each.why}
    assert unchecked >= {"The system prompt", "Whether and how dump is offered"}


async def test_a_prompt_that_only_quotes_a_redacted_label_is_still_compared(db):
    def config(verb):
        return AgentConfig(system=lambda context: f"You {verb} {context.labels['key']}.")

    recording = await recorded(db, config("help"), ["Ok."], labels={"key": SECRET})
    safe = redact_recording(recording, KEYS)
    assert (await replay_recording(safe, config("help"))).same
    assert (await replay_recording(safe, config("hinder"))).difference.kind == "system"


async def test_a_prompt_may_have_both_a_secret_and_the_time(db):
    def config(tone):
        return AgentConfig(system=lambda _: f"Be {tone}. Use {CARD}. It is {datetime.now(UTC)}.")

    safe = redact_recording(await recorded(db, config("kind"), ["Ok."]), redact_patterns(CARD))
    report = await replay_recording(safe, config("kind"))
    assert report.same, str(report)
    assert (await replay_recording(safe, config("curt"))).difference.kind == "system"


async def test_a_second_redaction_keeps_no_hash_of_what_the_first_left(db):
    recording = await recorded(db, AgentConfig(system=f"{SECRET} and {CARD}"), ["Ok."])
    once = redact_recording(recording, KEYS)
    [hash_with_card] = once.gaps
    assert hash_with_card not in dump_recording(redact_recording(once, redact_patterns(CARD)))


async def test_redacted_schemas_and_examples_replay_even_if_redacted_twice(db):
    @dataclass
    class Answer:
        key: Literal[SECRET, CARD]

    examples = [UserMessage([f"Use {SECRET}.", Image(PNG)]), AssistantMessage(CARD)]
    config = AgentConfig(system=f"{SECRET} and {CARD}", examples=examples, output=Answer)
    recording = await recorded(db, config, [json.dumps({"key": CARD})])
    once = redact_recording(recording, KEYS)
    for safe in (once, redact_recording(once, redact_patterns(CARD), files=False)):
        report = await replay_recording(safe, config)
        assert report.same, str(report)


@pytest.mark.parametrize("secret", [SECRET, CARD])
async def test_x3_a_secret_that_a_cut_or_a_page_has_split_leaves_no_part(db, secret):
    def dump(shift: int) -> str:
        return "x " * shift + f"{secret} " * 200

    config = AgentConfig(tools=[dump], context_policy=ContextPolicy(tool_result_max_tokens=150))
    dumps = [Reply(calls=[call("dump", shift=n)]) for n in range(4)]
    pages = [call("read_result", id="2", offset=5), call("read_result", id="2", search=" ")]
    recording = await recorded(db, config, [*dumps, *pages, "Done."])
    redact = redact_patterns(re.escape(secret))
    assert secret[-4:] in redact(dump_recording(recording)), "the secret was not split"
    safe = redact_recording(recording, redact)
    assert parts_left(safe, secret) == []
    report = await replay_recording(safe, config)
    assert report.same, str(report)


async def test_nor_does_one_that_an_excerpt_in_a_note_has_split(db):
    config = AgentConfig(context_policy=ContextPolicy(summarise=False))
    prompts = [f"{'x' * n} {SECRET} {'filler ' * 300}" for n in range(135, 155, 3)]
    session = Session(config, model=ScriptedModel(lambda _: prompts[3]), id="s", store=db)
    for prompt in prompts:
        await session.ask(prompt)
    assert await session.compact()
    await session.ask("More.")
    recording = await read_recording(db, "s")
    assert SECRET[:6] in KEYS(dump_recording(recording)), "the secret was not split"
    safe = redact_recording(recording, KEYS)
    assert parts_left(safe) == []
    report = await replay_recording(safe, config)
    assert report.same, str(report)


async def test_nor_one_that_the_output_cap_or_a_citation_has_split(db):
    script = [Reply(f"It is {SECRET[:9]}", stop=Stop.MAX_TOKENS), f"{SECRET[9:]}, I think."]
    safe = redact_recording(await recorded(db, AgentConfig(), script), KEYS)
    assert parts_left(safe) == []
    assert ", I think." in dump_recording(safe)

    cited = AssistantMessage([Text(SECRET[:9], citations=(Citation("u"),)), Text(SECRET[9:])])
    assert parts_left(redact_recording(of_records(records.Replied(1, cited)), KEYS)) == []


def test_x3_an_escape_in_json_does_not_hide_a_secret():
    # JSON writes the quotation mark as \u201c, whose last letter runs into the secret.
    reply = AssistantMessage(json.dumps({"note": f"\u201c{SECRET}\u201d"}))
    assert parts_left(redact_recording(of_records(records.Replied(1, reply)), KEYS)) == []


def test_an_escape_in_a_python_repr_does_not_hide_a_secret():
    reply = AssistantMessage(str({"note": f"key:\n{SECRET}"}))
    assert parts_left(redact_recording(of_records(records.Replied(1, reply)), KEYS)) == []


@pytest.mark.parametrize("pattern", ['"pin":"[^"]*"', r'"pin": "\w+"', r'(?<="pin": ")\w+'])
def test_a_pattern_can_name_an_argument_by_its_key(pattern):
    reply = AssistantMessage([call("log_in", user="ann", more={"pin": "hunter2"})])
    safe = redact_recording(of_records(records.Replied(1, reply)), redact_patterns(pattern))
    [redacted] = safe.journals["s"][0].record.message.tool_calls
    assert redacted.arguments == {"user": "ann", "more": {"pin": "[redacted]"}}


async def test_a_recording_with_all_its_text_redacted_replays_unchanged(db):
    config = AgentConfig(system="Be kind.", tools=[charge])
    recording = await recorded(db, config, [call("charge", card=CARD), "Done."])
    report = await replay_recording(redact_recording(recording, redact_patterns(".+")), config)
    assert report.same, str(report)


def test_json_stays_json_and_keys_stay_apart():
    arguments = {"a@b.c": 1, "d@e.f": 2, "card": 4111222233334444, "count": 3}
    reply = AssistantMessage([Text(json.dumps(arguments)), call("pay", **arguments)])
    redact = redact_patterns(r"\w@\w\.\w", "[0-9]{16}")
    [entry] = redact_recording(of_records(records.Replied(1, reply)), redact).journals["s"]
    assert json.loads(entry.record.message.text)["card"] == "[redacted]"
    assert entry.record.message.tool_calls[0].arguments == {
        "[redacted]": 1,
        "[redacted] 2": 2,
        "card": "[redacted]",
        "count": 3,
    }


async def test_a_pattern_that_matches_ids_and_names_breaks_nothing(db, tmp_path):
    def step1(n: int) -> int:
        return n

    config = AgentConfig(tools=[step1, subagent(name="clerk2", description="Helps.")], name="a3")
    script = [call("step1", n=7), call("clerk2", task="8"), "9", "Done."]
    safe = redact_recording(await recorded(db, config, script), redact_patterns("[0-9]"))
    save_recording(safe, tmp_path / "a.jsonl")
    report = await replay_recording(load_recording(tmp_path / "a.jsonl"), config)
    assert (report.difference, report.steps) == (None, 4)


def test_an_imported_message_keeps_no_hash_by_which_to_guess_the_secret():
    messages = tuple(from_openai([{"role": "user", "content": SECRET, "name": "ann"}]))
    safe = redact_recording(of_records(records.MessagesAdded(messages)), KEYS)
    assert messages[0].imported.digest not in dump_recording(safe)


async def test_files_can_be_left_out_and_a_pdf_with_a_secret_is_kept_as_text(db):
    clean, dirty = already_read("Nothing.", "clean.pdf"), already_read(f"Key {SECRET}", "dirty.pdf")
    prompt = UserMessage(["Look.", Image(PNG), clean, dirty])
    recording = await recorded(db, AgentConfig(), ["Seen."], prompt)
    safe = redact_recording(recording, KEYS)
    assert safe.files == [Image(PNG), clean, Document(b"Key [redacted]", "dirty.pdf")]
    bare = redact_recording(recording, files=False)
    assert (bare.files, parts_left(bare)) == ([], [])
    for each in (safe, bare):
        assert (await replay_recording(each, AgentConfig())).same


async def test_a_recording_without_a_match_is_as_it_was(db):
    recording = await recorded(db, AgentConfig(), ["Well... hi."])
    assert redact_recording(recording, KEYS) == recording


def test_patterns_that_overlap_remove_all_of_both():
    assert redact_patterns("abc", "bcde", "x*")("1abcde2") == "1[redacted]2"


def test_a_wrong_pattern_or_function_is_an_error_that_quotes_no_secret():
    with pytest.raises(ConfigError, match="Pattern 2 is not") as raised:
        redact_patterns("a", f"{SECRET}(")
    assert SECRET not in str(raised.value)
    with pytest.raises(ConfigError, match="separate arguments"):
        redact_patterns(["a", "b"])
    for wrong in (lambda text: None, "sk-.*"):
        with pytest.raises(ConfigError, match="function"):
            redact_recording(of_records(records.RunFailed("x")), wrong)
