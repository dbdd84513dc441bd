"""Keeps a client's text equal to the stored reply, in protocols whose clients only append.

A reader may get all of a draft's deltas, some or none, and the draft may then be discarded or be
replaced by other text.

Example:
    sent = SentText()           # One for the text, and another for the reasoning.
    send(sent.add(delta.text))  # On a `TextDelta`.
    if sent.discard(): ...      # On `DraftDiscarded` or `RunStopped`: retract what was sent.
    retract, rest = sent.finish(reply.text)  # On a `Reply`: retract if told to, and send the rest.
"""

from typing import NamedTuple

from tallyloop.frontend import join_fragments


class Rest(NamedTuple):
    """What brings a client from the deltas that it was sent to the whole reply.

    Attributes:
        retract: Whether it must first drop what it was sent.
        text: What to send then, which may be empty.
    """

    retract: bool
    text: str


class SentText:
    """The text of the open draft that a client has been sent. It serves one draft after another."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._high_surrogate = ""

    def __bool__(self) -> bool:
        """Return whether any of the open draft has been sent."""
        return bool(self._pieces)

    def add(self, delta: str) -> str:
        """Return what to send for a delta, which may be empty.

        Half of a surrogate pair at its end is held back until the other half comes.
        """
        if self._high_surrogate:
            delta = join_fragments([self._high_surrogate, delta])
            self._high_surrogate = ""
        if "\ud800" <= delta[-1:] <= "\udbff":
            delta, self._high_surrogate = delta[:-1], delta[-1]
        if delta:
            self._pieces.append(delta)
        return delta

    def discard(self) -> bool:
        """End the draft with no reply, and return whether the client has text to retract."""
        return self.finish("").retract

    def finish(self, text: str) -> Rest:
        """End the draft with its reply's whole text, and return what the client still needs."""
        sent = "".join(self._pieces)
        self._pieces = []
        self._high_surrogate = ""
        if text.startswith(sent):
            return Rest(retract=False, text=text[len(sent) :])
        return Rest(retract=True, text=text)
