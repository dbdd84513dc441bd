"""Converts histories to and from the message lists of OpenAI's and Anthropic's APIs.

A message that was read from a format is written back to it as it came. Whatever has to be repaired
or left out is logged as a warning on the logger `tallyloop.convert`. See docs/guides/history.md.
"""

from tallyloop.convert.anthropic import from_anthropic, to_anthropic, to_anthropic_request
from tallyloop.convert.files import MAX_FILE_BYTES, read_conversations
from tallyloop.convert.openai import from_openai, to_openai
from tallyloop.convert.overlap import shared_length
from tallyloop.core.messages import Imported

__all__ = [
    "MAX_FILE_BYTES",
    "Imported",
    "from_anthropic",
    "from_openai",
    "read_conversations",
    "shared_length",
    "to_anthropic",
    "to_anthropic_request",
    "to_openai",
]
