"""The AG-UI protocol, which docs/reference/ag-ui.md describes."""

from starlette.routing import BaseRoute, Route

from tallyloop.serve.ag_ui.route import run_agent

ROUTES: list[BaseRoute] = [Route("/ag-ui", run_agent, methods=["POST"])]
