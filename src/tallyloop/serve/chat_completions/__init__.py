"""The agent as a Chat Completions model.

`posted` reads a request, `placement` finds its submission, `answer` makes the text of its run, and
`routes` sends that in the shapes of `wire`. docs/reference/chat-completions.md states the rules.
"""

from tallyloop.serve.chat_completions.routes import ROUTES

__all__ = ["ROUTES"]
