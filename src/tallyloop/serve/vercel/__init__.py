"""The Vercel AI SDK's UI message stream, which `useChat` speaks.

docs/reference/vercel.md describes it.
"""

from tallyloop.serve.vercel.routes import ROUTES

__all__ = ["ROUTES"]
