"""Reads a page's filters from its URL, and writes the links that carry them to other pages.

The server keeps no state for a reader, so every view can be bookmarked or shared.
"""

import re
from collections.abc import Collection
from urllib.parse import parse_qsl

from aiohttp import web

from tallyloop import ConfigError
from tallyloop.frontend import excerpt
from tallyloop.reports import Selection, format_label
from tallyloop.web.rendering import link

RANGES = {
    "1h": "Last hour",
    "24h": "Last 24 hours",
    "7d": "Last 7 days",
    "15d": "Last 15 days",
    "30d": "Last 30 days",
    "all": "All time",
    "this-month": "This month",
    "last-month": "Last month",
}
# The `since` and `until` of each range whose key is not itself a time ago.
_BOUNDS = {
    "all": ("", ""),
    "this-month": ("this month", "this month"),
    "last-month": ("last month", "last month"),
}
_DEFAULT_RANGE = "30d"
_EXACT_FILTERS = ("model", "provider", "purpose", "session")
_FILTERS = ("range", "since", "until", "tz", *_EXACT_FILTERS, "label")
_REPEATABLE = ("label", "by")
# This parameter holds the path and the own parameters of the list that the reader came from, such
# as "/sessions?q=refund&page=2". It is taken apart, and never used as an address as it stands.
_BACK = "back"
# The form for a custom range sends this too, as the range that holds if both its ends are empty.
_FALLBACK_RANGE = "else"
# What mail, chat and analytics services add to the links that pass through them.
_TRACKING = re.compile(
    r"(?:utm|mc|mtm|pk|hsa)_.*|_.*|.*clid|[gw]braid|igshid|mkt_tok|ref|ref_src|si|trk",
    re.IGNORECASE,
)
_MAX_PAGE_DIGITS = 8


def given_parameters(request: web.Request) -> list[tuple[str, str]]:
    """Return the names and values in a request's URL, without those that are empty or track."""
    return [
        (name, value)
        for name, value in request.query.items()
        if value and not _TRACKING.fullmatch(name)
    ]


