"""`make test-wheel`: installs tallyloop outside the checkout, and uses it as a user would.

This needs only Python. It checks what an editable install hides: a file that the wheel leaves out,
and a package that only an extra brings. With `--git`, pip installs the last commit from a git URL
in place of a wheel of the working tree.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = """
from tallyloop import Session, open_model
from tallyloop.testing import FakeProvider, call

def weather(city: str) -> str:
    return "17 degrees"

with FakeProvider([call("weather", city="Paris"), "Take a coat."]) as provider:
    model = open_model("chat:m", base_url=provider.base_url, context_window=100_000)
    print(Session(model, tools=[weather], id="trip", store="store.db").ask_sync("Coat?").text)
"""
AGENT = """
from tallyloop.testing import ScriptedModel

model = ScriptedModel(["Take a hat."])
"""


def files_left_out(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    source = ROOT / "src"
    files = [file for file in (source / "tallyloop").rglob("*") if file.is_file()]
    names = {file.relative_to(source).as_posix() for file in files if file.suffix != ".pyc"}
    return sorted(names - packed)


def output_of(folder, *arguments):
    """Runs the environment's Python, with warnings as errors and without PYTHONPATH."""
    command = [folder / "bin" / "python", "-I", "-W", "error", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def pip(folder, *arguments):
    subprocess.run(
        [folder / "bin" / "python", "-I", "-m", "pip", "--quiet", *arguments], check=True
    )


def install(folder, requirement):
    pip(folder, "install", "--constraint", ROOT / "constraints.txt", requirement)


def check_session(folder):
    assert output_of(folder, "-c", PROGRAM) == "Take a coat.\n"
    assert "17 degrees" in output_of(folder, "bin/tallyloop", "show", "trip", "--db", "store.db")


def check_service(folder):
    """Starts `tallyloop serve`, and has it give the chat page and answer a message."""
    (folder / "agent.py").write_text(AGENT)
    command = [folder / "bin" / "python", "-I", "bin/tallyloop", "serve", "--agent", "agent.py"]
    command += ["--db", "served.db", "--port", "0"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, **output) as server:
        try:
            url = announced_url(server)
            assert "static/main.js" in fetch(f"{url}/")
            assert fetch(f"{url}/static/main.js")
            chat = {"model": "agent", "messages": [{"role": "user", "content": "Hat?"}]}
            assert "Take a hat." in fetch(f"{url}/v1/chat/completions", chat)
        finally:
            server.terminate()
            log, _ = server.communicate()
    assert server.returncode == 0, log


def announced_url(server):
    log = ""
    for line in server.stdout:
        if found := re.search(r"http://127\.0\.0\.1:\d+", line):
            return found[0]
        log += line
    raise AssertionError(f"The service did not start:\n{log}")


def fetch(url, body=None):
    data = json.dumps(body).encode() if body else None
    request = Request(url, data, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
        return response.read().decode()


def check_wheel(folder):
    pip(folder, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    [wheel] = folder.glob("*.whl")
    assert not files_left_out(wheel), files_left_out(wheel)
    install(folder, wheel)
    check_session(folder)
    install(folder, f"{wheel}[serve]")
    check_service(folder)
    print(f"{wheel.name} works on Python {sys.version.split()[0]}")


def check_git_url(folder):
    requirement = f"tallyloop[serve] @ git+{ROOT.as_uri()}"
    install(folder, requirement)
    check_session(folder)
    check_service(folder)
    print(f"{requirement} works on Python {sys.version.split()[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="install from the repository's git URL")
    check = check_git_url if parser.parse_args().git else check_wheel
    with tempfile.TemporaryDirectory() as name:
        venv.create(name, with_pip=True, symlinks=True)
        check(Path(name))


if __name__ == "__main__":
    main()
