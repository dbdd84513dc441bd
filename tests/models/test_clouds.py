"""Bedrock, Vertex AI and Azure: addresses, the clouds' own libraries, and their models' ids."""

import json
import logging
import random
import subprocess
import sys
import time
from contextlib import nullcontext
from decimal import Decimal
from itertools import pairwise

import pytest
from check_rig import check, run_check, well_behaved
from cli_rig import command
from cloud_rig import (
    ACCESS_KEY,
    SECRET_KEY,
    SESSION_TOKEN,
    SignedBedrock,
    google_tokens,
    service_account,
)
from msgspec.structs import astuple
from support import ask, make_agent, sse, typed
from yarl import URL

from tallyloop import ConfigError, ErrorKind, ModelError, Session, Usage, open_model
from tallyloop.core.usage import Served
from tallyloop.frontend import Endpoint
from tallyloop.models.access import find_access
from tallyloop.models.http.secrets import KeyMasker
from tallyloop.models.request_url import request_url
from tallyloop.models.spec import resolve_spec
from tallyloop.testing import HttpError, Raw, call

SONNET = "anthropic.claude-sonnet-4-5-20250929-v1:0"
ARN = "arn:aws:bedrock:eu-west-3:000000000000"
APPLICATION = f"{ARN}:application-inference-profile/abc123"
CLAUDE = "vertex:claude-sonnet-4-5@20250929"
GEMINI = "vertex:gemini-2.5-flash"


def address(spec, base_url=None, **options):
    """Where a model would post. No model is opened, so nothing can be sent."""
    provider, name = resolve_spec(spec)
    access = find_access(provider, name, base_url, api_key="made-up", **options)
    return str(request_url(access.url, provider, name, access.project, access.location))


