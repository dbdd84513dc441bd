"""The values that say how much of a session's input and cost each thing caused."""

from enum import StrEnum
from typing import Any

from msgspec.structs import asdict

from tallyloop.core.messages import Value
from tallyloop.core.usage import usd_text


class Cause(StrEnum):
    """The kind of thing that a `Share` stands for.

    Attributes:
        SYSTEM_PROMPT: A system prompt. Each different one has its own share.
        TOOL_SCHEMA: One tool's name, description and parameters.
        EXAMPLES: All the example messages together.
        USER_MESSAGE: One input from the user.
        REPLY: One of the model's replies, as input to later calls.
        TOOL_RESULT: The result of one tool call.
        NOTE: A message that the runtime wrote, such as the summary that a compaction leaves.
        SUMMARY_CALLS: The whole input of the calls that wrote summaries.
        ERASED: The whole input of the calls whose content has been erased from the journal.
        OUTPUT: The model's output, which has a cost but no input.
        OUTPUT_SCHEMA: The JSON schema of a structured answer, in the calls that were bound to it.
    """

    SYSTEM_PROMPT = "system_prompt"
    TOOL_SCHEMA = "tool_schema"
    EXAMPLES = "examples"
    USER_MESSAGE = "user_message"
    REPLY = "reply"
    TOOL_RESULT = "tool_result"
    NOTE = "note"
    SUMMARY_CALLS = "summary_calls"
    ERASED = "erased"
    OUTPUT = "output"
    OUTPUT_SCHEMA = "output_schema"


class Share(Value, frozen=True, kw_only=True):
    """One thing's estimated part of the input and the cost, over all the calls that carried it.

    Attributes:
        cause: What kind of thing it is.
        session: The id of the session, or of the sub-agent's session, that it belongs to.
        tool: The tool's name, for a schema or a result. Otherwise it is empty.
        excerpt: The start of its text, on one line. For a result whose call had arguments, it is
            the start of those arguments.
        index: Its place in the session's history. This is None for anything that is not a message
            of the history, and for a message that has since been rewound.
        anchor: The anchor of its item in the session's `Timeline`, or "" if it has none.
        calls: How many calls carried it.
        input_tokens: Its part of those calls' input.
        cost: Its part of their cost in 1e-10 USD, or None if none of them has a known price.
    """

    cause: Cause
    session: str
    tool: str = ""
    excerpt: str = ""
    index: int | None = None
    anchor: str = ""
    calls: int = 0
    input_tokens: int = 0
    cost: int | None = None

    @property
    def title(self) -> str:
        """A few words for a table, such as "System prompt" or "Result of read_file"."""
        return _TITLES[self.cause].format(self.tool)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields but `anchor`, for JSON. The cost is decimal text under `cost_usd`."""
        fields = asdict(self)
        del fields["anchor"]
        fields["cost_usd"] = usd_text(fields.pop("cost"))
        return fields


_TITLES = {
    Cause.SYSTEM_PROMPT: "System prompt",
    Cause.TOOL_SCHEMA: "Schema of {}",
    Cause.EXAMPLES: "Examples",
    Cause.USER_MESSAGE: "User message",
    Cause.REPLY: "Model reply",
    Cause.TOOL_RESULT: "Result of {}",
    Cause.NOTE: "Runtime note",
    Cause.SUMMARY_CALLS: "Writing summaries",
    Cause.ERASED: "Erased content",
    Cause.OUTPUT: "Model output",
    Cause.OUTPUT_SCHEMA: "Output schema",
}
