"""`tallyloop check` on the real model, in the real llama.cpp server."""

import asyncio

import pytest
from support import tallyloop_json

from tallyloop import open_model

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]  # The first may download the model.


def not_passed(report):
    return {row["name"]: row["status"] for row in report["checks"] if row["status"] != "pass"}


@pytest.mark.long
@pytest.mark.parametrize("spec", ["chat:m", "openai:m", "anthropic:m"])
async def test_check_passes_over_each_protocol_of_the_server(weights, spec):
    async with open_model("local") as local:
        flags = ["--model", spec, "--base-url", local.base_url, "--price", "0,0"]
        flags += ["--temperature", "0", "--timeout", "120"]
        report = await asyncio.to_thread(tallyloop_json, "check", *flags)
    assert not_passed(report) == {"image": "unsupported"}, report
    # llama.cpp enforces an output schema only over Chat Completions.
    allowed_fixes = [[]] if spec == "chat:m" else [[], ["--profile", "output_schema=never"]]
    assert report["ok"] and report["flags"] in allowed_fixes
    assert report["totals"]["estimated_calls"] == 0


def test_check_passes_on_the_bundled_model(weights):
    report = tallyloop_json("check", "--model", "local", "--timeout", "120")
    assert not_passed(report) == {"image": "unsupported", "price": "skipped"}, report
    assert report["ok"] and report["flags"] == []
