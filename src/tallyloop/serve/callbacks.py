"""Calling the functions that an application gives to `create_app`."""

import inspect
from collections.abc import Callable
from typing import Any

from starlette.concurrency import run_in_threadpool


async def result_of(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a plain or async function, and return its result."""
    if inspect.iscoroutinefunction(function):
        result = function(*arguments)
    else:
        # A plain function may block, as when it asks a database.
        result = await run_in_threadpool(function, *arguments)
    if inspect.isawaitable(result):
        result = await result
    return result
