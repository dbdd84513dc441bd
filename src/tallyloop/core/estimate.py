"""Estimates the size of a request in tokens.

We do not have the providers' tokenizers, so our own count is only approximate. But each reply says
how many tokens its request had. An estimate therefore starts from the provider's latest count, and
relies on our own only for what has changed since.
"""

from collections.abc import Callable, Sequence
from operator import is_not

from tallyloop.core import codec
from tallyloop.core.documents import PdfSupport
from tallyloop.core.messages import (
    AssistantMessage,
    Image,
    Message,
    Opaque,
    PromptPrefix,
    Thinking,
    ToolCall,
    ToolSpec,
    Value,
)
from tallyloop.core.output import OutputFormat
from tallyloop.core.sequences import common_length
from tallyloop.core.text import byte_size

# A message's role and separators take about this many tokens.
_TOKENS_PER_MESSAGE = 4
# A tool call's id and wrapping take about this many, in the call and its result together.
_TOKENS_PER_CALL = 12
# Reasoning that is sent back is encrypted, and is billed as the shorter text inside it.
_OPAQUE_BYTES_PER_TOKEN = 6
# What a hosted tool found is encrypted too, but is billed at about this rate in recorded traffic.
_HOSTED_BYTES_PER_TOKEN = 3
# Providers add a hidden preamble about tools. Up to this many tokens of the difference between
# their count and ours are put down to that, and not to a different tokenizer.
_LIKELY_PREAMBLE = 400
_MAX_SLOPE = 3.0


def tokens_in(size: int) -> int:
    """Return the tokens in `size` bytes of text, at four bytes a token and rounded up."""
    return (size + 3) // 4


def rough_count(text: str) -> int:
    """Count a text's tokens from its size alone.

    This is good enough for the row of a call that reports no usage. A context policy supplies a
    better counter.
    """
    return tokens_in(byte_size(text))


class TokenCalibration(Value, frozen=True):
    """The provider's count and our count of the same request.

    Attributes:
        model: The "provider:name" of the model that the request went to.
        reported: The input tokens that the provider reported.
        counted: The tokens that we had counted.
    """

    model: str = ""
    reported: int = 0
    counted: int = 0

    @property
    def slope(self) -> float:
        """The provider's tokens for each of ours, at least 1 so as never to shrink an estimate."""
        ratio = (self.reported - _LIKELY_PREAMBLE) / max(self.counted, 1)
        return min(max(ratio, 1.0), _MAX_SLOPE)

    @property
    def is_suspect(self) -> bool:
        """Whether the provider's count is too low to calibrate by.

        A server that silently drops input reports only what it kept.
        """
        return self.reported < self.counted * 0.4

    def estimate(self, counted: int) -> int:
        """Return the provider's likely count of a request that we count as `counted` tokens."""
        extrapolated = self.reported + self.slope * (counted - self.counted)
        if counted >= self.counted:
            return round(extrapolated)
        # For a much smaller request the straight line can fall too low, or even below zero.
        proportional = counted * min(self.reported / self.counted, self.slope)
        return round(max(extrapolated, proportional))


class CountedMessages(Value, frozen=True):
    """The messages of one request, the tokens of each, and how any documents were counted."""

    messages: list[Message]
    sizes: list[int]
    pdfs: PdfSupport | None = None


