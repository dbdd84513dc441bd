"""PDFs through each protocol of the service."""

import base64

from pdf_rig import pdf_bytes
from service_rig import refusal, say, settled, shop_served

import tallyloop as tl
from tallyloop.loop.documents import pdf_reading
from tallyloop.serve import RequestLimits
from tallyloop.testing import ScriptedModel

DATA = pdf_bytes("The total is 42 euros.")
ENCODED = base64.b64encode(DATA).decode()
URL = f"data:application/pdf;base64,{ENCODED}"


def reads_as(monkeypatch, **content):
    monkeypatch.setattr(pdf_reading, "_run_script", lambda _: pdf_reading.PdfContent(**content))


async def test_each_protocol_takes_a_pdf_and_gives_its_name_back(db, monkeypatch):
    reads_as(monkeypatch, pages=1, text="The total.")
    vercel = {"type": "file", "mediaType": "application/pdf", "url": URL, "filename": "a.pdf"}
    source = {"type": "data", "value": ENCODED, "mimeType": "application/pdf"}
    ag_ui = {"type": "document", "source": source, "metadata": {"filename": "a.pdf"}}
    chat = {"type": "file", "file": {"file_data": URL, "filename": "a.pdf"}}
    async with shop_served(db) as (shop, served):
        await served.post("/sessions/s/messages", {"files": [{"data": URL, "name": "a.pdf"}]})
        [attached] = (await settled(served, "s"))["messages"][0]["attachments"]
        assert attached == {"media_type": "application/pdf", "data": ENCODED, "name": "a.pdf"}

        message = {"id": "m", "role": "user"}
        await served.post("/vercel/chat", {"id": "v", "messages": [message | {"parts": [vercel]}]})
        assert (await served.get("/vercel/chat/v")).json[0]["parts"] == [vercel]

        body = {"threadId": "t", "runId": "r", "messages": [message | {"content": [ag_ui]}]}
        await served.post("/ag-ui", body)

        messages = [{"role": "user", "content": [chat]}]
        answer = await served.post("/v1/chat/completions", {"messages": messages})
        messages += [answer.json["choices"][0]["message"], {"role": "user", "content": "More."}]
        await served.post("/v1/chat/completions", {"messages": messages})
        sent = [request.messages[0].documents for request in shop.model.requests]
        assert sent == [[tl.Document(DATA, "a.pdf")]] * 5
        assert len(await shop.store.sessions()) == 4


async def test_a_client_hears_why_its_pdf_cannot_be_used(db, monkeypatch):
    monkeypatch.setattr(ScriptedModel, "pdf_support", tl.PdfSupport(native=False), raising=False)
    async with shop_served(db) as (_, served):
        answer = await served.post("/sessions/s/messages", {"files": [{"data": "JVBERi0xLjc="}]})
        assert refusal(answer)[0] == 422 and "is damaged" in answer.text

        reads_as(monkeypatch, pages=1)
        await served.post("/sessions/s/messages", {"files": [{"data": URL}]})
        async with served.stream("/sessions/s/events") as stream:
            assert "a scan" in (await stream.until("submission_ended"))[-1]["error"]
        assert (await say(served, "s", "hello"))["messages"][-1]["text"] == "You said hello"


def chat_message(url=URL):
    return {"role": "user", "content": [{"type": "file", "file": {"file_data": url}}]}


async def test_a_scan_that_no_model_takes_is_the_clients_error(db, monkeypatch):
    monkeypatch.setattr(ScriptedModel, "pdf_support", tl.PdfSupport(native=False), raising=False)
    reads_as(monkeypatch, pages=1)
    async with shop_served(db) as (_, served):
        answer = await served.post("/v1/chat/completions", {"messages": [chat_message()]})
        assert answer.status == 400 and "a scan" in answer.json["error"]["message"]


async def test_a_refused_pdf_has_its_field_and_advice_that_fits(db, monkeypatch):
    reads_as(monkeypatch, problem="is encrypted.")
    async with shop_served(db) as (_, served):
        answer = await served.post("/sessions/s/messages", {"files": [{"data": URL}]})
        assert (answer.status, answer.json["error"]["field"]) == (422, "files")
        fake = {"data": "data:application/pdf,<html>"}
        answer = await served.post("/sessions/s/messages", {"files": [fake]})
        assert answer.status == 415 and "export it again" in answer.text


async def test_messages_in_a_row_share_the_limit_on_files(db):
    most = [chat_message("data:,Text")] * RequestLimits().max_files
    async with shop_served(db) as (_, served):
        answer = await served.post("/v1/chat/completions", {"messages": [*most, most[0]]})
        assert answer.status == 413 and "in a row" in answer.text
        messages = [*most, {"role": "assistant", "content": "Yes."}, *most]
        assert (await served.post("/v1/chat/completions", {"messages": messages})).status == 200
