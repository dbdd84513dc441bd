"""`HttpModel`, which joins one wire protocol's encoder and decoder to the shared transport."""

import asyncio
import logging
import threading
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from msgspec import structs
from yarl import URL

from tallyloop import _fork
from tallyloop.core.documents import PdfSupport
from tallyloop.core.draft import Arguments, Draft
from tallyloop.core.errors import ErrorKind, ModelError
from tallyloop.core.hosted import HostedSupport, fit
from tallyloop.core.messages import Image, ToolSpec
from tallyloop.core.output import OutputFormat, SchemaMode
from tallyloop.core.protocols import GenerativeModel
from tallyloop.core.request import Request
from tallyloop.core.usage import Served, Usage
from tallyloop.core.window import Window
from tallyloop.models import adapting
from tallyloop.models.access import NO_PROJECT
from tallyloop.models.billing.pricing import Pricing
from tallyloop.models.encoding import EncodedRequest, wire_name
from tallyloop.models.failures.errors import ADVICE_FOR_KEY
from tallyloop.models.http.bodies import Body
from tallyloop.models.http.transport import Transport
from tallyloop.models.profiles.lessons import Lessons, possible_lessons
from tallyloop.models.profiles.pdf_lessons import pdf_lessons
from tallyloop.models.profiles.profile import ModelProfile
from tallyloop.models.profiles.sources import ProfileSources
from tallyloop.models.request_url import request_url
from tallyloop.models.schemas import AdaptedTools
from tallyloop.models.target import Target
from tallyloop.models.wires import WIRES

if TYPE_CHECKING:
    from tallyloop.models.credentials import Credential

LOG = logging.getLogger("tallyloop")

# This is the size of the note that takes an image's place, for a model that takes none.
_IMAGE_NOTE_TOKENS = 30
_ADVICE_FOR_ACCESS = "Check that the account and its role have access to this model."


