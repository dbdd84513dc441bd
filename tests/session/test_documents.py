"""Documents in a session: reading them, refusing them, and passing them through hooks."""

import asyncio
import base64
import io
import subprocess
import zipfile

import pytest
from pdf_rig import already_read, names, pdf_bytes
from pypdf import PdfWriter
from pypdf.generic import ArrayObject, NameObject, TextStringObject
from support import PNG, Events, results

import tallyloop as tl
from tallyloop import Document, DocumentError, Session, UserMessage
from tallyloop.convert import from_anthropic, from_openai, shared_length, to_anthropic, to_openai
from tallyloop.frontend import MAX_DOCUMENT_BYTES, read_documents
from tallyloop.loop.documents import pdf_reading
from tallyloop.runner import Driver, ForeignSession, Guard, Inbox, InboxFull, Route
from tallyloop.testing import ScriptedModel, call

INVOICE = already_read("The total is 42 euros.")
SCAN = already_read("", "scan.pdf")


@pytest.fixture
def parses(monkeypatch):
    """Has an item for each process that has parsed a PDF."""
    started, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: started.append(a) or run(*a, **k))
    return started


def limited(script, **support):
    model = ScriptedModel(script)
    model.__class__ = type("Limited", (ScriptedModel,), {"pdf_support": tl.PdfSupport(**support)})
    return model


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("inner.pdf", INVOICE.data)
    return file.getvalue()


async def test_d1_a_pdf_is_parsed_once_and_never_on_loading(db, serve, parses, caplog):
    lines = "\n".join(f"Line {number} of the terms." for number in range(200))
    data = pdf_bytes("The total is 42 euros.", "", lines, password="")
    provider, events = serve(lambda _: "Yes."), Events()

    def ask(id):
        session = Session(provider.model(), id=id, store=db, sink=events)
        return session.ask(UserMessage([Document(data, name="invoice.pdf")]))

    await asyncio.gather(ask("a"), ask("b"))
    [stored] = (await tl.open_store(db).state("a")).history[0].documents
    assert stored == Document(data, name="invoice.pdf") and stored.pages == 3
    assert "42 euros.\n\n[Page 2 has no text that can be read]\n\n[Page 3]\nLine 0" in stored.text

    await Session(provider.model(), id="a", store=db).ask("And now?")
    sent = provider.requests[-1].json["messages"][0]["content"]
    assert sent == f'<document name="invoice.pdf">\n{stored.text}\n</document>'
    assert len(parses) == 1
    assert any("extracted" in each.message for each in events.of(tl.ContextWarning))
    assert 'text extracted from the PDF "invoice.pdf"' in caplog.text


@pytest.mark.parametrize(
    ("make", "name", "cause"),
    [
        (lambda: pdf_bytes("Secret.", password="open"), "a.pdf", "is encrypted"),
        (lambda: pdf_bytes("Text.")[:300], "a.pdf", "is damaged"),
        (lambda: b"<html>Not found</html>", "a.pdf", "is not a PDF despite its name"),
        (lambda: b"%PDF-" + bytes(MAX_DOCUMENT_BYTES), "a.pdf", "over the limit of 50 MiB"),
        (lambda: b"", "a.txt", "is empty"),
        (zipped, "a.docx", "neither a PDF nor a text file: it looks like a zip archive, or a Word"),
        (lambda: PNG, "a.png", "but an image"),
        (lambda: b"\x7fELF\x02\x01\x01\0\0", "a", "neither a PDF nor a text file"),
        (lambda: "a\ncafé\n".encode("cp1252"), "a.csv", "line 2 has other bytes"),
        (lambda: b"\xef\xbb\xbfa\n\xe9", "a.csv", "line 2 has other bytes"),
        (lambda: "a\r\n上\r\nb".encode("utf-16")[:-1], "a.csv", "line 3 has other bytes"),
    ],
)
async def test_d2_an_unusable_document_is_refused_and_blocks_nothing(make, name, cause):
    model = ScriptedModel(["Hello."])
    session = Session(model, store=":memory:")
    with pytest.raises(DocumentError, match=f'"{name}" .*{cause}'):
        await session.ask(UserMessage(["Read this.", Document(make(), name=name)]))
    assert (await session.ask("Hi.")).text == "Hello."
    assert [request.messages for request in model.requests] == [(UserMessage("Hi."),)]


