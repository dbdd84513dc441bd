"""Separates the reasoning that a model writes between tags, such as `<think>`, from its answer.

A server without a parser for the model's reasoning passes it on as text. Only tags at the very
start of a reply count, because anywhere else the answer is more likely to be talking about them.
"""

import re

from tallyloop.core.draft import Draft, PartDraft
from tallyloop.core.markdown import ends_in_code
from tallyloop.core.messages import Stop
from tallyloop.models.http.bodies import Body
from tallyloop.models.json_fields import json_or_text

_CLOSER_BY_OPENER = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
_FIRST_CHARACTERS = frozenset(opener[0] for opener in _CLOSER_BY_OPENER)
# Prompts ask for these tags too, and then their author expects to find them in the text.
_PROMPTED_OPENERS = ("<thinking>", "<thought>", "<reasoning>")
# Some chat templates end the prompt with one of these, so that the reply has only its closer.
_TEMPLATE_OPENERS = ("<think>", "<seed:think>", "<mm:think>")
# After an opener, these words begin a sentence about the tag. That many characters are awaited.
_MENTION = re.compile(r" (?:and|or|is an?|is the|tags?|blocks?|marks|opens)\b| ?(?:\.\.\.|…) ?<")
_MENTION_CHARS = 8
# Next to a closer, these show that it is a word in a sentence, or is quoted, or is indented code.
_BEFORE_MENTION = re.compile(r"""(?:[^.!?\s] |(?:^|[\s:=(])["'(\[]|    )\Z""")
_AFTER_MENTION = re.compile(r"""[,.;:)\]|]| [a-z]|(?:["']|\*\*)(?:[\s,.;:)\]]|\Z)""")
# A reply has a block or two. Any after this many stay in the text, which bounds the work.
_MAX_BLOCKS = 16