@pytest.fixture
def environment(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.fixture
def bedrock(environment):
    environment(
        AWS_ACCESS_KEY_ID=ACCESS_KEY, AWS_SECRET_ACCESS_KEY=SECRET_KEY, AWS_REGION="us-west-2"
    )
    with SignedBedrock(well_behaved) as server:
        yield server


@pytest.fixture
def google(tmp_path, environment):
    with google_tokens() as tokens:
        environment(GOOGLE_APPLICATION_CREDENTIALS=service_account(tmp_path / "sa.json", tokens))
        yield tokens


@pytest.fixture
def entra(monkeypatch):
    """Puts a stub in the place of azure-identity's search for credentials."""
    import azure.identity
    from azure.core.credentials import AccessToken

    class Stub:
        scopes = []

        def get_token(self, *scopes, **_):
            self.scopes.append(scopes)
            return AccessToken(f"made-up-entra-{len(self.scopes)}", int(time.time()) + 3600)

    monkeypatch.setattr(azure.identity, "DefaultAzureCredential", lambda: nullcontext(Stub()))
    return Stub


# Bedrock


@pytest.mark.parametrize("token", [None, SESSION_TOKEN])
@pytest.mark.parametrize(
    ("name", "segment", "region"),
    [
        (f"us.{SONNET}", "us.anthropic.claude-sonnet-4-5-20250929-v1%3A0", "us-west-2"),
        (APPLICATION, APPLICATION.replace(":", "%3A").replace("/", "%2F"), "eu-west-3"),
    ],
)
async def test_the_signature_fits_the_bytes_that_arrive(
    bedrock, environment, caplog, name, segment, region, token
):
    caplog.set_level(logging.DEBUG)
    if token:
        environment(AWS_SESSION_TOKEN=token)
    model = open_model(f"bedrock:{name}", base_url=bedrock.base_url, extra_headers={"X-A": "b  c"})
    assert (await ask(make_agent(model), "Grüße")).text
    [(target, key, scope)] = bedrock.signed
    assert (target, key) == (f"/v1/model/{segment}/converse-stream", ACCESS_KEY)
    assert scope.endswith(f"/{region}/bedrock/aws4_request") and bedrock.gets == []
    assert bedrock.requests[0].headers.get("X-Amz-Security-Token") == token
    assert SESSION_TOKEN not in caplog.text and SECRET_KEY not in caplog.text


async def test_the_signature_covers_a_large_body_and_a_gateways_path_and_query(bedrock):
    model = open_model("bedrock:m", base_url=f"{bedrock.base_url}/a%20b?z=1&team=a:b/c")
    await ask(make_agent(model), "word " * 220_000)
    assert bedrock.signed[0][0].startswith("/v1/a%20b/model/m/converse-stream?z=1&team=")


async def test_a_wrong_signature_is_turned_away_without_showing_the_keys(bedrock, environment):
    environment(AWS_SESSION_TOKEN=SESSION_TOKEN)
    bedrock.secret = "another"
    with pytest.raises(ModelError, match=r"for \[hidden\] .*token:\[hidden\].*aws sso") as raised:
        await ask(make_agent(open_model("bedrock:m", base_url=bedrock.base_url)))
    assert raised.value.kind is ErrorKind.AUTH and len(bedrock.requests) == 2


async def test_a_profiles_keys_are_read_again_when_they_are_rejected(tmp_path, environment):
    file = tmp_path / "credentials"
    environment(AWS_SHARED_CREDENTIALS_FILE=file, AWS_PROFILE="work")
    with SignedBedrock(lambda _: "ok") as server:
        for secret in ("first-secret", "rotated-secret"):
            server.secret = secret
            file.write_text(
                f"[work]\nregion = ca-central-1\naws_access_key_id = {ACCESS_KEY}\n"
                f"aws_secret_access_key = {secret}\n"
            )
            await ask(make_agent(open_model("bedrock:m", base_url=server.base_url)))
    assert len(server.requests) == 3 and "/ca-central-1/" in server.signed[1][2]


async def test_a_bearer_key_with_a_base_url_needs_no_region(serve, environment):
    environment(AWS_BEARER_TOKEN_BEDROCK="made-up", AWS_ACCESS_KEY_ID=ACCESS_KEY)
    provider = serve(["ok"])
    await ask(make_agent(open_model("bedrock:m", base_url=provider.base_url)))
    assert provider.requests[0].headers["Authorization"] == "Bearer made-up"


@pytest.mark.parametrize(
    ("options", "effort"),
    [({}, "high"), ({"max_output_tokens": 2000}, "medium"), ({"temperature": 0}, "medium")],
)
async def test_novas_highest_effort_is_not_sent_with_a_cap_or_temperature(serve, options, effort):
    provider = serve(["ok"])
    model = provider.model("bedrock:us.amazon.nova-2-lite-v1:0", effort="high", **options)
    await ask(make_agent(model))
    body = provider.requests[0].json
    assert body["additionalModelRequestFields"]["reasoningConfig"]["maxReasoningEffort"] == effort
    assert list(body.get("inferenceConfig", {}).values()) == list(options.values())


def test_a_bedrock_key_is_masked_but_not_the_host_that_begins_like_it(environment):
    key = "bedrock-api-key-madeUp0123456789"
    environment(AWS_BEARER_TOKEN_BEDROCK=key, AWS_REGION="us-east-1")
    url = address("bedrock:m")
    masker = KeyMasker(URL(url), {"authorization": f"Bearer {key}"}, "Authorization")
    for mask in (masker.mask, Endpoint("bedrock:m").mask):  # Neither sends anything.
        assert mask(f"{url}: {key} is wrong") == f"{url}: [hidden] is wrong"


def test_each_source_of_a_region_overrides_those_before_it(tmp_path, environment):
    def region(spec="bedrock:m", **options):
        return address(spec, **options).split(".")[1]

    with pytest.raises(ConfigError, match="Set AWS_REGION"):
        region()
    config = tmp_path / "config"
    config.write_text("[default]\nregion=us-east-2\ns3 =\n  a = b\n[profile b]\nregion=sa-east-1")
    environment(AWS_CONFIG_FILE=config)
    assert region() == "us-east-2"
    environment(AWS_PROFILE="b")
    assert region() == "sa-east-1"
    environment(AWS_DEFAULT_REGION="eu-north-1")
    assert region() == "eu-north-1"
    environment(AWS_REGION="us-west-1")
    assert region() == "us-west-1"
    assert region(f"bedrock:{APPLICATION}") == "eu-west-3"
    assert region(f"bedrock:{APPLICATION}", region="ap-south-1") == "ap-south-1"


def test_a_region_is_read_from_a_configuration_that_windows_saved(tmp_path, environment):
    (tmp_path / "config").write_bytes("[default]\r\nregion=us-east-2\r\n".encode("utf-8-sig"))
    environment(AWS_CONFIG_FILE=tmp_path / "config")
    assert ".us-east-2." in address("bedrock:m")


def test_a_configuration_that_cannot_be_parsed_is_not_quoted(tmp_path, environment):
    (tmp_path / "config").write_text(SECRET_KEY)
    environment(AWS_CONFIG_FILE=tmp_path / "config")
    with pytest.raises(ConfigError, match="cannot be parsed") as raised:
        address("bedrock:m")
    assert SECRET_KEY not in str(raised.value)


@pytest.mark.parametrize("region", ["us-east-1", "us-gov-west-1", "cn-north-1", "eusc-de-east-1"])
def test_the_address_is_the_one_that_botocore_resolves(region):
    from botocore.loaders import Loader

    partitions = Loader().load_data("partitions")["partitions"]
    [domain] = [each["outputs"]["dnsSuffix"] for each in partitions if region in each["regions"]]
    expected = f"https://bedrock-runtime.{region}.{domain}/model/a%3A0/converse-stream"
    assert address("bedrock:a:0", region=region) == expected


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("bedrock:m", {"region": "host.example/"}),
        ("bedrock:arn:aws:bedrock:host.example#:0:x/y", {}),
        (GEMINI, {"location": "host.example/", "project": "p"}),
        (GEMINI, {"project": "../other"}),
    ],
)
def test_a_region_location_or_project_cannot_change_the_address(spec, options):
    with pytest.raises(ConfigError, match="is no (AWS|Google Cloud)"):
        address(spec, **options)


