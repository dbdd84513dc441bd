"""The executors that run an agent's tools.

`toolbox.py` joins functions and other executors into one set of tools, and `function_tool.py` runs
one function. For a function:

1. `options.py` has what `@tool` was told about it.
2. `signature.py` derives its JSON schema and validates a call's arguments. It reads types with
   `annotations.py` and `context_parameters.py`, and descriptions with `descriptions.py`.
3. `threads.py` runs it in a thread, unless it is async.
4. `results.py` turns its return value into what the model reads, with `plain_data.py`.

`mcp/` offers the tools of MCP servers, and `workspace/` has the file tools and the shell.
`answers/` does for the type of a structured answer what `signature.py` does for a function.
"""