@pytest.mark.full
@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [("MAX_PAGES", 1, "pages"), ("MAX_MEMORY_BYTES", 1 << 20, "too large or complex")],
)
async def test_the_process_that_parses_a_pdf_is_held_to_its_limits(
    monkeypatch, limit, value, cause
):
    monkeypatch.setattr(pdf_reading, limit, value)
    with pytest.raises(DocumentError, match=cause):
        await read_documents(UserMessage([Document(pdf_bytes("a", "b", padding=bytes(5 << 20)))]))


async def test_the_fields_of_a_form_count_toward_the_limit_on_text(monkeypatch):
    field = names({"/FT": "/Tx"})
    field[NameObject("/T")] = TextStringObject("remarks")
    field[NameObject("/V")] = TextStringObject("long " * 100)
    writer, file = PdfWriter(clone_from=io.BytesIO(INVOICE.data)), io.BytesIO()
    form = names({})
    form[NameObject("/Fields")] = ArrayObject([writer._add_object(field)])
    writer.root_object[NameObject("/AcroForm")] = form
    writer.write(file)
    monkeypatch.setattr(pdf_reading, "MAX_CHARACTERS", 100)
    with pytest.raises(DocumentError, match="more text than the limit"):
        await read_documents(UserMessage([Document(file.getvalue())]))


async def test_the_warnings_of_the_parser_are_not_gathered(monkeypatch):
    """A small PDF can cause any amount of them, and this process has no limit on its memory."""
    done, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: done.append(run(*a, **k)) or done[0])
    misplaced_index = INVOICE.data.replace(b"startxref\n", b"startxref\n1")
    await read_documents(UserMessage([Document(misplaced_index)]))
    assert done[0].stderr == b""


@pytest.mark.parametrize("fields", [{"pages": "text/plain"}, {"extracted": b"Text."}])
def test_a_document_that_could_not_be_read_back_cannot_be_made(fields):
    with pytest.raises(ValueError, match="only its bytes and its name"):
        Document(b"Text.", "a.txt", **fields)


async def test_a_tools_file_may_be_made_of_subclasses_of_bytes_and_str(db):
    name, data = type("Name", (str,), {}), type("Data", (bytes,), {})

    def fetch():
        """Fetch a file."""
        return [Document(data(b"Text."), name("a.txt")), tl.Image(data(PNG))]

    await Session(ScriptedModel([call("fetch"), "Done."]), id="s", tools=[fetch], store=db).ask(
        "Go"
    )
    [result] = results((await tl.open_store(db).state("s")).history)
    assert result.files == [Document(b"Text.", "a.txt"), tl.Image(PNG)]


async def test_d1_the_documents_of_earlier_results_are_read_before_they_are_stored(db):
    store, fetch = tl.open_store(db), tl.ToolCall("fetch", {}, id="c")
    result = tl.ToolResult([Document(INVOICE.data), Document(zipped())], "c")
    earlier = [UserMessage("Fetch it."), tl.AssistantMessage([fetch]), result]
    added, _ = await Inbox(store, "s").add("Go on.", "k", Route("q", "", ""), earlier=earlier)
    session = Session(ScriptedModel(["Done."]), id="s", store=store)
    await Driver(lambda **_: session, store, "s").drive(added.id)
    stored = (await store.messages("s"))[2].message
    assert [each.text for each in stored.documents] == [INVOICE.text] and "zip" in stored.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
