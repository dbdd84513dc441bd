"""The tool through which a model gives its typed answer, if the `output_mode` is "tool"."""

from collections.abc import Callable, Sequence

from tallyloop.core import codec, tool_results
from tallyloop.core.contexts import ToolContext
from tallyloop.core.json_strings import decode_json_strings
from tallyloop.core.messages import ToolCall, ToolResult, ToolSpec
from tallyloop.core.output import ANSWER_TOOL, OutputFormat
from tallyloop.core.protocols import ToolExecutor
from tallyloop.core.text import excerpt


def spec_for(output: OutputFormat, retries: int) -> ToolSpec:
    """Return the tool whose arguments are an answer of this form."""
    description = "Give your final answer. Call this once, when you need no other tool."
    return ToolSpec(
        ANSWER_TOOL, description, output.schema, idempotent=True, final=True, retries=retries
    )


def answer_in(call: ToolCall, output: OutputFormat) -> str:
    """Return the text of the answer that a call gives, as the history has the call."""
    arguments = call.arguments or {}
    return codec.dumps(decode_json_strings(arguments, output.schema) or arguments).decode()


class AnswerTool(ToolExecutor):
    """Accepts a call whose arguments `parse` takes, and says what is wrong with any other."""

    def __init__(self, parse: Callable[[str], object]) -> None:
        self._parse = parse

    @property
    def specs(self) -> Sequence[ToolSpec]:
        return ()  # The tool is offered by the run, and not by its configuration.

    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        try:
            self._parse(codec.dumps(call.arguments).decode())
        except ValueError as error:
            return tool_results.failed(
                call, f"that answer is not valid ({excerpt(str(error), 1000)})."
            )
        return ToolResult("Received.", call.id)
