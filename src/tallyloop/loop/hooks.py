"""Calls an agent's hooks in order, each on what the one before has left.

Every function here raises `Blocked` or `Retry` if a hook does, and `HookError` if a hook fails in
any other way or returns something that cannot be used.
"""

from collections.abc import Callable, Sequence
from inspect import isawaitable
from typing import Any

from msgspec.structs import replace

from tallyloop.config.components import result_of
from tallyloop.core.contexts import RunContext
from tallyloop.core.detach import detached, detached_call, is_plain
from tallyloop.core.errors import Blocked, HookError, InputError, Retry, StateError, ToolError
from tallyloop.core.hooks import HookMethods, Method
from tallyloop.core.messages import Text, ToolCall, ToolResult, ToolStatus, UserMessage
from tallyloop.core.records import Record, ToolSettled
from tallyloop.loop.checks import checked_arguments, checked_input
from tallyloop.loop.documents.reading import read_documents, with_documents_read
from tallyloop.loop.documents.text_hooks import through_text_hook
from tallyloop.loop.runtime import LOG


class HookTrail:
    """Which hooks have changed one input, result or answer.

    A replay needs that, because the original is not kept.

    Attributes:
        changed_by: The names of those that changed it, or that raised or never returned.
        error_seen_by: The names of the `on_tool_error` hooks that were shown a tool's exception.
        is_open: Whether the last one raised or has not returned.
    """

    def __init__(self) -> None:
        self.changed_by: tuple[str, ...] = ()
        self.error_seen_by: tuple[str, ...] = ()
        self.is_open = False

    def begin(self, method: Method) -> None:
        """Count a hook as having changed the thing, until `end` says that it has not."""
        self.is_open = True
        self.changed_by += (name_of(method),)

    def end(self, *, changed: bool) -> None:
        """Note that the hook which was begun last has returned."""
        self.is_open = False
        if not changed:
            self.changed_by = self.changed_by[:-1]

    def noted_on(self, record: Record) -> Record:
        """Return the record of a tool's result with these names, and any other as it is."""
        if type(record) is not ToolSettled or not (self.changed_by or self.error_seen_by):
            return record
        return replace(
            record,
            changed_by=self.changed_by,
            error_seen_by=self.error_seen_by,
            withheld=self.is_open,
        )


async def on_input(
    methods: Sequence[Method], message: UserMessage, context: RunContext, trail: HookTrail
) -> UserMessage:
    """Return the input as it is to be stored."""
    for method in methods:
        given = message
        try:
            new = await _call(method, detached(message), context)
            if isinstance(new, str):
                new = await _input_with_text(method, message, new, context)
        except Retry as retry:  # Here it is the user, and not the model, who must try again.
            raise Blocked(str(retry)) from retry
        if new is None:
            continue
        try:
            # An imported message's original form may still have what the hook has removed.
            message = replace(checked_input(new), imported=None)
            await read_documents(message)
        except (InputError, StateError) as error:
            raise _unusable(method, str(error)) from None
        if message != given:
            trail.changed_by += (name_of(method),)
    return message


async def _input_with_text(
    method: Method, message: UserMessage, text: str, context: RunContext
) -> UserMessage | None:
    """Return the input for which a hook has returned `text`, or `None` if nothing has changed."""

    async def rewrite(given: str) -> str:
        return _text_left(method, await _call(method, UserMessage(given), context), given)

    documents = await through_text_hook(message.documents, rewrite, text, keep_if_unread=True)
    if text == message.text and documents == message.documents:
        return None
    return replace(message, content=(Text(text), *message.images, *documents))


def _text_left(method: Method, returned: object, given: str) -> str:
    """Return what a hook has left of a document's text."""
    if returned is None:
        return given
    if isinstance(returned, UserMessage | ToolResult):
        return returned.text
    if not isinstance(returned, str):
        raise _unusable(method, "For the text of a document it must return text.")
    return returned


async def before_tool(methods: Sequence[Method], call: ToolCall, context: RunContext) -> ToolCall:
    """Return the call with the arguments that it is to run with."""
    for method in methods:
        new = await _call(method, detached_call(call), context)
        if new is not None:
            try:
                call = replace(call, arguments=checked_arguments(new))
            except InputError as error:
                raise _unusable(method, str(error)) from None
    return call


