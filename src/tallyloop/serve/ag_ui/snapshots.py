"""The `MESSAGES_SNAPSHOT` events that turn the messages which a client holds into others.

The reference client merges a snapshot by id: it updates what it has in place, drops what the
snapshot lacks, and appends the rest. So one snapshot cannot put a message before one that the
client has. It also keeps the client's reasoning, unless the snapshot has some of its own.
"""

from collections.abc import Mapping, Sequence

from tallyloop.serve.ag_ui.messages import Json, Message

# The reference client gives up on an event of 10 MiB, and base 64 makes files a third larger.
MAX_FILE_BYTES = 5 * 1024 * 1024


def replacing(client_messages: Mapping[str, str], wanted: Sequence[Message]) -> list[Json]:
    """Return the snapshots that leave a client with exactly the wanted messages, in their order.

    Args:
        client_messages: The id and role of each message that the client has, in its order.
        wanted: The messages that it is to have.
    """
    whole = _as_json(wanted)
    wanted_ids = {message.id for message in wanted}
    kept = [id for id, role in client_messages.items() if id in wanted_ids or role == "reasoning"]
    in_place = 0
    while in_place < min(len(kept), len(wanted)) and kept[in_place] == wanted[in_place].id:
        in_place += 1
    misplaced = kept[in_place:]

    steps = []
    # Reasoning that has been given another role is dropped like any other message.
    blanks = [
        {"id": id, "role": "assistant"} for id in misplaced if client_messages[id] == "reasoning"
    ]
    if blanks:
        steps.append(whole[:in_place] + blanks)
    if not wanted_ids.isdisjoint(misplaced):
        steps.append(whole[:in_place])
    steps.append(whole)
    return [{"type": "MESSAGES_SNAPSHOT", "messages": messages} for messages in steps]


def _as_json(messages: Sequence[Message]) -> list[Json]:
    """Return messages in their JSON form, with as many of the newest files as a snapshot takes."""
    room = MAX_FILE_BYTES
    newest_first = []
    for message in reversed(messages):
        fits = message.file_bytes <= room
        if fits:
            room -= message.file_bytes
        newest_first.append(message.as_json(with_files=fits))
    return newest_first[::-1]
