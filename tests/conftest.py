import gc
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import pytest_asyncio
from hypothesis import HealthCheck, Phase, settings
from support import ROOT, missing

from tallyloop.testing import FakeProvider

pytest.register_assert_rewrite("manual_rig")

PROVIDER_SETTINGS = (
    "_API_KEY",
    "_AUTH_TOKEN",
    "_BASE_URL",
    "_ENDPOINT",
    "_ORG_ID",
    "_PROJECT_ID",
    "_MAX_TOKENS",
)
CLOUD_SETTINGS = ("AWS_", "AZURE_", "CLOUD_ML_", "CLOUDSDK_", "GCLOUD_", "GOOGLE_")
os.environ["NO_GCE_CHECK"] = "true"  # google-auth reads this when it is imported.

# The suite runs the same few examples every time. `--hypothesis-profile=long` looks for new ones,
# and shrinks those that fail, which can take minutes.
UNTIMED = settings(database=None, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile(
    "short", UNTIMED, max_examples=20, derandomize=True, phases=[Phase.explicit, Phase.generate]
)
settings.register_profile("long", UNTIMED, max_examples=1000, derandomize=False, print_blob=True)
settings.load_profile("short")

# A shell's background jobs ignore Ctrl-C, and the processes that we interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A test that uses one of these fixtures is marked `full` without having to say so.
FULL_FIXTURES = {
    "npm_clients",
    "postgres",
    "recorded",
    "release_source",
    "smollm2",
    "temporal",
    "weights",
}
# These modules import packages that `make test` does not install, so it does not even collect them.
FULL_MODULES = {
    "test_browser*.py",
    "test_chat_page.py",
    "test_deploying.py",
    "test_local.py",
    "test_local_chat_page.py",
}
# Tests have spending caps on the real clock in these zones, and a cap starts afresh at midnight.
ZONES_OF_CAPS = ("UTC", "Asia/Tokyo")
SECONDS_KEPT_CLEAR_OF_MIDNIGHT = 20


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked `full`")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--quick") and is_full_module(collection_path):
        return True
    return None  # False would overrule --ignore


@pytest.hookimpl(tryfirst=True)  # so that `-m full` sees the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        needs_more = FULL_FIXTURES.intersection(item.fixturenames) or is_full_module(item.path)
        if needs_more or item.get_closest_marker("long"):
            item.add_marker("full")
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if is_full(item)])
        items[:] = [item for item in items if not is_full(item)]


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    """Catches a test that asks for such a fixture while it runs, which collection cannot see."""
    if request.config.getoption("--quick") and fixturedef.argname in FULL_FIXTURES:
        pytest.fail(f"This test uses the fixture `{fixturedef.argname}`, so mark it `full`.")


@pytest.hookimpl(wrapper=True, tryfirst=True)  # so that the wait is outside the test's time limit
def pytest_runtest_protocol():
    """Holds back a test that would begin just before midnight, until the new day has begun."""
    for zone in ZONES_OF_CAPS:
        now = datetime.now(ZoneInfo(zone))
        seconds_left = 24 * 3600 - (now.hour * 3600 + now.minute * 60 + now.second)
        if seconds_left <= SECONDS_KEPT_CLEAR_OF_MIDNIGHT:
            time.sleep(seconds_left)
    return (yield)


def is_full_module(path):
    return any(path.match(pattern) for pattern in FULL_MODULES)


def is_full(item):
    return item.get_closest_marker("full") is not None


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test reads the developer's store or keys, or sends loopback traffic to a proxy."""
    monkeypatch.setenv("TALLYLOOP_DB", str(tmp_path / "default.db"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in [
        name
        for name in os.environ
        if (name.endswith(PROVIDER_SETTINGS) and name != "HF_ENDPOINT")
        or name.startswith(("TEMPORAL_", *CLOUD_SETTINGS))
    ]:
        monkeypatch.delenv(name)
    # No cloud's library may find the developer's login, or look for a metadata service.
    for name in (
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "BOTO_CONFIG",
        "CLOUDSDK_CONFIG",
    ):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))


@pytest.fixture
def short_collections():
    """Keeps the garbage collector away from all that earlier tests left, while Temporal is in use.

    A pass over that can take seconds on a busy machine, which Temporal takes for a deadlock. Other
    tests need the whole heap: Hypothesis, for one, asks the collector what refers to an object.
    """
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def short_collections_for_temporal(request):
    """A test that asks for `temporal` only while it runs must ask for `short_collections` too."""
    if "temporal" in request.fixturenames:
        request.getfixturevalue("short_collections")