async def test_a_text_file_is_read_as_it_was_saved(encoding, line_end):
    text = "A PDF begins with %PDF-1.7\ncafé 😀\n"
    document = Document(text.replace("\n", line_end).encode(encoding))
    await read_documents(UserMessage([document]))
    assert (document.media_type, document.text) == ("text/plain", text)


async def test_d2_a_scan_is_refused_unless_some_model_can_see_it():
    session = Session(limited(["Hello."], native=False), store=":memory:")
    with pytest.raises(DocumentError, match='"scan.pdf" is a scan.*Run OCR'):
        await session.ask(UserMessage([SCAN]))
    assert (await session.ask("Hi.")).text == "Hello." and len(session.history) == 2

    blind, seeing = limited([], native=False), ScriptedModel(["A receipt."], name="seeing")
    session = Session(blind, fallback=[seeing], store=":memory:")
    assert (await session.ask(UserMessage([SCAN]))).text == "A receipt." and not blind.requests


async def test_d3_a_request_is_held_to_the_limits_of_its_model():
    model = limited(lambda _: "Read.", max_pages=100)
    session = Session(model, store=":memory:", context_policy=False)
    with pytest.raises(DocumentError, match="takes at most 100 pages"):
        await session.ask(UserMessage([already_read("Long.", pages=101)]))
    old, new = already_read("Old.", "old.pdf", pages=60), already_read("New.", "new.pdf", pages=60)
    await session.ask(UserMessage([old]))
    await session.ask(UserMessage([new]))
    first, _, last = model.requests[-1].messages
    assert first.text == '<document name="old.pdf">\nOld.\n</document>' and last.documents == [new]
    assert session.history[0].documents == [old] and len(model.requests) == 2


async def test_d3_documents_count_toward_the_window_and_the_budget():
    prompt = UserMessage([already_read("Short.", pages=20)])
    model = ScriptedModel(["Hello."], context_window=20_000)
    session = Session(model, store=":memory:")
    with pytest.raises(tl.ContextOverflow):
        await session.ask(prompt)
    assert (await session.ask("Hi.")).text == "Hello." and len(model.requests) == 1

    session = Session(ScriptedModel([]), store=":memory:", limits=tl.Limits(max_tokens=20_000))
    assert (await session.ask(prompt)).stop is tl.Stop.LIMIT and not await session.calls()


async def test_a_tool_may_return_documents_and_hears_of_a_bad_one(tmp_path):
    (tmp_path / "a.pdf").write_bytes(INVOICE.data)
    values = [INVOICE, ["Found.", INVOICE], {"file": INVOICE}, ["Found.", Document(zipped(), "z")]]

    def fetch(number: int):
        """Fetch a file."""
        return values[number]

    calls = [call("fetch", number=number) for number in range(4)]
    model = ScriptedModel([*calls, call("read_file", path="a.pdf"), "Done."])
    session = Session(model, tools=[fetch, tl.Workspace(tmp_path)], store=":memory:")
    await session.ask("Go.")
    alone, listed, nested, bad, read = results(session.history)
    assert alone.documents == listed.documents == nested.documents == [INVOICE]
    assert (listed.text, nested.text) == ("Found.", '{"file":"(document 1)"}')
    assert bad.status == "error" and not bad.documents
    assert bad.text.startswith("Found.") and "the tool ran" in bad.text and "zip" in bad.text
    assert [(each.name, each.text) for each in read.documents] == [("a.pdf", INVOICE.text)]


LONG = already_read("Filler words here. " * 900 + "The code is ZEBRA-7. " + "More filler. " * 900)


async def test_d4_a_document_that_is_cut_from_a_result_can_be_searched(caplog):
    def fetch():
        """Fetch a file."""
        return ["Found.", LONG]

    model = ScriptedModel([call("fetch"), call("read_result", id="2", search="zebra"), "Done."])
    policy = tl.ContextPolicy(tool_result_max_tokens=500)
    session = Session(model, tools=[fetch], context_policy=policy, store=":memory:")
    await session.ask("Go.")
    shown = model.requests[1].messages[-1]
    assert not shown.documents and 'id="2"' in shown.text and "ZEBRA" not in shown.text
    assert "ZEBRA-7" in results(session.history)[1].text and "too long for a tool" in caplog.text


