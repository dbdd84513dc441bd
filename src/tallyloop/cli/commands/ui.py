"""`tallyloop ui`: serve the dashboard."""

import asyncio
import os

import click

from tallyloop import ConfigError, open_store
from tallyloop.cli.flags import address_options, db_option, tz_option
from tallyloop.cli.terminal import write_note
from tallyloop.frontend import describe_missing_extra

_TOKEN_VARIABLE = "TALLYLOOP_UI_TOKEN"


@click.command()
@address_options(default_port=8765, needs=f"${_TOKEN_VARIABLE}")
@click.option(
    "--allow-decisions",
    is_flag=True,
    help="Let whoever can open it approve, edit, deny or supply waiting calls.",
)
@tz_option
@db_option
def ui(port: int, host: str, allow_decisions: bool, tz: str | None, db: str | None) -> None:
    """Serve a dashboard of the store, until Ctrl-C. By default it only reads."""
    try:
        from tallyloop.web import serving
    except ModuleNotFoundError as error:
        raise ConfigError(
            describe_missing_extra("The dashboard", "ui", f"{error.name} is not installed")
        ) from None

    store = open_store(db)
    token = os.environ.get(_TOKEN_VARIABLE, "").strip() or None

    async def serve() -> None:
        async with serving(
            store, host=host, port=port, token=token, tz=tz, allow_decisions=allow_decisions
        ) as url:
            print(url, flush=True)
            about_token = f" It asks for the token in {_TOKEN_VARIABLE}." if token else ""
            about_decisions = " Its readers can decide on waiting calls." if allow_decisions else ""
            write_note(f"Showing {store.name}.{about_token}{about_decisions} Press Ctrl-C to stop.")
            await asyncio.Event().wait()  # Nothing sets it, so this waits until Ctrl-C.

    asyncio.run(serve())
