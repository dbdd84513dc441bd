"""The flags that several commands take, and the parsing of their values.

A parser here raises `ConfigError`, which is a `ValueError`, so click names the flag at fault.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeAlias

import click

from tallyloop import ConfigError, Limits, SpendingCap
from tallyloop.cli.price_flag import price_from
from tallyloop.frontend import require_name

Command: TypeAlias = Callable[..., None]
# The values of `agent_options` by the name of their parameter. One that was not given is None.
AgentFlags: TypeAlias = Mapping[str, Any]

# As the value of a limit, this removes one that was remembered or that the agent file sets.
NO_LIMIT = "none"

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_POSITIVE = click.IntRange(min=1)

db_option = click.option(
    "--db",
    metavar="PATH|URL",
    help="The store. Default: $TALLYLOOP_DB, else the user's data folder.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
tz_option = click.option("--tz", metavar="ZONE", help="Such as Europe/Paris. Default: UTC.")
session_option = click.option(
    "--session", metavar="ID", help="Name the session, or continue a known one."
)
session_argument = click.argument("session", metavar="ID")


class QueueFlags(NamedTuple):
    """Where the workers are, as far as the flags say.

    Attributes:
        address: The Temporal server, from `--temporal`.
        namespace: Its namespace, from `--namespace`.
        name: Its task queue, from `--queue`.
    """

    address: str | None
    namespace: str | None
    name: str | None


def model_options(command: Command) -> Command:
    """Add the flags that choose and describe the model, which `agent_options` includes."""
    return _with_options(command, _MODEL_OPTIONS)


def agent_options(command: Command) -> Command:
    """Add the flags that configure the agent. Each is a field of `RunOptions`."""
    return _with_options(command, _AGENT_OPTIONS)


def run_options(command: Command) -> Command:
    """Add the flags of a command that runs a session: the agent's, `--db` and `--json`."""
    return agent_options(db_option(json_option(command)))


def filter_options(command: Command) -> Command:
    """Add the flags that select ledger rows. Each is a keyword of `Selection.parse`."""
    return _with_options(command, _filter_options("--model"))


def renamed_filter_options(command: Command) -> Command:
    """Add `filter_options` to a command whose `--model` is taken. That filter is `--only-model`."""
    return _with_options(command, _filter_options("--only-model"))


def queue_options(command: Command) -> Command:
    """Add the flags that say where the workers are. The command gets them as one `QueueFlags`."""

    @click.option(
        "--temporal",
        metavar="HOST:PORT",
        help="The workers' Temporal server. Default: $TEMPORAL_ADDRESS, else localhost:7233.",
    )
    @click.option("--namespace", metavar="NAME", help="Its namespace. Default: default.")
    @click.option("--queue", metavar="NAME", help="Its task queue. Default: tallyloop.")
    @wraps(command)
    def with_queue(temporal: str, namespace: str, queue: str, **others: Any) -> None:
        command(queue=QueueFlags(temporal, namespace, queue), **others)

    return with_queue


def address_options(*, default_port: int, needs: str) -> Callable[[Command], Command]:
    """Return what adds `--port` and `--host`. `needs` is what protects a public address."""
    port = click.option(
        "--port",
        type=click.IntRange(0, 65535),
        default=default_port,
        metavar="N",
        help=f"Default: {default_port}. 0 takes a free one.",
    )
    host = click.option(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help=f"Default: 127.0.0.1. One that other machines can reach needs {needs}.",
    )
    return lambda command: port(host(command))


def any_given(flags: AgentFlags) -> bool:
    """Return whether the user gave any of the flags that configure the agent."""
    return any(value is not None for value in flags.values())


def _with_options(command: Command, options: Sequence[Callable[[Command], Command]]) -> Command:
    # Decorators apply from the bottom up, so this order is the one that `--help` shows.
    for option in reversed(options):
        command = option(command)
    return command