class ReasoningTags:
    """Watches the start of one draft's text, and passes reasoning in tags on as reasoning.

    It stands in for the draft's text listener, and steps aside as soon as the answer has begun. An
    ordinary reply therefore pays for its first fragment only. The draft's parts keep the text as it
    came until `finish`.

    Args:
        draft: The draft, before anything is written to it.
        request: The body of the request, in which the user may have asked for some tags.
        template_opener: The tag that this model's template is known to write for it, if any.

    Attributes:
        template_opener: The same, with what this reply has shown once `finish` has been called.
    """

    def __init__(self, draft: Draft, request: Body, template_opener: str = "") -> None:
        self.template_opener = template_opener
        self._draft = draft
        self._request = request
        self._on_text = draft.listeners["text"]
        self._on_thinking = draft.listeners["thinking"]
        draft.listeners["text"] = self._take
        self._blank: list[str] = []  # This is white space that may turn out to begin the answer.
        self._held = ""  # This may turn out to be a tag, or the start of one.
        self._opener = template_opener  # It is empty outside a block of reasoning.
        self._block: list[str] = []
        self._closed_blocks: list[str] = []
        self._answer_start = 0  # This counts the characters up to the end of the last closer.
        self._seen = 0

    def finish(self) -> PartDraft | None:
        """Move the reasoning out of the draft's text, and return its part if there was any."""
        if self._held and not self._opener:
            self._advance(is_last=True)
        self._draft.listeners["text"] = self._on_text
        if self._draft.stop is None or not self._seen:
            return None
        if self._opener:
            self._settle_open_block()
        elif not self._closed_blocks:
            self._release()
            self._find_lone_closer()
        if not self._closed_blocks:
            return None
        self._remove_from_text(self._answer_start)
        reasoning = "\n\n".join(block for block in self._closed_blocks if block)
        if not reasoning:
            return None
        part = PartDraft("thinking", "", "")
        part.fragments.append(reasoning)
        self._draft.parts.insert(0, part)
        return part

    def _take(self, fragment: str) -> None:
        self._seen += len(fragment)
        self._held += fragment
        self._advance(is_last=False)

    def _advance(self, *, is_last: bool) -> None:
        """Pass on as much of the held text as is known to be reasoning or answer."""
        moved = True
        while moved and self._held:
            moved = self._read_reasoning() if self._opener else self._read_start(is_last=is_last)

    def _read_start(self, *, is_last: bool) -> bool:
        """Look for an opener at the start of the held text, and say whether a block has begun."""
        start = self._held.lstrip()
        if not start:
            self._blank.append(self._held)
            self._held = ""
            return False
        if start[0] in _FIRST_CHARACTERS and len(self._closed_blocks) < _MAX_BLOCKS:
            for opener in _CLOSER_BY_OPENER:
                if not opener.startswith(start[: len(opener)]) or self._was_asked_for(opener):
                    continue
                if len(start) < len(opener) + _MENTION_CHARS and not is_last:
                    return False
                if start.startswith(opener) and not _MENTION.match(start, len(opener)):
                    self._opener = opener
                    self._held = start.removeprefix(opener)
                    self._blank.clear()
                    return True
        if self._closed_blocks:
            self._blank.clear()
            self._held = start
        self._release()
        return False

    def _read_reasoning(self) -> bool:
        """Pass on the held text up to the closer, and say whether the block has ended."""
        closer = _CLOSER_BY_OPENER[self._opener]
        reasoning, found, rest = self._held.partition(closer)
        if not found:
            cut = reasoning.find(closer[0], max(len(reasoning) - len(closer) + 1, 0))
            if cut >= 0:
                reasoning, rest = reasoning[:cut], reasoning[cut:]
        self._held = rest
        self._add_reasoning(reasoning)
        if found:
            self._close_block(self._seen - len(rest))
        return bool(found)

    def _add_reasoning(self, text: str) -> None:
        if not self._block:
            text = text.lstrip().removeprefix(self._opener)
        if text:
            self._block.append(text)
            self._on_thinking(text)

    def _close_block(self, answer_start: int) -> None:
        self._closed_blocks.append("".join(self._block).strip())
        self._block.clear()
        self._opener = ""
        self._answer_start = answer_start

    def _release(self) -> None:
        """Pass on what is held as text, and have the rest of the text go straight there too."""
        self._draft.listeners["text"] = self._on_text
        for fragment in (*self._blank, self._held):
            if fragment:
                self._on_text(fragment)
        self._blank.clear()
        self._held = ""

    def _settle_open_block(self) -> None:
        """Decide whether a block that was never closed is reasoning, or the answer after all."""
        draft = self._draft
        text = self._text()[self._answer_start :]
        was_opened = text.lstrip().startswith(self._opener)
        is_laid_out_as_block = text.lstrip().startswith(f"{self._opener}\n")
        if draft.stop is Stop.MAX_TOKENS or is_laid_out_as_block or (was_opened and draft.calls):
            self._add_reasoning(self._held)
            self._close_block(self._seen)
        elif text:
            self.template_opener = ""
            self._on_text(text.lstrip() if self._closed_blocks else text)

    def _find_lone_closer(self) -> None:
        """Take the text before a closer as reasoning, if the template must have opened it."""
        text = self._text()
        if "think>" not in text:
            return
        for opener in _TEMPLATE_OPENERS:
            before, found, after = text.partition(_CLOSER_BY_OPENER[opener])
            if not found or opener in before or ends_in_code(before):
                continue
            is_json = not isinstance(json_or_text(text.encode(errors="replace")), str)
            if is_json or _BEFORE_MENTION.search(before[-4:]) or _AFTER_MENTION.match(after):
                continue
            if before.strip():
                if any(part.kind == "thinking" and part.fragments for part in self._draft.parts):
                    continue  # The server does separate this model's reasoning.
                self.template_opener = opener
            self._block.append(before)
            self._close_block(len(text) - len(after))
            return

    def _was_asked_for(self, opener: str) -> bool:
        return opener in _PROMPTED_OPENERS and opener.encode() in self._request

    def _text(self) -> str:
        return "".join(
            ["".join(part.fragments) for part in self._draft.parts if part.kind == "text"]
        )

    def _remove_from_text(self, length: int) -> None:
        """Remove the first `length` characters of the text, and the white space after them."""
        for part in self._draft.parts:
            if part.kind == "text":
                text = "".join(part.fragments)
                rest = text[length:].lstrip()
                part.fragments[:] = [rest]
                length = max(length - len(text), 0)
                if rest:
                    return
