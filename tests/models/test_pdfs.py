"""PDFs on the wire: their shapes, their estimates, and what a rejection of one teaches."""

import base64
import json
from random import Random
from statistics import median

import pytest
from pdf_rig import already_read
from support import PNG, Events, echo, every_protocol

import tallyloop as tl
from tallyloop import Session, UserMessage
from tallyloop.context.tokens import estimate_tokens
from tallyloop.testing import HttpError, call

INVOICE = already_read("The total is 42 euros.")
ENCODED = base64.b64encode(INVOICE.data)
PROVIDER_BY_PROTOCOL = {
    "chat": "openrouter",
    "responses": "openai",
    "anthropic": "anthropic",
    "gemini": "gemini",
    "converse": "bedrock",
}
# The recordings lack the PDFs. These stand in for the words on each one's page, by its size. The
# first is exact, the second is a guess, and the third is as long as the original's Latin filler.
FILLER = "Lorem ipsum dolor sit amet, consectetuer adipiscing elit. Phasellus facilisis odio. "
TEXT_BY_SIZE = {
    13264: "Dummy PDF file",
    14560: "Apples are tasty. A page of a few short lines, with a title and a table. " * 2,
    18810: (FILLER * 40)[:2850],
}


@pytest.fixture
def rows(recorded):
    lines = (recorded.parent / "recorded-more" / "documents.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def model_of(row, provider):
    return provider.model(f"{PROVIDER_BY_PROTOCOL[row['protocol']]}:{row['model']}", api_key="k")


def way_to_pdf(value, encoded):
    """Each object on the way to a PDF, as the key that leads on and its fields that give a kind."""
    if isinstance(value, str):
        return [value.removesuffix(encoded)] if value.endswith(encoded) else None
    if isinstance(value, list):
        return next(filter(None, (way_to_pdf(each, encoded) for each in value)), None)
    if not isinstance(value, dict):
        return None
    # Gemini takes either spelling of a field.
    fields = {key.replace("_", "").lower(): each for key, each in value.items()}
    for key, each in fields.items():
        if rest := way_to_pdf(each, encoded):
            names = ("role", "type", "mediatype", "mimetype", "format")
            kinds = {
                name: fields[name] for name in names if fields.get(name) not in (None, "message")
            }
            has_result = "functionResponse" in json.dumps(each)
            return [(key, kinds, "filename" in fields or "name" in fields, has_result), *rest]
    return None


async def test_a_pdf_has_each_recorded_inline_shape(rows, serve):
    inline = [row for row in rows if row["how"] == "inline"]
    assert len(inline) >= 11

    def fetch():
        """Fetch a file."""
        return ["Fetched.", INVOICE]

    for row in inline:
        from_user = row["where"] == "user"
        provider = serve(["Read."] if from_user else [call("fetch"), "Read."])
        async with model_of(row, provider) as model:
            agent = tl.Agent(model, tl.Toolbox([fetch]))
            await agent.ask(UserMessage(["Read this.", INVOICE]) if from_user else "Fetch it.")
        expected = way_to_pdf(row["request"], base64.b64encode(b"%PDF-placeholder").decode())
        assert expected and way_to_pdf(provider.requests[-1].json, ENCODED.decode()) == expected, (
            row
        )


def words_in(value, key=""):
    """The prompts, results and tool definitions of a recorded request."""
    if isinstance(value, dict):
        return " ".join(words_in(each, key) for key, each in value.items())
    if isinstance(value, list):
        return " ".join(words_in(each, key) for each in value)
    return value if key in ("text", "content", "name", "description") and value else ""


def test_the_estimate_is_near_the_recorded_counts(rows, serve):
    """With -s this prints the table in docs/guides/documents.md."""
    provider, ratios = serve([]), []
    for row in rows:
        support = model_of(row, provider).pdf_support
        if row["pdf"]["bytes"] in TEXT_BY_SIZE and "note" not in row and support.native:
            pdf = already_read(TEXT_BY_SIZE[row["pdf"]["bytes"]], pages=row["pdf"]["pages"])
            rest = estimate_tokens(" ".join(words_in(row["request"]).split()))
            estimate, counted = rest + support.tokens(pdf, estimate_tokens), row["input_tokens"]
            ratios.append(estimate / counted)
            error = f"{ratios[-1] - 1:+.0%}"
            print(f"| {row['protocol']} | {row['model']} | {counted:,} | {estimate:,} | {error} |")
    assert len(ratios) >= 15 and 0.7 < median(ratios) < 1.3
    assert sum(0.45 < ratio < 2.2 for ratio in ratios) >= 0.8 * len(ratios)


@pytest.mark.parametrize(
    ("spec", "profile"),
    [
        ("chat:gpt-5", {}),
        ("chat:gpt-5", {"caching": "messages"}),
        ("openai:gpt-5", {}),
        ("anthropic:claude-sonnet-4-5", {}),
        ("gemini:gemini-2.5-flash", {}),
        ("bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0", {}),
    ],
)
async def test_a_large_pdf_arrives_whole_in_every_round(serve, spec, profile):
    pdf = already_read("Large.", data=b"%PDF-" + Random(0).randbytes(1_700_000))
    provider = serve([call("echo", text="a"), call("echo", text="b"), "Read."])
    async with provider.model(spec, api_key="k", profile=profile) as model:
        await tl.Agent(model, tl.Toolbox([echo])).ask(UserMessage(["Read this.", pdf]))
    assert len(provider.requests) == 3
    for request in provider.requests:
        assert way_to_pdf(request.json, base64.b64encode(pdf.data).decode())
        assert int(request.headers["Content-Length"]) == len(request.body)
        assert "Transfer-Encoding" not in request.headers


@every_protocol
async def test_an_unknown_model_is_sent_the_text_on_its_first_request(serve, spec):
    provider = serve(["Read."])
    await Session(provider.model(spec), store=":memory:").ask(UserMessage([INVOICE]))
    [request] = provider.requests
    assert b"42 euros" in request.body and ENCODED not in request.body


@pytest.mark.parametrize(
    ("spec", "options", "takes_pdfs"),
    [
        ("openai:some-new-model", {}, True),
        ("openai:gpt-3.5-turbo", {}, False),
        ("openai:gpt-5", {"images": False}, False),
        ("anthropic:claude-sonnet-4-5", {}, True),
        ("gemini:gemini-2.5-flash", {}, True),
        ("vllm:gpt-4o", {}, False),
        ("vllm:mine", {"profile": {"pdfs": True}}, True),
        ("chat:claude-sonnet-4-5", {"base_url": "https://api.anthropic.com/v1"}, False),
    ],
)
def test_the_profile_says_which_models_take_pdfs(spec, options, takes_pdfs):
    assert tl.open_model(spec, api_key="k", **options).profile.pdfs is takes_pdfs


def rejecting(status, message):
    error = HttpError(status, {"error": {"message": message}})
    return lambda request: error if ENCODED in request.body else "Read."


@pytest.mark.parametrize(
    ("status", "message", "takes_others"),
    [
        (400, "Invalid value: file. Supported values are: 'text','image_url'", False),
        (500, "unsupported content[].type", False),
        (500, "Unknown part type: file", False),
        (404, "No endpoints found that support file input", False),
        (400, "Could not process PDF", True),
        (400, "The document has no pages.", True),
        (400, "Bad request", True),
    ],
)
async def test_d5_a_rejected_pdf_is_sent_as_text(serve, status, message, takes_others):
    provider, events = serve(rejecting(status, message)), Events()
    model = provider.model("chat:gpt-5")
    session = Session(model, store=":memory:", sink=events)
    await session.ask(UserMessage([INVOICE]))
    await session.ask("And the date?")
    assert [ENCODED in request.body for request in provider.requests] == [True, False, False]
    assert b"42 euros" in provider.requests[-1].body and len(events.of(tl.ContextWarning)) == 1
    assert model.pdf_support.takes(already_read("Another.")) is takes_others


async def test_d5_an_error_about_something_else_teaches_nothing_about_pdfs(serve):
    provider = serve([HttpError(400), HttpError(400), "Read."])
    session = Session(provider.model("chat:gpt-5"), store=":memory:")
    with pytest.raises(tl.ModelError):
        await session.ask(UserMessage([INVOICE]))
    await session.resume()
    assert [ENCODED in request.body for request in provider.requests] == [True, False, True]


@pytest.mark.parametrize("message", ["Could not process PDF", "Bad request"])
async def test_d5_a_rejected_scan_does_not_block_the_next_input(serve, message):
    provider = serve(rejecting(400, message))
    session = Session(provider.model("chat:gpt-5"), store=":memory:")
    with pytest.raises(tl.ModelError):
        await session.ask(UserMessage([already_read("", data=INVOICE.data)]))
    assert (await session.ask("Hi.")).text == "Read." and len(provider.requests) == 2


async def test_d5_a_rejected_scan_in_a_result_does_not_block_the_next_input(serve):
    def fetch():
        """Fetch a file."""
        return already_read("", data=INVOICE.data)

    reject = rejecting(400, "Bad request")
    provider = serve(lambda sent: reject(sent) if provider.requests[1:] else call("fetch"))
    session = Session(provider.model("chat:gpt-5"), tools=[fetch], store=":memory:")
    with pytest.raises(tl.ModelError):
        await session.ask("Fetch it.")
    assert (await session.ask("Hi.")).text == "Read."
    assert b"It is a scan" in provider.requests[-1].body


@pytest.mark.parametrize("file", [INVOICE, tl.Image(PNG)], ids=["pdf", "image"])
@pytest.mark.parametrize("protocol", ["anthropic", "converse"])
async def test_claude_is_sent_no_file_in_a_result_that_is_marked_as_an_error(serve, protocol, file):
    def fetch():
        """Fetch a file."""
        return tl.ToolResult(["Only one was found.", file], status=tl.ToolStatus.ERROR)

    provider = serve([call("fetch"), "Done."])
    model = provider.model(f"{PROVIDER_BY_PROTOCOL[protocol]}:claude-sonnet-4-5", api_key="k")
    await Session(model, tools=[fetch], store=":memory:").ask("Go.")
    body = provider.requests[-1].body
    assert b'"is_error"' not in body and b'"status"' not in body
    assert b"The call failed" in body and base64.b64encode(file.data) in body
