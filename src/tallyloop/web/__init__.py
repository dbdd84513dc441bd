"""The dashboard: web pages of a store's usage and transcripts. It needs the `ui` extra.

`server` listens, `access` checks each request, and `report_pages`, `session_pages` or `export`
answers it from `tallyloop.reports`. What those share is in `pages`. Only `deciding` ever writes to
the store, for the form that `call_page` receives.
"""

from tallyloop.web.server import serving

__all__ = ["serving"]
