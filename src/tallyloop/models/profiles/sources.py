"""`ProfileSources`, which gathers all that is known of one model and makes its profile."""

import hashlib
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from yarl import URL

from tallyloop.core.errors import ModelError
from tallyloop.core.request import Request
from tallyloop.models.billing import prices
from tallyloop.models.http.secrets import without_credentials
from tallyloop.models.profiles import lessons
from tallyloop.models.profiles.families import FAMILIES, OPEN_FAMILIES, facts_about
from tallyloop.models.profiles.lessons import Lessons
from tallyloop.models.profiles.listing import listed_facts, listing_urls
from tallyloop.models.profiles.pdfs import pdf_facts
from tallyloop.models.profiles.profile import Facts, ModelProfile, with_facts
from tallyloop.models.target import Target
from tallyloop.models.wires import Wire

# A server that lists only loaded models is asked this often. It may never list a remote one.
_MAX_TIMES_ASKED = 4


class ProfileSources:
    """The sources of one model's profile. Sessions, threads and event loops may share it.

    Each of these overrides those before it: the wire protocol, the provider, the model's family,
    the provider's entry for the model, genai-prices, the server's listing, the lessons of rejected
    requests, and the user's settings.

    Args:
        target: The model's provider, name and settings.
        wire: The protocol that it is spoken to in.
        base_url: The server's address.

    Attributes:
        lessons: What the model's rejections have taught.
        listed: What the server has said of the model.
        times_asked: How often the server has been asked that.
    """

    def __init__(self, target: Target, wire: Wire, base_url: URL) -> None:
        self._target = target
        self._base_url = base_url
        self._listing_path = wire.listing_path.format(name=target.name)
        self._from_tables = _from_tables(target, wire, base_url)
        self._published: Facts | None = None
        self.listed: Facts = {}
        self._memory_key = _memory_key(target, base_url)
        self.lessons = self._proven = lessons.recall(self._memory_key)
        # This is the memo of the conversation whose next call tests the latest lesson.
        self._tested_by: weakref.ref[object] | None = None
        self.times_asked = 0

    def profile(self, overrides: Facts, learned: Lessons) -> ModelProfile:
        """Return the profile that the sources give with these lessons and the user's overrides."""
        facts = {**(self._published or {}), **self.listed, **learned.facts}
        if overrides.get("context_window"):
            facts["max_input_tokens"] = None  # The user's window is the only limit on the input.
        if not overrides.get("images", facts.get("images", self._from_tables.images)):
            facts["pdfs"] = False  # A model looks at a PDF's pages as it looks at images.
        return with_facts(self._from_tables, facts | dict(overrides))

    def try_out(self, learned: Lessons, rejected: Request) -> None:
        """Use these lessons from now on, unless they fail to mend the `rejected` request."""
        self.lessons = learned
        self._tested_by = weakref.ref(rejected.memo)

    def is_tested_by(self, request: Request) -> bool:
        """Say whether `request` is the second try of one that taught a lesson."""
        return self._tested_by is not None and self._tested_by() is request.memo

    def confirm(self) -> None:
        """Keep the lessons that were being tried, and pass them to models that are opened later."""
        self._proven, self._tested_by = self.lessons, None
        lessons.remember(self._memory_key, self.lessons)

    def withdraw(self) -> None:
        """Drop the lessons that were being tried. The error must have been about something else."""
        self.lessons, self._tested_by = self._proven, None

    @property
    def awaits_loading(self) -> bool:
        """Whether the server has been silent on a window that it will know once it has replied."""
        if not self._target.provider.loaded_models_path or "context_window" in self.listed:
            return False
        return 0 < self.times_asked < _MAX_TIMES_ASKED

    async def ask_server(self, get_json: Callable[[URL], Awaitable[Any]]) -> None:
        """Ask the server about the model. An attempt that cannot reach it is not counted."""
        urls = listing_urls(self._target.provider, self._base_url, self._listing_path)
        try:
            self.listed = await listed_facts(self._target.name, urls, get_json)
        except ModelError:
            return  # The call itself will fail in the same way, with a ledger row and retries.
        self.times_asked += 1

    async def read_published(self) -> bool:
        """Look the window up in genai-prices, once, and say whether that was done just now.

        That package is slow to load. So a first request waits for it only if no other source gives
        a window, and otherwise it is read after the first call has loaded it for its prices.
        """
        if self._published is not None:
            return False
        target, provider = self._target, self._target.provider
        may_be_published = (
            provider.priced_as or target.base_model or self._base_url.scheme == "https"
        )
        if not may_be_published or provider.loaded_models_path:
            self._published = {}
            return False
        has_window = self._from_tables.context_window or "context_window" in self.listed
        if has_window and not prices.is_loaded():
            return False
        await prices.load()
        window = self._published_window()
        self._published = {"context_window": window} if window else {}
        return True

    def _published_window(self) -> int | None:
        target = self._target
        provider_id, url = target.provider.priced_as, without_credentials(self._base_url)
        window = prices.published_window(target.known_as, provider_id, url)
        if window is None and target.base_model:  # A gateway's own address is unknown to it.
            return prices.published_window(target.known_as, None, None)
        return window


def _memory_key(target: Target, base_url: URL) -> bytes:
    """Return a key that two model objects share only if the same lessons hold for both.

    What a model takes depends on the other settings, on the account, and on where a gateway routes
    a key or a header. The key is a hash, so that no secret outlives its model object.
    """
    route = (str(base_url), target.origin, target.base_model, target.headers, target.extra_body)
    settings = (target.effort, target.tool_choice, target.prompt_cache, target.overrides)
    account = (id(target.credentials), target.project, target.location)
    return hashlib.sha256(ascii((route, account, settings)).encode()).digest()


def _from_tables(target: Target, wire: Wire, base_url: URL) -> ModelProfile:
    provider, name = target.provider, target.known_as
    facts = {**pdf_facts(target, base_url), **wire.profile, **provider.profile}
    families = OPEN_FAMILIES if provider.self_hosted and not target.base_model else FAMILIES
    for row in (*facts_about(name, families), *facts_about(name, provider.models)):
        facts |= row
    if provider.loaded_models_path:
        facts["context_window"] = None
    # Another server may speak a provider's protocol and still suppress tools under a schema.
    is_another_server = provider.base_url and URL(provider.base_url).host != base_url.host
    if is_another_server and facts.get("output_schema") == "with_tools":
        facts["output_schema"] = "after_tools"
    return with_facts(ModelProfile(), facts)
