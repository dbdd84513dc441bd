"""The `tallyloop` command. It uses only the library's public names.

`main` is the entry point, and `commands/NAME.py` defines `tallyloop NAME`. The other modules are
what several commands share:

- Reading the command line: `flags`, and `text_input` for prompts and results.
- From flags to a session: `options` is what a session remembers of them, `configuration` applies
  them to the agent file's `AgentConfig`, and `session_setup` opens the session.
- Running it: `local_run` in this process, `queue_client` on workers, and `chat_loop` line by line.
- Running many: `serving` is what `worker` and `serve` share, on `temporal_queue` or `http_server`.
- Paused runs: `pending` describes the calls that wait, `approval_prompt` asks about them, and
  `decisions` records the answers.
- `checking`: the probes of `tallyloop check`, and its search for the setting that fixes each.
- Output: `progress` during a run, `run_report` and `outcomes` after it, and `terminal` and `tables`
  for all.

`tallyloop --help` imports every command, so a package that is slow to import is imported inside
the function that needs it.
"""
