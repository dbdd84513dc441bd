"""The helpers that `tallyloop.frontend` defines, and its page in the manual."""

import pytest
from support import ROOT

from tallyloop import AgentConfig, ConfigError, frontend
from tallyloop.frontend import Endpoint, absolute_spec, combine_sinks, models_of, provider_of
from tallyloop.testing import ScriptedModel


def test_the_manual_names_every_helper():
    manual = (ROOT / "docs" / "guides" / "front-ends.md").read_text("utf-8")
    assert [name for name in frontend.__all__ if f"`{name}`" not in manual] == []


def test_combined_sinks_get_each_event_in_order_even_if_one_raises():
    heard = []

    def failing(event):
        heard.append(("function", event))
        raise KeyError

    class Sink:
        def emit(self, event):
            heard.append(("object", event))

    with pytest.raises(KeyError):
        combine_sinks(failing, None, Sink())("event")
    assert heard == [("function", "event"), ("object", "event")]
    with pytest.raises(ConfigError):
        combine_sinks(3)


async def test_models_of_gives_a_plain_model_its_optional_members():
    class Plain:
        provider, name = "mine", "plain"

        async def generate(self, request, draft): ...

    spare = ScriptedModel([])
    plain, fallback = models_of(AgentConfig(Plain(), fallback=spare))
    await plain.aclose()
    assert (plain.name, plain.context_window, fallback) == ("plain", None, spare)
    assert models_of(AgentConfig()) == []
    with pytest.raises(ConfigError):
        models_of(AgentConfig("local"))


def test_provider_of_takes_any_spec():
    specs = [" OpenAI:gpt-5", "local", "unheard-of:a:b", ""]
    assert [provider_of(spec) for spec in specs] == ["openai", "local", "unheard-of", ""]


def test_only_the_spec_of_a_local_file_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.gguf").touch()
    assert absolute_spec("local:small.gguf") == f"local:{tmp_path / 'small.gguf'}"
    for spec in ("local", "local:owner/repo/small.gguf", "chat:small.gguf"):
        assert absolute_spec(spec) == spec
    with pytest.raises(ConfigError, match="no file absent.gguf"):
        absolute_spec("local:absent.gguf")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://127.0.0.1/v1", "http://127.0.0.1/v1"),
        ("http://me:pw@127.0.0.1/v1#x", "http://HIDDEN@127.0.0.1/v1"),
        ("http://:pw@127.0.0.1/v1", "http://HIDDEN@127.0.0.1/v1"),
        (
            "http://127.0.0.1/?k=a&api-version=7&b",
            "http://127.0.0.1/?k=HIDDEN&api-version=7&HIDDEN=",
        ),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert Endpoint.without_secrets(url) == shown


def test_an_endpoint_masks_any_long_part_of_a_secret_and_leaves_other_words(monkeypatch):
    monkeypatch.setenv("TALLYLOOP_API_KEY", "sk-0123456789abcdef")
    endpoint = Endpoint("chat:m", "http://127.0.0.1/v1?pin=tool&a=1")
    text = "sk-012345... ...89abcdef, (sk-0123456789abcdef) tool=1 tools sk-other"
    assert endpoint.mask(text) == "[hidden]... ...[hidden], ([hidden]) [hidden]=1 tools sk-other"
    assert endpoint.has_key and endpoint.key_variables == ("TALLYLOOP_API_KEY",)


@pytest.mark.parametrize(
    ("listing", "names"),
    [
        ({"data": [{"id": "a"}, {"id": 7}, "b"]}, ["a"]),
        ({"models": [{"name": "models/gemini-x"}]}, ["gemini-x"]),
        ([{"id": "a"}], ["a"]),
        ({"data": "none"}, []),
    ],
)
async def test_an_endpoint_lists_its_servers_models(serve, listing, names):
    provider = serve([], pages={"/v1/models": listing})
    assert await Endpoint("chat:m", provider.base_url).model_names() == names
