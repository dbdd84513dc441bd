"""`LocalModel`, an `HttpModel` that starts its own server when it is first needed."""

import asyncio
import threading
from dataclasses import replace
from pathlib import Path

from yarl import URL

from tallyloop import _fork
from tallyloop.core.errors import ConfigError
from tallyloop.models.http_model import HttpModel
from tallyloop.models.local.bundled import BUNDLED_MODELS, BundledModel, find_bundled
from tallyloop.models.local.process import ServerProcess
from tallyloop.models.target import Target

_DEFAULT_WINDOW = 8192
_BUNDLED_OUTPUT_TOKENS = 512
_URL_BEFORE_START = URL("http://127.0.0.1:0/v1")


class LocalModel(HttpModel):
    """A GGUF model that llama.cpp serves from a child process. `open_model("local")` makes one.

    Args:
        target: Its `name` is a GGUF file's path, `OWNER/REPO/FILE.gguf` for a file on Hugging Face,
            the name of a bundled model, or empty for the default one.

    Attributes:
        base_url: The server's address while it is running, and otherwise `None`.

    Raises:
        ConfigError: The name is that of neither a bundled model nor a GGUF file.
    """

    def __init__(self, target: Target) -> None:
        source = target.name
        bundled = find_bundled(source)
        if bundled is None and not source.lower().endswith(".gguf"):
            names = ", ".join(f"local:{model.short_name}" for model in BUNDLED_MODELS)
            raise ConfigError(
                f"local:{source} is not a GGUF file or a bundled model. "
                f"Write local, {names}, local:PATH.gguf or local:OWNER/REPO/FILE.gguf."
            )
        window = target.context_window or _DEFAULT_WINDOW
        target = replace(target, context_window=window)
        if bundled is None:
            target = replace(target, name=Path(source).name)
        else:
            target = _for_bundled_model(target, bundled, window)
        super().__init__(target, _URL_BEFORE_START)
        self.handles_many_tools = bundled is None
        self.base_url: str | None = None
        self._source = source
        self._server: ServerProcess | None = None
        self._start_lock = threading.Lock()

    async def prepare(self) -> None:
        """Start the server if it is not running, and wait until it is ready.

        Raises:
            ModelError: The `local` extra is missing, or the weights cannot be fetched or loaded.
        """
        with _fork.Uninterrupted(), self._start_lock:
            if self._server is None or self._server.has_exited:
                self._server = ServerProcess(self._source, self.context_window or _DEFAULT_WINDOW)
                self.base_url = None
            server = self._server
        if self.base_url is not None:
            return
        address = await server.address()
        if self.base_url is None:  # Another task may have connected while this one waited.
            self.connect_to(URL(address) / "v1")
            self.base_url = f"{address}/v1"

    async def aclose(self) -> None:
        """Stop the server. The next call starts it again."""
        await super().aclose()
        server = self._server
        self._server = None
        self.base_url = None
        if server is not None:
            await asyncio.to_thread(server.stop)


def _for_bundled_model(target: Target, model: BundledModel, window: int) -> Target:
    """Return the settings with the name and the defaults of a bundled model.

    A model so small needs temperature 0 to call tools reliably, and a cap in case it loops.
    """
    default_cap = min(_BUNDLED_OUTPUT_TOKENS, max(window // 4, 1))
    return replace(
        target,
        name=model.repository,
        temperature=target.temperature or 0,
        max_output_tokens=target.max_output_tokens or default_cap,
    )
