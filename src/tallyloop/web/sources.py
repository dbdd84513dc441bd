"""What a reply rests on, for the transcript: its provider's own tools, and the sources it cites.

The keys of their passages are made from `place`, which is the reply's anchor without its "m".
"""

from dataclasses import dataclass
from urllib.parse import urlsplit

from tallyloop import AssistantMessage, Citation
from tallyloop.web.passages import Passage

_SHOWN_CHARS = 300
_TOOL_LABELS = {"web_search": "Web search", "code_execution": "Code execution"}


@dataclass(frozen=True)
class Source:
    """One citation, as it is shown.

    Attributes:
        title: Its title, or else its address.
        address: Its address, as text.
        host: The host that a link would lead to. It is empty unless the address may be a link.
        quote: The passage that is relied on, if that was given.
        whole: All three for a page of their own, if any is too long to be shown in full.
    """

    title: str
    address: str
    host: str
    quote: str
    whole: Passage | None


def sources_of(reply: AssistantMessage, place: str) -> tuple[Source, ...]:
    """Return a reply's citations in order, with each that is repeated only once."""
    distinct = {(each.url, each.title, each.quote): each for each in reply.citations}
    return tuple(
        _source(citation, f"q{place}-{number}") for number, citation in enumerate(distinct.values())
    )


def hosted_uses_of(reply: AssistantMessage, place: str) -> tuple[Passage, ...]:
    """Return what each hosted tool was asked in a reply, under the tool's name."""
    return tuple(
        Passage(f"h{place}-{number}", _TOOL_LABELS.get(use.tool, use.tool), use.summary)
        for number, use in enumerate(reply.hosted_uses)
    )


def _source(citation: Citation, key: str) -> Source:
    title = citation.title or citation.url or "Untitled source"
    texts = (title, citation.url, citation.quote)
    whole = None
    if max(map(len, texts)) > _SHOWN_CHARS:
        whole = Passage(key, "Source", "\n\n".join(filter(None, texts)))
    title, quote = (_shortened(text) for text in (title, citation.quote))
    return Source(title, citation.url, _web_host(citation.url), quote, whole)


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARS else text[:_SHOWN_CHARS] + "..."


def _web_host(url: str) -> str:
    """Return the host of an http or https address, and "" for anything else."""
    # A browser drops some control characters and takes a backslash for a slash, so with either it
    # could go to another host than the one that is shown.
    if not url.lower().startswith(("http://", "https://")) or not url.isprintable() or "\\" in url:
        return ""
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
