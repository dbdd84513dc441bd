"""`GET /openapi.json`: the description of the native routes, made from their own types."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tallyloop import feed
from tallyloop.serve import health, native, shapes
from tallyloop.serve.caller import caller_of
from tallyloop.serve.decisions import Decision
from tallyloop.serve.problems import ErrorBody, JsonResponse

_JSON = "application/json"
_EVENT_STREAM = "text/event-stream"


class _Operation(NamedTuple):
    """The types that one route takes and gives."""

    answer: Any
    body: type | None = None
    query: type | None = None
    header: str | None = None
    status: int = 200


_OPERATIONS: dict[Callable[..., Any], _Operation] = {
    native.list_sessions: _Operation(shapes.Listing, query=shapes.ListQuery),
    native.read_session: _Operation(shapes.Conversation, query=shapes.SessionQuery),
    native.stream_events: _Operation(feed.Event, query=shapes.EventsQuery, header="Last-Event-ID"),
    native.send_message: _Operation(
        shapes.Submitted, shapes.NewMessage, header="Idempotency-Key", status=202
    ),
    native.decide: _Operation(shapes.Submitted, Decision),
    native.cancel: _Operation(shapes.Cancellation, shapes.Selection),
    native.resume: _Operation(shapes.Submitted, shapes.Selection),
    health.check_health: _Operation(shapes.Health),
}


async def read_description(request: Request) -> Response:
    await caller_of(request)
    return JsonResponse(_description())


@cache
def _description() -> dict[str, Any]:
    types: list[Any] = [ErrorBody]
    for operation in _OPERATIONS.values():
        types += [each for each in (operation.answer, operation.body) if each is not None]
    schemas, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schema_of = dict(zip(types, schemas, strict=True))
    paths = {}
    for route in (*native.ROUTES, *health.ROUTES):
        method = "get" if _OPERATIONS[route.endpoint].body is None else "post"
        paths[route.path] = {method: _describe(route, schema_of)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "tallyloop", "version": version("tallyloop")},
        "servers": [{"url": "."}],  # This is relative to the description, wherever it is mounted.
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(route: Route, schema_of: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    operation = _OPERATIONS[route.endpoint]

    def content(type: Any) -> dict[str, Any]:
        return {_EVENT_STREAM if type is feed.Event else _JSON: {"schema": schema_of[type]}}

    is_stream = operation.answer is feed.Event
    described: dict[str, Any] = {
        "operationId": route.name,
        "summary": inspect.getdoc(route.endpoint) or route.name,
        "parameters": _parameters(route, operation),
        "responses": {
            str(operation.status): {
                "description": "The schema is that of each event's data." if is_stream else "Done.",
                "content": content(operation.answer),
            },
            "default": {"description": "Refused or failed.", "content": content(ErrorBody)},
        },
    }
    if operation.body is not None:
        is_required = operation.body is not shapes.Selection
        described["requestBody"] = {"required": is_required, "content": content(operation.body)}
    return described


def _parameters(route: Route, operation: _Operation) -> list[dict[str, Any]]:
    text = {"type": "string"}
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": text}
        for name in route.param_convertors
    ]
    if operation.header is not None:
        parameters.append({"name": operation.header, "in": "header", "schema": text})
    if operation.query is not None:
        query = msgspec.json.schema(operation.query)["$defs"][operation.query.__name__]
        for name, schema in query["properties"].items():
            parameters.append({"name": name, "in": "query", "schema": schema})
    return parameters


ROUTES = [Route("/openapi.json", read_description)]