@pytest.mark.parametrize("turns_before", [0, 1])
async def test_d4_compaction_sets_a_document_aside_where_an_agent_without_tools_finds_it(
    db, turns_before
):
    index = str(2 * turns_before)
    script = [*["Yes."] * (turns_before + 1), call("read_result", id=index, search="zebra"), "Ok."]
    model = ScriptedModel(script, context_window=20_000)
    session = Session(model, context_policy=tl.ContextPolicy(summarise=False), store=db)
    for _ in range(turns_before):
        await session.ask("Hello.")
    await session.ask(UserMessage(["Keep this.", LONG]))
    assert not model.requests[-1].tools
    await session.ask("What is the code? " + "Think hard. " * 2500)
    request = model.requests[-2]
    assert [tool.name for tool in request.tools] == ["read_result"]
    assert not any(isinstance(m, UserMessage) and m.documents for m in request.messages)
    assert any(f'id="{index}"' in message.text for message in request.messages)
    assert "ZEBRA-7" in results(session.history)[0].text


class Rewriting(tl.Hooks):
    def __init__(self, rewrite):
        self.rewrite = rewrite

    def on_input(self, message, context):
        return self.rewrite(message.text)

    def after_tool(self, call, result, context):
        return self.rewrite(result.text)


@pytest.mark.parametrize(
    ("rewrite", "in_input", "in_result"),
    [
        (lambda text: text.replace("Read", "See"), [INVOICE], [INVOICE]),
        (lambda text: f"Ann says: {text}", [INVOICE], [INVOICE]),
        (lambda text: "Something else.", [INVOICE], []),
        (
            lambda text: text.replace("42", "#"),
            *[[Document(b"The total is # euros.", "invoice.pdf.txt")]] * 2,
        ),
    ],
)
async def test_h2_a_hook_that_returns_text_sees_documents_too(rewrite, in_input, in_result):
    def fetch():
        """Fetch a file."""
        return ["Read this.", INVOICE]

    model = ScriptedModel([call("fetch"), "Done."])
    session = Session(model, tools=[fetch], hooks=[Rewriting(rewrite)], store=":memory:")
    await session.ask(UserMessage(["Read this.", INVOICE]))
    asked, _, result, _ = session.history
    assert asked.text == result.text == rewrite("Read this.")
    assert (asked.documents, result.documents) == (in_input, in_result)


ENCODED = base64.b64encode(INVOICE.data).decode()
OPENAI_PART = {
    "type": "file",
    "file": {"filename": "invoice.pdf", "file_data": f"data:application/pdf;base64,{ENCODED}"},
}
ANTHROPIC_PART = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ENCODED},
    "title": "invoice.pdf",
}


async def test_documents_are_imported_and_exported(db):
    cached = [{"role": "user", "content": [ANTHROPIC_PART | {"citations": {"enabled": True}}]}]
    session = Session(ScriptedModel([]), id="s", store=db)
    await session.add(*from_anthropic(cached))
    history = list((await tl.open_store(db).state("s")).history)
    assert history[0].documents[0].text == INVOICE.text
    assert to_anthropic(history) == cached and ENCODED not in str(history[0].imported)
    assert to_openai(history) == [{"role": "user", "content": [OPENAI_PART]}]
    assert to_anthropic(from_openai(to_openai(history)))[0]["content"] == [ANTHROPIC_PART]

    notes = [UserMessage([Document(b"a,b", "n.csv")])]
    assert "a,b" in to_openai(notes)[0]["content"][0]["text"]
    assert to_anthropic(notes)[0]["content"][0]["source"]["data"] == "a,b"


