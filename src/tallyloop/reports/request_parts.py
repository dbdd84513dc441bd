"""Follows a session's requests from call to call, and identifies the parts that each carried.

What a call carried comes from `build_request`, the function that the loop itself uses, so this
module has no rules of its own about what a model sees. It only works out which message of the
history each part stands for, and how large the part is.

Messages are told apart by `id()`, since two equal messages still need a share each. A message that
has not changed is the same object in consecutive requests, so only the end of a request, from its
first difference on, needs any work.
"""

from collections.abc import Iterator, Sequence
from operator import is_not

from tallyloop.config.request import RequestCache, build_request
from tallyloop.context.tokens import estimate_tokens
from tallyloop.core.estimate import TokenCounter
from tallyloop.core.history import History
from tallyloop.core.messages import (
    AssistantMessage,
    Document,
    Message,
    PromptPrefix,
    ToolCall,
    ToolResult,
)
from tallyloop.core.output import OutputFormat
from tallyloop.core.records import Cut
from tallyloop.core.request import Request
from tallyloop.core.sequences import common_length
from tallyloop.core.state import AgentState
from tallyloop.core.text import excerpt
from tallyloop.core.view import is_input
from tallyloop.models.images import openai_tokens
from tallyloop.reports.allocation import Allocator, Part
from tallyloop.reports.formatting import format_arguments
from tallyloop.reports.shares import Cause

_EXCERPT_CHARS = 100
_TOOL_NAME_CHARS = 64


class _Sizes:
    """Estimates sizes in tokens for one model, and measures each message only once.

    A size depends on the model, because a reply's opaque data goes only to the model that wrote it.
    """

    def __init__(self, model: str) -> None:
        self.counter = TokenCounter(model, estimate_tokens, openai_tokens)
        # The message is kept beside its size, so that its id() is not given to another object.
        self._measured: dict[int, tuple[Message, int]] = {}
        self._history: list[Message] = []
        self._history_size = 0

    def of(self, message: Message) -> int:
        if id(message) not in self._measured:
            self._measured[id(message)] = (message, self.counter.size_of(message))
        return self._measured[id(message)][1]

    def of_history(self, history: History) -> int:
        """Return the size of the whole history. If it has only grown, only the rest is added."""
        known = len(self._history)
        if known > len(history) or (known and history[known - 1] is not self._history[-1]):
            self._history = []
            self._history_size = 0
        for message in history.tail(len(self._history)):
            self._history.append(message)
            self._history_size += self.of(message)
        return self._history_size


