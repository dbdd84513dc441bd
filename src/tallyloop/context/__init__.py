"""The context policy, which keeps every request inside its model's context window.

Start at `ContextPolicy.admit` in `policy.py`. The loop calls it before every call to a model, and
it works through these steps:

1. `bounds.py` says how large the request may be.
2. `capping.py` cuts tool results that are too long.
3. `clearing.py` replaces old tool results with stubs, if the policy asks for that.
4. `compaction.py` replaces older rounds with a note, whose text comes from `notes.py`.
5. `cut_planner.py` shortens whatever is still too long, with the functions of `cutting.py`.
6. `overflow.py` refuses a request that cannot be made to fit.

`tokens.py` estimates the size of a text, and `margins.py` allows for that estimate's error.
`recall.py` is the tool with which a model reads what was cut from a result.

Tool search starts at `tool_search.py`, which chooses the tools of a request. `tool_catalogue.py`
has the search tool, `tool_index.py` ranks for it, and `tool_words.py` splits text into words.

The history is never changed. Each cut and compaction is a record in the journal, and what the model
sees is derived from those records. So a message has two numbers here: its `index` in the history,
and its `position` among the messages of the request.
"""
