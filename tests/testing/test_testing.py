"""The stand-ins must not let a wrong script pass."""

import aiohttp
import pytest
from support import ask, make_agent

from tallyloop import AgentInteractionError
from tallyloop.testing import FakeProvider, HttpError, Reply


def test_an_unknown_fault_is_refused():
    with pytest.raises(ValueError, match="'rest'"):
        Reply(fault="rest")


@pytest.mark.parametrize(
    ("script", "error"), [([ValueError()], TypeError), (lambda _: 1 / 0, ZeroDivisionError)]
)
async def test_a_broken_script_fails_the_test_that_serves_it(script, error):
    with (
        pytest.raises(error),
        FakeProvider(script) as provider,
        pytest.raises(AgentInteractionError),
    ):
        await ask(make_agent(provider.model()))
    assert len(provider.requests) == 1


async def test_the_scripted_model_points_http_steps_to_the_provider():
    with pytest.raises(AgentInteractionError, match="Use FakeProvider"):
        await ask(make_agent([HttpError(503)]))


@pytest.mark.parametrize("fault", ["cut", "reset", "garbage", "error"])
@pytest.mark.parametrize("after", [-3, -2, -1])
async def test_both_stand_ins_agree_on_what_a_fault_does(serve, fault, after):
    script = [Reply("a", fault=fault, after=after), "b"]
    ends = []
    for agent in (make_agent(script), make_agent(serve(script).model())):
        ends.append(((await ask(agent)).text, [(r.status, r.source) for r in agent.events.rows]))
    assert ends[0] == ends[1]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("messages", {"max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}),
        ("responses", {"input": "Hello"}),
        ("responses", {"input": [{"role": "user", "content": "Hello"}]}),
    ],
)
async def test_the_provider_takes_the_short_forms_that_other_clients_send(serve, path, body):
    url = f"{serve(['Welcome']).base_url}/{path}"
    async with aiohttp.request("POST", url, json={"model": "m", "stream": True, **body}) as reply:
        assert reply.status == 200
        assert "Welcome" in await reply.text()