# Vertex AI


def vertex_cases(recorded):
    paths = sorted((recorded.parent / "recorded-more" / "vertex").glob("*.json"))
    assert len(paths) >= 8
    return [(json.loads(p.read_bytes()), p.with_suffix(".sse").read_bytes()) for p in paths]


async def test_every_vertex_stream_decodes_whole_and_split(recorded, serve):
    rng, steps = random.Random(1), []
    provider = serve(lambda _: steps.pop())
    for case, body in vertex_cases(recorded):
        model = provider.model(f"vertex:{case['model']}", project="p")
        for pieces in (0, 1, 20, 200):
            cuts = sorted(rng.sample(range(1, len(body)), pieces))
            steps.append(Raw([body[start:end] for start, end in pairwise([0, *cuts, len(body)])]))
            agent = make_agent(model)
            await agent.append_input("go")
            agent.start_run()
            await agent.step()
            [row], reply = agent.events.rows, agent.history[1]
            counts = ("input", "output", "cache_read", "cache_write", "reasoning")
            assert case["expect"] == {
                "text": reply.text,
                "tool_calls": [
                    {"name": c.name, "arguments": c.arguments} for c in reply.tool_calls
                ],
                "stop": reply.stop,
                "usage": dict(zip(counts, astuple(row.usage), strict=False)),
            }
            assert row.source == "provider" and row.cost and model.profile.context_window
        version = provider.requests[-1].json.get("anthropic_version")
        assert version == case["request"].get("anthropic_version")


def test_every_vertex_recording_has_the_address_that_we_would_use(recorded):
    for case, _ in vertex_cases(recorded):
        _, _, _, project, _, location, *_ = case["path"].split("/")
        ours = address(f"vertex:{case['model']}", project=project, location=location)
        assert ours == f"https://{case['host']}{case['path']}"


