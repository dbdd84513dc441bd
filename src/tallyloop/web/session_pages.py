"""The page of one session, and the texts and files that it links to."""

import asyncio
import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar
from urllib.parse import quote

from aiohttp import web

from tallyloop import Document, reports
from tallyloop.frontend import require_name
from tallyloop.web import charts
from tallyloop.web.filters import Filters
from tallyloop.web.pages import Site
from tallyloop.web.passages import CHARACTERS_PER_PAGE
from tallyloop.web.rendering import render_page
from tallyloop.web.transcript import MESSAGES_PER_PAGE, Block, Transcript
from tallyloop.web.waiting import read_waiting

T = TypeVar("T")

_FILE_NAME_CHARS = 100


class SessionPages:
    """The request handlers for a session and its parts."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._store = site.store

    def routes(self) -> list[web.RouteDef]:
        """Returns these pages' routes."""
        return [
            web.get("/session", self.session),
            web.get("/text", self.text),
            web.get("/image", self.image),
            web.get("/document", self.document),
        ]

    async def session(self, request: web.Request) -> web.Response:
        """Shows one session: what it waits for, what caused its tokens, and its transcript."""
        session = request.query.get("id", "")
        require_name("A session id", session)
        filters, values = await self._site.begin_live_page(request, ("id", "page"), session)
        explanation = await reports.explain(self._store, session)

        @cache
        def transcript_of(session_id: str) -> Transcript:
            return Transcript(explanation.replays[session_id])

        if filters.page > transcript_of(session).pages:
            raise web.HTTPNotFound
        family = list(explanation.replays)  # the session and its sub-agents
        steps = explanation.replays[session].steps
        values |= {
            "explanation": explanation,
            "headings": await reports.session_headings(self._store, family),
            "tally": await reports.total(self._store, reports.Selection(session=session)),
            "ranking": explanation.ranking(10),
            "waiting": await read_waiting(self._site, request, session, map(transcript_of, family)),
            "steps": steps,
            "chart": charts.per_call(steps) if steps else None,
            "transcript_of": transcript_of,
            "per_page": MESSAGES_PER_PAGE,
        }
        # A transcript can be slow to render, and other requests should not wait for it.
        return await asyncio.to_thread(render_page, "session", **values)

    async def text(self, request: web.Request) -> web.Response:
        """Shows one page of a text that the transcript shows only in part."""
        filters = Filters(request, self._site.tz, ("id", "key", "page"))
        start = (filters.page - 1) * CHARACTERS_PER_PAGE
        transcript = await self._read_transcript(filters["id"])
        for block in transcript.blocks():
            for passage in (block.body, block.aside, block.seen, block.changed, *block.hosted):
                if passage and passage.key == filters["key"] and start < len(passage.text):
                    return render_page(
                        "text",
                        filters=filters,
                        passage=passage,
                        start=start,
                        text=passage.text[start : start + CHARACTERS_PER_PAGE],
                        pages=math.ceil(len(passage.text) / CHARACTERS_PER_PAGE),
                    )
        raise web.HTTPNotFound

    async def image(self, request: web.Request) -> web.Response:
        """Serves one image of a transcript. Its key is its block's anchor, a dot and its number."""
        image = await self._find_file(request, lambda block: block.images)
        return web.Response(body=image.data, content_type=image.media_type)

    async def document(self, request: web.Request) -> web.Response:
        """Serves one document as a download, which a browser never shows. Its key is as above."""
        document = await self._find_file(request, lambda block: block.documents)
        name = quote(_download_name(document))
        headers = {
            "Content-Type": "application/octet-stream",
            "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
            "Content-Security-Policy": "default-src 'none'; sandbox",
        }
        return web.Response(body=document.data, headers=headers)

    async def _find_file(self, request: web.Request, files_of: Callable[[Block], Sequence[T]]) -> T:
        """Returns the file that the request's key names, among those that `files_of` gives."""
        filters = Filters(request, self._site.tz, ("id", "key"))
        transcript = await self._read_transcript(filters["id"])
        for block in transcript.blocks():
            for number, file in enumerate(files_of(block)):
                if filters["key"] == f"{block.anchor}.{number}":
                    return file
        raise web.HTTPNotFound

    async def _read_transcript(self, session: str) -> Transcript:
        """Reads a transcript alone. No call is charged, so its blocks have no shares."""
        entries = await self._store.entries(session)
        analysis = await asyncio.to_thread(reports.SessionAnalysis, session, entries, rows=())
        return Transcript(analysis)


def _download_name(document: Document) -> str:
    """Returns a plain name that ends in .pdf or .txt, so that opening the file runs nothing."""
    suffix = ".pdf" if document.media_type == "application/pdf" else ".txt"
    name = re.sub(r"[^\w.-]+", "_", document.name[:_FILE_NAME_CHARS]).strip("._") or "document"
    return name if name.lower().endswith(suffix) else name + suffix