class HttpModel(GenerativeModel):
    """A model that is called over HTTP. `open_model` makes one.

    It keeps nothing about any one call, so sessions, threads and event loops may all share it.

    Args:
        target: The model's provider, name and settings.
        base_url: The server's address, with its version segment.

    Raises:
        ConfigError: One of the user's overrides of the profile is invalid.
    """

    def __init__(self, target: Target, base_url: URL) -> None:
        self.provider = target.provider.name
        self.name = target.name
        self.context_window = target.context_window
        self.max_truncated_resumes = target.max_truncated_resumes
        self.max_output_tokens = target.max_output_tokens
        self.max_in_flight = target.max_in_flight
        self.target = target
        self._wire = WIRES[target.provider.protocol]
        self._pricing = Pricing(target, base_url)
        self._listing_lock = threading.Lock()
        _fork.in_child(self, HttpModel._reset_listing_lock)
        # The conversations whose credential has just been rejected, each known by `Request.memo`.
        self._reauthorizing: WeakSet[object] = WeakSet()
        self.connect_to(base_url)
        if target.needs_base_model:
            _warn_of_unknown_model(target.origin)

    def connect_to(self, base_url: URL) -> None:
        """Send later requests to the server at `base_url`. No connection is opened yet."""
        self._base_url = base_url
        self._transport = self._transport_for(self.target)
        self._sources = ProfileSources(self.target, self._wire, base_url)
        self._update_profile()

    @property
    def profile(self) -> ModelProfile:
        """What the model accepts, as far as is known. `find_window` adds what its server says."""
        return self.target.profile

    @property
    def lessons(self) -> dict[str, Any]:
        """The fields of the profile that have been learned from rejected requests."""
        return dict(self._sources.lessons.facts)

    async def prepare(self) -> None:
        """Refresh the credential if that is due, and ask the server once which efforts it takes.

        Raises:
            ModelError: No credential could be had.
        """
        if source := self.target.credentials:
            self._adopt_project(await source.fresh(self.target.progress_timeout))
        if self.target.effort and not self._sources.times_asked:
            await self._ask_server()

    async def generate(self, request: Request, draft: Draft) -> None:
        """Encode `request`, send it once, and decode the stream that comes back into `draft`.

        Raises:
            ModelError: The attempt failed. Whatever had arrived is still in `draft`.
        """
        credential = await self._credential_for(draft) if self.target.credentials else None
        target, lessons = self.target, self._sources.lessons
        for note in target.settings_not_kept:
            _warn_once(target.origin, note)
        tools, (body, opaque) = self._encode(request, target, lessons)
        draft.opaque |= opaque
        draft.as_declared = partial(_as_declared, request, tools)
        decoder = self._wire.decoder(draft, target)
        is_second_try = credential is not None and request.memo in self._reauthorizing
        if is_second_try:
            self._reauthorizing.discard(request.memo)
        try:
            await self._transport.stream(request.id, body, decoder, credential)
        except ModelError as error:
            self._handle_denied_access(error, request, credential, may_retry=not is_second_try)
            if draft.stop is None:
                self._learn_from(error, request, body, target, lessons)
            await self._pricing.load()
            raise
        finally:
            if draft.calls:
                _restore_tool_names(request, draft)
                tools.restore(draft)
        if self._sources.is_tested_by(request):
            self._sources.confirm()
        await self._pricing.load()
        if self._sources.awaits_loading:
            await self._ask_server()  # By the next request, the model may be unloaded again.

    def window_of(self, tokens: int) -> Window:
        """Return a window of `tokens`, less the room that this model's output needs in it."""
        if not self._wire.output_shares_window:
            return Window(tokens, tokens)
        if self._wire.required_output_cap is not None:
            return Window.shared(tokens, self._wire.required_output_cap(self.target, tokens))
        return Window.shared(tokens, self.target.output_cap())

    async def find_window(self) -> Window | None:
        """Return the window that the user set, or else the server's, or else the published one.

        The server is asked only once. The result is `None` if none of the three is known.
        """
        if not self.context_window and not self._sources.times_asked:
            await self._ask_server()
        return await self.known_window()

    async def known_window(self) -> Window | None:
        """Return the window as `find_window` does, but send the server no request for it."""
        if not self.context_window and await self._sources.read_published():
            self._update_profile()
        if self.context_window and self.context_window != self.profile.context_window:
            # The user has assigned it since the model was opened.
            self.target = replace(self.target, context_window=self.context_window)
            self._update_profile()
        profile = self.profile
        if profile.context_window is None:
            return None
        window = self.window_of(profile.context_window)
        if profile.max_input_tokens is None:
            return window
        max_input = profile.max_input_tokens
        return Window(min(window.tokens, max_input), min(window.room, max_input))

    def image_tokens(self, image: Image) -> int:
        """Estimate how many input tokens `image` takes, by the provider's published rule."""
        if not self.profile.images:
            return _IMAGE_NOTE_TOKENS
        return self._wire.image_tokens(image)

    @property
    def pdf_support(self) -> PdfSupport:
        """What the model takes of PDFs, by its profile and by what it has rejected."""
        return self.target.pdf_support

    def tools_as_sent(self, tools: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
        """Return `tools` with their schemas adapted, and no more of them than the model takes."""
        refused = self._sources.lessons.refused_schemas
        rules = self.profile.tool_schema_rules
        # This is quiet, because sending the tools gives the same warnings.
        return adapting.tools_under_rules(tools, rules, refused, quiet=True).specs

    @property
    def longest_reply(self) -> int:
        """The highest output cap, in tokens, that a budget may give a request."""
        if self._wire.required_output_cap is not None:
            cap = self._wire.required_output_cap(self.target, self.profile.context_window)
            return cap or self.target.usual_output_cap
        return self.target.usual_output_cap

    def schema_mode(self, output: OutputFormat) -> SchemaMode:
        """Say in which requests the model can be bound to the JSON schema of `output`."""
        if adapting.output_for(output, self.profile, self._sources.lessons.refused_schemas) is None:
            return SchemaMode.NEVER
        if self.profile.output_schema == "with_tools":
            return SchemaMode.ALWAYS
        return SchemaMode.WITHOUT_TOOLS

    @property
    def hosted_support(self) -> HostedSupport:
        """The hosted tools and options that both the protocol and the model's profile have."""
        offered, profile = self._wire.hosted, self.profile
        options = [each for each in offered.search_options if each in profile.search_options]
        return offered._replace(
            tools=tuple(each for each in offered.tools if each in profile.hosted_tools),
            search_options=tuple(options),
            with_functions=profile.hosted_with_functions,
        )

    @property
    def prices_loaded(self) -> bool:
        """Whether `cost` is quick. The published prices are loaded after the first call."""
        return self._pricing.is_loaded

    def cost(self, usage: Usage, raw_usage: Mapping[str, Any] | None = None) -> Decimal | None:
        """Return a call's cost in US dollars by the user's price, or else by the published one.

        Args:
            usage: The call's token counts.
            raw_usage: The provider's own usage object, which says for how long input was cached,
                and may count web searches.

        Returns:
            The cost, or `None` if the model has neither price.
        """
        return self._pricing.cost(usage, raw_usage)

    def cost_as_served(
        self, usage: Usage, raw_usage: Mapping[str, Any] | None, served: Served
    ) -> Decimal | None:
        """Return `cost` at the price of the model, tier and speed that served the call."""
        return self._pricing.cost(usage, raw_usage, served)

    def search_fee(self, searches: int, served: Served | None = None) -> Decimal | None:
        """Return the fee for one call's web searches, by the user's price or the published one."""
        if self.profile.search_fee_per == "call":
            searches = min(searches, 1)
        return self._pricing.search_fee(searches, served)

    def highest_cost(self, input_tokens: int, output_tokens: int) -> Decimal | None:
        """Return the most that a call of this size can cost, or `None` if its price is unknown."""
        return self._pricing.highest_cost(input_tokens, output_tokens)

    async def aclose(self) -> None:
        """Close this event loop's connections, unless another model is using them."""
        await self._transport.aclose()

    def __repr__(self) -> str:
        return f"<model {self.target.origin}>"

    def _transport_for(self, target: Target) -> Transport:
        url = partial(
            request_url, self._base_url, target.provider, self.name, target.project, target.location
        )
        return Transport(url(streams=True), target, url(streams=False))

    async def _credential_for(self, draft: Draft) -> "Credential":
        """Return the credential that `prepare` fetched, or a new one if it has expired since."""
        assert self.target.credentials is not None
        try:
            credential = await self.target.credentials.current(self.target.progress_timeout)
        except BaseException:
            draft.never_sent = True
            raise
        self._adopt_project(credential)
        return credential

    def _adopt_project(self, credential: "Credential") -> None:
        """On Vertex AI, use the credentials' project if the user has named none."""
        target = self.target
        if target.location is None or target.project is not None:
            return
        if credential.project is None:
            raise ModelError(NO_PROJECT, ErrorKind.AUTH, turned_away=True)
        target = replace(target, project=credential.project)
        # Another thread that finds the project in the target must find it in the transport too.
        self._transport = self._transport_for(target)
        self.target = target

    def _handle_denied_access(
        self,
        error: ModelError,
        request: Request,
        credential: "Credential | None",
        *,
        may_retry: bool,
    ) -> None:
        """If `error` is about the key or a permission, add advice to it, and drop a credential."""
        provider = self.target.provider
        if error.status == 403 and provider.cloud:
            advice = f"{_ADVICE_FOR_ACCESS} {ADVICE_FOR_KEY}"
            error.args = (str(error).replace(ADVICE_FOR_KEY, advice),)
        if error.kind is ErrorKind.AUTH and credential is not None:
            self._drop_credential(credential, error, request, may_retry=may_retry)
        elif error.kind is ErrorKind.AUTH and provider.key_variables:
            error.args = (f"{error} It is read from {provider.key_variables[0]}, or api_key=.",)

    def _drop_credential(
        self, credential: "Credential", error: ModelError, request: Request, *, may_retry: bool
    ) -> None:
        """Drop a credential that may have expired, and let the loop call once with a new one."""
        source = self.target.credentials
        assert source is not None
        problem = str(error).replace(f" {ADVICE_FOR_KEY}", "")
        error.args = (f"{problem} The credential came from {source.name}. {source.advice}",)
        # AWS answers 403 to expired credentials. Elsewhere that means that permission is lacking.
        if error.status == 401 or (error.status == 403 and self.target.provider.cloud == "aws"):
            source.discard(credential)
            if may_retry:
                self._reauthorizing.add(request.memo)
                error.adapted = True

    def _encode(
        self, request: Request, target: Target, lessons: Lessons
    ) -> tuple[AdaptedTools, EncodedRequest]:
        """Return the request in the form that the model takes, and the tools as they are in it."""
        profile, refused = target.profile, lessons.refused_schemas
        tools = adapting.tools_for(request, profile, refused)
        output = request.output and adapting.output_for(request.output, profile, refused)
        specs, hosted_tools = tools.specs, request.hosted_tools
        if hosted_tools:  # A request that was built without this model may have more than it takes.
            hosted_tools, _ = fit(hosted_tools, self.hosted_support, has_functions=bool(specs))
        if output and profile.output_schema == "alone":
            specs, hosted_tools = (), ()
        adapted = structs.replace(
            request,
            tools=specs,
            hosted_tools=hosted_tools,
            output=output,
            messages=tools.messages(request),
        )
        return tools, self._wire.encode(adapted, target)

    def _learn_from(
        self, error: ModelError, request: Request, body: Body, target: Target, lessons: Lessons
    ) -> None:
        """Change the profile as a rejection suggests, and set `error.adapted` if a retry may work.

        Args:
            error: The provider's error.
            request: The request that it answers.
            body: That request as it was sent.
            target: The settings and the profile that it was sent with.
            lessons: What had been learned when it was sent.
        """
        candidates: list[Lessons] = []
        if error.rejected:
            candidates += possible_lessons(lessons, error.rejected, request, target)
        candidates += pdf_lessons(lessons, error, request, target)
        if error.rejected or candidates:
            # Another call may have met the same rejection while this one was under way.
            has_learned = self._sources.lessons is not lessons
            error.adapted = has_learned or self._try_lessons(candidates, request, body)
        elif error.kind is ErrorKind.BAD_REQUEST and lessons.are_about_pdfs:
            self._withdraw_lessons(request)  # Its PDFs were not the cause.

    def _try_lessons(self, candidates: list[Lessons], request: Request, body: Body) -> bool:
        """Try the first lesson that would change the rejected request, and say if there was one.

        So nothing is learned about a setting that the request lacked, or that the user has fixed.
        If there is none, those that were already tried on this request have not helped.
        """
        for lessons in candidates:
            target = self._target_with(lessons)
            _, encoded = self._encode(request, target, lessons)
            # Some protocols ask for a stream by the URL, which leaves the body as it was.
            changes_url = self._wire.unstreamed_path and (
                target.profile.streams != self.profile.streams
            )
            if encoded.body != body or changes_url:
                self._sources.try_out(lessons, request)
                self._update_profile()
                return True
        self._withdraw_lessons(request)
        return False

    def _withdraw_lessons(self, request: Request) -> None:
        """Drop any lessons that `request` was testing, since it has been rejected with them too."""
        if self._sources.is_tested_by(request):
            self._sources.withdraw()
            self._update_profile()

    async def _ask_server(self) -> None:
        """Ask the server what the model accepts. Concurrent tasks share one request."""
        sources, asked_before = self._sources, self._sources.times_asked
        while sources.times_asked == asked_before:
            if not self._listing_lock.acquire(blocking=False):
                # The task that is asking may be on another event loop, so this one has to poll.
                await asyncio.sleep(0.01)
                continue
            try:
                await sources.ask_server(self._transport.get_json)
                self._update_profile()
                self.context_window = self.context_window or sources.listed.get("context_window")
                return
            finally:
                self._listing_lock.release()

    def _reset_listing_lock(self) -> None:
        """Give a forked child a new lock, since a task of the parent may have had the old one."""
        self._listing_lock = threading.Lock()

    def _update_profile(self) -> None:
        self.target = self._target_with(self._sources.lessons)

    def _target_with(self, lessons: Lessons) -> Target:
        overrides = dict(self.target.overrides)
        if self.target.context_window:
            overrides["context_window"] = self.target.context_window
        profile = self._sources.profile(overrides, lessons)
        return replace(self.target, profile=profile, refused_pdfs=lessons.refused_pdfs)


@lru_cache(maxsize=256)
def _warn_once(origin: str, note: str) -> None:
    LOG.warning("%s %s. If that is wrong, override its profile.", origin, note)


@lru_cache(maxsize=256)
def _warn_of_unknown_model(origin: str) -> None:
    LOG.warning(
        "%s does not say which model it stands for, so its profile, window and price are unknown. "
        "Give that model's id as base_model= or --base-model.",
        origin,
    )


def _as_declared(
    request: Request, tools: AdaptedTools, name: str, arguments: Arguments
) -> tuple[str, Arguments]:
    """Return an unfinished call's name and arguments under the names that the user gave."""
    name = _tool_names(request).get(name, name)
    return name, tools.for_tool(name, arguments)


def _restore_tool_names(request: Request, draft: Draft) -> None:
    names = _tool_names(request)
    for call in draft.calls:
        call.name = names.get(call.name, call.name)


def _tool_names(request: Request) -> dict[str, str]:
    """Return each tool's own name, by the name that the model calls it by."""
    return request.memo.value(
        _tool_names,
        (request.tools,),
        lambda: {wire_name(tool.name): tool.name for tool in request.tools},
    )
