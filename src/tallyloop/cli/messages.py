"""What the commands that print a session's messages and tool calls share."""

from tallyloop import AgentState, Message, ToolCall


def call_text(call: ToolCall) -> str:
    """Write a call as `name({"argument":1})`, or as `name()` if it has no arguments."""
    from tallyloop.reports import format_arguments

    arguments = format_arguments(call)
    if arguments == "{}":
        arguments = ""
    return f"{call.name}({arguments})"


def stored_messages(state: AgentState) -> list[Message]:
    """Return the history, and the results of the open batch, which have not joined it yet."""
    results = [slot.result for slot in state.batch.values() if slot.result]
    return [*state.history, *results]
