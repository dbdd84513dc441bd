"""A real Chromium."""

import os
import shutil
from contextlib import asynccontextmanager

import pytest_asyncio
from playwright.async_api import async_playwright, expect
from support import missing

expect.set_options(timeout=30_000)
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


@asynccontextmanager
async def running_chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("Chromium is not on the PATH")
    # No name resolves, so not even the browser's own services can leave this machine.
    flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=flags, env=env)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(name="browser", scope="module", loop_scope="module")
async def chromium():
    """A browser for the tests of one module, whose event loop has the module's scope."""
    async with running_chromium() as browser:
        yield browser