async def on_result(
    methods: HookMethods,
    call: ToolCall,
    result: ToolResult,
    context: RunContext,
    trail: HookTrail,
    raised: Exception | None = None,
) -> ToolResult:
    """Return a result as `on_tool_error` and then `after_tool` leave it.

    `raised` is the exception that the result stands for, if there was one.
    """
    if result.status is ToolStatus.ERROR and methods.on_tool_error:
        error = ToolError(result.text) if raised is None else raised
        for method in methods.on_tool_error:
            if raised is not None:
                trail.error_seen_by += (name_of(method),)
            trail.begin(method)
            text = await _on_tool_error(method, call, error, context)
            trail.end(changed=text is not None)
            if text is not None:  # The first hook to give any has the last word.
                result = replace(result, content=text)
                break
    for method in methods.after_tool:
        trail.begin(method)
        given, result = result, await _after_tool(method, call, result, context)
        trail.end(changed=result != given)
    return result


async def _on_tool_error(
    method: Method, call: ToolCall, error: Exception, context: RunContext
) -> str | None:
    """Return the text that a hook has for the model, if it has any."""
    text = await _call(method, detached_call(call), error, context)
    if not isinstance(text, str | None):
        raise _unusable(method, f"It must return text, not a {type(text).__name__}.")
    return text


async def _after_tool(
    method: Method, call: ToolCall, result: ToolResult, context: RunContext
) -> ToolResult:
    """Return the result as one hook leaves it."""
    given = result if is_plain(result) else detached(result)
    new = await _call(method, detached_call(call), given, context)
    if isinstance(new, str) and result.documents:
        return await _result_with_text(method, call, result, new, context)
    if new is None or (isinstance(new, str) and new == result.text):
        return result
    if isinstance(new, ToolResult):
        # A hook may call a success a failure. Any other change of status would misreport the
        # call, and a new `ToolResult` is "ok" merely by default.
        if result.status is ToolStatus.OK and new.status == ToolStatus.ERROR:
            result = replace(result, status=ToolStatus.ERROR)
        final = result.final or new.final
        result = replace(result, content=new.content, metadata=new.metadata, final=final)
    else:
        converted = result_of(call, new)
        if converted.status is not ToolStatus.OK:
            raise _unusable(method, "It must return text, images, documents or plain data.")
        result = replace(result, content=converted.content)
    if result.documents:
        result = await with_documents_read(result)
    return result


async def _result_with_text(
    method: Method, call: ToolCall, result: ToolResult, text: str, context: RunContext
) -> ToolResult:
    """Return a result that has documents, for which a hook has returned `text`."""

    async def rewrite(given: str) -> str:
        alone = ToolResult(given, result.call_id, result.status)
        return _text_left(method, await _call(method, detached_call(call), alone, context), given)

    documents = await through_text_hook(result.documents, rewrite, text, keep_if_unread=False)
    if text != result.text:
        return replace(result, content=(Text(text), *documents))
    if documents == result.documents:
        return result
    return replace(result, content=(Text(text), *result.images, *documents))


async def on_answer(
    methods: Sequence[Method],
    text: str,
    context: RunContext,
    parse: Callable[[str], object],
    write: Callable[[object], str],
    trail: HookTrail,
) -> str:
    """Return the text of the answer as it is to be stored.

    Args:
        methods: The hooks.
        text: The answer's text.
        context: The run.
        parse: Turns such text into the value that a hook is given.
        write: Turns a hook's value into such text, or raises `ValueError`.
        trail: Takes the names of the hooks that change it.
    """
    for method in methods:
        new = await _call(method, parse(text), context)
        if new is None:
            continue
        try:
            if new != parse(text):  # It is parsed again, as the hook may have changed its copy.
                text = write(new)
                parse(text)
                trail.changed_by += (name_of(method),)
        except ValueError as error:
            LOG.error("The answer from %s cannot be used: %s", name_of(method), error)
            raise _unusable(method, "It must return an answer of the run's type.") from error
    return text


async def _call(method: Method, *arguments: object) -> Any:
    try:
        value = method(*arguments)
        if value is not None and isawaitable(value):
            value = await value
        if value is not None and isinstance(value, Blocked | Retry):
            raise value  # To take it for a replacement would let through what it refuses.
    except (Blocked, Retry):
        raise
    except (Exception, SystemExit) as error:
        LOG.exception("The hook %s failed.", name_of(method))
        raise HookError(
            f"The hook {name_of(method)} raised {type(error).__name__}, so what it was to check "
            "was dropped. The log has its traceback."
        ) from error
    return value


def _unusable(method: Method, problem: str) -> HookError:
    error = HookError(f"The hook {name_of(method)} returned what cannot be used. {problem}")
    LOG.error("%s", error)
    return error


def name_of(method: Method) -> str:
    """Return what a hook is called in the log and the journal, such as "NoCards.on_input"."""
    return getattr(method, "__qualname__", type(method).__name__).rpartition("<locals>.")[2]
