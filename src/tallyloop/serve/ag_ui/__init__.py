"""The AG-UI protocol, which docs/reference/ag-ui.md describes."""

from tallyloop.serve.ag_ui.routes import ROUTES

__all__ = ["ROUTES"]
