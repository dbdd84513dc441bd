"""`Workspace`: file tools that stay inside one folder, and a shell that starts there."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from tallyloop.core import tool_results
from tallyloop.core.errors import ConfigError
from tallyloop.core.limits import require_seconds
from tallyloop.core.messages import ToolCall, ToolResult, ToolSpec, ToolStatus
from tallyloop.core.protocols import ToolContext, ToolExecutor
from tallyloop.tools.options import tool
from tallyloop.tools.secrets import contains_secret
from tallyloop.tools.toolbox import Toolbox
from tallyloop.tools.workspace import globs, search
from tallyloop.tools.workspace.files import Files
from tallyloop.tools.workspace.processes import run_script
from tallyloop.tools.workspace.refusal import Refused

_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))


class _CommandFailed(Exception):
    """A shell command exited with a code other than 0. The message is its output and that code."""


class _CommandStopped(Exception):
    """A shell command was ended part-way, so its outcome is unknown."""

    def __init__(self, reason: str, output: str) -> None:
        super().__init__(reason, output)
        self.reason = reason
        self.output = output


class Workspace(ToolExecutor):
    """Tools to read, list, search, write and edit the files in a folder, and a shell.

    Put it in a session's `tools`. The file tools cannot leave the folder. The shell is not a
    sandbox: it can do whatever this process can, so each command waits for approval unless
    `trust_shell` is set.

    Args:
        folder: The folder, which must exist.
        shell: Whether to offer the shell.
        trust_shell: Whether commands run without approval.
        read_only: Whether to offer only reading, listing and searching, and so no shell.
        env: Variables to add to the shell's environment, which is otherwise this process's without
            its secrets.
        shell_timeout: The most seconds that a command may take, whatever the model asks for.
        search_timeout: The most seconds that a search may take.

    Attributes:
        folder: The folder's absolute path, with its links resolved.
        specs: The tools on offer.

    Raises:
        ConfigError: `folder` is not a folder, or a timeout is not a number of seconds.

    Example:
        session = Session("openai:gpt-5", tools=[Workspace("my-project", shell=False)])
        session.ask_sync("Fix the typos in the README.")
    """

    specs: Sequence[ToolSpec] = ()

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        shell: bool = True,
        trust_shell: bool = False,
        read_only: bool = False,
        env: Mapping[str, str] | None = None,
        shell_timeout: float = 600.0,
        search_timeout: float = 20.0,
    ) -> None:
        self.folder = Path(os.path.realpath(os.path.expanduser(folder)))
        if not os.fspath(folder) or not self.folder.is_dir():
            raise ConfigError(
                f"The workspace {os.fspath(folder)!r} is not a folder. Create it, or name another."
            )
        require_seconds("shell_timeout", shell_timeout)
        require_seconds("search_timeout", search_timeout)
        self._files = Files(self.folder)
        self._env = dict(env or {})
        self._shell_timeout = shell_timeout
        self._search_timeout = search_timeout

        tools: list[Callable[..., Any]] = [
            tool(idempotent=True)(self._files.read_file),
            tool(idempotent=True)(self._files.list_files),
            tool(name="search_files", idempotent=True)(self._search),
        ]
        if not read_only:
            # A model expects the calls of a reply to take effect in the order that it gave.
            tools += [
                tool(sequential=True)(self._files.write_file),
                tool(sequential=True)(self._files.edit_file),
            ]
            if shell:
                tools.append(
                    tool(name="shell", approval=not trust_shell, sequential=True)(self._shell)
                )
        self._toolbox = Toolbox(tools)
        self.specs = self._toolbox.specs

    def __repr__(self) -> str:
        return f"Workspace({str(self.folder)!r})"

    def refusal(self, call: ToolCall) -> ToolResult | None:
        """Return an error result if the call's arguments are invalid, and otherwise `None`."""
        return self._toolbox.refusal(call)

    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        """Run one call of a workspace tool, and return its result.

        A call that a tool declines, as for a path outside the folder, gives an error result, and so
        does a command whose exit code is not 0. A command that is stopped part-way gives "outcome
        unknown", with its output so far.

        Raises:
            OSError: The file system failed. The loop turns this into an error result.
            Cancelled: `context.cancel` was cancelled during a search, or before a command started.
        """
        try:
            return await self._toolbox.execute(call, context)
        except Refused as refusal:
            return tool_results.failed(call, str(refusal))
        except _CommandFailed as failure:
            return ToolResult(str(failure), call.id, ToolStatus.ERROR)
        except _CommandStopped as stopped:
            unknown = tool_results.unknown(call, stopped.reason)
            text = f"{unknown.text}\nIts output so far:\n{stopped.output}"
            return ToolResult(text, call.id, ToolStatus.UNKNOWN)

    # The docstrings of the next two methods are sent to the model as the tools' descriptions.

    async def _search(
        self, context: ToolContext, pattern: str, path: str = ".", glob: str = "*"
    ) -> str:
        """Find the lines of text files that match a regular expression.

        Folders such as .git and node_modules are skipped, unless path or glob names them.

        Args:
            pattern: In Python's syntax. Start it with (?i) to ignore case. It spans lines only if
                it has \\n or (?s).
            path: A folder or file, relative to the workspace.
            glob: Search only files that match this, such as *.{py,md}.
        """
        start = self._files.resolve_existing(path)
        seconds = self._search_timeout
        python = ["-X", "utf8", "-W", "ignore"]
        patterns = globs.patterns_of(glob, self.folder)
        script = [search.__file__, pattern, str(start), str(self.folder), str(seconds), *patterns]
        output, code = await run_script(
            [*python, *script], self.folder, self._environment(), seconds, context.cancel, kill=True
        )
        context.cancel.raise_if_cancelled()
        if code is None:
            raise Refused(
                f"the search was stopped after {seconds:g} s. Simplify the pattern, or narrow the "
                f"path. Found so far:\n{output}"
            )
        if code == search.BAD_PATTERN:
            raise Refused(f"the pattern is invalid: {output.strip()}")
        if code == search.NO_FILES and glob not in ("", "*"):
            globs.require_known_syntax(glob)
            problem = f"the glob matches no file, so nothing was searched. {globs.SYNTAX}"
            raise Refused(f"{problem}\n{output}".strip())
        if code == search.NO_FILES:
            return f"No matches, as there are no files.\n{output}".strip()
        if code == search.NO_TEXT_FILES:
            raise Refused(f"no file could be searched.\n{output.strip()}")
        if code != 0:
            raise Refused(f"the search failed: {output.strip()}")
        return output

    async def _shell(
        self, context: ToolContext, command: str, timeout: Annotated[float, Field(gt=0)] = 120
    ) -> str:
        """Run a command in a new shell, in the workspace, and get its output and exit code.

        It has no input. Any process that it leaves in the background is ended when it exits.

        Args:
            timeout: Seconds after which it is stopped.
        """
        import psutil

        seconds = min(timeout, self._shell_timeout)
        script = [_SUPERVISOR, command, str(Path(psutil.__file__).parent.parent)]
        output, code = await run_script(
            script, self.folder, self._environment(), seconds, context.cancel, kill=False
        )
        if code is None:
            timed_out = f"it timed out after {seconds:g} s"
            cause = "the run was cancelled" if context.cancel.cancelled else timed_out
            raise _CommandStopped(f"{cause}, and its processes were ended", output)
        report = f"{output.removesuffix(os.linesep)}\n[exit code {code}]".removeprefix("\n")
        if code != 0:
            raise _CommandFailed(report)
        return report

    def _environment(self) -> dict[str, str]:
        """Return this process's environment without its secrets, plus the `env` option."""
        inherited = {
            name: value for name, value in os.environ.items() if not contains_secret(name, value)
        }
        return inherited | self._env
