"""Reads a page's filters from its URL, and writes the links that carry them to other pages.

The server keeps no state for a reader, so every view can be bookmarked or shared.
"""

from calendar import monthrange
from collections.abc import Collection
from urllib.parse import parse_qsl

from aiohttp import web

from tallyloop import ConfigError
from tallyloop.frontend import excerpt
from tallyloop.reports import Selection
from tallyloop.web.rendering import link

RANGES = {
    "1h": "Last hour",
    "24h": "Last 24 hours",
    "7d": "Last 7 days",
    "15d": "Last 15 days",
    "30d": "Last 30 days",
    "all": "All time",
}
_DEFAULT_RANGE = "30d"
_EXACT_FILTERS = ("model", "provider", "purpose", "session")
_FILTERS = ("range", "since", "until", "tz", *_EXACT_FILTERS, "label")
_REPEATABLE = ("label", "by")
# On a session's pages, this parameter holds the path and the own parameters of the list that the
# reader came from, such as "/sessions?q=refund&page=2". It is never used as an address.
_BACK = "back"
_MAX_PAGE_DIGITS = 8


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
    """

    def __init__(
        self, request: web.Request, tz: str, page_parameters: Collection[str] = ()
    ) -> None:
        self.path = request.path
        self._pairs = [(name, value) for name, value in request.query.items() if value]
        self._check_names(page_parameters)

        since, until = self["since"], self["until"]
        if since or until:
            if self["range"]:
                raise ConfigError("Give either a range, or since and until.")
            self.range = ""
        else:
            self.range = self.choice("range", RANGES, _DEFAULT_RANGE)
            if self.range != "all":
                since = self.range  # Every other key of RANGES is a time ago.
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
            if name not in (*_FILTERS, _BACK, *page_parameters):
                raise ConfigError(
                    f"There is no filter {excerpt(name, 40)!r}. Use {', '.join(_FILTERS)}."
                )
            if name not in _REPEATABLE and len(set(self.all(name))) > 1:
                raise ConfigError(f"The filter {name} is given twice. Give it once.")

    def __getitem__(self, name: str) -> str:
        """Returns a parameter's first value, or "" if it has none."""
        values = self.all(name)
        return values[0] if values else ""

    def all(self, name: str) -> list[str]:
        """Returns all of a parameter's values."""
        return [value for key, value in self._pairs if key == name]

    def choice(self, name: str, allowed: Collection[str], default: str) -> str:
        """Returns a parameter's value in lower case, or raises `ConfigError` if not `allowed`."""
        value = self[name].lower() or default
        if value not in allowed:
            raise ConfigError(
                f"There is no {name} {excerpt(value, 40)!r}. Choose from {', '.join(allowed)}."
            )
        return value

    @property
    def page(self) -> int:
        """The page number, counted from 1. Reading it raises `ConfigError` if it is not one."""
        text = self["page"] or "1"
        if not text.isdecimal() or len(text) > _MAX_PAGE_DIGITS or int(text) == 0:
            raise ConfigError(f"A page is a number from 1, not {excerpt(text, 40)!r}.")
        return int(text)

    @property
    def narrowed(self) -> bool:
        """Whether the calls are filtered by anything other than time."""
        return any(self[name] for name in (*_EXACT_FILTERS, "label"))

    def without(self, *names: str) -> list[tuple[str, str]]:
        """Returns the name and value of every parameter but these."""
        return [(name, value) for name, value in self._pairs if name not in names]

    def link_here(self, **changes: object) -> str:
        """Links to this page with some parameters changed, or removed by None. Paging restarts."""
        return link(self.path, *self.without("page", *changes), **changes)

    def link_to(self, path: str, **changes: object) -> str:
        """Links to another page under the same filters, with some changed or removed."""
        kept = [(name, value) for name, value in self.without(*changes) if name in _FILTERS]
        return link(path, *kept, **changes)

    def link_to_session(self, session: str, path: str = "/session", **parameters: object) -> str:
        """Links to a session's page, or to another page about it, such as "/text".

        Those pages show all of the session. They carry the filters, and the search, order and page
        of the list that the reader came from, only so that `link_back` can return to it.
        """
        back = self[_BACK]
        if not self["id"] and (own_parameters := self.without(*_FILTERS, _BACK)):
            back = link(self.path, *own_parameters)
        kept = [(name, value) for name, value in self._pairs if name in _FILTERS]
        return link(path, ("id", session), *kept, **parameters, back=back)

    def link_back(self, path: str = "/sessions") -> str:
        """Links to a list under the same filters, as the reader left it if they came from it."""
        came_from, _, query = self[_BACK].partition("?")
        if came_from != path:
            return self.link_to(path)
        kept = [(name, value) for name, value in self._pairs if name in _FILTERS]
        return link(path, *kept, *parse_qsl(query))

    def link_to_group(self, dimension: str, value: str) -> str:
        """Links to the page that shows only one group of a breakdown."""
        if dimension == "session":
            return self.link_to_session(value)
        if dimension == "day":
            return self.link_to("/", range=None, since=value, until=value)
        if dimension == "month":
            year, month = map(int, value.split("-"))
            _, days = monthrange(year, month)
            return self.link_to("/", range=None, since=f"{value}-01", until=f"{value}-{days}")
        if dimension in _EXACT_FILTERS:
            return self.link_to("/", **{dimension: value})
        label = f"{dimension.removeprefix('label:')}={value}"
        distinct_labels = dict.fromkeys([*self.all("label"), label])
        return self.link_to("/", label=tuple(distinct_labels))