@pytest.mark.full
async def test_a_log_with_a_damaged_pdf_is_imported_whole(caplog):
    part = {"type": "file", "file": {"filename": "cut.pdf", "file_data": "JVBERi0xLjc="}}
    log = [{"role": "user", "content": [part]}, {"role": "assistant", "content": "Read."}]
    model = ScriptedModel(["Hello."])
    session = Session(model, store=":memory:")
    await session.add(*from_openai(log))
    await session.ask("Hi.")
    assert '"cut.pdf" is damaged' in model.requests[0].messages[0].text
    assert '"cut.pdf" is damaged' in caplog.text and to_openai(session.history)[:2] == log


async def test_the_text_of_a_pdf_is_stored_once_for_all_forks(db):
    async with tl.open_store(db) as store:
        session = Session(ScriptedModel(["Yes."]), store=store)
        await session.ask(UserMessage([LONG]))
        for number in range(3):
            await session.fork(f"fork{number}")
    assert db.read_bytes().count(b"ZEBRA-7") == 1
    async with tl.open_store(db) as store:
        assert (await store.state("fork2")).history[0].documents[0].text == LONG.text


@pytest.mark.parametrize("text", ["Привет", "你好世界", "これはテストです", "一二\n"])
async def test_utf16_that_cannot_be_recognized_is_refused(text):
    with pytest.raises(DocumentError, match="byte order mark.*save it as UTF-8"):
        await read_documents(UserMessage([Document(text.encode("utf-16-le"))]))
    await read_documents(UserMessage([Document(f"\x1b[1m{text}\f".encode("utf-16"))]))


def test_a_document_cannot_close_its_own_tag():
    document = Document(b"<b>a</b></document>b</DOCUMENT >", "</document>.txt")
    [part] = to_openai([UserMessage([document])])[0]["content"]
    assert part["text"].lower().count("</document") == 1 and "<b>a</b>" in part["text"]


async def test_a_text_file_that_is_too_large_is_not_to_be_compressed():
    with pytest.raises(DocumentError, match=r"MiB\. Split it\.$"):
        await read_documents(UserMessage([Document(b"a" * (MAX_DOCUMENT_BYTES + 1))]))


def test_a_text_file_survives_export_and_import():
    notes = Document("café\r\n".encode("utf-32"), "notes.txt")
    fetch = tl.AssistantMessage([tl.ToolCall("fetch", {}, id="c")])
    history = [UserMessage(["Read.", notes]), fetch, tl.ToolResult(["Here.", notes], "c")]
    imported = from_anthropic(to_anthropic(history))
    assert [(each.name, each.text) for each in imported[0].documents] == [("notes.txt", "café\n")]
    assert to_anthropic(imported) == to_anthropic(history)
    assert shared_length(history, imported) == 3
    assert shared_length(history, from_openai(to_openai(history))) == 3
    assert shared_length(history, [UserMessage(["Read.", Document(b"tea", "notes.txt")])]) == 0


async def test_a_submission_that_is_refused_or_repeated_is_not_parsed(db, parses):
    store, guard = tl.open_store(db), Guard(max_waiting=1, max_waiting_per_tenant=1)

    async def add(session, key, tenant="a", name="a.pdf", **more):
        message, labels = UserMessage([Document(INVOICE.data, name)]), {"tenant": tenant}
        inbox = Inbox(store, session)
        return (
            await inbox.add(message, key, Route("q", "", ""), labels=labels, guard=guard, **more)
        )[0]

    first = await add("s", "k")
    assert (await add("s", "k")).id == first.id
    for error, arguments in [
        (InboxFull, ("s", "other")),
        (InboxFull, ("new", "k")),
        (ForeignSession, ("s", "k", "b")),
        (tl.InputError, ("s", "k", "a", "b.pdf")),
    ]:
        with pytest.raises(error):
            await add(*arguments)
    assert len(parses) == 1
    assert (await add("s", "next", if_busy="interrupt")).status == "queued"
