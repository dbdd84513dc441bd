"""`tallyloop serve`: run an agent as an HTTP service."""

import asyncio
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from tallyloop import ConfigError, Session
from tallyloop.cli.flags import address_options, agent_options, db_option
from tallyloop.cli.log_lines import LOG, show_whole_log
from tallyloop.cli.serving import concurrency_option, drain_option, shared_agent, stop_signal
from tallyloop.cli.session_setup import SessionSetup
from tallyloop.frontend import check_exposure, describe_missing_extra

_TOKEN_VARIABLE = "TALLYLOOP_SERVE_TOKEN"


@click.command()
@agent_options
@address_options(default_port=8000, needs=f"${_TOKEN_VARIABLE} or `authenticate`")
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="ORIGIN",
    help="Let the pages of this origin use it, such as http://localhost:3000. May be repeated.",
)
@click.option(
    "--queue",
    metavar="NAME",
    help="Servers of one name and store share work. Default: the agent's name, else its file's.",
)
@concurrency_option
@drain_option
@db_option
def serve(
    host: str,
    port: int,
    origins: tuple[str, ...],
    queue: str | None,
    concurrency: int,
    drain_seconds: int,
    db: str | None,
    **flags: Any,
) -> None:
    """Serve the agent over HTTP, with a chat page, until SIGTERM or Ctrl-C."""
    _require_extra()
    from yarl import URL

    from tallyloop import Runner
    from tallyloop.cli.http_server import listen, running_server
    from tallyloop.serve import create_app

    setup = SessionSetup(None, db, as_json=False, flags=flags, resuming=False)
    authenticate = setup.agent_file.variables.get("authenticate")
    token = os.environ.get(_TOKEN_VARIABLE, "").strip() or None
    if token is not None or authenticate is None:
        alternative = "define `authenticate` in the agent file"
        check_exposure(host, token, _TOKEN_VARIABLE, alternative=alternative)
    runner = Runner(
        partial(Session, setup.config),
        store=setup.store,
        name=_default_name(setup) if queue is None else queue,
        concurrency=concurrency,
        drain_seconds=drain_seconds,
    )
    app = create_app(runner, authenticate=authenticate, token=token, allowed_origins=origins)
    show_whole_log()

    async def run() -> None:
        # The port is taken first, so that a server which cannot start takes up no run.
        with listen(host, port) as listener:
            url = URL.build(
                scheme="http", host=host or "0.0.0.0", port=listener.getsockname()[1], path="/"
            )
            async with shared_agent(setup, expects_labels=authenticate is not None):
                with stop_signal() as stop:
                    async with runner, running_server(app, listener):
                        print(url, file=setup.stdout, flush=True)
                        LOG.info("Serving %s with the store %s.", runner.name, setup.store.name)
                        await stop.wait()
                        LOG.info("Draining: running calls have %s s to end.", drain_seconds)
                        await runner.drain()

    asyncio.run(run())


def _require_extra() -> None:
    for package in ("starlette", "uvicorn"):
        if find_spec(package) is None:
            raise ConfigError(
                describe_missing_extra("Serving an agent", "serve", f"{package} is not installed")
            )


def _default_name(setup: SessionSetup) -> str:
    """Return a name that lasts from one deploy to the next, as the file's folder may not."""
    if setup.config.name:
        return setup.config.name
    return Path(setup.options.agent).stem if setup.options.agent else "tallyloop"
