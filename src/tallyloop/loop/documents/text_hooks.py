"""Passes documents through a hook that deals only in text.

Such a hook, which typically removes secrets, reads `message.text`, and that leaves documents out.
To keep them unseen would let a secret through, and to drop them would lose the user's files. So the
hook is called again on the text of each.
"""

from collections.abc import Awaitable, Callable

from tallyloop.core.documents import name_of
from tallyloop.core.messages import Document
from tallyloop.loop.runtime import LOG

# This stands in for a scan's text, and shows whether a hook's answer depends on what it is given.
_NEUTRAL_TEXT = "(no text)"


async def through_text_hook(
    documents: list[Document],
    rewrite: Callable[[str], Awaitable[str]],
    returned: str,
    *,
    keep_if_unread: bool,
) -> list[Document]:
    """Return documents as a hook leaves them. One whose text it changes becomes that text.

    Args:
        documents: The documents of the message for which the hook has returned text.
        rewrite: Calls the hook on a message of only the given text, and returns what is left.
        returned: The text that it has returned for the message itself.
        keep_if_unread: Whether documents stay if it returns that same text whatever it is given.
    """
    kept = []
    for document in documents:
        name, text = name_of(document), document.text.strip()
        new = await rewrite(text or _NEUTRAL_TEXT)
        is_fixed = new == returned and new != text and await rewrite(_NEUTRAL_TEXT) == returned
        if is_fixed and keep_if_unread:
            kept.append(document)
        elif is_fixed or not new.strip():
            LOG.warning('A hook has returned text in place of the document "%s".', name)
        elif text in new:  # It has removed nothing, though it may have added something around it.
            kept.append(document)
        else:
            LOG.warning('A hook has changed the text of "%s", so only that text is kept.', name)
            data = new.encode(errors="replace")
            kept.append(Document(data, f"{name}.txt" if document.is_pdf else document.name))
    return kept
