"""`tallyloop export`: print sessions' histories in another format, or one as a recording."""

import asyncio
import json
import re
import sys
from typing import Any

import click

from tallyloop import AgentState, Document, Message, Store, SystemMessage, open_store
from tallyloop.cli.flags import db_option, json_option
from tallyloop.cli.messages import stored_messages
from tallyloop.cli.terminal import write_json, write_warning


@click.command()
@click.argument("sessions", metavar="ID...", nargs=-1, required=True)
@click.option(
    "--format",
    type=click.Choice(["openai", "anthropic", "recording"], case_sensitive=False),
    default="openai",
    help="Default: openai. A recording is a whole session, for `tallyloop replay`.",
)
@click.option("--jsonl", is_flag=True, help='Print a line of {"messages": [...]} for each session.')
@click.option("--no-system-prompt", is_flag=True, help="Leave out the agent's system prompt.")
@click.option("--output", "-o", metavar="FILE", help="Write a recording to this file.")
@click.option(
    "--redact",
    multiple=True,
    metavar="PATTERN",
    help="Remove from a recording what this regular expression matches. May be repeated.",
)
@click.option("--no-files", is_flag=True, help="Leave images and documents out of a recording.")
@db_option
@json_option
def export(
    sessions: tuple[str, ...],
    format: str,
    jsonl: bool,
    no_system_prompt: bool,
    output: str | None,
    redact: tuple[str, ...],
    no_files: bool,
    db: str | None,
    as_json: bool,
) -> None:
    """Print a session's whole history as a JSON list of messages.

    With a system prompt, Anthropic's format is an object with "system" and "messages". Several
    sessions are printed as with --jsonl. The output is JSON with or without --json.

    With --format recording it prints all that happened in one session and its sub-agents.
    """
    if format == "recording":
        if len(sessions) > 1 or no_system_prompt:
            raise click.UsageError("A recording is of one session, and has its system prompt.")
        _export_recording(open_store(db), sessions[0], output, redact, files=not no_files)
        return
    if output is not None or redact or no_files:
        raise click.UsageError("--output, --redact and --no-files need --format recording.")
    states = asyncio.run(_read_states(open_store(db), sessions))
    for session_id, state in zip(sessions, states, strict=True):
        if state.prefix.examples:
            write_warning(f"The examples of the agent of session {session_id} are not exported.")
        request = _convert(_messages_of(state, system_prompt=not no_system_prompt), format)
        if jsonl or len(sessions) > 1:
            print(json.dumps(request))  # `write_json` would indent it on a terminal.
        elif "system" in request:
            write_json(request, sys.stdout)
        else:
            write_json(request["messages"], sys.stdout)


def _export_recording(
    store: Store, session_id: str, output: str | None, patterns: tuple[str, ...], *, files: bool
) -> None:
    from tallyloop import replay

    redact = replay.redact_patterns(*patterns)
    unmatched = {number: re.compile(pattern) for number, pattern in enumerate(patterns, start=1)}

    def redact_and_note_matches(text: str) -> str:
        for number, pattern in list(unmatched.items()):
            if any(match[0] for match in pattern.finditer(text)):
                del unmatched[number]
        return redact(text)

    recording = asyncio.run(replay.read_recording(store, session_id))
    if patterns:
        recording = replay.redact_recording(recording, redact_and_note_matches)
    for number in unmatched:  # The pattern is not quoted, since it may be the secret itself.
        write_warning(
            f"Pattern {number} matched nothing. Check the file for what it was to remove."
        )
    if not files:
        recording = replay.redact_recording(recording, files=False)
    elif patterns and any(not isinstance(f, Document) or f.is_pdf for f in recording.files):
        write_warning("Images and PDFs may show what no pattern can see. --no-files omits them.")
    if output is None or output == "-":
        sys.stdout.buffer.write(replay.dump_recording(recording).encode())
        sys.stdout.buffer.flush()
    else:
        replay.save_recording(recording, output)


async def _read_states(store: Store, session_ids: tuple[str, ...]) -> list[AgentState]:
    """Read them all first, so that a mistyped id leaves no half of a file."""
    async with store:
        return [await store.state(session_id) for session_id in session_ids]


def _messages_of(state: AgentState, *, system_prompt: bool) -> list[Message]:
    messages = stored_messages(state)
    if system_prompt and state.prefix.system:
        messages.insert(0, SystemMessage(state.prefix.system))
    return messages


def _convert(messages: list[Message], format: str) -> dict[str, Any]:
    from tallyloop.convert import to_anthropic_request, to_openai

    if format == "anthropic":
        return to_anthropic_request(messages)
    return {"messages": to_openai(messages)}