async def test_claude_writes_text_on_vertex(serve):
    usage = {"input_tokens": 9, "cache_read_input_tokens": 100, "output_tokens": 1}
    message = {"id": "msg_vrtx_01", "model": "claude-sonnet-4-5-20250929", "usage": usage}
    stream = sse(
        typed("message_start", message=message),
        typed("ping"),
        typed("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        typed("content_block_delta", index=0, delta={"type": "text_delta", "text": "Olá, "}),
        typed("content_block_delta", index=0, delta={"type": "text_delta", "text": "mundo."}),
        typed("content_block_stop", index=0),
        typed("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 6}),
        typed("message_stop"),
    )
    provider = serve([Raw(stream)])
    agent = make_agent(provider.model(CLAUDE, api_key="made-up", project="p", location="eu"))
    assert (await ask(agent)).text == "Olá, mundo."
    [seen], [row] = provider.requests, agent.events.rows
    assert (row.provider, row.usage) == ("vertex", Usage(109, 6, cache_read_tokens=100))
    assert seen.path == (
        "/v1/projects/p/locations/eu/publishers/anthropic/models/"
        "claude-sonnet-4-5@20250929:streamRawPredict"
    )
    assert seen.json["anthropic_version"] == "vertex-2023-10-16" and provider.gets == []
    assert not {"model", "cache_control"} & set(seen.json) and b"cache_control" in seen.body
    assert "anthropic-version" not in seen.headers


@pytest.mark.parametrize(
    ("location", "host"),
    [
        ("global", "aiplatform"),
        ("us", "aiplatform.us.rep"),
        ("eu", "aiplatform.eu.rep"),
        ("europe-west4", "europe-west4-aiplatform"),
    ],
)
def test_each_kind_of_location_has_its_host(location, host):
    expected = f"https://{host}.googleapis.com/v1/projects/p/locations/{location}/"
    assert address(CLAUDE, project="p", location=location).startswith(expected)


def test_the_project_and_location_come_from_the_usual_variables(serve, environment):
    with pytest.raises(ConfigError, match="Set GOOGLE_CLOUD_PROJECT"):
        address(GEMINI)
    url = serve([]).base_url
    assert address(GEMINI, base_url=url).startswith(f"{url}/publishers/google/")
    environment(GOOGLE_CLOUD_PROJECT="a")
    assert "/v1beta1/projects/a/locations/global/" in address(GEMINI, base_url=url[:-3])
    environment(GOOGLE_CLOUD_LOCATION="us", ANTHROPIC_VERTEX_PROJECT_ID="b", CLOUD_ML_REGION="eu")
    assert "/projects/a/locations/us/" in address(GEMINI)
    assert "/projects/b/locations/eu/" in address(CLAUDE)
    assert "/projects/c/locations/eu/" in address(GEMINI, project="c", location="eu")
    whole = f"{url}/projects/d/locations/us"
    assert address(GEMINI, base_url=whole).startswith(f"{whole}/publishers/")


def test_the_profiles_have_vertexs_own_hosted_tools(serve):
    provider = serve([])
    assert provider.model(CLAUDE).profile.hosted_tools == ("web_search",)
    assert provider.model(GEMINI).profile.search_options == ("blocked_domains",)


def bearers(provider):
    return [seen.headers["Authorization"].removeprefix("Bearer ") for seen in provider.requests]


@pytest.mark.parametrize(("lifetime", "second"), [(3600, 1), (100, 2)])
async def test_google_auth_refreshes_before_expiry(serve, google, caplog, lifetime, second):
    caplog.set_level(logging.DEBUG)
    google.lifetime, provider = lifetime, serve(lambda _: "ok")
    for spec in (GEMINI, CLAUDE):  # Models that are opened apart share the token.
        await ask(make_agent(open_model(spec, base_url=provider.base_url)))
    assert bearers(provider) == ["ya29.made-up-1", f"ya29.made-up-{second}"]
    assert all("/projects/own-project/locations/global/" in r.path for r in provider.requests)
    assert "ya29" not in caplog.text


async def test_google_auth_refreshes_after_a_401(serve, google, environment):
    environment(GOOGLE_CLOUD_QUOTA_PROJECT="payer")
    provider = serve([HttpError(401), call("echo"), "ok"])
    await ask(make_agent(open_model(GEMINI, base_url=provider.base_url, project="given")))
    assert bearers(provider) == ["ya29.made-up-1", "ya29.made-up-2", "ya29.made-up-2"]
    last = provider.requests[-1]
    assert "/projects/given/" in last.path and last.headers["x-goog-user-project"] == "payer"


async def test_a_refused_refresh_names_the_step_and_quotes_nothing(serve, google):
    google.error, provider = "invalid_grant", serve([])
    session = Session(open_model(GEMINI, base_url=provider.base_url), store=":memory:")
    with pytest.raises(ModelError, match=r"\(RefreshError\).*gcloud auth") as raised:
        await session.ask("go")
    assert google.forms[0]["assertion"][0][:20] not in str(raised.value)
    assert provider.requests == await session.calls() == []


# Azure


async def test_azure_identitys_token_provider_is_a_token_function(serve, entra):
    from azure.identity import get_bearer_token_provider

    provider = serve([call("echo"), "ok"])
    function = get_bearer_token_provider(entra(), "https://ai.azure.com/.default")
    await ask(make_agent(provider.model("azure:gpt-5", api_key=function)))
    assert bearers(provider) == ["made-up-entra-1"] * 2
    assert "api-key" not in provider.requests[0].headers


async def test_azure_signs_in_with_entra_unless_it_has_a_key(serve, entra, environment):
    environment(AZURE_TOKEN_CREDENTIALS="EnvironmentCredential")
    provider = serve([call("echo"), HttpError(401), "ok", "ok"])
    await ask(make_agent(provider.model("azure:gpt-5")))
    assert bearers(provider) == ["made-up-entra-1", "made-up-entra-1", "made-up-entra-2"]
    assert entra.scopes == [("https://ai.azure.com/.default",)] * 2
    environment(AZURE_OPENAI_API_KEY="made-up")
    await ask(make_agent(provider.model("azure:gpt-5")))
    headers = provider.requests[-1].headers
    assert headers["api-key"] == "made-up" and "Authorization" not in headers


@pytest.mark.parametrize(
    ("url", "library"),
    [
        ("https://a.openai.azure.com/openai/v1", "azure-identity"),
        ("https://a.services.ai.azure.com/openai/v1", "azure-identity"),
        ("https://a.openai.azure.com/openai/v1?api-key=made-up", None),
        ("http://a.openai.azure.com/openai/v1", None),
        ("https://a.openai.azure.com.example/v1", None),
    ],
)
def test_only_azures_own_hosts_get_an_entra_token_unasked(url, library):
    source = find_access(*resolve_spec("azure:m"), url).credentials  # It is never asked.
    assert (source and source.name) == library


# Which servers get a cloud's credentials


@pytest.mark.parametrize(
    ("spec", "variable"), [("bedrock:m", "AWS_PROFILE"), (GEMINI, "GOOGLE_APPLICATION_CREDENTIALS")]
)
def test_credentials_are_not_searched_for_on_behalf_of_a_local_or_plain_server(
    monkeypatch, environment, spec, variable
):
    def signs_in(url, **options):
        """No model is opened and the source is never asked, so nothing is sent."""
        return find_access(*resolve_spec(spec), url, **options).credentials is not None

    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG"):
        monkeypatch.delenv(name)
    environment(AWS_REGION="us-east-1")
    urls = ["http://127.0.0.1/v1", "https://localhost/v1", "https://[::1]/v1", "http://a.example"]
    assert not any(map(signs_in, urls))
    assert signs_in(None) and signs_in("https://a.example")
    assert not signs_in("https://a.example", auth_header="X-Pass", extra_headers=["x-pass"])
    environment(**{variable: "made-up"})
    assert all(map(signs_in, urls[:-1]))
    assert signs_in(urls[-1]) == spec.startswith("bedrock")  # A signature is no bearer token.


# Ids


@pytest.mark.parametrize(
    ("spec", "window", "cap", "rate"),
    [
        (f"bedrock:{SONNET}", 200_000, 64_000, "3.3"),
        (f"bedrock:eu.{SONNET}", 200_000, 64_000, "3.3"),
        (f"bedrock:jp.{SONNET}", 200_000, 64_000, "3.3"),
        (f"bedrock:global.{SONNET}", 200_000, 64_000, "3"),
        (f"bedrock:{ARN}:inference-profile/global.{SONNET}", 200_000, 64_000, "3"),
        (f"bedrock:arn:aws:bedrock:us-east-1::foundation-model/{SONNET}", 200_000, 64_000, "3.3"),
        ("bedrock:apac.anthropic.claude-sonnet-4-20250514-v1:0", 200_000, 64_000, "3"),
        ("bedrock:us-gov.anthropic.claude-3-haiku-20240307-v1:0", 200_000, 4096, "0.25"),
        ("bedrock:us.meta.llama3-3-70b-instruct-v1:0", 128_000, ..., "0.72"),
        ("bedrock:eu.amazon.nova-pro-v1:0", 300_000, ..., "0.8"),
        ("bedrock:acme.unheard-of-v1:0", None, None, None),
        (f"bedrock:{ARN}:custom-model/amazon.nova-pro-v1:0:300k/abc123", None, None, None),
        (CLAUDE, 200_000, 64_000, "3"),
        ("vertex:claude-opus-4@20250514", 200_000, 32_000, "15"),
        ("vertex:claude-3-5-sonnet-v2@20241022", 200_000, 8192, "3"),
        ("vertex:claude-sonnet-5@default", 1_000_000, 128_000, "2"),
        (GEMINI, 1_048_576, 65_536, "0.3"),
        (f"{GEMINI}@default", 1_048_576, 65_536, "0.3"),
        ("vertex:unheard-of", None, None, None),
    ],
)
async def test_a_cloud_id_finds_its_profile_and_price(serve, spec, window, cap, rate):
    provider = serve([])
    model = provider.model(spec)
    await model.find_window()
    assert model.profile.context_window == window and provider.gets == []
    assert cap in (..., model.profile.max_output_tokens)
    assert model.cost(Usage(1000)) == (rate and Decimal(rate) / 1000)


@pytest.mark.parametrize(
    ("name", "served", "factor"),
    [
        ("claude-sonnet-4-5@20250929", "claude-sonnet-4-5-20250929", "1.1"),
        ("claude-haiku-4-5@20251001", "claude-haiku-4-5-20251001", "1.1"),
        ("claude-sonnet-5", "claude-sonnet-5", "1.1"),
        ("claude-opus-4-1@20250805", "claude-opus-4-1-20250805", "1"),
        ("claude-opus-4@20250514", "claude-opus-4-20250514", "1"),
        ("claude-3-5-haiku@20241022", "claude-3-5-haiku-20241022", "1"),
        ("gemini-2.5-flash", "gemini-2.5-flash", "1"),
    ],
)
def test_claude_from_4_5_costs_more_outside_vertexs_global_location(serve, name, served, factor):
    def costs(path="", **options):
        model = open_model(f"vertex:{name}", base_url=url + path, api_key="made-up", **options)
        usage = Usage(1000, 100, cache_read_tokens=300)
        return [model.cost_as_served(usage, {}, Served(served)), model.highest_cost(1000, 100)]

    url = serve([]).base_url
    regional = [cost * Decimal(factor) for cost in costs(project="p")]
    assert costs(project="p", location="eu") == regional
    assert costs("/projects/p/locations/us-east5") == regional


def test_vertex_keeps_the_price_of_a_model_that_the_gemini_api_reroutes(serve):
    model = serve([]).model("vertex:gemini-2.5-pro")
    assert model.cost(Usage(1000, 1000)) == Decimal("0.01125")


@pytest.mark.parametrize(
    ("tier", "factor"), [("priority", "1.75"), ("flex", "0.5"), ("default", "1")]
)
def test_bedrocks_tiers_have_their_prices(serve, tier, factor):
    provider, spec = serve([]), "bedrock:openai.gpt-oss-120b-1:0"
    usual, usage = provider.model(spec), Usage(1000, 100)
    expected = usual.cost(usage) * Decimal(factor)
    asked = provider.model(spec, extra_body={"serviceTier": {"type": tier}})
    assert asked.highest_cost(1000, 100) == max(expected, usual.cost(usage))
    assert usual.cost_as_served(usage, {}, Served(service_tier=tier)) == expected


async def test_an_application_inference_profile_needs_its_base_model(serve, caplog):
    provider, spec = serve([]), f"bedrock:{APPLICATION}4"
    known = provider.model(spec, base_model=f"us.{SONNET}")
    assert known.cost(Usage(1000)) == Decimal("0.0033") and not caplog.text
    assert known.profile == provider.model(f"bedrock:us.{SONNET}").profile
    unknown = provider.model(spec)
    assert unknown.cost(Usage(1000)) is await unknown.find_window() is None
    assert "base_model=" in caplog.text


async def test_every_recorded_bedrock_id_has_the_price_that_aws_lists(recorded, serve):
    import genai_prices

    lines = (recorded.parent / "recorded-more" / "converse-requests.jsonl").read_text().splitlines()
    provider, priced = serve([]), 0
    for case in {case["model"]: case for case in map(json.loads, lines)}.values():
        model = provider.model(f"bedrock:{case['model']}")
        path = model._transport._url.raw_path
        assert path == f"/v1{case['path'].replace(':', '%3A')}-stream"
        usage = genai_prices.Usage(input_tokens=1000, output_tokens=100)
        try:
            listed = genai_prices.calc_price(usage, case["model"], provider_id="aws")
        except LookupError:
            assert model.cost(Usage(1000, 100)) is None
            continue
        priced += 1
        await model.find_window()
        assert model.cost(Usage(1000, 100)) == listed.total_price
        assert model.profile.context_window == listed.model.context_window
    assert priced >= 12


# The command, and the extras


def test_check_passes_on_each_cloud(serve, bedrock, google, entra, environment):
    environment(AZURE_TOKEN_CREDENTIALS="EnvironmentCredential")
    other = serve(well_behaved)
    for provider, spec, library in (
        (bedrock, f"bedrock:us.{SONNET}", "botocore"),
        (other, CLAUDE, "google-auth"),
        (other, GEMINI, "google-auth"),
        (other, "azure:gpt-4.1", "azure-identity"),
    ):
        checked = check(provider, model=spec)
        assert checked.having("fail", "unknown") == [], spec
        assert library in checked.rows["key"]["detail"]
        assert provider.gets == [] or library == "azure-identity"


def test_run_answers_on_bedrock_and_vertex(serve, bedrock, google):
    for provider, spec in ((bedrock, f"bedrock:us.{SONNET}"), (serve(well_behaved), CLAUDE)):
        done = command("run", "--model", spec, "--base-url", provider.base_url, "Count.")
        assert "1, 2, 3" in done.out


def test_check_diagnoses_what_is_missing(serve, tmp_path, environment, monkeypatch):
    def key_row(spec):
        row = check(provider, model=spec, code=1).rows["key"]
        assert row["status"] == "fail"
        return row["detail"]

    provider = serve([])
    unsigned = check(serve(lambda _: HttpError(403)), model="bedrock:m", code=1).rows["key"]
    assert "AWS_REGION to sign" in json.dumps(unsigned)
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
        done = run_check("--model", "bedrock:m", "--base-url", provider.base_url, code=2)
    assert "Set AWS_REGION" in done.err
    environment(AWS_REGION="us-east-1", GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "none.json")
    assert "No AWS credentials were found. Set AWS_BEARER_TOKEN_BEDROCK" in key_row("bedrock:m")
    assert "gcloud auth application-default login" in key_row(GEMINI)
    environment(AZURE_TOKEN_CREDENTIALS="EnvironmentCredential")  # It tries only the variables.
    assert "az login" in key_row("azure:m")
    with google_tokens() as tokens:
        account = service_account(tmp_path / "sa.json", tokens, project_id=None)
        environment(GOOGLE_APPLICATION_CREDENTIALS=account)
        assert "Set GOOGLE_CLOUD_PROJECT" in key_row(GEMINI)
    assert provider.requests == []


def test_check_advises_on_an_unknown_id_and_hides_an_echoed_token(serve, google):
    provider = serve(lambda _: HttpError(404))
    assert "Model Garden" in json.dumps(check(provider, model=GEMINI, code=1).rows["reply"])
    assert provider.gets == []
    endpoint = Endpoint(GEMINI, provider.base_url)
    assert endpoint.mask("Hello, ya29.made-up-1") == "Hello, [hidden]"


@pytest.mark.parametrize(
    ("spec", "module", "extra"),
    [
        ("bedrock:m", "botocore.auth", "aws"),
        (GEMINI, "google.auth", "gcp"),
        ("azure:m", "azure.identity", "azure"),
    ],
)
async def test_a_missing_extra_names_the_install_step(
    serve, monkeypatch, environment, spec, module, extra
):
    monkeypatch.setitem(sys.modules, module, None)
    environment(AWS_REGION="us-east-1", AZURE_TOKEN_CREDENTIALS="EnvironmentCredential")
    with pytest.raises(ModelError, match=rf"pip install '\.\[{extra}\]'"):
        await ask(make_agent(open_model(spec, base_url=serve([]).base_url)))


def test_nothing_of_a_cloud_is_imported_until_it_is_needed(serve):
    program = """
import sys
from tallyloop import Price, Session, open_model

def imported(*names):
    return [module for module in sys.modules if module.startswith(names)]

def ask(spec, key):
    known = {"context_window": 99_000, "price": Price("1", "1")}
    model = open_model(spec, base_url=sys.argv[1], api_key=key, **known)
    assert Session(model, store=":memory:").ask_sync("Hi.").text == "ok"

for spec in ("openai:m", "azure:m", "bedrock:m"):
    ask(spec, "made-up")
assert not imported("tallyloop.models.clouds", "tallyloop.models.credentials")
for spec in ("azure:m", "bedrock:m", "vertex:gemini-m", "vertex:claude-m"):
    ask(spec, lambda: "made-up")
assert not imported("botocore", "google.auth", "azure", "msal", "requests")
"""
    subprocess.run([sys.executable, "-c", program, serve(lambda _: "ok").base_url], check=True)


@pytest.mark.parametrize(
    ("spec", "url"),
    [
        ("azure:m", "http://gateway.example/v1"),
        ("azure:m", "https://gateway.example/v1"),
        ("azure:m", "http://a.openai.azure.com/openai/v1"),
        (GEMINI, "http://gateway.example/v1"),
    ],
)
def test_no_variable_sends_a_token_astray(environment, spec, url):
    environment(AZURE_TOKEN_CREDENTIALS="prod", GOOGLE_APPLICATION_CREDENTIALS="none.json")
    assert find_access(*resolve_spec(spec), url).credentials is None  # Nothing is sent.


def test_pasted_ids_and_addresses_are_understood_or_refused():
    for pasted, spec in (
        ("vertex:anthropic/claude-sonnet-4-5@20250929", CLAUDE),
        ("vertex:publishers/google/models/gemini-2.5-flash", GEMINI),
    ):
        assert address(pasted, project="p") == address(spec, project="p")
    resource = "https://a.openai.azure.com"
    assert address("azure:m", resource) == f"{resource}/openai/v1/responses"
    for name in ("meta/llama-4", "projects/p/locations/us/publishers/google/models/gemini-3"):
        with pytest.raises(ConfigError, match="id of a Gemini or Claude"):
            resolve_spec(f"vertex:{name}")
    for spec, path in (
        ("azure:m", "openai/responses?api-version=2025-04-01-preview"),
        ("azure:m", "openai/deployments/m/chat/completions"),
        (GEMINI, "v1/publishers/google/models/gemini-3:generateContent"),
        ("bedrock:m", "model/m/converse"),
    ):
        with pytest.raises(ConfigError, match="whole request"):
            address(spec, f"https://a.example/{path}")


async def test_a_signed_request_that_is_forbidden_is_not_blamed_on_a_key(serve, bedrock):
    provider = serve(lambda _: HttpError(403, "You don't have access to the model."))
    with pytest.raises(ModelError, match="its role have access") as raised:
        await ask(make_agent(open_model("bedrock:m", base_url=provider.base_url)))
    assert "API key" not in str(raised.value)


async def test_a_refresh_that_meets_a_network_failure_is_retried(serve, monkeypatch):
    from botocore.exceptions import EndpointConnectionError
    from google.auth.exceptions import TransportError

    monkeypatch.setattr("tallyloop.models.credentials._RETRY_DELAYS", (0, 0))
    failures = [EndpointConnectionError(endpoint_url="made-up"), TransportError()]

    def token():
        if failures:
            raise RuntimeError from failures.pop()
        return "made-up"

    model = serve(["ok"]).model("azure:m", api_key=token)
    assert (await ask(make_agent(model))).text == "ok"
