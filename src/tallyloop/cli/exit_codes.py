"""The command's exit codes, which scripts rely on.

docs/reference/cli.md lists what leads to each.
"""

EXIT_DONE = 0
EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_STOPPED = 3  # The run is paused, or a limit stopped it.
EXIT_BLOCKED = 4  # A hook refused it, so trying again will not help.
EXIT_DIFFERS = 5  # A replay found a difference.
EXIT_INTERRUPTED = 130  # A shell reports the same for a process that Ctrl-C ended.
