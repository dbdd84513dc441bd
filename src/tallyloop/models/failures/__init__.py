"""Turns a provider's error, whether an HTTP status or an event in a stream, into a `ModelError`.

`report.py` reads the error, whatever its shape. `classify.py` decides what it means, from the codes
and wordings in `catalogue.py`, `rejections.py` finds the setting that it rejects, and
`retry_after.py` how long it asks us to wait. `errors.py` builds the `ModelError` from all of those.
Other code reads that error's fields, and never its words.
"""

from tallyloop.models.failures.errors import MAX_QUOTED_CHARS, http_failure, stream_failure
from tallyloop.models.failures.report import is_error

__all__ = ["MAX_QUOTED_CHARS", "http_failure", "is_error", "stream_failure"]