class Filters:
    """The query parameters of one request. A parameter with an empty value counts as absent.

    Args:
        request: The request for a page.
        tz: The name of the time zone to use if the URL gives none.
        page_parameters: The parameters that this page takes besides the filters. Links to other
            pages leave them behind.

    Attributes:
        path: The page's path.
        range: A key of `RANGES`, or "" if the URL gives `since` or `until`.
        selection: The calls that the filters select.

    Raises:
        ConfigError: A parameter is unknown, is repeated, or has a value that cannot be used.
        web.HTTPSeeOther: The form for a custom range was sent, and its view has a plainer URL.
    """

    def __init__(
        self, request: web.Request, tz: str, page_parameters: Collection[str] = ()
    ) -> None:
        self.path = request.path
        self._pairs = given_parameters(request)
        self._check_names(page_parameters)

        since, until = self["since"], self["until"]
        if fallback := self[_FALLBACK_RANGE]:
            chosen = None if since or until else self["range"] or fallback
            raise web.HTTPSeeOther(self.link_here(range=chosen, **{_FALLBACK_RANGE: None}))
        if since or until:
            if self["range"]:
                raise ConfigError("Give either a range, or since and until.")
            self.range = ""
        else:
            self.range = self.choice("range", RANGES, _DEFAULT_RANGE)
            since, until = _BOUNDS.get(self.range, (self.range, ""))
        self._since, self._until = since, until
        self.selection = Selection.parse(
            since=since,
            until=until,
            tz=self["tz"] or tz,
            labels=self.all("label"),
            model=self["model"] or None,
            provider=self["provider"] or None,
            purpose=self["purpose"] or None,
            session=self["session"] or None,
        )

    def _check_names(self, page_parameters: Collection[str]) -> None:
        for name in dict(self._pairs):
            if name not in (*_FILTERS, _BACK, _FALLBACK_RANGE, *page_parameters):
                known = ", ".join([*_FILTERS, *page_parameters])
                raise ConfigError(f"There is no filter {excerpt(name, 40)!r}. Use {known}.")
            if name not in _REPEATABLE and len(set(self.all(name))) > 1:
                raise ConfigError(f"The filter {name} is given twice. Give it once.")

    def __getitem__(self, name: str) -> str:
        """Return a parameter's first value, or "" if it has none."""
        values = self.all(name)
        return values[0] if values else ""

    def all(self, name: str) -> list[str]:
        """Return all of a parameter's values."""
        return [value for key, value in self._pairs if key == name]

    def choice(self, name: str, allowed: Collection[str], default: str) -> str:
        """Return a parameter's value in lower case, or raise `ConfigError` if not `allowed`."""
        value = self[name].lower() or default
        if value not in allowed:
            raise ConfigError(
                f"There is no {name} {excerpt(value, 40)!r}. Choose from {', '.join(allowed)}."
            )
        return value

    @property
    def page(self) -> int:
        """The page number, counted from 1. Reading it raises `ConfigError` if it is not one."""
        return self.number("page", 1)

    def number(self, name: str, default: int) -> int:
        """Return a parameter that numbers a page from 1, or raise `ConfigError` if it does not."""
        text = self[name]
        if not text:
            return default
        if not text.isdecimal() or len(text) > _MAX_PAGE_DIGITS or int(text) == 0:
            raise ConfigError(f"A page is a number from 1, not {excerpt(text, 40)!r}.")
        return int(text)

    @property
    def chosen(self) -> list[tuple[str, str]]:
        """The name and value of each filter other than those of time."""
        return [
            pair for pair in dict.fromkeys(self._pairs) if pair[0] in (*_EXACT_FILTERS, "label")
        ]

    @property
    def narrowed(self) -> bool:
        """Whether the calls are filtered by anything other than time."""
        return bool(self.chosen)

    def without(self, *names: str) -> list[tuple[str, str]]:
        """Return the name and value of every parameter but these."""
        return [(name, value) for name, value in self._pairs if name not in names]

    def link_here(self, **changes: object) -> str:
        """Link to this page with some parameters changed, or removed by None. Paging restarts."""
        return link(self.path, *self.without("page", *changes), **changes)

    def link_without(self, name: str, value: str) -> str:
        """Link to this page without one value of one parameter."""
        return link(self.path, *(pair for pair in self.without("page") if pair != (name, value)))

    def link_to(self, path: str, **changes: object) -> str:
        """Link to another page under the same filters, with some changed or removed."""
        return link(path, *self._filters(*changes), **changes)

    def link_to_session(self, session: str, path: str = "/session", **parameters: object) -> str:
        """Link to a session's page, or to another page about it, such as "/text".

        Those pages show all of the session. They carry the filters, and the search, order and page
        of the list that the reader came from, only so that `link_back` can return to it.
        """
        back = self[_BACK]
        if not self["id"] and (own_parameters := self.without(*_FILTERS, _BACK)):
            back = link(self.path, *own_parameters)
        return link(path, ("id", session), *self._filters(), **parameters, back=back)

    def link_to_choices(self, menu: str) -> str:
        """Link to the list of all of a menu's values, from which a choice leads back here."""
        back = link(self.path, *self.without(*_FILTERS, _BACK, "page"))
        return self.link_to("/choices", menu=menu, back=back)

    @property
    def came_from(self) -> str:
        """The path of the list that the reader came from, or "/sessions" if that is not known."""
        path = self[_BACK].partition("?")[0]
        return path if re.fullmatch("/[a-z]*", path) else "/sessions"

    def link_back(self, path: str = "", **changes: object) -> str:
        """Link to a list under the same filters, as the reader left it if they came from it.

        Args:
            path: The list's path. The default is `came_from`.
            **changes: Filters to change or remove.
        """
        path = path or self.came_from
        came_from, _, query = self[_BACK].partition("?")
        own_parameters = parse_qsl(query) if came_from == path else []
        return link(path, *self._filters(*changes), *own_parameters, **changes)

    def link_to_group(self, dimension: str, value: str) -> str:
        """Link to the page that shows only one group of a breakdown."""
        if dimension == "session":
            return self.link_to_session(value)
        if dimension in ("day", "month"):
            return self._link_to_period(value)
        if dimension in _EXACT_FILTERS:
            return self.link_to("/", **{dimension: value})
        # A call has one value for a label, so this one takes the place of any other.
        labels = self.selection.labels | {dimension.removeprefix("label:"): value}
        return self.link_to("/", label=tuple(format_label(*label) for label in labels.items()))

    def _link_to_period(self, period: str) -> str:
        """Link to the part of a day or a month that lies within the range."""
        selected = self.selection
        whole = Selection.parse(since=period, until=period, tz=str(selected.zone))
        assert whole.since and whole.until
        starts_later = selected.since is not None and selected.since > whole.since
        ends_sooner = selected.until is not None and selected.until < whole.until
        return self.link_to(
            "/",
            range=None,
            since=self._since if starts_later else period,
            until=self._until if ends_sooner else period,
        )

    def _filters(self, *left_out: str) -> list[tuple[str, str]]:
        """Return the parameters that every page takes, but for those named."""
        return [(name, value) for name, value in self.without(*left_out) if name in _FILTERS]
