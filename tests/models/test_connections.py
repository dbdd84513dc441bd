"""What becomes of a model's connections when their loop closes, or their process forks."""

import asyncio
import gc
import ssl
import subprocess
import sys
import threading
import warnings
import weakref

import psutil
import pytest
import trustme
from fork_rig import Forked, forks, in_child
from support import until, wait_for

from tallyloop import Session, SessionBusy, open_store
from tallyloop.testing import Reply

pytestmark = forks


def ask(model):
    return Session(model, store=":memory:").ask("hi")


def connections_to(provider):
    port = int(provider.base_url.removesuffix("/v1").rpartition(":")[2])
    return [each for each in psutil.Process().net_connections() if port in each.raddr[1:]]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_closing_a_loop_closes_its_connections_at_once(
    serve, tmp_path, no_collector, caplog, scheme
):
    tls = None
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    if scheme == "https":
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
    provider = serve(lambda _: "ok", tls=tls)
    model = provider.model(context_window=9999, ca_file=tmp_path / "ca.pem")
    loop = asyncio.new_event_loop()
    for _ in range(2):
        loop.run_until_complete(ask(model))
    assert len(connections_to(provider)) == 1
    loop.close()
    assert connections_to(provider) == []

    loop = weakref.ref(loop)
    gc.collect()  # Anything that was left unclosed warns now.
    assert (loop(), caplog.messages) == (None, [])


def test_a_loop_that_is_dropped_unclosed_is_collected_with_its_connections(serve):
    provider = serve(["ok"])
    model = provider.model(context_window=9999)
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        asyncio.new_event_loop().run_until_complete(ask(model))
        wait_for(lambda: gc.collect() >= 0 and not connections_to(provider))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_run_whose_loop_was_closed_under_it_frees_its_session(any_db, serve):
    def is_free():
        gc.collect()
        return in_child(lambda: asyncio.run(can_be_taken()))

    async def can_be_taken():
        try:
            await (await open_store(any_db).acquire("s")).release()
        except SessionBusy:
            return False
        return True

    store, provider = open_store(any_db), serve([Reply("...", fault="stall")])
    model = provider.model(context_window=9999)
    loop = asyncio.new_event_loop()
    task = loop.create_task(Session(model, store=store, id="s").ask("go"))
    loop.run_until_complete(until(lambda: provider.requests))
    assert not is_free()
    loop.close()
    assert connections_to(provider) == []
    del task
    wait_for(is_free)
    wait_for(lambda: "tallyloop-store" not in [thread.name for thread in threading.enumerate()])


async def test_a_child_neither_uses_nor_keeps_its_parents_connections(serve):
    def child(parent):
        inherited = connections_to(provider)
        return inherited, asyncio.run(ask(model)).text

    provider = serve(lambda _: "ok")
    async with provider.model(context_window=9999) as model:
        await ask(model)
        with Forked(child) as forked:
            assert forked.receive() == ([], "ok")
        await ask(model)
    first, childs, last = (request.client_port for request in provider.requests)
    assert first == last != childs


async def test_a_reply_that_is_on_its_way_at_a_fork_reaches_the_parent(serve):
    provider = serve([Reply("to the parent", delay=0.05), "to the child"])
    async with provider.model(context_window=9999) as model:
        asking = asyncio.create_task(ask(model))
        await until(lambda: provider.requests)
        assert in_child(lambda: asyncio.run(ask(model)).text) == "to the child"
        assert (await asking).text == "to the parent"


async def test_a_child_does_not_wait_for_its_parent_to_learn_the_window(serve):
    async with serve(lambda _: "ok").model() as model:
        with model._listing_lock:
            assert in_child(lambda: asyncio.run(ask(model)).text) == "ok"


LOADING_PRICES = """
import asyncio, os, signal, sys, threading
from tallyloop.models.billing import prices

threading.Thread(target=asyncio.run, args=[prices.load()]).start()
while "genai_prices" not in sys.modules:
    pass
if os.fork() == 0:
    signal.alarm(15)
    asyncio.run(prices.load())
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""


def test_a_child_forked_while_prices_load_can_load_them():
    subprocess.run([sys.executable, "-W", "ignore", "-c", LOADING_PRICES], check=True)
