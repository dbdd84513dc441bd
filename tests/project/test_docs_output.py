"""What the manual shows as output is what the product prints, apart from its figures.

The tutorial's output is compared in test_tutorial.py, and the demo's in models/test_local.py.
"""

import re
import shlex
from types import SimpleNamespace

import pytest
from check_rig import PAGES, well_behaved
from cli_rig import command
from manual_blocks import block_with
from manual_rig import is_excerpt, run_block
from store_rig import execute, restored
from support import ROOT

from tallyloop import Price, Session, Usage
from tallyloop.context.recall import stub
from tallyloop.testing import HttpError, Reply, ScriptedModel, call

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_console(block, code=0):
    """Runs the command on a block's first line, and compares its output with the other lines."""
    line, _, shown = block.partition("\n")
    printed = command(*shlex.split(line.removeprefix("$ tallyloop ")), code=code).out
    assert is_excerpt(shown, printed), printed


def test_what_counts_as_an_excerpt():
    assert is_excerpt("kill -9 6781\n...\nPaid $1,204.50.", "A\nkill -9 12\nB\nPaid $3.\nC")
    assert not is_excerpt("Paid 250 dollars.", "Paid 250 euros.")
    assert not is_excerpt("a\nc", "a\nb\nc")


def test_audit_of_a_damaged_record():
    for id in ("billing", "support"):
        for _ in range(2):
            Session(ScriptedModel(["Hello."]), id=id, store="agent.db").ask_sync("Hi.")
    owner = "(SELECT key FROM sessions WHERE id = 'billing')"
    execute("agent.db", f"UPDATE journal SET record = 'x' WHERE seq = 5 AND session = {owner}")
    check_console(block_with("$ tallyloop audit"), code=1)


def test_upgrade_of_a_released_store():
    with restored(1, "agents.db"):
        pass
    check_console(block_with("$ tallyloop upgrade"))


def test_explain_of_a_cache_miss():
    price = Price(3, 15, cache_read="0.30")
    model = ScriptedModel(lambda request: Reply("Hello.", usage=Usage(8000, 2)), price=price)
    for system in ("It is 09:14.", "It is 09:15."):
        Session(model, id="s", system=system).ask_sync("Hello.")
    printed = command("explain", "s").out
    assert is_excerpt(block_with("missed the prompt cache"), printed), printed


def test_the_line_for_a_cleared_result():
    assert block_with("old result was cleared") == stub(14) + "\n"


def test_check_of_a_url_that_lacks_its_version(serve):
    def only_under_v1(seen):
        return well_behaved(seen) if seen.path.startswith("/v1/") else HttpError(404, "Not Found")

    url = serve(only_under_v1, pages=PAGES).base_url.removesuffix("/v1")
    printed = command("check", "--model", "chat:m", "--base-url", url, code=1).out
    assert is_excerpt(block_with("reply: fail"), printed), printed


def test_replay_of_a_call_that_now_needs_approval(tmp_path, request):
    program = block_with("config.replace(tools=[careful])")
    printed = run_block("python", program, ROOT / "examples", tmp_path, request)
    assert printed.strip() == block_with("Session ticket-7 differs.").strip()


def test_whatif_with_fewer_results(serve):
    def read(page: int) -> str:
        return f"Page {page}. " + "word " * 2000

    def reply(seen):
        size = len(seen.body) // 4
        usage = Usage(size, 40, cache_read_tokens=max(size - 3000, 0))
        if seen.number > 20:
            return Reply("Done.", usage=usage)
        return Reply(calls=[call("read", page=seen.number)], usage=usage)

    Session(serve(reply).model("openai:gpt-5"), tools=[read]).ask_sync("Read it all.")
    printed = command("whatif", "--keep-results", "1").out
    assert is_excerpt(block_with("predicted  change"), printed), printed


def test_the_simulations_report_of_a_violation():
    """Only a planted bug gives a real one, so this checks the report's form."""
    from simulation.__main__ import _failure

    shown = block_with("Violation of R2")
    problem = re.search("Violation of R2: (.*)", shown)[1]
    trace = shown.partition("\n\n")[0].splitlines()
    result = SimpleNamespace(seed=27, plan="", trace=trace, violation=("R2", None, problem))
    assert _failure(result, len(trace)).endswith(shown.rstrip())
