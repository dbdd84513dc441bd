"""The tutorial works as printed: its files are saved and its commands run, in order, in one shell.

A Python block is the file that its first line names. A text block is all that the shell block
before it prints, with `...` for anything.
"""

import os
import re
import signal
import subprocess
from contextlib import suppress

import pytest
from manual_rig import blocks_of, environment, is_only_parsed, matches

from tallyloop.testing import call
from website.pages import DOCS, navigation

END_OF_BLOCK = "-- end of block --"


def chapters():
    [tutorial] = [group["Tutorial"] for group in navigation() if "Tutorial" in group]
    return [DOCS / page for chapter in tutorial for page in chapter.values()]


def script_and_outputs():
    """Returns the whole tutorial as a shell script, and each command with the output shown."""
    script, outputs = [], []
    for block in (block for chapter in chapters() for block in blocks_of(chapter)):
        if block.language == "python":
            name = re.match(r"# (\w+\.py)\n", block.code)
            assert name, f"A Python block of {block.page.name} does not begin with `# NAME.py`."
            script.append(f"cat > {name[1]} <<'END_OF_FILE'\n{block.code}END_OF_FILE")
        elif block.language == "text":
            outputs[-1] = (outputs[-1][0], block.code)
        elif not is_only_parsed(block):
            assert block.language == "sh", f"The tutorial's test cannot run {block.language}."
            script.append(f"{block.code}echo '{END_OF_BLOCK}'")
            outputs.append((block.code, ""))
    return "\n".join(script), outputs


def test_what_counts_as_the_output_shown():
    assert matches("a ...\n...\nd\n", "a  b\nc\nd")
    assert not matches("a\n", "a\nb\n")
    assert not matches("a ... d\n", "a b c")
    assert not matches("", "a warning")


@pytest.mark.full
def test_the_tutorial_prints_what_it_shows(tmp_path, openai):
    provider = openai([call("look_up", order="A-1"), "Yes, on Monday."])  # for the last chapter
    script, outputs = script_and_outputs()
    log = tmp_path / "printed.log"
    folder = tmp_path / "desk"
    folder.mkdir()
    with log.open("w") as file:
        shell = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=folder,
            env=environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),  # A reader has none of ours.
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        shell.wait()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)  # A failure may have left the server running.
        shell.wait()
        print(log.read_text("utf-8"))
    for (command, shown), printed in zip(
        outputs, log.read_text("utf-8").split(END_OF_BLOCK), strict=False
    ):
        assert matches(shown, printed), f"{command}\nprinted:\n{printed}\nand not:\n{shown}"
    assert shell.returncode == 0
    assert len(provider.requests) == 2
