"""The page of one session, and the texts and files that it links to."""

import asyncio
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

from aiohttp import web

from tallyloop import Document, reports
from tallyloop.frontend import require_name
from tallyloop.runner import Inbox
from tallyloop.web import charts
from tallyloop.web.blocks import Block
from tallyloop.web.costs import costs_by_agent
from tallyloop.web.filters import Filters
from tallyloop.web.pages import Site
from tallyloop.web.passages import CHARACTERS_PER_PAGE, Passage
from tallyloop.web.recent_transcripts import RecentTranscripts
from tallyloop.web.rendering import render_page
from tallyloop.web.session_links import SessionLinks
from tallyloop.web.transcript import Transcript, group_by_topic
from tallyloop.web.waiting import read_waiting

T = TypeVar("T")

_FILE_NAME_CHARS = 100
_SESSION_PARAMETERS = ("id", "page", "calls", "causes", "message", "call")


class SessionPages:
    """The request handlers for a session and its parts."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._store = site.store
        self._transcripts = RecentTranscripts(site.store)

    def routes(self) -> list[web.RouteDef]:
        """Return these pages' routes."""
        return [
            web.get("/session", self.session),
            web.get("/text", self.text),
            web.get("/image", self.image),
            web.get("/document", self.document),
        ]

    async def session(self, request: web.Request) -> web.Response:
        """Show one session: what it waits for, what caused its tokens, and its transcript."""
        session = request.query.get("id", "")
        require_name("A session id", session)
        filters, values = await self._site.begin_live_page(request, _SESSION_PARAMETERS, session)
        if filters["message"] or filters["call"]:
            raise web.HTTPFound(await self._locate(filters))
        explanation = await reports.explain(self._store, session)
        headings = await reports.session_headings(self._store, list(explanation.analyses))
        transcripts = {
            member: Transcript(analysis, is_interrupted=headings[member].status == "interrupted")
            for member, analysis in explanation.analyses.items()
        }
        if filters.page > transcripts[session].pages:
            raise web.HTTPNotFound
        steps = transcripts[session].steps
        labels = await Inbox(self._store, session).labels()
        if steps and not labels:  # A session that has been forgotten has them only in its calls.
            labels = steps[-1].row.labels
        values |= {
            "labels": labels,
            "explanation": explanation,
            "headings": headings,
            "tally": await reports.total(self._store, reports.Selection(session=session)),
            "waiting": await read_waiting(self._site, request, list(transcripts.values())),
        }
        # A transcript can be slow to render, and other requests should not wait for it.
        return await asyncio.to_thread(_render_session, transcripts, values)

    async def _locate(self, filters: Filters) -> str:
        """Return the address of the block that a link names without knowing its page.

        `message` is an index in the present history, and `call` is the id of a tool call. If there
        is no such thing any more, the address is that of the session.
        """
        transcript = await self._read_transcript(filters)
        if filters["call"]:
            item = transcript.find_tool_call(filters["call"])
        else:
            by_index = {str(each.index): each for each in transcript.timeline.history}
            item = by_index.get(filters["message"])
        if item is None:
            return filters.link_to_session(transcript.session)
        return _link_to_block(filters, transcript, item.anchor)

    async def text(self, request: web.Request) -> web.Response:
        """Show one page of a text that the transcript shows only in part.

        If the reader came from a sub-agent's blocks inside another session's page, `via` and
        `via_page` name that page, so that they can return to it.
        """
        filters = Filters(request, self._site.tz, ("id", "key", "page", "via", "via_page"))
        start = (filters.page - 1) * CHARACTERS_PER_PAGE
        transcript = await self._read_transcript(filters)
        block, passage = await asyncio.to_thread(_find_passage, transcript, filters["key"])
        if start >= len(passage.text):
            raise web.HTTPNotFound
        back = _link_to_block(filters, transcript, block.anchor)
        if filters["via"]:
            back = filters.link_to_session(filters["via"], page=filters.number("via_page", 1))
            back += f"#{quote(transcript.session)}-{block.anchor}"
        return render_page(
            "text",
            filters=filters,
            passage=passage,
            back=back,
            start=start,
            end=min(start + CHARACTERS_PER_PAGE, len(passage.text)),
            pages=math.ceil(len(passage.text) / CHARACTERS_PER_PAGE),
        )

    async def image(self, request: web.Request) -> web.Response:
        """Serve one image of a transcript. Its key is its block's anchor, a dot and its number."""
        image = await self._find_file(request, lambda block: block.images)
        return web.Response(body=image.data, content_type=image.media_type)

    async def document(self, request: web.Request) -> web.Response:
        """Serve one document as a download, which a browser never shows. Its key is as above."""
        document = await self._find_file(request, lambda block: block.documents)
        name = quote(_download_name(document))
        headers = {
            "Content-Type": "application/octet-stream",
            "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
            "Content-Security-Policy": "default-src 'none'; sandbox",
        }
        return web.Response(body=document.data, headers=headers)

    async def _find_file(self, request: web.Request, files_of: Callable[[Block], Sequence[T]]) -> T:
        """Return the file that the request's key names, among those that `files_of` gives."""
        filters = Filters(request, self._site.tz, ("id", "key"))
        transcript = await self._read_transcript(filters)
        anchor, _, wanted = filters["key"].rpartition(".")
        block = transcript.block(anchor)
        for number, file in enumerate(files_of(block) if block else ()):
            if str(number) == wanted:
                return file
        raise web.HTTPNotFound

    async def _read_transcript(self, filters: Filters) -> Transcript:
        require_name("A session id", filters["id"])
        return await self._transcripts.get(filters["id"])


def _render_session(transcripts: Mapping[str, Transcript], values: dict[str, Any]) -> web.Response:
    explanation = values["explanation"]
    links = SessionLinks(values["filters"], explanation, transcripts)
    steps = transcripts[explanation.session].steps
    return render_page(
        "session",
        transcripts=transcripts,
        links=links,
        steps=steps,
        chart=charts.per_call(steps, [links.to_step(step) for step in steps]) if steps else None,
        agents=costs_by_agent(explanation.session, explanation.steps),
        group_by_topic=group_by_topic,
        **values,
    )


def _find_passage(transcript: Transcript, key: str) -> tuple[Block, Passage]:
    for block in transcript.blocks():
        for passage in block.passages():
            if passage.key == key:
                return block, passage
    raise web.HTTPNotFound


def _link_to_block(filters: Filters, transcript: Transcript, anchor: str) -> str:
    page = transcript.page_of(anchor)
    address = filters.link_to_session(transcript.session, page=page if page > 1 else None)
    return f"{address}#{anchor}"


def _download_name(document: Document) -> str:
    """Return a plain name that ends in .pdf or .txt, so that opening the file runs nothing."""
    suffix = ".pdf" if document.media_type == "application/pdf" else ".txt"
    name = re.sub(r"[^\w.-]+", "_", document.name[:_FILE_NAME_CHARS]).strip("._") or "document"
    return name if name.lower().endswith(suffix) else name + suffix