class TokenCounter:
    """Counts the successive requests of one conversation to one model.

    Each request mostly repeats the one before, so only the messages from the first change onward
    are counted again.

    Attributes:
        count_text: Counts the tokens of a text.
        sizes: The tokens of each message of the request that was last measured.
        prefix_sizes: The tokens of that request's other parts, by the names that errors give them.
        pdfs: What the model was taken to accept when documents were counted. It is `None` for as
            long as there has been none.
    """

    def __init__(
        self,
        model: str,
        count_text: Callable[[str], int],
        count_image: Callable[[Image], int],
        tools_as_sent: Callable[[tuple[ToolSpec, ...]], tuple[ToolSpec, ...]] = tuple,
        pdf_support: Callable[[], PdfSupport] = PdfSupport,
        *,
        tokens_per_hosted_tool: int = 0,
    ) -> None:
        self.count_text = count_text
        self.sizes: list[int] = []
        self.prefix_sizes = {"system prompt": 0, "tool schemas": 0, "examples": 0}
        self.pdfs: PdfSupport | None = None
        self._pdf_support = pdf_support
        self._model = model
        self._count_image = count_image
        self._tools_as_sent = tools_as_sent
        self._tokens_per_hosted_tool = tokens_per_hosted_tool
        self._prefix = PromptPrefix()
        self._output: OutputFormat | None = None
        self._messages: list[Message] = []
        self._total = 0  # This is the sum of `sizes`.

    def measure(
        self, prefix: PromptPrefix, messages: list[Message], output: OutputFormat | None = None
    ) -> int:
        """Return the tokens of a whole request, and update `sizes` and `prefix_sizes`."""
        if self.is_outdated:
            self.start_afresh()
        if prefix is not self._prefix or output is not self._output:
            self._measure_prefix(prefix, output)
        unchanged = common_messages(messages, self._messages)
        added = [self.size_of(message) for message in messages[unchanged:]]
        self._total += sum(added) - sum(self.sizes[unchanged:])
        self.sizes[unchanged:] = added
        self._messages = messages
        return sum(self.prefix_sizes.values()) + self._total

    @property
    def is_outdated(self) -> bool:
        """Whether the model has come to take documents in another way since they were counted."""
        return self.pdfs is not None and self.pdfs != self._pdf_support()

    def start_afresh(self) -> None:
        """Have the next request counted from its start."""
        self._prefix = PromptPrefix()
        self.start_from(CountedMessages([], []))

    def counted(self) -> CountedMessages:
        """Return the messages of the request that was last measured, with their sizes."""
        return CountedMessages(self._messages, self.sizes.copy(), self.pdfs)

    def start_from(self, counted: CountedMessages) -> None:
        """Take over the sizes from another counter, which must count in the same way."""
        self._messages, self.sizes = counted.messages, counted.sizes.copy()
        self._total = sum(self.sizes)
        self.pdfs = counted.pdfs

    def _measure_prefix(self, prefix: PromptPrefix, output: OutputFormat | None) -> None:
        self._prefix = prefix
        self._output = output
        sent = self._tools_as_sent(prefix.tools)
        tools = [(tool.name, tool.description, tool.parameters) for tool in sent]
        self.prefix_sizes = {
            "system prompt": self.count_text(prefix.system),
            "tool schemas": sum(self._count_json(tool) + _TOKENS_PER_CALL for tool in tools),
            "examples": sum(map(self.size_of, prefix.examples)),
        }
        self.prefix_sizes["tool schemas"] += len(prefix.hosted_tools) * self._tokens_per_hosted_tool
        if output:
            self.prefix_sizes["output schema"] = self._count_json(output.schema)

    def size_of(self, message: Message) -> int:
        """Return the tokens of one message. Opaque data counts only if this model wrote it."""
        size = _TOKENS_PER_MESSAGE + self.count_text(message.text)
        if not isinstance(message, AssistantMessage):
            if type(message.content) is str:
                return size
            for document in message.documents:
                self.pdfs = self.pdfs or self._pdf_support()
                size += self.pdfs.tokens(document, self.count_text)
            return size + sum(map(self._count_image, message.images))
        for part in message.parts:
            if isinstance(part, ToolCall):
                size += _TOKENS_PER_CALL + self._count_json((part.name, part.arguments))
            if part.opaque and message.origin == self._model:
                is_hosted = isinstance(part, Opaque)
                bytes_per_token = _HOSTED_BYTES_PER_TOKEN if is_hosted else _OPAQUE_BYTES_PER_TOKEN
                replayed = len(codec.dumps(part.opaque)) // bytes_per_token
                if isinstance(part, Thinking):
                    replayed = max(replayed, self.count_text(part.text))
                size += replayed
        return size

    def _count_json(self, value: object) -> int:
        return self.count_text(codec.dumps(value).decode())


def common_messages(first: Sequence[Message], second: Sequence[Message]) -> int:
    """Return how many messages at the start of the two lists are the same.

    This goes over the whole history before every request, so it has no loop in Python.
    """
    if first[: len(second)] == second:  # The usual case is that messages have only been added.
        return len(second)
    return common_length(first, second, is_not)
