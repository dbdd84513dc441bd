"""Helpers for writing a front end, such as a command, a web page or an exporter.

tallyloop's own front ends use these and the other public names, and nothing else.
docs/guides/front-ends.md shows a whole one.
"""

from tallyloop.config.agent_file import AgentFile, read_agent_file
from tallyloop.core.errors import describe_error
from tallyloop.core.extras import describe_missing_extra
from tallyloop.core.history import check_well_formed
from tallyloop.core.limits import MAX_DOCUMENT_BYTES, MAX_TEXT_BYTES, require_seconds
from tallyloop.core.loopback import is_loopback
from tallyloop.core.messages import PromptPrefix, role_of
from tallyloop.core.protocols import spec_of
from tallyloop.core.text import (
    decode_text_file,
    escape_controls,
    escape_invisible,
    excerpt,
    join_fragments,
    list_names,
    require_name,
    without_surrogates,
)
from tallyloop.core.usage import to_usd, usd_text, utc_text
from tallyloop.core.view import is_input
from tallyloop.frontend.configs import check_documents, combine_sinks, models_of
from tallyloop.frontend.endpoints import Endpoint
from tallyloop.frontend.exposure import MIN_TOKEN_CHARS, check_exposure
from tallyloop.frontend.json_text import decode_json, encode_json
from tallyloop.frontend.runs import WITHHELD_URL, blocked_reason
from tallyloop.frontend.specs import absolute_spec, keys_optional, provider_of
from tallyloop.loop.checks import checked_input
from tallyloop.loop.documents.reading import read_documents
from tallyloop.loop.ids import new_id
from tallyloop.store.indexing.search import searchable

__all__ = [
    "MAX_DOCUMENT_BYTES",
    "MAX_TEXT_BYTES",
    "MIN_TOKEN_CHARS",
    "WITHHELD_URL",
    "AgentFile",
    "Endpoint",
    "PromptPrefix",
    "absolute_spec",
    "blocked_reason",
    "check_documents",
    "check_exposure",
    "check_well_formed",
    "checked_input",
    "combine_sinks",
    "decode_json",
    "decode_text_file",
    "describe_error",
    "describe_missing_extra",
    "encode_json",
    "escape_controls",
    "escape_invisible",
    "excerpt",
    "is_input",
    "is_loopback",
    "join_fragments",
    "keys_optional",
    "list_names",
    "models_of",
    "new_id",
    "provider_of",
    "read_agent_file",
    "read_documents",
    "require_name",
    "require_seconds",
    "role_of",
    "searchable",
    "spec_of",
    "to_usd",
    "usd_text",
    "utc_text",
    "without_surrogates",
]
