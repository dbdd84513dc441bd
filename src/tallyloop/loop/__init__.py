"""The loop: it performs the effect that the state asks for, and records what came of it.

One request goes through these modules, in this order:

- `agent` takes the input and starts the run, and `stepper` is the loop itself.
- `generation` gets one reply, with the help of `preparing`, `call`, `replies` and `retries`.
- `batch` runs the reply's tool calls, with the help of `batch_plan` and `tool_run`.

All of them write to the `journal`, and find what they share on the `runtime`. The other modules are
features that those call, such as budgets, hooks, documents and sub-agents.
"""