class RequestParts:
    """Keeps an `Allocator`'s stack equal to the request of the call that is being charged.

    Attributes:
        cuts: The last cut that was made to each message, by the `id()` of the uncut message.
        only_grew: Whether the request still starts with all of the last one that was sent.
    """

    def __init__(self, allocator: Allocator) -> None:
        self.cuts: dict[int, Cut] = {}
        self.only_grew = True
        self._allocator = allocator
        self._cache = RequestCache()
        self._sizes_by_model: dict[str, _Sizes] = {}
        self._cut_originals: list[Message] = []  # kept so that their id()s are not used again

        # The stack is the parts of the prompt prefix, then a part for each of `_messages`, and then
        # the output schema if there is one. The schema is last because it comes and goes.
        self._model_and_prefix: tuple[str, PromptPrefix] | None = None
        self._prefix_length = 0
        self._prefix_size = 0
        self._messages: Sequence[Message] = ()
        self._schema_size = 0
        # The tokens of opaque data that a message goes without, by its place in `_messages`.
        self._opaque_dropped: dict[int, int] = {}

        self._sent: set[Part] = set()
        # The parts on the stack that no call has carried yet, with their sizes, by their place.
        self._unsent: dict[int, tuple[Part, int]] = {}

    def add_cut(self, cut: Cut, history: History) -> None:
        """Note a cut that was just made to a message of the history."""
        original = history[cut.index]
        self._cut_originals.append(original)
        self.cuts[id(original)] = cut

    def update(self, state: AgentState, model: str) -> Request:
        """Make the stack equal to the request that `model` is sent in `state`, and return it."""
        if model not in self._sizes_by_model:
            self._sizes_by_model[model] = _Sizes(model)
        sizes = self._sizes_by_model[model]
        request = build_request(state, model=model, cache=self._cache)
        # A request's messages start with the examples, which are counted as part of the prefix.
        messages = request.messages[len(state.prefix.examples) :]
        if self._model_and_prefix != (model, state.prefix):
            self._model_and_prefix = (model, state.prefix)
            self._start_again(state.prefix, sizes.counter)

        unchanged = common_length(messages, self._messages, is_not)
        self._truncate(self._prefix_length + unchanged)
        if unchanged < len(self._messages):
            self.only_grew = False
            for place in range(unchanged, len(self._messages)):
                self._opaque_dropped.pop(place, None)
        self._messages = messages

        for place, index in enumerate(_locate(messages, unchanged, state), unchanged):
            message = messages[place]
            original = message if index is None else state.history[index]
            if _lost_opaque_data(message, original):
                self._opaque_dropped[place] = sizes.of(original) - sizes.of(message)
            self._push(self._message_part(original, index, state.history), sizes.of(message))

        self._schema_size = 0
        if request.output:
            self._push_schema(request.output, sizes.counter)
        return request

    def mark_sent(self) -> None:
        """Note that the provider took the current request as input."""
        self._sent.update(part for part, _ in self._unsent.values())
        self._unsent = {}
        self.only_grew = True

    def resent_size(self) -> int:
        """Return the estimated tokens of the request's parts that an earlier call carried."""
        return self._allocator.size - sum(size for _, size in self._unsent.values())

    def avoided_size(self, state: AgentState, model: str) -> int:
        """Return the estimated tokens that cuts and compaction kept out of the request.

        Refused inputs, filtered messages and dropped opaque data are missing for other reasons.
        """
        sizes = self._sizes_by_model[model]
        hidden = sum(sizes.of(state.history[index]) for index in state.view.hidden)
        uncut = sizes.of_history(state.history) - hidden - sum(self._opaque_dropped.values())
        carried = self._allocator.size - self._prefix_size - self._schema_size
        return max(uncut - carried, 0)

    def _start_again(self, prefix: PromptPrefix, counter: TokenCounter) -> None:
        """Empty the stack, and push the parts of a prompt prefix."""
        self.only_grew = False
        self._messages = ()
        self._opaque_dropped = {}
        self._truncate(0)
        parts = list(self._prefix_parts(prefix, counter))
        for part, size in parts:
            self._push(part, size)
        self._prefix_length = len(parts)
        self._prefix_size = self._allocator.size

    def _push(self, part: Part, size: int) -> None:
        if part not in self._sent:
            self._unsent[self._allocator.length] = (part, size)
        self._allocator.push(part, size)

    def _truncate(self, length: int) -> None:
        for place in range(length, self._allocator.length):
            self._unsent.pop(place, None)
        self._allocator.truncate(length)

    def _push_schema(self, output: OutputFormat, counter: TokenCounter) -> None:
        part = self._allocator.part(
            ("output", output.name),
            Cause.OUTPUT_SCHEMA,
            excerpt=excerpt(output.name, _EXCERPT_CHARS),
        )
        self._schema_size = counter.measure(PromptPrefix(), [], output)
        self._push(part, self._schema_size)

    def _prefix_parts(
        self, prefix: PromptPrefix, counter: TokenCounter
    ) -> Iterator[tuple[Part, int]]:
        """Yield the system prompt, each tool's schema and the examples, each with its size."""
        if prefix.system:
            part = self._allocator.part(
                ("system", prefix.system),
                Cause.SYSTEM_PROMPT,
                excerpt=excerpt(prefix.system, _EXCERPT_CHARS),
            )
            yield part, max(estimate_tokens(prefix.system), 1)
        for tool in prefix.tools:
            part = self._allocator.part(
                ("tool", tool.name),
                Cause.TOOL_SCHEMA,
                tool=tool.name,
                excerpt=excerpt(tool.description, _EXCERPT_CHARS),
            )
            yield part, counter.measure(PromptPrefix(tools=(tool,)), [])
        if prefix.examples:
            part = self._allocator.part(Cause.EXAMPLES, Cause.EXAMPLES)
            yield part, sum(map(counter.size_of, prefix.examples))

    def _message_part(self, message: Message, index: int | None, history: History) -> Part:
        """Return the part for an uncut message, whose key is the message's `id()`."""
        text = message.text
        tool = ""
        if isinstance(message, ToolResult):
            assert index is not None  # Only a compaction's note is not in the history.
            call = find_tool_call(history, index)
            cause = Cause.TOOL_RESULT
            tool = excerpt(call.name, _TOOL_NAME_CHARS)
            if call.arguments:
                text = format_arguments(call)
        elif isinstance(message, AssistantMessage):
            cause = Cause.REPLY
            names = ", ".join(call.name for call in message.tool_calls)
            if names and not text:
                text = f"Calls {names}"
        elif is_input(message):
            cause = Cause.USER_MESSAGE
        else:
            cause = Cause.NOTE
        if not isinstance(message, AssistantMessage):
            # A document is often most of the cost, so its name goes where it is not cut off.
            documents = [file for file in message.files if isinstance(file, Document)]
            text = " ".join([*(f"[{each.name or 'document'}]" for each in documents), text])
        # `avoided_size` measures the whole history, which keeps this id() from being used again.
        return self._allocator.part(
            id(message), cause, tool=tool, excerpt=excerpt(text, _EXCERPT_CHARS)
        )


def _locate(messages: Sequence[Message], start: int, state: AgentState) -> list[int | None]:
    """Return the place in the history of each of a request's messages from `start` on.

    Usually those are just the history's last messages, which is quick to confirm. Otherwise, as
    after a compaction, the view is asked, and it walks the whole history.
    """
    history = state.history
    first = len(history) - (len(messages) - start)
    if first >= 0 and all(
        message is history[index] or message is state.view.cuts.get(index)
        for index, message in enumerate(messages[start:], first)
    ):
        return list(range(first, len(history)))
    return state.view.indexes(history)[start:]


def _lost_opaque_data(sent: Message, original: Message) -> bool:
    """Return whether a reply was sent without its `origin`, and so without its opaque data."""
    if isinstance(sent, AssistantMessage) and isinstance(original, AssistantMessage):
        return sent.origin != original.origin
    return False


def find_tool_call(history: History, index: int) -> ToolCall:
    """Return the call that the tool result at `index` answers.

    Raises:
        ValueError: The message at `index` is not a tool result.
    """
    result = history[index]
    if not isinstance(result, ToolResult):
        raise ValueError(f"The message at {index} is not a tool result.")
    reply = history[index]
    while not isinstance(reply, AssistantMessage):
        index -= 1
        reply = history[index]
    return next(call for call in reply.tool_calls if call.id == result.call_id)