def _limit_parser(field: str, convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return the parser of the flag that sets this field of `Limits`."""

    def read(text: str) -> Any:
        if text.lower() == NO_LIMIT:
            return NO_LIMIT
        try:
            value = convert(text)
        except ValueError:
            kind = "a whole number" if convert is int else "a number"
            raise ConfigError(f"Give {kind}, or {NO_LIMIT}, not {text!r}.") from None
        Limits(**{field: value})  # This raises if the value is out of range.
        return value

    return read


def _parse_price(text: str) -> str:
    """Check a price, and return it as text, which is how it is remembered."""
    if text:
        price_from(text)
    return text


def _parse_label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ConfigError("Write NAME=VALUE, such as customer=acme.")
    require_name("A label's name", name.strip())
    return name.strip(), value.strip()


def _parse_cap(text: str) -> tuple[str, str]:
    """Turn "customer=5/day" into ("customer/day", "5"), since a label has one cap a period."""
    label, _, amount = (part.strip() for part in text.partition("="))
    usd, _, period = (part.strip() for part in amount.lower().partition("/"))
    if not label or period not in ("day", "month"):
        raise ConfigError("Write LABEL=USD/day or LABEL=USD/month, such as customer=5/day.")
    if usd != NO_LIMIT:
        SpendingCap(label, usd)  # This raises if `usd` is not an amount of money.
    return f"{label}/{period}", usd


def _parse_profile_field(text: str) -> tuple[str, Any]:
    """Read FIELD=VALUE. The value is JSON, or else plain text, and `open_model` checks it."""
    field, equals, value = (part.strip() for part in text.partition("="))
    if not field or not equals:
        raise ConfigError("Write FIELD=VALUE, such as images=false.")
    try:
        parsed = json.loads(_PYTHON_CONSTANTS.get(value, value))
    except (ValueError, RecursionError):
        parsed = value
    if parsed == "":  # This drops the field, so `open_model` never sees its name.
        _require_profile_field(field)
    return field, parsed


def _require_profile_field(field: str) -> None:
    from difflib import get_close_matches

    from tallyloop import ModelProfile

    fields = ModelProfile.__struct_fields__
    if field not in fields:
        likely = ", ".join(get_close_matches(field, fields, n=1) or fields)
        raise ConfigError(f"A model's profile has no field {field!r} to drop. Try {likely}.")


def _pairs_to_dict(
    context: click.Context, option: click.Parameter, pairs: Sequence[tuple[str, Any]]
) -> dict[str, Any] | None:
    """Collect a repeated flag. Like any other flag, it is None if it was not given."""
    return dict(pairs) if pairs else None


label_option = click.option(
    "--label",
    "labels",
    type=_parse_label,
    multiple=True,
    callback=_pairs_to_dict,
    metavar="NAME=VALUE",
    help="Copied to each ledger row. May be repeated.",
)

_MODEL_OPTIONS = (
    click.option("--model", metavar="SPEC", help="local, chat:NAME, or PROVIDER:NAME."),
    click.option("--base-url", metavar="URL", help="The server, such as http://HOST:8080/v1."),
    click.option(
        "--base-model", metavar="NAME", help="The model that a deployment or alias stands for."
    ),
    click.option(
        "--profile",
        type=_parse_profile_field,
        multiple=True,
        callback=_pairs_to_dict,
        metavar="FIELD=VALUE",
        help="Override what the model accepts, such as images=false. May be repeated.",
    ),
    click.option("--context-window", type=_POSITIVE, metavar="N", help="The model's window."),
    click.option("--max-output-tokens", type=_POSITIVE, metavar="N", help="Cap each reply."),
    click.option("--effort", metavar="LEVEL", help="How hard to think, such as low or high."),
    click.option(
        "--price",
        type=_parse_price,
        metavar="IN,OUT",
        help="USD per million tokens. Add ,searches=FEE per thousand.",
    ),
)

_AGENT_OPTIONS = (
    *_MODEL_OPTIONS,
    click.option("--agent", metavar="FILE.py", help="Defines tools, system, model and more."),
    click.option("--mcp", metavar="FILE", help="Add the servers of an mcpServers JSON file."),
    click.option("--workspace", metavar="DIR", help="Add file tools and a shell, in DIR."),
    click.option(
        "--trust-shell/--no-trust-shell",
        default=None,
        help="Run the workspace's commands without approval. The shell is no sandbox.",
    ),
    click.option(
        "--max-rounds",
        type=_limit_parser("max_rounds", int),
        metavar="N",
        help=f"Tool batches in a run. Default: 100. '{NO_LIMIT}' lifts this or any limit.",
    ),
    click.option(
        "--max-tokens",
        type=_limit_parser("max_tokens", int),
        metavar="N",
        help="Input plus output in a run.",
    ),
    click.option(
        "--max-cost-usd",
        type=_limit_parser("max_cost_usd", str),
        metavar="USD",
        help="A run's cost.",
    ),
    click.option(
        "--max-seconds",
        type=_limit_parser("max_seconds", float),
        metavar="S",
        help="A run's working time.",
    ),
    click.option(
        "--max-repeated-failures",
        type=_limit_parser("max_repeated_failures", int),
        metavar="N",
        help="How often one tool call may fail with the same arguments. Default: 10.",
    ),
    click.option(
        "--max-tool-calls",
        type=_limit_parser("max_tool_calls", int),
        metavar="N",
        help="Tool calls in one run.",
    ),
    label_option,
    click.option(
        "--cap",
        "caps",
        type=_parse_cap,
        multiple=True,
        callback=_pairs_to_dict,
        metavar="LABEL=USD/day|month",
        help="Bound what all sessions with this label's value spend. May be repeated.",
    ),
    click.option(
        "--on-unknown",
        type=click.Choice(["report", "pause"], case_sensitive=False),
        help="Tell the model of a call whose outcome is unknown, or wait for `supply`.",
    ),
    click.option("--fallback", metavar="SPEC", help="The model to try if the first fails."),
    click.option("--fallback-base-url", metavar="URL", help="The fallback's server."),
    click.option("--fallback-context-window", type=_POSITIVE, metavar="N", help="Its window."),
    click.option("--fallback-price", type=_parse_price, metavar="IN,OUT", help="Its price."),
)


def _parse_label_filter(
    _: click.Context, __: click.Parameter, texts: Sequence[str]
) -> dict[str, str]:
    if not texts:
        return {}
    from tallyloop.reports import Selection

    try:
        return Selection.parse(labels=texts).labels
    except ConfigError as error:
        raise click.BadParameter(str(error)) from None


session_labels_option = click.option(
    "--label",
    "labels",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_label_filter,
    help="Only sessions with this label. May be repeated.",
)


def _filter_options(model_flag: str) -> Sequence[Callable[[Command], Command]]:
    return (
        click.option("--since", metavar="WHEN", help="2026-03-31, '2026-03-31 14:00', 24h or 7d."),
        click.option("--until", metavar="WHEN", help="Likewise. A day with no time is included."),
        tz_option,
        click.option(model_flag, metavar="NAME", help="Only this model, without its provider."),
        click.option("--provider", metavar="NAME", help="Only this provider."),
        click.option("--purpose", metavar="NAME", help="Only such calls: turn or summary."),
        click.option(
            "--label", "labels", multiple=True, metavar="NAME=VALUE", help="Only with this label."
        ),
    )
