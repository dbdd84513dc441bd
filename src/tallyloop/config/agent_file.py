"""`load_agent`: reading an `AgentConfig` from a Python file."""

import logging
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any
from zlib import crc32

from tallyloop.config.agent_config import AgentConfig
from tallyloop.core.errors import ConfigError, StateError, describe_error

LOG = logging.getLogger("tallyloop")

_SETTINGS = [each.name for each in fields(AgentConfig)]
_WHOLE_CONFIG = ("config", "agent")
# A wrong value under one of these names is an error. Files that are in use may have variables of
# their own called `output` or `fallback`, so a wrong value under any other name is passed over.
_RESERVED = {
    "model",
    "tools",
    "system",
    "examples",
    "context_policy",
    "limits",
    "labels",
    "on_unknown",
    "sink",
}

_agent_folders: set[str] = set()  # Those of the files that this process has loaded.


@dataclass(frozen=True)
class AgentFile:
    """What an agent file defines.

    Attributes:
        config: Its configuration, as `load_agent` returns it.
        variables: All its top-level variables, for a front end that reads some of its own.
    """

    config: AgentConfig
    variables: Mapping[str, Any]


def load_agent(
    path: str | os.PathLike[str], *, on_warning: Callable[[str], object] | None = None
) -> AgentConfig:
    """Run a Python file, and return the configuration that it describes.

    The file sets top-level variables that are named after the fields of `AgentConfig`, such as
    `model` and `tools`. Or it assigns a whole `AgentConfig` to `config` or `agent`, which such
    variables then override. It may import the modules beside it.

    Args:
        path: The file. It runs with your privileges, so load only files that you trust.
        on_warning: Gets a sentence about each variable that was passed over, or about a file that
            sets nothing and adds no provider. By default these are logged.

    Raises:
        ConfigError: The file is missing, raises an exception, or has a setting that cannot be used.

    Example:
        session = Session(load_agent("agent.py"), id="ticket-7")
    """
    return read_agent_file(path, on_warning=on_warning).config


def read_agent_file(
    path: str | os.PathLike[str], *, on_warning: Callable[[str], object] | None = None
) -> AgentFile:
    """Do `load_agent`, and return the file's variables as well as its configuration."""
    from tallyloop.models.providers import PROVIDERS

    file = Path(os.path.expanduser(path))
    warn = on_warning or LOG.warning
    if not file.is_file():
        raise ConfigError(f"There is no agent file {file}. Give the path of a Python file.")
    providers_before = dict(PROVIDERS)
    variables = _execute(file)
    adds_provider = any(providers_before.get(name) is not each for name, each in PROVIDERS.items())
    config = _whole_config(variables)
    sets_something = adds_provider or variables.keys() & {*_SETTINGS, "authenticate"}
    if config is None and not sets_something:
        warn(f"The agent file {file} sets none of: config, {', '.join(_SETTINGS)}.")
    elif config is None and "tools" not in variables:  # So it has no sub-agents either.
        for name, value in variables.items():
            if isinstance(value, AgentConfig):
                warn(f"In the agent file {file}, `{name}` is not used. Assign it to `config`.")
    config = config or AgentConfig()
    for name in _SETTINGS:
        if variables.get(name) is None:
            continue
        try:
            config = config.replace(**{name: variables[name]})
        except (ConfigError, StateError) as error:
            if name in _RESERVED:
                raise ConfigError(f"In the agent file {file}, `{name}`: {error}") from None
            warn(f"In the agent file {file}, `{name}` is not used as a setting: {error}")
    return AgentFile(config, variables)


def _whole_config(variables: Mapping[str, Any]) -> AgentConfig | None:
    """Return the file's `config` or `agent`. Any other configuration may be a sub-agent's."""
    for name in _WHOLE_CONFIG:
        if isinstance(value := variables.get(name), AgentConfig):
            return value
    return None


def _execute(file: Path) -> dict[str, Any]:
    """Run the file as a module, and return its variables."""
    file = file.absolute()
    # Type annotations are resolved through `sys.modules`, so each file needs a name of its own.
    module_name = f"tallyloop_agent_{crc32(os.fsencode(file)):08x}"
    loader = SourceFileLoader(module_name, str(file))
    spec = spec_from_loader(module_name, loader)
    assert spec is not None
    module = sys.modules[module_name] = module_from_spec(spec)
    _put_neighbours_first(str(file.parent))
    try:
        # The bytecode cache is bypassed, because it misses an edit made within the same second.
        exec(loader.source_to_code(file.read_bytes(), str(file)), vars(module))
    except (Exception, SystemExit) as error:
        line = _line_at_fault(error, file)
        where = f" at line {line}" if line else ""
        raise ConfigError(
            f"The agent file {file} failed to load{where}: {describe_error(error)}. "
            "Fix it and run again."
        ) from error
    return vars(module)


def _put_neighbours_first(folder: str) -> None:
    """Let a file import the modules beside it, as a script can, and not another agent's."""
    if folder in sys.path:
        sys.path.remove(folder)
    sys.path.insert(0, folder)
    other_folders = _agent_folders - {folder}
    _agent_folders.add(folder)
    if not other_folders:
        return
    for neighbour in pkgutil.iter_modules([folder]):
        if _folder_of(neighbour.name) in other_folders:
            for name in list(sys.modules):
                if name.partition(".")[0] == neighbour.name:
                    del sys.modules[name]


def _folder_of(module_name: str) -> str | None:
    """Return the folder from which a top-level module or package has been imported, if it has."""
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    if spec is None or spec.origin is None:
        return None
    folder = os.path.dirname(spec.origin)
    is_package = spec.submodule_search_locations is not None
    return str(os.path.dirname(folder) if is_package else folder)


def _line_at_fault(error: BaseException, file: Path) -> int | None:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename == str(file):
            return frame.lineno
    return error.lineno if isinstance(error, SyntaxError) else None