@pytest.fixture
def db(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def serve():
    """Starts fake providers that last for the test."""
    with ExitStack() as stack:
        yield lambda script, **options: stack.enter_context(FakeProvider(script, **options))


@pytest.fixture
def openai(serve, monkeypatch):
    """Starts a fake provider, and sends every "openai:" model to it."""

    def start(script):
        provider = serve(script)
        monkeypatch.setenv("OPENAI_BASE_URL", provider.base_url)
        return provider

    return start


@pytest.fixture
def desk(tmp_path, serve):
    from cli_rig import Desk

    return lambda *script, more="": Desk(tmp_path, serve(script), more)


@pytest.fixture(scope="session")
def recorded():
    """Real provider traffic. It belongs to other projects, so it is kept outside this one."""
    folder = Path(os.environ.get("TALLYLOOP_RECORDED") or ROOT.parent / "shared" / "recorded")
    if not folder.is_dir():
        missing("no recorded provider traffic; set TALLYLOOP_RECORDED to its folder")
    return folder


@pytest.fixture(scope="session")
def release_source(tmp_path_factory):
    """The source of the release with format 1, from git's history."""
    import release_rig

    if not release_rig.is_available():
        pytest.skip(release_rig.NEEDS)
    return release_rig.unpack(tmp_path_factory.mktemp("release"))


def fetch_weights(name):
    if not find_spec("xllamacpp"):
        missing("the 'local' extra is not installed")
    program = f"from tallyloop.models.local.weights import *; print(find_weights({name!r}))"
    found = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if found.returncode:
        missing(f"the local model could not be fetched: {found.stderr[-300:]}")
    return Path(found.stdout.strip())


@pytest.fixture(scope="session")
def weights():
    """The default bundled model's file, fetched on first use."""
    return fetch_weights("")


@pytest.fixture(scope="session")
def smollm2():
    """The file of the release's bundled model, fetched on first use."""
    return fetch_weights("smollm2")


@pytest.fixture(scope="session")
def npm_clients():
    """The chat clients of tests/clients, installed on first use."""
    import node_rig

    try:
        node_rig.install()
    except node_rig.NotInstalled as error:
        missing(str(error))


@pytest.fixture(scope="session")
def postgres():
    """One server for the whole run. A test that stops it must start it again."""
    from postgres import Server, programs

    if programs() is None:
        missing("PostgreSQL is not installed")
    with Server() as server:
        yield server


@pytest.fixture
def pg_url(postgres):
    """An empty PostgreSQL store."""
    postgres.start()
    return postgres.new_store()


@pytest.fixture(scope="session")
def pooler(postgres):
    """One PgBouncer in transaction mode, whose two server connections all its stores share."""
    from postgres import Pooler, pgbouncer

    if pgbouncer() is None:
        missing("PgBouncer is not installed")
    with Pooler(postgres) as running:
        yield running


@pytest.fixture
def pooled_url(pooler):
    """An empty PostgreSQL store behind the pooler."""
    pooler.start()
    return pooler.new_store()


URL_FIXTURES = {"postgres": "pg_url", "pooled": "pooled_url"}
ON_A_SERVER = [pytest.param(kind, marks=pytest.mark.full) for kind in URL_FIXTURES]


@pytest.fixture(params=ON_A_SERVER)
def server_url(request):
    """An empty PostgreSQL store, reached directly and then through the pooler."""
    return request.getfixturevalue(URL_FIXTURES[request.param])


@pytest.fixture(params=["sqlite", *ON_A_SERVER])
def any_db(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "sqlite":
        return tmp_path / "store.db"
    return request.getfixturevalue(URL_FIXTURES[request.param])


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
def shown_db(request, tmp_path):
    """An empty store of each kind but the pooled one, for tests that are slow."""
    if request.param == "sqlite":
        return tmp_path / "store.db"
    return request.getfixturevalue("pg_url")


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    """One Chromium for all of the dashboard's tests. See dashboard_rig.py."""
    from browser_rig import running_chromium

    async with running_chromium() as running:
        yield running


@pytest.fixture(scope="session")
def temporal():
    """One server for the whole run."""
    from temporal_server import Server, program

    if program() is None:
        missing("Temporal is not installed; see docs/guides/workers.md")
    with Server() as server:
        yield server
