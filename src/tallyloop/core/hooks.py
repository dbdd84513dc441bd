"""`Hooks`: lets an application check what enters a conversation, what runs, and each answer."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from tallyloop.core.contexts import Deps, RunContext
from tallyloop.core.messages import ToolCall, ToolResult, UserMessage

T = TypeVar("T")

# A hook may be plain or async, and returns `None` to leave things as they are.
Changed: TypeAlias = T | Awaitable[T | None] | None
Method: TypeAlias = Callable[..., Any]


class Hooks(Generic[Deps]):
    """Checks and changes inputs, tool calls, results and answers. Override the methods you need.

    Each method may be plain or async. A plain one runs on the event loop, so it should be quick.
    What a hook decides is saved with the thing that it decided on, and a resumed run keeps it.

    A hook gets copies, so it changes something only by returning its replacement. If it raises
    anything but `Blocked` or `Retry`, what it was to check is neither stored, sent nor run.

    Example:
        class NoCards(Hooks):
            def on_input(self, message, context):
                return re.sub(r"[0-9]{16}", "[card]", message.text)

        session = Session("local", hooks=[NoCards()])
    """

    def on_input(
        self, message: UserMessage, context: RunContext[Deps]
    ) -> Changed[str | UserMessage]:
        """See the user's input before it is stored.

        Returns:
            New text, beside which the message's images are kept, or a whole new message. A hook
            that returns text is called again with the text of each of the message's documents.

        Raises:
            Blocked: The input is refused. Nothing is stored, and the caller gets this error.
        """
        return None

    def before_tool(self, call: ToolCall, context: RunContext[Deps]) -> Changed[Mapping[str, Any]]:
        """See a tool call before it is validated, approved or run.

        Returns:
            All the arguments that it is to run with. They are stored, and the model is not told.

        Raises:
            Blocked: The call does not run, and the model reads the reason.
        """
        return None

    def after_tool(self, call: ToolCall, result: ToolResult, context: RunContext[Deps]) -> object:
        """See a tool's result, also one that is an error, before it is stored.

        Returns:
            What is stored and sent in its place: a `ToolResult`, or anything a tool may return. A
            hook that returns text is called again with the text of each of the result's documents.

        Raises:
            Blocked: The result is withheld. The model reads that the tool ran, and the reason.
        """
        return None

    def on_tool_error(
        self, call: ToolCall, error: Exception, context: RunContext[Deps]
    ) -> Changed[str]:
        """See what a tool raised, or a `ToolError` for an error that it returned.

        Returns:
            The text that the model reads. It then passes through `after_tool`.

        Raises:
            Blocked: As for `after_tool`.
        """
        return None

    def on_answer(self, answer: Any, context: RunContext[Deps]) -> object:
        """See a run's answer, as text or as its typed value, before it is stored.

        Its deltas have been streamed by then.

        Returns:
            The answer that is stored and given to the caller in its place.

        Raises:
            Retry: The model reads the message and answers again.
            Blocked: The answer is dropped, the run ends for good, and the caller gets this error.
        """
        return None


class HookMethods(NamedTuple):
    """For each kind of hook, the methods that are to be called, in order."""

    on_input: tuple[Method, ...] = ()
    before_tool: tuple[Method, ...] = ()
    after_tool: tuple[Method, ...] = ()
    on_tool_error: tuple[Method, ...] = ()
    on_answer: tuple[Method, ...] = ()

    @property
    def see_results(self) -> bool:
        """Whether any of them may change a tool's result."""
        return bool(self.after_tool or self.on_tool_error)


NO_HOOKS = HookMethods()


def methods_of(hooks: Sequence[Hooks]) -> HookMethods:
    """Return the methods that these objects override. The others would only cost time."""
    if not hooks:
        return NO_HOOKS
    return HookMethods(*(_overridden(hooks, name) for name in HookMethods._fields))


def _overridden(hooks: Sequence[Hooks], name: str) -> tuple[Method, ...]:
    default = getattr(Hooks, name)
    methods = (getattr(each, name) for each in hooks)
    return tuple(each for each in methods if getattr(each, "__func__", None) is not default)
