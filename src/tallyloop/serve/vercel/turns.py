"""Tells a new message from a resent, edited or regenerated one, and submits it once.

A message's first answer has the message's id as its key. Each later one has that id, a mark, and
the id of the submission that it replaces. So two copies of one request come to the same key.
"""

import re
from collections.abc import Sequence
from itertools import takewhile

from starlette.requests import Request

from tallyloop import UserMessage
from tallyloop.runner import Submission
from tallyloop.serve.caller import Caller, is_open
from tallyloop.serve.problems import Problem, invalid
from tallyloop.serve.streams import while_connected
from tallyloop.serve.vercel.posted import ChatRequest, prompt_of

_REGENERATED = "~regenerates~"
_EDITED = "~edits~"
_MARK = re.compile(f"{_REGENERATED}|{_EDITED}")
# A key has at most 256 characters, which must leave room for a mark and a submission's id.
_MAX_ID_CHARS = 200
_NOT_STORED = "The service is restarting, and has not taken this message. Send it again shortly."


def message_id_in(key: str) -> str:
    """Return the id of the user's message that a submission's key was made from."""
    return _MARK.split(key, maxsplit=1)[0]


async def submit_turn(request: Request, caller: Caller, posted: ChatRequest) -> Submission:
    """Return the submission that answers a request's last message, adding one if it needs one."""
    message_id = posted.subject.id
    _check_id(message_id)
    prompt = prompt_of(posted.subject, caller.limits)
    chat = posted.id
    submissions = await caller.submissions_if_any(chat)
    answers = _answers_to(message_id, submissions)

    if not answers:
        # From version 7, an edit may give the message a new id.
        target = message_id if posted.regenerates else posted.message_id
        if target is not None and await caller.exists(chat):
            return await _replace(
                request, caller, chat, target, submissions, prompt, key=message_id
            )
        submission = await caller.submit(chat, prompt, key=message_id)
        if submission.waits_for == "decision":
            await caller.cancel_paused(chat, ahead_of=submission)
        return submission

    latest = answers[-1]
    if posted.regenerates:
        if _repeats_regeneration(posted, answers) and await _is_taken_as_repeat(
            caller, latest, prompt
        ):
            return latest
        key = f"{message_id}{_REGENERATED}{latest.id}"
    elif posted.message_id == message_id:
        # The client posts an edit just as it does a retry by `sendMessage()`.
        if latest is submissions[-1] and await _is_certain_repeat(caller, latest, prompt):
            return latest
        key = f"{message_id}{_EDITED}{latest.id}"
    else:
        # The message is being resent, and a key that the store has seen adds nothing.
        return await caller.submit(chat, prompt, key=latest.key)
    return await _replace(request, caller, chat, message_id, submissions, prompt, key=key)


async def cancel_pauses_ahead_of(caller: Caller, submission: Submission) -> None:
    """Wait for the runs ahead of a queued submission, and cancel any that pauses."""
    submissions = await caller.submissions(submission.session)
    for ahead in takewhile(lambda each: each.id != submission.id, submissions):
        if is_open(ahead) and (await caller.wait(ahead)).status == "paused":
            await caller.cancel(ahead.session, key=ahead.key)


def _check_id(message_id: str) -> None:
    if not 0 < len(message_id) <= _MAX_ID_CHARS or not message_id.isprintable():
        message = f"A message's id must have 1 to {_MAX_ID_CHARS} printable characters."
        raise invalid("messages", message)
    if _MARK.search(message_id):
        raise invalid("messages", f"A message's id cannot contain {_REGENERATED} or {_EDITED}.")


def _answers_to(message_id: str, submissions: Sequence[Submission]) -> list[Submission]:
    return [each for each in submissions if message_id_in(each.key) == message_id]


def _repeats_regeneration(posted: ChatRequest, answers: Sequence[Submission]) -> bool:
    """Return whether a request to regenerate has been carried out already."""
    if posted.message_id in (None, posted.subject.id):
        # It does not name the answer to replace, so only its timing sets a retry apart.
        return _REGENERATED in answers[-1].key and not answers[-1].stopped
    return any(each.key.endswith(f"{_REGENERATED}{posted.message_id}") for each in answers)


async def _is_taken_as_repeat(caller: Caller, submission: Submission, prompt: UserMessage) -> bool:
    """Return whether the store accepts a prompt as a repeat of a submission's. This adds nothing.

    It keeps no trace of a prompt that a hook has changed or blocked, so it then accepts any.
    """
    try:
        await caller.submit(submission.session, prompt, key=submission.key)
    except Problem as problem:
        if problem.code != "invalid":
            raise
        return False
    return True


async def _is_certain_repeat(caller: Caller, submission: Submission, prompt: UserMessage) -> bool:
    """Return whether a prompt is known to repeat a submission's, so that no edit is lost."""
    if submission.blocked or not await _is_taken_as_repeat(caller, submission, prompt):
        return False
    inputs = await caller.inputs(submission.session)
    stored = next((each for each in inputs if each.submission == submission.id), None)
    if stored is None:
        return True
    files = [file.data for file in prompt.files]
    return stored.text == prompt.text and [each.data for each in stored.attachments] == files


async def _replace(
    request: Request,
    caller: Caller,
    chat: str,
    message_id: str,
    submissions: Sequence[Submission],
    prompt: UserMessage,
    *,
    key: str,
) -> Submission:
    """Submit a prompt in place of a message, its answer and all that came after."""
    answers = {each.id: each for each in _answers_to(message_id, submissions)}
    inputs = await caller.inputs(chat)
    for answer in answers.values():
        if not answer.stopped and all(each.submission != answer.id for each in inputs):
            # Its input may enter the history at any moment, and would then stay there.
            await caller.cancel(chat, key=answer.key)
            await while_connected(request, caller.wait(answer), at_shutdown=_NOT_STORED)
            inputs = await caller.inputs(chat)
    # There is none if a hook refused the message, or it never had its turn.
    replaces = None
    for each in inputs:
        # An imported message has no submission, and the client knows it by its stored id.
        if each.submission in answers or each.message_id == message_id:
            replaces = each.message_id
    return await caller.submit(chat, prompt, key=key, if_busy="interrupt", replaces=replaces)
